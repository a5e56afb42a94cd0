//! The host model's device memory: each allocation starts as NaN and ends at a page that cannot be touched.

use std::collections::BTreeMap;
use std::sync::RwLock;

use memmap2::MmapMut;

use crate::driver::Access;
use crate::error::{Result, error};

/// At least one page on every system.
const GUARD: usize = 1 << 16;

struct Allocation {
    _map: MmapMut,
    len: usize,
    access: Access,
}

static ALLOCATIONS: RwLock<BTreeMap<usize, Allocation>> = RwLock::new(BTreeMap::new());

pub(super) fn allocate(len: usize, alignment: usize, access: Access) -> Result<usize> {
    let inner = len.next_multiple_of(GUARD);
    let mut map = MmapMut::map_anon(inner + 2 * GUARD).map_err(|cause| error!(OutOfMemory, "{len} bytes: {cause}"))?;
    map[GUARD..GUARD + inner].fill(0xff);
    let start = map.as_mut_ptr() as usize;
    for guard in [start, start + GUARD + inner] {
        // SAFETY: the pages belong to the new mapping.
        assert_eq!(unsafe { libc::mprotect(guard as *mut _, GUARD, libc::PROT_NONE) }, 0);
    }
    let address = start + GUARD + inner - len.next_multiple_of(alignment);
    ALLOCATIONS.write().unwrap().insert(address, Allocation { _map: map, len, access });
    Ok(address)
}

pub(super) fn declare_constant(address: usize) {
    if let Some((_, allocation)) = ALLOCATIONS.write().unwrap().range_mut(..=address).next_back() {
        allocation.access = Access::Constant;
    }
}

pub(super) fn free(address: usize) {
    ALLOCATIONS.write().unwrap().remove(&address).expect("an allocation is freed once");
}

/// Whether the bytes lie within one constant allocation.
pub(super) extern "C" fn is_constant(address: usize, len: usize) -> bool {
    let allocations = ALLOCATIONS.read().unwrap();
    let holder = allocations.range(..=address).next_back();
    holder.is_some_and(|(start, it)| it.access == Access::Constant && address + len <= start + it.len)
}
