//! The reductions.

use pyo3::prelude::*;
use skinnygemm::Reduce;
use skinnygemm::internal::bindings::With;

use crate::call::{Call, finish};
use crate::errors::{Argument, Optional};

/// More than any array has dimensions, so that an endless iterator ends in an error.
const MOST_AXES: usize = 100;

/// One axis, or several.
fn axes(argument: Argument, value: &Bound<'_, PyAny>) -> PyResult<Vec<isize>> {
    match value.try_iter() {
        Ok(each) => each.take(MOST_AXES).map(|axis| argument.integer(&axis?)).collect(),
        Err(_) => Ok(vec![argument.integer(value)?]),
    }
}

macro_rules! reductions {
    ($($(#[doc = $doc:literal])* $name:ident $start:ident;)*) => {$(
        $(#[doc = $doc])*
        ///
        /// ``axes`` is one axis, several, ``()`` for none or ``None`` for all. Floats are combined in f32 or wider, in
        /// a fixed tree, and NaN propagates. The result's type is ``out_dtype``, else that of ``out``, else that of
        /// ``x``, and bf16 for an ``x`` of one byte.
        #[pyfunction]
        #[pyo3(signature = (x, axes=None, *, keepdims=false, out_dtype=None, out=None, strict=false, kernel=None))]
        pub fn $name<'py>(
            x: &Bound<'py, PyAny>,
            axes: Optional<'_, 'py>,
            keepdims: bool,
            out_dtype: Optional<'_, 'py>,
            out: Optional<'_, 'py>,
            strict: bool,
            kernel: Optional<'_, 'py>,
        ) -> PyResult<Bound<'py, PyAny>> {
            let call = Call::new(stringify!($name), x, out, strict, kernel)?;
            let axes = axes.map(|value| self::axes(call.argument("axes"), value)).transpose()?;
            let builder = Reduce::$start(call.x.view())
                .keep_dims(keepdims)
                .with(axes.as_deref(), Reduce::axes)
                .with(call.dtype("out_dtype", out_dtype)?, Reduce::out_dtype);
            finish!(call, builder, &[])
        }
    )*};
}

reductions! {
    /// The sum, which is 0 over nothing. One that an integer result cannot hold wraps around.
    reduce_sum sum;
    /// The mean, which is NaN over nothing. An integer result is rounded toward zero, and is 0 over nothing.
    reduce_mean mean;
    /// The greatest value. Over nothing it is the lowest of the type, which for floats is minus infinity.
    reduce_max max;
    /// The least value. Over nothing it is the highest of the type, which for floats is infinity.
    reduce_min min;
    /// The greatest magnitude, which is 0 over nothing.
    reduce_absmax absmax;
}
