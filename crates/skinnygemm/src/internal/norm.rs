//! The norm of a linear call alone, so that tests can check it apart from the products.

use crate::api::dispatch;
use crate::error::Result;
use crate::ops::Matrix;
use crate::ops::norm::{NormCall, RmsNorm};
use crate::{Tensor, View};

/// The rows of x as [`Linear::rms_norm`](crate::Linear::rms_norm) leaves them. It is a matrix whose rows are padded to
/// a multiple of eight columns.
pub fn normalized(x: &View<'_>, gain: View<'_>, eps: f32) -> Result<Tensor> {
    let (&k, leading) = x.shape.split_last().expect("x has columns");
    let (norm, m) = (RmsNorm { gain, eps }.check(x)?, leading.iter().product());
    let mut out = Tensor::zeros(x.dtype, &[m, k.next_multiple_of(8)], x.device)?;
    let call = NormCall { m, k, x: Matrix::new("x", x)?, norm, out: Matrix::new("out", &out.view_mut().0)? };
    // SAFETY: the problem is that of the call, and the views vouch for the addresses.
    (m > 0).then(|| unsafe { dispatch(call.problem(), &call, x.device) }).transpose().map(|_| out)
}
