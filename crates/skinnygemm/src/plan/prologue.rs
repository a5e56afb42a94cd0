//! Runs each step of a linear call's prologue as a launch of its own, which writes a new x to scratch memory.

use super::kernel::{Queue, Staged};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::limits::SCRATCH_BYTES;
use crate::ops::convert::{ConvertOperands, ConvertProblem};
use crate::ops::dynamic::DynamicOperands;
use crate::ops::experts::{PermuteCall, PermuteProblem};
use crate::ops::gather::{GatherCall, GatherProblem};
use crate::ops::norm::{NormCall, NormProblem};
use crate::ops::reduce::{Finish, ReduceProblem};
use crate::ops::{Batch, Call, CallWeight, Factor, Matrix, Operands, Operation, Output, Step, staged_view};
use crate::tensor::{Device, View};
use crate::weight::{Format, Scaling};

/// The prologue's half of the scratch memory, less a little for the reduction that finds the scales.
const STAGED_BYTES: usize = SCRATCH_BYTES / 2 - (1 << 20);
/// A CPU kernel makes copies of its own, and the whole call must stay under 32 MiB.
const CPU_STAGED_BYTES: usize = 8 << 20;

/// The most rows of x whose copies fit their share of the scratch memory. A call with more goes in pieces.
pub(crate) fn most_staged_rows(operands: &Operands<'_>, call: &Call<'_>) -> Result<usize> {
    let k = *operands.x.shape.last().expect("the rank was checked");
    let row_bytes = |step| match step {
        Step::Normalize(_) => k * operands.x.dtype.size(),
        Step::Quantize(format) => k + format.groups(k) * DType::F32.size(),
        Step::ApplyScales(_) => k * DType::F32.size(),
        Step::Gather | Step::Sort => call.k * call.x.dtype.size(),
    };
    // Each of five copies pads its rows to a vector.
    let bytes = call.prologue.steps().map(row_bytes).sum::<usize>() + 80;
    if call.device == Device::Cpu {
        return Ok((CPU_STAGED_BYTES / bytes).max(1));
    }
    ensure!(
        bytes <= STAGED_BYTES,
        InvalidArgument,
        "K is {k}, so the copies of one row of x take {bytes} bytes, and a GPU call has {STAGED_BYTES} for them"
    );
    Ok(STAGED_BYTES / bytes)
}

/// Plans, loads and launches an operation that a step is made of. The planner has no table of kernels, so it is given
/// this.
pub(crate) trait Dispatch<P: Operation> {
    /// # Safety
    /// `call` must have this problem, and its addresses must be valid.
    unsafe fn dispatch(&self, problem: P, call: &P::Call<'_>, device: Device) -> Result<()>;
}

/// The launches of one call's prologue, for each of its pieces in turn.
pub(crate) struct PrologueLaunches<'a, D> {
    dispatcher: &'a D,
    queue: &'a Queue<'a>,
    /// All rows of the caller's x.
    whole_x: &'a View<'a>,
    /// The one scale of an x that is quantized in pieces, once the first piece has found it.
    tensor_scale: Option<(View<'static>, Staged)>,
}

impl<'a, D> PrologueLaunches<'a, D>
where
    D: Dispatch<NormProblem> + Dispatch<ReduceProblem> + Dispatch<ConvertProblem>,
    D: Dispatch<GatherProblem> + Dispatch<PermuteProblem>,
{
    pub(crate) fn new(dispatcher: &'a D, queue: &'a Queue<'a>, whole_x: &'a View<'a>) -> Self {
        Self { dispatcher, queue, whole_x, tensor_scale: None }
    }

    /// Queues the steps of a piece, and gives `call` the addresses of the x and the scales that they write.
    ///
    /// # Safety
    /// `call` must be what checking `piece` gave, and must not be empty.
    pub(crate) unsafe fn queue(&mut self, piece: &Operands<'_>, call: &mut Call<'_>) -> Result<Staged> {
        let (mut staged, mut x) = (Staged::new(), piece.x.clone());
        let mut scales = piece.x_scale.as_ref().and_then(|scale| scale.view()).cloned();
        for step in call.prologue.steps() {
            x = match step {
                Step::Normalize(_) => self.normalize(piece, &mut staged)?,
                Step::Quantize(format) => {
                    let [codes, found] = self.quantize(x, format, &mut staged)?;
                    if let Some(Factor::Matrix(matrix)) = &mut call.scales.x {
                        matrix.address = found.address;
                    }
                    scales = Some(found);
                    codes
                }
                Step::ApplyScales(group) => {
                    self.apply_scales(x, scales.take().expect("the scales of groups are a tensor"), group, &mut staged)?
                }
                Step::Gather if call.routed.is_some() => x,
                // SAFETY: the caller vouches for the call, and so for the sort that came before.
                Step::Sort => unsafe { self.permute(&x, scales.take(), call, &mut staged)? },
                // SAFETY: the caller vouches that the weight is the one whose K that of x was checked against.
                Step::Gather => unsafe { self.gather(&x, call, &mut staged)? },
            };
        }
        call.x.address = x.address;
        Ok(staged)
    }

    /// A new tensor with the layout that the call's problem assumes. It lives as long as `staged`.
    fn allocate(&self, dtype: DType, shape: &[usize], staged: &mut Staged) -> Result<View<'static>> {
        let (mut view, bytes) = staged_view(dtype, shape, self.whole_x.device)?;
        view.address = self.queue.keep_scratch(bytes, staged)?;
        Ok(view)
    }

