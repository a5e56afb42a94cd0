//! The legal configurations of AMD's skinny kernel, and the sizes that follow from each.

use super::engine::{Engine, FOLD};
use super::{Work, split_k};
use crate::gpu::gemm::config::SkinnyConstants;
use crate::gpu::gemm::launcher::{Launch, Tiling};
use crate::gpu::gemm::mainloop::{FRAGMENT_TOKENS, Mainloop};
use crate::gpu::gemm::resident_x::ResidentX;
use crate::gpu::gemm::scheduler::{Raster, Schedule, all_strips};
use crate::gpu::gemm::shared_layout::{self, LINE_BYTES, Memory, SharedLayout};
use crate::gpu::gemm::skinny::has_usual_epilogue;
use crate::gpu::gemm::skinny_sum::{self, CHAINS, MOST_UNSORTED_TOKENS};
use crate::jit::Region;
use crate::ops::Form;
use crate::plan::Config;
use crate::target::Gpu;

const STRIPS: [u32; 3] = [1, 2, 4];
const DEPTHS: [u32; 4] = [2, 4, 6, 8];
const MOST_WAVES: u32 = 16;
/// A block whose waves work together has at least one for each SIMD.
const LEAST_WAVES: u32 = 4;
pub(crate) const MOST_TOKENS: u32 = 32;
/// With more, the products that a fold drops would take longer than the loads.
const MOST_FOLDED_TOKENS: u32 = 16;
/// A wave's counter of loads in flight has six bits.
const MOST_LOADS: u32 = 63;

#[derive(Clone, Copy)]
pub(crate) struct Skinny {
    pub engine: Engine,
    /// The waves of a block, and those of them that split K.
    pub waves: u32,
    pub chains: u32,
    /// The blocks that split K further.
    pub split: u32,
    /// `None` where each wave stages its own steps of x.
    pub resident: Option<ResidentX>,
    /// The last resort, where no configuration has registers enough.
    may_spill: bool,
}

impl Skinny {
    /// The useful ones, or those that have the `chains` of a batch-invariant call. They have the most tokens that M asks
    /// for and that fit.
    pub(crate) fn all(mainloop: Mainloop, chains: Option<u32>) -> Vec<Self> {
        let (problem, mut all) = (&mainloop.problem, Vec::new());
        let wanted = skinny_sum::tile_tokens(problem).next_power_of_two();
        let (least, most) = match problem.form() {
            Form::Plain => (1, MOST_TOKENS),
            Form::Pairs => (1, MOST_UNSORTED_TOKENS as u32),
            Form::Summed => (1, FRAGMENT_TOKENS),
            Form::Sorted => (FRAGMENT_TOKENS, MOST_TOKENS),
        };
        let most = wanted.clamp(least as usize, most as usize) as u32;
        for resident in ResidentX::offered(&mainloop).into_iter().flatten() {
            // A resident x has no scales but those that the quantizer finds.
            if problem.x_group.is_none() || resident.quantizes.is_some() {
                all.extend(Self::with_tokens(mainloop, resident.tokens, chains, Some(resident), false));
            }
        }
        let attempts = (least.ilog2()..=most.ilog2()).rev().map(|bits| (1 << bits, false)).chain([(least, true)]);
        let mut staged =
            attempts.map(|(tokens, may_spill)| Self::with_tokens(mainloop, tokens, chains, None, may_spill));
        // Where x fits, it is staged once, unless blocks split K.
        let fits = all.iter().any(|it| !it.fuses_prologue());
        all.extend(staged.find(|it| !it.is_empty()).into_iter().flatten().filter(|it| !fits || it.split > 1));
        all
    }

