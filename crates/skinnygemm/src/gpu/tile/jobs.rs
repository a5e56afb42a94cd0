//! How both kinds of tile kernel cut a problem into jobs, and deal those out to blocks.

use bytemuck::Zeroable;

use crate::driver::Grid;
use crate::gpu::args::TileArgs;
use crate::gpu::rates;
use crate::gpu::rings::Ring;

/// A job is a tile of rows by a tile of tokens.
pub(super) struct Jobs<'a> {
    pub ring: &'a Ring,
    /// Those of a job.
    pub strips: u32,
    pub tokens: u32,
    /// The blocks of a cluster, which split K, and the blocks that a multiprocessor has room for.
    pub split: u32,
    pub share: u32,
}

impl Jobs<'_> {
    fn tiles(&self) -> [usize; 2] {
        [self.ring.all_strips().div_ceil(self.strips as usize), self.ring.problem.m.div_ceil(self.tokens as usize)]
    }

    pub(super) fn count(&self) -> usize {
        self.tiles().into_iter().product()
    }

    fn clusters(&self) -> usize {
        let (gpu, count) = (&self.ring.gpu, self.count());
        let at_once = (gpu.multiprocessors * self.share) as usize;
        if self.split > 1 || !gpu.has_cp_async() { count } else { count.min(at_once) }
    }

    /// A block with one job is done with its rings when it finishes.
    pub(super) fn are_one_each(&self) -> bool {
        self.clusters() == self.count()
    }

    /// Leaves out rows that stay idle, and a split of K where the jobs alone fill the card, unless that `is_bound`.
    pub(super) fn are_useful(&self, is_bound: bool) -> bool {
        let (ring, blocks) = (self.ring, self.count() * self.split as usize);
        let may_split = ring.gpu.has_clusters()
            && self.split * 2 <= ring.steps()
            && blocks as f64 <= rates::reach(&ring.gpu, self.split) * f64::from(self.share);
        (self.strips == 4 || (self.strips as usize) < ring.all_strips() + 4)
            && (self.split == 1 || is_bound || may_split)
            && blocks <= i32::MAX as usize
    }

    pub(super) fn grid(&self, shared_bytes: u32) -> Grid {
        let bytes = self.ring.crowding_out(shared_bytes, self.share);
        Grid { cluster: self.split, ..Grid::new([self.clusters() * self.split as usize, 1], bytes) }
    }

    /// Without any address.
    pub(super) fn args(&self) -> TileArgs {
        let [row_tiles, token_tiles] = self.tiles().map(|count| count as u32);
        TileArgs { steps: self.ring.steps(), split: self.split, row_tiles, token_tiles, ..Zeroable::zeroed() }
    }
}
