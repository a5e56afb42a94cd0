"""The two steps of an expert layer that Humming leaves to its caller, in Triton."""

import torch
import triton
import triton.language as tl

STEP = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _place(
    ids: tl.tensor,
    count: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    block: tl.constexpr,
    bins: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Each program counts the pairs of every expert, and then writes the blocks of one."""
    expert, lanes = tl.program_id(0), tl.arange(0, step)
    loads = tl.zeros([bins], tl.int32)
    for start in range(0, count, step):
        inside = start + lanes < count
        loads += tl.histogram(tl.load(ids + start + lanes, inside, 0), bins, mask=inside)
    padded = tl.cdiv(loads, block) * block
    at = tl.sum(padded * (tl.arange(0, bins) < expert))
    end = tl.sum(padded * (tl.arange(0, bins) <= expert))
    tl.store(length, end, expert == tl.num_programs(0) - 1)
    for first in range(at // block, end // block):
        tl.store(experts + first, expert)
    for start in range(0, count * (end > at), step):
        is_own = tl.load(ids + start + lanes, start + lanes < count, -1) == expert
        ranks = tl.cumsum(is_own.to(tl.int32))
        tl.store(pairs + at + ranks - 1, start + lanes, is_own)
        at += tl.max(ranks)
    tl.store(pairs + at + lanes, count, at + lanes < end)


def sort_by_expert(ids: torch.Tensor, experts: int, block: int) -> list[torch.Tensor]:
    """The pairs of a token and an expert, in blocks of one expert; each block's expert; and the length in use.

    A block is filled up with the number of pairs.
    """
    count = ids.numel()
    blocks = min(count, experts + count // block)
    results = [ids.new_empty(size) for size in (blocks * block, blocks, 1)]
    step = triton.next_power_of_2(max(block, min(count, STEP), 32))
    _place[(experts,)](ids, count, *results, block, triton.next_power_of_2(max(experts, 32)), step)
    return results


@triton.jit  # type: ignore[untyped-decorator]
def _add_up(
    terms: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, top_k: tl.constexpr, step: tl.constexpr
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * step + tl.arange(0, step)
    total = tl.zeros([step], tl.float32)
    for choice in tl.static_range(top_k):
        pair = token * top_k + choice
        total += tl.load(weights + pair) * tl.load(terms + pair * width + columns, columns < width)
    tl.store(out + token * width + columns, total, columns < width)


def weighted_sum(terms: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), width = weights.shape, terms.shape[1]
    out = terms.new_empty(tokens, width)
    _add_up[(tokens, triton.cdiv(width, STEP))](terms, weights, out, width, top_k, STEP)
    return out