    /// A dense weight passes through LDS only where it cannot be folded.
    fn with_tokens(
        mainloop: Mainloop,
        tokens: u32,
        order: Option<u32>,
        resident: Option<ResidentX>,
        may_spill: bool,
    ) -> Vec<Self> {
        let with_fold = |fold| {
            let mut all = Vec::new();
            for (strips, depth) in STRIPS.into_iter().flat_map(|strips| DEPTHS.map(|depth| (strips, depth))) {
                let engine = Engine::new(mainloop, fold, [strips, tokens, depth]);
                for chains in CHAINS.into_iter().filter(|&chains| order.is_none_or(|it| it == chains)) {
                    for split in split_k::SPLITS {
                        let one = Self { engine, waves: chains, chains, split, resident, may_spill };
                        let blocks = one.block_sizes().map(|waves| Self { waves, ..one });
                        all.extend(blocks.filter(|it| it.is_useful(order.is_some()) && it.room() > 0));
                    }
                }
            }
            all
        };
        let folds = [FOLD].into_iter().filter(|_| Engine::may_fold(&mainloop) && tokens <= MOST_FOLDED_TOKENS);
        folds.chain([1]).map(with_fold).find(|all| !all.is_empty()).unwrap_or_default()
    }

    /// The waves that a block of these chains may have. A resident x is staged least often if the block has so many
    /// gangs that each multiprocessor gets only one.
    fn block_sizes(self) -> impl Iterator<Item = u32> {
        let Mainloop { problem, gpu, strips, .. } = self.engine.mainloop;
        let due = all_strips(&problem).div_ceil((strips * gpu.multiprocessors) as usize);
        let is_wanted = move |&gangs: &u32| match (problem.form(), self.resident) {
            (Form::Summed, _) => gangs.is_power_of_two(),
            (_, None) => gangs == 1,
            _ => gangs as usize == due || (gangs.is_power_of_two() && (gangs as usize) < due),
        };
        (1..=MOST_WAVES / self.chains).filter(is_wanted).map(move |gangs| gangs * self.chains)
    }

    /// Leaves out rows, waves and stages that stay idle, unless an order has those waves.
    fn is_useful(&self, has_order: bool) -> bool {
        let (engine, Mainloop { problem, strips, .. }) = (&self.engine, &self.engine.mainloop);
        let (steps, stride) = (engine.mainloop.steps(), self.chains * self.split);
        let loads = engine.weight_loads() + self.x_waves().map_or(0, |it| engine.x_passes(it));
        strips.is_multiple_of(problem.parts() as u32)
            && *strips as usize <= all_strips(problem).max(problem.parts())
            && (has_order || stride <= steps.max(1))
            && (loads <= MOST_LOADS / 2 || *strips as usize == problem.parts())
            && (engine.stages == DEPTHS[0]
                || (!engine.stages_weight()
                    && engine.stages <= steps.div_ceil(stride) + 1
                    && engine.stages * loads <= MOST_LOADS))
            && (self.resident.is_none() || self.waves >= LEAST_WAVES.min(steps))
            && (self.split == 1 || (self.resident.is_none() && split_k::is_useful(&engine.mainloop, &self.schedule())))
    }

    /// The sets of `chains` waves that each have strips of their own.
    fn gangs(&self) -> u32 {
        if self.engine.mainloop.problem.form() == Form::Summed { 1 } else { self.waves / self.chains }
    }

    fn x_waves(&self) -> Option<u32> {
        self.resident.is_none().then_some(1)
    }

    pub(crate) fn fuses_prologue(&self) -> bool {
        self.resident.is_some_and(|it| it.fuses_prologue())
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let it = &self.engine.mainloop;
        let schedule = Schedule::new(&it.problem, self.gangs() * it.strips, self.engine.tokens, Raster::Grid);
        Schedule { steps: it.steps(), split: self.split, chains: self.chains, ..schedule }
    }

    /// A wave has its step of a dense weight and then that of x. At the end its sums take the place of both. The terms
    /// of a sum over experts, or a resident x, lie behind all the waves.
    fn memory(&self) -> Memory {
        let (engine, it) = (&self.engine, &self.engine.mainloop);
        let slots = Region::new(0, [1], engine.slot_bytes());
        let [x, x_scales] = engine.x_buffers(slots.end, u32::from(self.resident.is_none()));
        let sums = shared_layout::sums(if it.problem.form() == Form::Summed { 0 } else { engine.tokens }, it.strips);
        let lists = skinny_sum::lists(it, self.chains);
        let mut layout = SharedLayout { X: x, XScales: x_scales, Slots: slots, Sums: sums, ..lists };
        let warp_pitch = x.end.max(sums.end).next_multiple_of(LINE_BYTES);
        let end = layout.Rings.start + self.waves * warp_pitch;
        let bytes = end + self.resident.map_or(layout.Terms.end, |x| x.lay_out_for_amd(it, &mut layout));
        Memory { layout, bytes, warp_pitch, staging_at: end, terms_at: end, resident_at: end }
    }

