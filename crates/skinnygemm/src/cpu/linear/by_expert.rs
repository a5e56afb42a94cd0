//! Runs a call on a stack as one plain call for each expert that has rows. The pairs are sorted.

use std::cmp::Reverse;
use std::sync::OnceLock;

use crate::dtype::DType;
use crate::error::Result;
use crate::ops::{Call, CallWeight, Factor, Matrix, RoutedCall, SortedTile};
use crate::plan::{Launcher, Queue};
use crate::tensor::{Device, Stream};
use crate::threads::Pool;

/// How much longer than the mean a thread may have to work, where each takes whole experts.
const MOST_IMBALANCE: f64 = 1.1;
/// Reading an expert's weights takes about as long as multiplying them by this many tokens.
const READING_TOKENS: u32 = 2;

#[derive(Clone, Copy)]
pub(super) struct ByExpert<L>(pub L);

/// Whether threads that take the tiles in turn, largest first, end at about the same time.
fn is_balanced(tiles: &[SortedTile], threads: usize) -> bool {
    let mut loads = vec![0; threads];
    for tile in tiles {
        *loads.iter_mut().min().expect("there is a thread") += tile.rows + READING_TOKENS;
    }
    let (most, total) = (loads.iter().copied().fold(0, u32::max), loads.iter().sum::<u32>());
    f64::from(most) * threads as f64 <= MOST_IMBALANCE * f64::from(total)
}

impl<L: Launcher> ByExpert<L> {
    /// Runs the first of `tiles`. The second, if there is one, will probably follow.
    ///
    /// # Safety
    /// As for `launch`, and the tiles must be the call's.
    unsafe fn launch_expert(&self, call: &Call<'_>, routed: &RoutedCall, tiles: &[SortedTile]) -> Result<()> {
        let (tile, mut next_codes) = (tiles[0], None);
        let [expert, first, m] = [tile.expert, tile.first_row, tile.rows].map(|it| it as usize);
        let from_row = |matrix: &Matrix, row| Matrix { address: matrix.at(row, 0), ..matrix.clone() };
        let of_expert = |matrix: &Matrix, stride: isize| Matrix {
            address: matrix.address.wrapping_add_signed(expert as isize * stride),
            ..matrix.clone()
        };
        let own;
        let weight = match &call.weight {
            CallWeight::Dense { matrix, owned } => {
                CallWeight::Dense { matrix: of_expert(matrix, routed.class.weight_stride), owned: *owned }
            }
            CallWeight::Quantized(stack) => {
                own = stack.expert(expert)?;
                next_codes =
                    tiles.get(1).map(|next| stack.expert(next.expert as usize)).transpose()?.map(|it| it.address());
                CallWeight::Quantized(&own)
            }
        };
        let mut scales = call.scales.clone();
        for (factor, row) in [(&mut scales.x, first), (&mut scales.weight, expert)] {
            if let Some(Factor::Matrix(matrix)) = factor {
                matrix.address = matrix.at(row, 0);
            }
        }
        let weights = Matrix::row_major(routed.sorted.weights + 4 * first, DType::F32, m, 4);
        scales.router = routed.routing.weights.is_some().then_some(Factor::Matrix(weights));
        let (x, out) = (from_row(&call.x, first), from_row(&call.out, first));
        let bias = call.bias.as_ref().map(|bias| of_expert(bias, routed.bias_stride));
        let plain =
            Call { m, x, weight, bias, scales, residual: None, out, routed: None, fused: None, next_codes, ..*call };
        // SAFETY: these are rows of the call, and one of its experts.
        unsafe { self.0.launch(&plain, &Queue { stream: &Stream::default_on(Device::Cpu), allocator: None }) }
    }
}

impl<L: Launcher + Sync> Launcher for ByExpert<L> {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, those of the table included. Experts write different rows.
        unsafe {
            let Some(routed) = &call.routed else { return self.0.launch(call, queue) };
            let (table, pool) = (routed.sorted.tiles as *const SortedTile, Pool::get()?);
            let mut tiles = std::slice::from_raw_parts(table.add(1), (*table).rows as usize).to_vec();
            tiles.sort_by_key(|tile| Reverse(tile.rows));
            // A thread that has an expert to itself never waits for the others. The bits are the same either way.
            if is_balanced(&tiles, pool.threads()) {
                // Each thread starts on consecutive tasks, so those are every so many of the tiles.
                let threads = pool.threads();
                let dealt =
                    Vec::from_iter((0..threads).flat_map(|first| tiles.iter().skip(first).step_by(threads).copied()));
                let error = OnceLock::new();
                pool.run_nested(dealt.len(), &|i| {
                    _ = self.launch_expert(call, routed, &dealt[i..]).map_err(|it| error.set(it))
                });
                return error.into_inner().map_or(Ok(()), Err);
            }
            (0..tiles.len()).try_for_each(|i| self.launch_expert(call, routed, &tiles[i..]))
        }
    }
}
