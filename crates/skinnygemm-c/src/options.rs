//! The options that every operation takes, and the choice between running and explaining.

use std::ffi::{c_char, c_void};
use std::ptr;

use skinnygemm::{Allocator, Device, Plan, Stream, Target};

use crate::allocator::Callbacks;
use crate::pointers::{Growing, deliver, grown, parsed, text};
use crate::status::{Outcome, guard, invalid, require, sg_status};
use crate::{sg_device, sg_plan};

/// What every operation takes. NULL stands for one that is all defaults.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_options {
    /// `sizeof(sg_options)`.
    pub struct_size: usize,
    /// A `cudaStream_t`, `CUstream` or `hipStream_t` of the operands' device. NULL is its default stream. A call on the
    /// CPU has finished when it returns.
    pub stream: *mut c_void,
    /// Gives scratch memory on a GPU, aligned to 256 bytes, or NULL if it has none. It is called on the calling thread.
    /// Without it, scratch memory comes from the driver's stream-ordered pool.
    pub allocate: Option<
        unsafe extern "C" fn(context: *mut c_void, bytes: usize, device: sg_device, stream: *mut c_void) -> *mut c_void,
    >,
    /// Takes that memory back before the call returns. The work that uses it is then queued, not done: until it is, the
    /// memory may be used only on the same stream.
    pub release: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: *mut c_void,
            bytes: usize,
            device: sg_device,
            stream: *mut c_void,
        ),
    >,
    /// The `context` of those two.
    pub allocator_context: *mut c_void,
    /// Overrides the rule with "NAME" or "NAME:PARAMETER=VALUE,...", as in a plan's `candidates`.
    pub kernel: *const c_char,
    /// If this is set, nothing runs: it receives the plan of the call, for `sg_plan_free`.
    pub explain: *mut *mut sg_plan,
    /// With `explain`: plans for a target that need not be present, such as "sm_90a" or "gfx942".
    pub target: *const c_char,
    /// Unless 0, forbids emulation, operand copies and the generic kernel.
    pub strict: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_options {
    const FIRST_SIZE: usize = 72;
}

pub(crate) struct Options<'a> {
    stream: usize,
    allocator: Option<Callbacks>,
    pub kernel: Option<&'a str>,
    pub strict: bool,
    /// Whether a plan is wanted instead of a run.
    pub explains: bool,
    pub target: Option<Target>,
}

impl Options<'_> {
    unsafe fn new(given: &sg_options) -> Outcome<Self> {
        // SAFETY: the caller vouches for the strings.
        let (kernel, target) =
            unsafe { (text("options.kernel", given.kernel)?, parsed("options.target", given.target)?) };
        let explains = !given.explain.is_null();
        require!(explains || target.is_none(), "options.target is only for options.explain; a call runs where x is");
        let allocator = match (given.allocate, given.release) {
            (Some(allocate), Some(release)) => {
                Some(Callbacks { allocate, release, context: given.allocator_context as _ })
            }
            (None, None) => None,
            _ => return Err(invalid!("options.allocate and options.release go together, but one is NULL")),
        };
        Ok(Self { stream: given.stream as usize, allocator, kernel, strict: given.strict != 0, explains, target })
    }

    pub(crate) fn stream(&self, device: Device) -> Stream {
        // SAFETY: the caller of the operation vouches that it is a stream of the operands' device.
        unsafe { Stream::from_raw(device, self.stream) }
    }

    pub(crate) fn allocator(&self) -> Option<&dyn Allocator> {
        self.allocator.as_ref().map(|callbacks| callbacks as _)
    }
}

/// The body of an operation. `work` gives a plan if the options ask for one.
pub(crate) unsafe fn operate<A: Growing>(
    function: &str,
    args: *const A,
    options: *const sg_options,
    work: impl FnOnce(A, &Options<'_>) -> Outcome<Option<Plan>>,
) -> sg_status {
    // SAFETY: the caller vouches for both structs and for what they point to.
    guard(function, || unsafe {
        let given = if options.is_null() { sg_options::default() } else { grown("options", options)? };
        let work = || work(grown("args", args)?, &Options::new(&given)?);
        if given.explain.is_null() {
            return work().map(drop);
        }
        let plan = || Ok(sg_plan::new(&work()?.expect("a plan was asked for")));
        deliver("options.explain", given.explain, ptr::null_mut(), plan)
    })
}

/// Gives a builder the options, and runs it into the outputs or explains that. The builders share no trait.
macro_rules! finish {
    ($builder:expr, $options:expr, $first:ident $(, $more:ident)*) => {{
        use skinnygemm::internal::bindings::With;
        let stream = $options.stream($first.view().device());
        let call = $builder.strict($options.strict).with($options.kernel, |call, kernel| call.kernel(kernel));
        Ok(if $options.explains {
            Some(call.explain_into(&$first.view() $(, &$more.view())*, $options.target)?)
        } else {
            let call = call.stream(&stream).with($options.allocator(), |call, allocator| call.allocator(allocator));
            call.run_into($first $(, $more)*)?;
            None
        })
    }};
}

pub(crate) use finish;