    fn registers(&self) -> u32 {
        let (engine, problem) = (&self.engine, &self.engine.mainloop.problem);
        let of_x = match self.resident {
            None => engine.x_passes(1) * (engine.x_pass_registers() * engine.stages + 3),
            Some(_) => 8,
        };
        // All of a resident x that a thread stages at once waits beside the first weights.
        let staging = self.resident.map_or(0, |it| 4 * it.tokens.max(4) + if it.fuses_prologue() { 64 } else { 32 });
        let first = 4 * engine.stages * engine.weight_loads();
        let routing = if matches!(problem.form(), Form::Pairs | Form::Summed) { 12 } else { 0 };
        (engine.registers() + of_x).max(staging + first.min(engine.registers())).max(64) + routing
    }

    fn room(&self) -> u32 {
        let Engine { mainloop: Mainloop { problem, strips, .. }, stages, .. } = self.engine;
        let is_least = strips as usize == problem.parts() && stages == DEPTHS[0];
        let registers = if self.may_spill && is_least { Gpu::MOST_THREAD_REGISTERS } else { self.registers() };
        self.engine.room(self.waves, registers, self.memory().bytes)
    }

    pub(crate) fn work(&self) -> Work {
        let (it, schedule) = (&self.engine.mainloop, self.schedule());
        let busy_turns =
            skinny_sum::items(&it.problem).map_or(1.0, |items| items * f64::from(self.chains) / f64::from(self.waves));
        let fused = |x: ResidentX| [x.gain.is_some(), x.quantizes.is_some(), x.gathers].map(u32::from).iter().sum();
        Work {
            engine: self.engine,
            schedule,
            blocks: schedule.blocks(&it.gpu, self.room()),
            waves: self.waves,
            turns: busy_turns.ceil(),
            busy_turns,
            x_waves: self.x_waves(),
            fused_steps: self.resident.map_or(0, fused),
        }
    }

    pub(crate) fn config(&self) -> Config {
        let Self { engine: Engine { mainloop, stages, .. }, waves, chains, split, .. } = *self;
        let sizes =
            [("strips", mainloop.strips), ("waves", waves), ("chains", chains), ("depth", stages), ("split", split)];
        let [of_plain, of_fused] = ResidentX::offered(&mainloop).map(|it| it.is_some());
        let resident = of_plain.then_some(("resident", self.resident.is_some().into()));
        Config(
            sizes
                .into_iter()
                .chain(mainloop.bytes.then_some(("bytes", 1)))
                .chain(resident)
                .chain(of_fused.then_some(("prologue", self.fuses_prologue().into())))
                .collect(),
        )
    }
}

impl Tiling for Skinny {
    fn launch(&self) -> Launch {
        let (it, schedule) = (&self.engine.mainloop, self.schedule());
        let tokens = if it.problem.form() == Form::Summed { MOST_UNSORTED_TOKENS as u32 } else { self.engine.tokens };
        let threads = self.waves * it.gpu.wave_lanes();
        let source =
            self.engine.source(["gemm/amd/skinny.h", "amd::skinny", "skinny"], self.waves).with(SkinnyConstants {
                kUsual: self.split == 1 && has_usual_epilogue(it, tokens * schedule.strips, threads),
                kResultTokens: tokens,
                kLone: it.problem.form() == Form::Pairs && it.problem.m == 1,
                kScalar: false,
                resident: ResidentX::constants(self.resident),
            });
        Launch {
            fuses_prologue: self.fuses_prologue(),
            ..split_k::launch(source, &it.problem, schedule, self.memory())
        }
    }
}
