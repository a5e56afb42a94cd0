//! Plans, and the tuning tables that steer them.

use std::ffi::{CString, c_char};
use std::ptr;

use skinnygemm::Plan;

use crate::pointers::{array, deliver, free, path};
use crate::status::{Outcome, c_string, guard, sg_status};

/// How a call runs, and why. The library makes it, and may add fields at its end. Each list ends with NULL.
#[repr(C)]
pub struct sg_plan {
    /// All of it, as lines to read.
    pub text: *const c_char,
    /// What it was made for, such as "sm_90a".
    pub target: *const c_char,
    /// The kernel's name.
    pub kernel: *const c_char,
    /// Its parameters, as "PARAMETER=VALUE,...".
    pub config: *const c_char,
    /// Who chose it: "rule", "table" or "caller".
    pub source: *const c_char,
    /// The arithmetic, in words.
    pub precision: *const c_char,
    /// Each operand that is written to other memory on the way.
    pub copies: *const *const c_char,
    /// Every other kernel, as "NAME: REASON".
    pub rejected: *const *const c_char,
    /// Every permitted way to run the call, best first, as values for the option `kernel`.
    pub candidates: *const *const c_char,
    /// 1 if a number format that the hardware lacks is converted in software, and otherwise 0.
    pub emulated: i64,
    /// For `sg_experts`, the plan of the second projection, which is freed with this one. The other fields, except
    /// `text`, are then about the first. Otherwise it is NULL.
    pub down: *const sg_plan,
}

/// What the pointers of a plan lead to.
#[derive(Default)]
struct Texts {
    strings: Vec<CString>,
    lists: Vec<Vec<*const c_char>>,
}

impl Texts {
    fn keep(&mut self, text: impl ToString) -> *const c_char {
        self.strings.push(c_string(text));
        self.strings[self.strings.len() - 1].as_ptr()
    }

    fn keep_all(&mut self, texts: impl IntoIterator<Item = impl ToString>) -> *const *const c_char {
        let list = texts.into_iter().map(|text| self.keep(text)).chain([ptr::null()]).collect();
        self.lists.push(list);
        self.lists[self.lists.len() - 1].as_ptr()
    }
}

/// The caller gets the address of the first field, which is that of the whole.
#[repr(C)]
struct Owned(sg_plan, Texts);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is null, or came from `sg_plan::new` and belongs to this plan alone.
        unsafe { sg_plan_free(self.0.down.cast_mut()) }
    }
}

impl sg_plan {
    pub(crate) fn new(plan: &Plan) -> *mut Self {
        let mut texts = Texts::default();
        let config: Vec<_> = plan.config.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let fields = Self {
            text: texts.keep(plan),
            target: texts.keep(plan.target),
            kernel: texts.keep(plan.kernel),
            config: texts.keep(config.join(",")),
            source: texts.keep(plan.source),
            precision: texts.keep(plan.precision),
            copies: texts.keep_all(&plan.copies),
            rejected: texts.keep_all(plan.rejected.iter().map(|it| format!("{}: {}", it.kernel, it.reason))),
            candidates: texts.keep_all(&plan.candidates),
            emulated: plan.emulated.into(),
            down: plan.down.as_deref().map_or(ptr::null(), |down| Self::new(down)),
        };
        Box::into_raw(Box::new(Owned(fields, texts))).cast()
    }
}

/// Frees a plan and its strings. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_plan_free(plan: *mut sg_plan) {
    // SAFETY: it came from `sg_plan::new`.
    unsafe { free("sg_plan_free", plan.cast::<Owned>()) }
}

/// Makes these tuning tables steer every later `sg_linear`, and gives the number of their rows. They replace any that
/// were loaded before, unless this fails. With a `count` of 0, the rule chooses again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_load_tuning(paths: *const *const c_char, count: usize, rows: *mut usize) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_load_tuning", || unsafe {
        deliver("rows", rows, 0, || {
            let paths =
                array("paths", paths, count)?.iter().enumerate().map(|(i, &it)| path(&format!("paths[{i}]"), it));
            Ok(skinnygemm::load_tuning(paths.collect::<Outcome<Vec<_>>>()?)?)
        })
    })
}
