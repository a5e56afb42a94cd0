//! Reductions.

use skinnygemm::internal::bindings::With;
use skinnygemm::{Reduce, View};
use smallvec::SmallVec;

use crate::options::{finish, operate};
use crate::pointers::{Growing, array};
use crate::status::require;
use crate::tensor::{view, view_mut};
use crate::{SG_MAX_NDIM, sg_options, sg_status, sg_tensor};

/// The operands of a reduction. It needs `x` and `out`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_reduce_args {
    /// `sizeof(sg_reduce_args)`.
    pub struct_size: usize,
    /// The values.
    pub x: *const sg_tensor,
    /// With the shape of `x` without the reduced axes.
    pub out: *const sg_tensor,
    /// The axes to reduce, where -1 is the last. NULL means all, and any other address with a count of 0 means none.
    pub axes: *const i64,
    /// The length of `axes`.
    pub axis_count: usize,
    /// Unless 0, `out` keeps each reduced axis with a size of 1.
    pub keep_dims: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_reduce_args {
    const FIRST_SIZE: usize = 48;
}

unsafe fn reduce(
    function: &str,
    args: *const sg_reduce_args,
    options: *const sg_options,
    start: impl for<'a> FnOnce(View<'a>) -> Reduce<'a>,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate(function, args, options, |args, options| {
            let (x, out, count) = (view("x", args.x)?, view_mut("out", args.out)?, args.axis_count);
            require!(
                count <= SG_MAX_NDIM as usize,
                "axis_count is {count}, but a tensor has at most {SG_MAX_NDIM} axes"
            );
            let axes: SmallVec<[_; 4]> = array("axes", args.axes, count)?.iter().map(|&axis| axis as isize).collect();
            let call = start(x).with((!args.axes.is_null()).then_some(&axes[..]), Reduce::axes);
            finish!(call.keep_dims(args.keep_dims != 0), options, out)
        })
    }
}

/// The sum, which is 0 over nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_reduce_sum(args: *const sg_reduce_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { reduce("sg_reduce_sum", args, options, |x| Reduce::sum(x)) }
}

/// The mean, which is NaN over nothing, or 0 for integers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_reduce_mean(args: *const sg_reduce_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { reduce("sg_reduce_mean", args, options, |x| Reduce::mean(x)) }
}

/// The greatest value, which over nothing is the lowest of the type of `x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_reduce_max(args: *const sg_reduce_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { reduce("sg_reduce_max", args, options, |x| Reduce::max(x)) }
}

/// The least value, which over nothing is the highest of the type of `x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_reduce_min(args: *const sg_reduce_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { reduce("sg_reduce_min", args, options, |x| Reduce::min(x)) }
}

/// The greatest magnitude, which is 0 over nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_reduce_absmax(args: *const sg_reduce_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { reduce("sg_reduce_absmax", args, options, |x| Reduce::absmax(x)) }
}
