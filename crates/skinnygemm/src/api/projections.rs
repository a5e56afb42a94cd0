//! The way from the operands of a call on experts to the launches of its projections.

use smallvec::SmallVec;

use super::options::{Loaded, Options};
use crate::error::{Result, ensure};
use crate::gpu;
use crate::limits::{EXPERT_SCRATCH_BYTES, MOST_SIZE};
use crate::ops::experts::{Calls, ExpertOperands, Layout, SortCall, SortProblem};
use crate::ops::{Batch, Call, Problem, Routing, Sorted, SortedTile};
use crate::plan::{Dispatch, Plan, PrologueLaunches, Queue, Request, Staged};
use crate::target::Target;
use crate::tensor::View;

/// Each block of the sort counts all of a piece's pairs, and a grid has a row for each of their tiles.
const MOST_PAIRS: usize = 1 << 18;

/// The `kernel` option is for both projections, unless it has a part for each, with `;` between them.
fn options_of<'a>(options: &Options<'a>, projection: usize) -> Options<'a> {
    let own = |text: &str| text.split_once(';').map_or(text, |(up, down)| [up, down][projection]).to_owned();
    let request = Request { kernel: options.request.kernel.as_deref().map(own), strict: options.request.strict };
    Options { request, ..*options }
}

/// Whether a projection can do without a sort. Only the skinny kernel can.
pub(crate) fn runs_unsorted(problem: &Problem, target: Target, kernel: Option<&str>) -> bool {
    let names_another = |text: &str| text.split(';').any(|it| it.split(':').next().map(str::trim) != Some("skinny"));
    target.gpu().is_some_and(|gpu| gpu::takes_unsorted(problem, gpu)) && !kernel.is_some_and(names_another)
}

fn calls_of<'a>(
    operands: &ExpertOperands<'a>,
    options: &Options<'_>,
    out: &View<'a>,
    target: Target,
) -> Result<(Routing, Calls<'a>)> {
    let (routing, kernel) = (operands.routing()?, options.request.kernel.as_deref());
    ensure!(
        operands.projections.len() > 1 || !kernel.is_some_and(|text| text.contains(';')),
        InvalidArgument,
        "kernel has two parts, but there is only one projection"
    );
    if target.is_gpu() && routing.tokens <= gpu::MOST_UNSORTED_TOKENS {
        let calls = operands.calls(&routing, out, Layout::Unsorted)?;
        if calls.iter().all(|stage| runs_unsorted(&stage.call.problem(), target, kernel)) {
            return Ok((routing, calls));
        }
    }
    let calls = operands.calls(&routing, out, Layout::Sorted(target))?;
    Ok((routing, calls))
}

/// A call with more tokens than this goes in pieces.
fn most_tokens(operands: &ExpertOperands<'_>) -> Result<usize> {
    let routing = operands.routing()?;
    let mut tokens = routing.tokens.clamp(1, MOST_PAIRS / routing.top_k.max(1));
    loop {
        let bytes = operands.scratch_bytes(&routing, tokens)?;
        if bytes <= EXPERT_SCRATCH_BYTES {
            return Ok(tokens);
        }
        ensure!(
            tokens > 1,
            InvalidArgument,
            "the experts of one token take {bytes} bytes of scratch memory, and a call has {EXPERT_SCRATCH_BYTES}"
        );
        tokens = tokens * 7 / 8;
    }
}

/// A call that goes in pieces has the plan of its first.
pub(super) fn plan(
    operands: &ExpertOperands<'_>,
    options: &Options<'_>,
    out: Option<&View<'_>>,
    target: Option<Target>,
) -> Result<Plan> {
    let (out, device, mut plans) = (operands.check(out)?, operands.x.device, Vec::new());
    operands.for_each_piece(Some(&out), most_tokens(operands)?, &mut |piece, out| {
        let (_, calls) =
            calls_of(piece, options, out.expect("it was given"), target.map_or_else(|| device.target(), Ok)?)?;
        for (i, stage) in calls.iter().enumerate() {
            plans.push(options_of(options, i).explain(&stage.call.problem(), device, target)?);
        }
        Ok::<_, crate::Error>(false)
    })?;
    let mut plans = plans.into_iter();
    let first = plans.next().expect("there is a projection");
    Ok(Plan { down: plans.next().map(Box::new), ..first })
}

