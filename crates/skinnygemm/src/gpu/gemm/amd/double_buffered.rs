//! The legal configurations of AMD's kernel for many tokens, and the sizes that follow from each.

use super::engine::Engine;
use super::{Work, split_k};
use crate::gpu::gemm::config::TileConstants;
use crate::gpu::gemm::launcher::{Launch, Tiling};
use crate::gpu::gemm::mainloop::Mainloop;
use crate::gpu::gemm::scheduler::{Raster, Schedule, all_strips};
use crate::gpu::gemm::shared_layout::{self, Memory, SharedLayout};
use crate::jit::Region;
use crate::plan::Config;

const TOKENS: [u32; 4] = [16, 32, 64, 128];
const WAVES: [u32; 2] = [4, 8];
const STRIPS: [u32; 3] = [1, 2, 4];
/// The f32 sums that a block passes through LDS at a time.
const CHUNK_SUMS: u32 = 32 * 256;

#[derive(Clone, Copy)]
pub(crate) struct DoubleBuffered {
    pub engine: Engine,
    waves: u32,
    /// The chains of a batch-invariant call, which each wave takes in turn.
    chains: u32,
    /// The blocks that split K.
    split: u32,
}

impl DoubleBuffered {
    pub(crate) fn all(mainloop: Mainloop, chains: Option<u32>) -> Vec<Self> {
        let (problem, mut all) = (&mainloop.problem, Vec::new());
        let whole = TOKENS.into_iter().find(|&tokens| tokens as usize >= problem.busy_tokens()).unwrap_or(u32::MAX);
        for tokens in TOKENS.into_iter().filter(|&tokens| tokens <= whole) {
            for (waves, strips) in WAVES.into_iter().flat_map(|waves| STRIPS.map(|strips| (waves, strips))) {
                let engine = Engine::new(mainloop, 1, [strips, tokens, 2]);
                let splits = split_k::SPLITS.map(|split| Self { engine, waves, chains: chains.unwrap_or(1), split });
                all.extend(splits.into_iter().filter(|it| it.is_useful() && it.room() > 0));
            }
        }
        all
    }

    fn is_useful(&self) -> bool {
        let (it, schedule) = (&self.engine.mainloop, self.schedule());
        (schedule.strips == WAVES[0] || (schedule.strips as usize) < 2 * all_strips(&it.problem))
            && (self.split == 1 || split_k::is_useful(it, &schedule))
            && schedule.block_tiles() <= i32::MAX as usize
    }

    fn schedule(&self) -> Schedule {
        let it = &self.engine.mainloop;
        let whole = Schedule::new(&it.problem, self.waves * it.strips, self.engine.tokens, Raster::Bands);
        Schedule { steps: it.steps(), split: self.split, chains: self.chains, ..whole }
    }

    fn chunk_tokens(&self) -> u32 {
        (CHUNK_SUMS / (self.schedule().strips * 16)).min(self.engine.tokens)
    }

    /// The two buffers of x, and then each wave's step of a dense weight. At the end the sums take their place.
    fn memory(&self) -> Memory {
        let [x, x_scales] = self.engine.x_buffers(0, 2);
        let slots = Region::new(x.end, [1, self.waves], self.engine.slot_bytes());
        let sums = shared_layout::sums(self.chunk_tokens(), self.schedule().strips);
        let layout = SharedLayout { X: x, XScales: x_scales, Slots: slots, Sums: sums, ..Default::default() };
        Memory { layout, bytes: slots.end.max(sums.end), ..Memory::default() }
    }

    fn registers(&self) -> u32 {
        let engine = &self.engine;
        let sums = engine.row_sets() * engine.fragments() * engine.results();
        let of_x = engine.x_passes(self.waves) * (engine.x_pass_registers() + 3);
        let of_loop = engine.registers() + of_x + if self.chains > 1 { sums } else { 0 };
        (of_loop + if engine.stages_weight() { 12 } else { 28 }).max(sums + 96)
    }

    fn room(&self) -> u32 {
        self.engine.room(self.waves, self.registers(), self.memory().bytes)
    }

    pub(crate) fn work(&self) -> Work {
        let (schedule, turns) = (self.schedule(), self.chains.into());
        let blocks = schedule.blocks(&self.engine.mainloop.gpu, self.room());
        let (engine, waves) = (self.engine, self.waves);
        Work { engine, schedule, blocks, waves, turns, busy_turns: turns, x_waves: Some(waves), fused_steps: 0 }
    }

    pub(crate) fn config(&self) -> Config {
        let Self { engine: Engine { tokens, mainloop, .. }, waves, split, .. } = *self;
        Config([("tokens", tokens), ("waves", waves), ("strips", mainloop.strips), ("split", split)][..].into())
    }
}

impl Tiling for DoubleBuffered {
    fn launch(&self) -> Launch {
        let names = ["gemm/amd/double_buffered.h", "amd::double_buffered", "double_buffered"];
        let source = self.engine.source(names, self.waves).with(TileConstants::plain(self.chunk_tokens()));
        split_k::launch(source, &self.engine.mainloop.problem, self.schedule(), self.memory())
    }
}
