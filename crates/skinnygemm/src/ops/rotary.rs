//! What lies between an attention's projections and its products: norms of the heads, the rotary embedding, and the
//! write to the KV cache.

use super::Operation;
use super::common::{check_apart, check_dense, check_type};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::{View, ViewMut};

/// The most elements of a head, which a warp keeps in its registers.
pub const MOST_HEAD_SIZE: usize = 512;
/// The most heads of a token, which are along the second axis of a grid.
const MOST_HEADS: usize = 1 << 16;

/// The operands of [`rotary`](crate::internal::decoder::rotary). All are contiguous.
///
/// Elements `i` and `i + angles` of a head turn together, and those from `2 · angles` on stay as they are.
pub struct Rotary<'a> {
    /// `[tokens, (query heads + 2 · KV heads) · size]`: the queries, keys and values. The keys turn in place.
    pub qkv: ViewMut<'a>,
    /// `[tokens, query heads · size]`, for the turned queries.
    pub queries: ViewMut<'a>,
    /// `[2, batch, KV heads, capacity, size]`, for the keys and the values. Each sequence is a ring: a token goes to
    /// its position modulo the capacity.
    pub cache: ViewMut<'a>,
    /// `[positions, 2, angles]` in f32: the cosines and sines.
    pub table: View<'a>,
    /// `[tokens]` in i32. One outside the table gives NaN.
    pub positions: View<'a>,
    /// `[tokens]` in i32: the sequence of each. A token whose number is outside the batch is not cached.
    pub sequences: View<'a>,
    /// The gains `[size]` of an RMS norm of each query head and each key head, and its eps.
    pub norms: Option<([View<'a>; 2], f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RotaryProblem {
    pub x: DType,
    pub gain: Option<DType>,
    pub size: usize,
    pub angles: usize,
}

/// The addresses and sizes of [`Rotary`].
pub(crate) struct RotaryCall {
    pub problem: RotaryProblem,
    pub tokens: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub batch: usize,
    pub capacity: usize,
    pub table_rows: usize,
    pub qkv: usize,
    pub queries: usize,
    /// The keys and the values.
    pub cache: [usize; 2],
    pub table: usize,
    pub positions: usize,
    pub sequences: usize,
    pub gains: [usize; 2],
    pub eps: f32,
}

impl Rotary<'_> {
    pub(crate) fn check(&self) -> Result<RotaryCall> {
        let Self { table, positions, sequences, .. } = self;
        let (qkv, queries, cache) = (&self.qkv.0, &self.queries.0, &self.cache.0);
        let (&[tokens, columns], &[2, batch, kv_heads, capacity, size], &[table_rows, 2, angles]) =
            (&queries.shape[..], &cache.shape[..], &table.shape[..])
        else {
            let shapes = [queries, cache, table].map(View::shape);
            return Err(error!(InvalidArgument, "queries, cache and table cannot have the shapes {shapes:?}"));
        };
        ensure!(
            size.is_multiple_of(2) && size <= MOST_HEAD_SIZE && (1..=size / 2).contains(&angles),
            InvalidArgument,
            "a head has {size} elements and {angles} angles; it needs two for each, and an even number up to {MOST_HEAD_SIZE}"
        );
        ensure!(!cache.is_empty() && !table.is_empty(), InvalidArgument, "the cache or the table is empty");
        let (x, device, query_heads) = (qkv.dtype, qkv.device, columns / size);
        let heads = query_heads + 2 * kv_heads;
        ensure!(heads <= MOST_HEADS, InvalidArgument, "a token has {heads} heads, and the limit is {MOST_HEADS}");
        check_type("qkv", x, DType::COMPUTE)?;
        check_dense("qkv", qkv, x, &[tokens, heads * size], device)?;
        check_dense("queries", queries, x, &[tokens, query_heads * size], device)?;
        check_dense("cache", cache, x, &cache.shape, device)?;
        check_dense("table", table, DType::F32, &table.shape, device)?;
        check_dense("positions", positions, DType::I32, &[tokens], device)?;
        check_dense("sequences", sequences, DType::I32, &[tokens], device)?;
        let gains = self.norms.as_ref().map(|(gains, _)| gains);
        let gain = gains.map(|gains| gains[0].dtype);
        for (view, dtype) in gains.into_iter().flatten().zip(gain.into_iter().cycle()) {
            check_type("a gain", dtype, DType::COMPUTE)?;
            check_dense("a gain", view, dtype, &[size], device)?;
        }
        let inputs = [table, positions, sequences].into_iter().chain(gains.into_iter().flatten());
        check_apart(&[qkv, queries, cache], inputs)?;
        Ok(RotaryCall {
            problem: RotaryProblem { x, gain, size, angles },
            tokens,
            query_heads,
            kv_heads,
            batch,
            capacity,
            table_rows,
            qkv: qkv.address,
            queries: queries.address,
            cache: [0, 1].map(|half| cache.at(half).address),
            table: table.address,
            positions: positions.address,
            sequences: sequences.address,
            gains: gains.map_or([0; 2], |gains| gains.each_ref().map(|it| it.address)),
            eps: self.norms.as_ref().map_or(0.0, |&(_, eps)| eps),
        })
    }
}

impl RotaryCall {
    pub(crate) fn heads(&self) -> usize {
        self.query_heads + 2 * self.kv_heads
    }
}

impl Operation for RotaryProblem {
    type Call<'a> = RotaryCall;

    fn is_empty(&self) -> bool {
        false
    }

    fn uses(&self, _: DType) -> bool {
        false
    }

    fn title(&self) -> String {
        format!("rotary {} head={}", self.x, self.size)
    }

    fn extent(call: &RotaryCall) -> String {
        format!(" M={}", call.tokens)
    }
}
