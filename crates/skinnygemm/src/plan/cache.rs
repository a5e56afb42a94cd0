//! Keeps loaded plans, so that a repeated call does no planning.
//!
//! Each thread has its own map: a hit takes no lock, and a fork cannot copy one that is held.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::kernel::Launcher;
use super::select::Request;
use crate::error::Result;
use crate::ops::Problem;
use crate::tensor::Device;

/// A full map starts again, which bounds its memory when shapes keep changing.
const MOST_PLANS: usize = 8192;

type Key = (Problem, Device, Request);

thread_local! {
    static PLANS: RefCell<FxHashMap<Key, Rc<dyn Launcher>>> = RefCell::default();
}

pub(crate) fn launcher(key: Key, load: impl FnOnce(&Key) -> Result<Box<dyn Launcher>>) -> Result<Rc<dyn Launcher>> {
    // `try_with` fails only while the thread ends, and then the call goes uncached.
    if let Ok(Some(launcher)) = PLANS.try_with(|plans| plans.borrow().get(&key).cloned()) {
        return Ok(launcher);
    }
    let launcher: Rc<dyn Launcher> = load(&key)?.into();
    let _ = PLANS.try_with(|plans| {
        let mut plans = plans.borrow_mut();
        if plans.len() == MOST_PLANS {
            plans.clear();
        }
        plans.insert(key, launcher.clone())
    });
    Ok(launcher)
}