pub(super) fn launch(operands: &ExpertOperands<'_>, options: &Options<'_>, out: &View<'_>) -> Result<()> {
    let (out, device) = (operands.check(Some(out))?, operands.x.device);
    let (target, most_tokens) = (device.target()?, most_tokens(operands)?);
    options.with_queue(device, |queue| {
        let mut prologue = PrologueLaunches::new(options, queue, &operands.x);
        let mut run = |piece: &ExpertOperands<'_>, out: Option<&View<'_>>| {
            let (routing, calls) = calls_of(piece, options, out.expect("it was given"), target)?;
            // The plans come first, so that a call that is refused launches nothing.
            let load = |(i, call): (usize, &Call<'_>)| options_of(options, i).load(call.problem(), device);
            let loaded =
                calls.iter().map(|stage| &stage.call).enumerate().map(load).collect::<Result<SmallVec<[_; 2]>>>()?;
            if !out.is_some_and(View::is_empty) {
                // SAFETY: the plans are loaded for the calls, and the views vouch for the addresses.
                unsafe { queue_piece(routing, calls, &loaded, options, queue, &mut prologue) }?;
            }
            Ok(true)
        };
        operands.for_each_piece(Some(&out), most_tokens, &mut run).map(drop)
    })
}

/// Queues the sort of a piece that has pairs, and says where each projection finds its results.
///
/// # Safety
/// The routing's addresses must be valid.
unsafe fn sort(
    routing: Routing,
    call: &Call<'_>,
    loaded: &[Loaded<Problem>],
    options: &Options<'_>,
    queue: &Queue<'_>,
    kept: &mut Staged,
) -> Result<[Sorted; 2]> {
    let routes = call.routed.as_ref().expect("the call is routed").class.routes;
    let tile_rows =
        [0, loaded.len() - 1].map(|i| loaded[i].as_ref().map_or(MOST_SIZE as u32, |it| it.launcher.tile_tokens()));
    let [first, second] =
        tile_rows.map(|rows| (1 + routes.most_tiles(routing.tokens, rows as usize)) * size_of::<SortedTile>());
    let tables = queue.keep_scratch(first + second + 4 * (routing.pairs() + call.m), kept)?;
    let (rows, weights) = (tables + first + second, tables + first + second + 4 * routing.pairs());
    let to = [tables, tables + first].map(|tiles| Sorted { rows, weights, tiles });
    // SAFETY: the scratch memory has room for any routing, and the caller vouches for the rest.
    unsafe { options.dispatch(SortProblem, &SortCall { routing, to, tile_rows }, call.device) }.map(|()| to)
}

/// # Safety
/// The plans must have been loaded for the calls, whose addresses must be valid but for those of scratch memory.
unsafe fn queue_piece<'a>(
    routing: Routing,
    calls: Calls<'_>,
    loaded: &[Loaded<Problem>],
    options: &'a Options<'a>,
    queue: &Queue<'_>,
    first_prologue: &mut PrologueLaunches<'_, Options<'_>>,
) -> Result<()> {
    let (mut kept, mut hidden, count) = (Staged::new(), 0, calls.len());
    let is_sorted = calls[count - 1].combine.is_some();
    // SAFETY: the caller vouches for the calls, and scratch memory is kept until all that uses it is queued.
    unsafe {
        let sorts = is_sorted && routing.pairs() > 0;
        let sorted =
            if sorts { sort(routing, &calls[0].call, loaded, options, queue, &mut kept)? } else { Default::default() };
        let hidden_bytes = if count > 1 { calls[1].operands.x.span().len() } else { 0 };
        for (i, mut stage) in calls.into_iter().enumerate() {
            let call = &mut stage.call;
            call.routed.as_mut().expect("the call is routed").sorted = sorted[i];
            if i > 0 {
                (stage.operands.x.address, call.x.address) = (hidden, hidden);
            }
            if i + 1 < count {
                hidden = queue.keep_scratch(hidden_bytes + 16, &mut kept)?;
                stage.combine.as_mut().map_or(&mut call.out, |combine| &mut combine.out).address = hidden;
            }
            if let Some(combine) = &mut stage.combine {
                let pitch = (combine.shape[1] * call.out.dtype.size()).next_multiple_of(16);
                call.out.address = queue.keep_scratch(call.m * pitch, &mut kept)?;
                (combine.terms.address, combine.rows) = (call.out.address, sorted[i].rows);
            }
            if loaded[i].is_some() {
                let _staged = match i {
                    0 => first_prologue.queue(&stage.operands, call)?,
                    _ => PrologueLaunches::new(options, queue, &stage.operands.x).queue(&stage.operands, call)?,
                };
                options.launch(&loaded[i], call, call.device)?;
            }
            if let Some(combine) = stage.combine.filter(|combine| !combine.shape.contains(&0)) {
                options.dispatch(combine.problem(), &combine, call.device)?;
            }
        }
    }
    Ok(())
}
