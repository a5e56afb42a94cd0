"""The small kernels of a decode layer, in Triton, as an engine would launch them: none starts early.

Attention has 32 heads of 128 columns, 8 of them for keys and values, and a context of 512 tokens.
"""

import torch
import triton
import triton.language as tl

EPS = 1e-6
HEADS, KEY_HEADS, HEAD = 32, 8, 128
# The context is cut into parts, which blocks take side by side.
PARTS, PART_TOKENS = 16, 32


@triton.jit  # type: ignore[untyped-decorator]
def _normalize(x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.constexpr, k: tl.constexpr) -> None:
    columns = tl.arange(0, k)
    row, gains = tl.load(x + tl.program_id(0) * k + columns).to(tl.float32), tl.load(gain + columns)
    tl.store(out + tl.program_id(0) * k + columns, row * tl.rsqrt(tl.sum(row * row) / k + eps) * gains)


def rms_norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    _normalize[(len(x),)](x, gain, out, EPS, x.shape[1], num_warps=16)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _rotate(qkv: tl.tensor, out: tl.tensor, head: tl.constexpr) -> None:
    """A program turns one head. Every pair of its columns gets the same angle."""
    columns = tl.program_id(0) * head + tl.arange(0, head)
    partners = tl.load(qkv + (columns ^ (head // 2))) * tl.where(columns & (head // 2) > 0, 0.6, -0.6)
    tl.store(out + columns, tl.load(qkv + columns) * 0.8 + partners)


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    width: tl.constexpr,
    shared: tl.constexpr,
    tokens: tl.constexpr,
    head: tl.constexpr,
) -> None:
    """A program takes one part of the context, for the heads that share their keys. It sums values for each."""
    part, group, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (row * tl.num_programs(1) + group) * tl.num_programs(0) + part
    of_heads = tl.arange(0, shared)[:, None] * head + tl.arange(0, head)
    keys = cache + place * 2 * tokens * head + tl.arange(0, tokens)[:, None] * head + tl.arange(0, head)
    queries = tl.load(qkv + row * width + group * shared * head + of_heads)
    shares = tl.sigmoid(tl.dot(queries, tl.trans(tl.load(keys))) / head).to(queries.dtype)
    tl.store(parts + place * shared * head + of_heads, tl.dot(shares, tl.load(keys + tokens * head)))


@triton.jit  # type: ignore[untyped-decorator]
def _combine(parts: tl.tensor, out: tl.tensor, shared: tl.constexpr, count: tl.constexpr, head: tl.constexpr) -> None:
    own, columns = tl.program_id(0), tl.arange(0, head)
    places = ((own // shared * count + tl.arange(0, count)[:, None]) * shared + own % shared) * head + columns
    tl.store(out + own * head + columns, tl.sum(tl.load(parts + places).to(tl.float32), 0) / count)


def cache(m: int) -> torch.Tensor:
    return torch.randn(m, KEY_HEADS, PARTS, 2, PART_TOKENS, HEAD, device="cuda", dtype=torch.bfloat16)


def attention(qkv: torch.Tensor, keys_and_values: torch.Tensor) -> torch.Tensor:
    """It has the launches and the traffic of attention, but a sigmoid stands in for the softmax."""
    (m, width), shared = qkv.shape, HEADS // KEY_HEADS
    rotated, parts, out = torch.empty_like(qkv), qkv.new_empty(m, PARTS, HEADS, HEAD), qkv.new_empty(m, HEADS * HEAD)
    _rotate[(qkv.numel() // HEAD,)](qkv, rotated, HEAD, num_warps=1)
    _attend[(PARTS, KEY_HEADS, m)](rotated, keys_and_values, parts, width, shared, PART_TOKENS, HEAD)
    _combine[(m * HEADS,)](parts, out, shared, PARTS, HEAD)
    return out