    fn normalize(&self, piece: &Operands<'_>, staged: &mut Staged) -> Result<View<'static>> {
        let (x, norm) = (&piece.x, piece.rms_norm.as_ref().expect("the call has a norm").check(&piece.x)?);
        let (out, m, k) =
            (self.allocate(x.dtype, &x.shape, staged)?, piece.leading().iter().product(), x.shape[x.shape.len() - 1]);
        let call = NormCall { m, k, x: Matrix::new("x", x)?, norm, residual: None, out: Matrix::new("x", &out)? };
        // SAFETY: the problem is that of the call, and the views vouch for the addresses.
        unsafe { self.dispatcher.dispatch(call.problem(), &call, x.device) }.map(|()| out)
    }

    /// Comes before the pieces of a call. Where those share a scale and have a norm, it normalizes each once more to
    /// find that.
    pub(crate) fn prepare_pieces(&mut self, whole: &Operands<'_>, most_rows: usize) -> Result<()> {
        let shared = whole.quantize_x.filter(|format| format.scaling() == Some(Scaling::Tensor));
        let Some(format) = shared.filter(|_| whole.rms_norm.is_some()) else { return Ok(()) };
        let (mut count, mut kept) = (0, Staged::new());
        whole.for_each_piece(None, most_rows, &mut |_, _| {
            count += 1;
            Ok::<_, Error>(true)
        })?;
        let peaks = self.allocate(DType::F32, &[count], &mut kept)?;
        let mut addresses = (peaks.address..).step_by(DType::F32.size());
        whole.for_each_piece(None, most_rows, &mut |piece, _| {
            let (mut staged, peak) = (Staged::new(), addresses.next().expect("it has no end"));
            let x = self.normalize(piece, &mut staged)?;
            for (problem, [x, _]) in (DynamicOperands { x, format }).check(None)?.scales {
                let problem = ReduceProblem { finish: Finish::Nothing, out: DType::F32, ..problem };
                // SAFETY: the copy lives until this is queued, and the reduction has one result.
                unsafe { self.dispatcher.dispatch(problem, &[x, peak], peaks.device)? };
            }
            Ok::<_, Error>(true)
        })?;
        self.tensor_scale(peaks, format).map(drop)
    }

    /// For a format that has only one scale: that of all of `x`, unless one has been found before.
    fn tensor_scale(&mut self, x: View<'_>, format: Format) -> Result<View<'static>> {
        if let Some((scale, _)) = &self.tensor_scale {
            return Ok(scale.clone());
        }
        let (whole, mut staged) = (DynamicOperands { x, format }, Staged::new());
        let [_, Output { dtype, shape }] = whole.outputs()?;
        let scale = self.allocate(dtype, &shape, &mut staged)?;
        for (problem, [x, _]) in whole.check(None)?.scales {
            // SAFETY: the view vouches for x, and the reduction has one result.
            unsafe { self.dispatcher.dispatch(problem, &[x, scale.address], scale.device)? };
        }
        self.tensor_scale = Some((scale.clone(), staged));
        Ok(scale)
    }

    /// Returns the codes and their scales.
    fn quantize(&mut self, x: View<'_>, format: Format, staged: &mut Staged) -> Result<[View<'static>; 2]> {
        let shares_scale = format.scaling() == Some(Scaling::Tensor) && x.shape != self.whole_x.shape;
        let shared = shares_scale.then(|| self.tensor_scale(self.whole_x.clone(), format)).transpose()?;
        let (device, operands) = (x.device, DynamicOperands { x, format });
        let [codes, scales] = operands.outputs()?;
        let codes = self.allocate(codes.dtype, &codes.shape, staged)?;
        let scales = shared.map_or_else(|| self.allocate(scales.dtype, &scales.shape, staged), Ok)?;
        let call = operands.check(Some([&codes, &scales]))?;
        // SAFETY: each problem comes from the check of its call, and the views vouch for the addresses.
        unsafe {
            for (problem, addresses) in call.scales.into_iter().filter(|_| !shares_scale) {
                self.dispatcher.dispatch(problem, &addresses, device)?;
            }
            self.dispatcher.dispatch(call.codes.problem(), &call.codes, device)?;
        }
        Ok([codes, scales])
    }

    fn apply_scales(&self, x: View<'_>, scales: View<'_>, group: usize, staged: &mut Staged) -> Result<View<'static>> {
        let out = self.allocate(DType::F32, &x.shape, staged)?;
        let call = ConvertOperands::multiply(x, &scales, group).check(Some(&out))?;
        // SAFETY: the problem is that of the call, and the views vouch for the addresses.
        unsafe { self.dispatcher.dispatch(call.problem(), &call, call.device) }.map(|()| out)
    }

    /// # Safety
    /// The pairs of `call` must have been sorted, and x must have a row for each of them or of their tokens.
    unsafe fn permute(
        &self,
        x: &View<'_>,
        scales: Option<View<'_>>,
        call: &mut Call<'_>,
        staged: &mut Staged,
    ) -> Result<View<'static>> {
        let (out, groups) =
            (self.allocate(x.dtype, &[call.m, call.k], staged)?, call.scales.x_group.map(|size| call.k.div_ceil(size)));
        // A scale that every row shares stays where it is.
        let scales = match (&mut call.scales.x, scales) {
            (Some(Factor::Matrix(copy)), Some(scales)) if copy.row_stride() != Some(0) => {
                let (mut shape, groups) = (x.shape.clone(), groups.unwrap_or(1));
                *shape.last_mut().expect("x has columns") = groups;
                copy.address = self.allocate(DType::F32, &[call.m, groups], staged)?.address;
                Some((
                    Matrix::new("x_scale", &scales.broadcast(&shape).expect("it was checked"))?,
                    copy.clone(),
                    groups,
                ))
            }
            _ => None,
        };
        let columns = match call.weight {
            CallWeight::Quantized(stack) if stack.format().is_act_order() => {
                Some(stack.address() + stack.layout().columns.start)
            }
            _ => None,
        };
        let routed = call.routed.as_ref().expect("only a routed call is sorted");
        let (routing, rows, pairs_per_row) = (routed.routing.clone(), routed.sorted.rows, routed.pairs_per_row());
        let (x, to) = (Matrix::new("x", x)?, Matrix::new("x", &out)?);
        let permute = PermuteCall { routing, rows, pairs_per_row, k: call.k, x, out: to, columns, scales };
        // SAFETY: the views vouch for the addresses, and the caller for the rows.
        unsafe { self.dispatcher.dispatch(permute.problem(), &permute, call.device) }.map(|()| out)
    }

    /// # Safety
    /// x must have the rows of `call`, and the columns of its act-order weight.
    unsafe fn gather(&self, x: &View<'_>, call: &Call<'_>, staged: &mut Staged) -> Result<View<'static>> {
        let &Call { m, k, weight: CallWeight::Quantized(weight), .. } = call else {
            unreachable!("only a quantized weight has an order of its own")
        };
        let out = self.allocate(x.dtype, &[m, k], staged)?;
        if k > 0 {
            let columns = weight.address() + weight.layout().columns.start;
            let gather = GatherCall { m, k, x: Matrix::new("x", x)?, columns, out: Matrix::new("x", &out)? };
            // SAFETY: the views vouch for the addresses, and the caller for the columns.
            unsafe { self.dispatcher.dispatch(GatherProblem(x.dtype.size()), &gather, call.device)? };
        }
        Ok(out)
    }
}
