"""PyTorch's attention over our KV cache. The query heads that share a KV head read the same memory.

A GPU with 16-bit values gets the FlashAttention kernel for sequences of varying length. It reads each length from the
device, so one graph serves every step. All else goes through ``scaled_dot_product_attention``.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from skinnygemm.torch._generate._decoder import Attention

# From this capacity on it pays to split the keys of a KV head that only one query head reads.
_LONG_CACHE = 1024


def has_flash(like: Tensor, head_size: int) -> bool:
    """ROCm's kernel of the same name takes no lengths from the device."""
    backend = torch.backends.cuda
    is_built = like.is_cuda and torch.version.hip is None and backend.is_flash_attention_available()
    return is_built and backend.flash_sdp_enabled() and like.itemsize == 2 and head_size % 8 == 0 and head_size <= 256


def _flash(q: Tensor, k: Tensor, v: Tensor, starts: Any, longest: Any, is_causal: bool, **options: Any) -> Any:
    """Operands are ``[tokens, heads, size]``. Gives the result, and the log of each softmax's sum in that order.

    ``starts`` and ``longest`` describe the sequences of the queries, and then those of the keys.
    """
    operator = torch.ops.aten._flash_attention_forward.default
    out, log_sums = operator(q, k, v, *starts, *longest, 0.0, is_causal, False, **options)[:2]
    return out, log_sums.T


def _drain(out: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Takes the sinks' share from ``out``, which is ``[tokens, heads · size]``."""
    kept = (log_sums.reshape(len(out), len(sinks)) - sinks).sigmoid_()
    return out.view(*kept.shape, -1).mul_(kept[..., None]).flatten(1)


def _masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None) -> Tensor:
    """``sinks`` broadcast to a column beside the scores."""
    if sinks is None:
        return scaled_dot_product_attention(q, k, v, visible, scale=scale)
    scores = (q @ k.mT).float() * scale
    scores = scores if visible is None else scores.masked_fill_(~visible, -torch.inf)
    shares = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return shares[..., :-1].to(v.dtype) @ v


class OverPrompts:
    """Causal attention within each of some sequences, which lie one after the other."""

    def __init__(self, lengths: list[int], like: Tensor, uses_flash: bool) -> None:
        self.lengths, self.uses_flash = lengths, uses_flash
        self.starts = like.new_tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)

    def __call__(self, layer: Attention, queries: Tensor, qkv: Tensor) -> Tensor:
        q = queries.unflatten(1, (-1, layer.head_size))
        k, v = qkv.unflatten(1, (-1, layer.head_size))[:, layer.query_heads :].chunk(2, 1)
        if not self.uses_flash:
            parts = zip(*(it.split(self.lengths) for it in (q, k, v)), strict=True)
            return torch.cat([self._one(layer, *part) for part in parts])
        longest = max(self.lengths)
        window = {} if (layer.window or longest) >= longest else {"window_size_left": (layer.window or 0) - 1}
        out, log_sums = _flash(q, k, v, [self.starts] * 2, [longest] * 2, True, scale=layer.scale, **window)
        return out.flatten(1) if layer.sinks is None else _drain(out.flatten(1), log_sums, layer.sinks)

    @staticmethod
    def _one(layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The KV heads are the batch."""
        length, q = len(q), q.unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3)
        k, v = (it.transpose(0, 1)[:, None].expand(q.shape) for it in (k, v))
        window = min(layer.window or length, length)
        if layer.sinks is None and window == length:
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale)
        else:
            visible = q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
            sinks = None if layer.sinks is None else layer.sinks.view(layer.kv_heads, -1, 1, 1)
            out = _masked(q, k, v, visible, layer.scale, sinks)
        return out.permute(2, 0, 1, 3).reshape(length, -1)


class FlashOverCache:
    """One query for each sequence, over layers of the cache that have this shape. ``lengths`` are on the device.

    Each KV head of each sequence counts as a sequence, which spares PyTorch three copies. It splits the keys over the
    card, by the size of the batch, where a sequence has one token and several query heads. So for a batch-invariant
    result those heads are given as tokens.
    """

    def __init__(self, lengths: Tensor, shape: torch.Size, group: int, is_invariant: bool) -> None:
        _, batch, kv_heads, self.capacity, _ = shape
        self.doubles = group == 1 and self.capacity >= _LONG_CACHE and not is_invariant
        self.tokens, self.heads = (group, 1) if is_invariant else (1, group)
        self.used = lengths[:, None].expand(batch, kv_heads).clamp(max=self.capacity).flatten().contiguous()
        self.starts = [
            torch.arange(0, step * batch * kv_heads + 1, step, dtype=torch.int32, device=lengths.device)
            for step in (self.tokens, self.capacity)
        ]

    def __call__(self, layer: Attention, queries: Tensor, cache: Tensor) -> Tensor:
        q, (k, v) = queries.view(-1, self.heads, layer.head_size), cache.view(2, -1, 1, layer.head_size)
        q = q.repeat(1, 2, 1) if self.doubles else q
        longest = self.tokens, self.capacity
        out, log_sums = _flash(q, k, v, self.starts, longest, False, scale=layer.scale, seqused_k=self.used)
        out, log_sums = (out[:, 0].contiguous(), log_sums[:, 0]) if self.doubles else (out, log_sums)
        out = out.reshape(queries.shape)
        return out if layer.sinks is None else _drain(out, log_sums, layer.sinks)


class MaskedOverCache:
    """The same with a mask. Where the host knows the lengths, as ``known``, it reads no further than it must."""

    def __init__(self, lengths: Tensor, shape: torch.Size, known: list[int] | None, is_invariant: bool) -> None:
        capacity = shape[3]
        spans = [capacity] if known is None else [min(it, capacity) for it in known]
        is_even = known is not None and min(spans) == max(spans)
        # The CPU's sums depend on how many keys are masked.
        self.spans = spans if is_invariant and not is_even else [max(spans)]
        self.visible = None
        if not is_even and len(self.spans) == 1:
            self.visible = torch.arange(max(spans), device=lengths.device) < lengths[:, None, None, None]

    def __call__(self, layer: Attention, queries: Tensor, cache: Tensor) -> Tensor:
        q = queries.view(len(queries), layer.kv_heads, -1, layer.head_size)
        sinks = None if layer.sinks is None else layer.sinks.view(layer.kv_heads, -1, 1)
        if len(self.spans) == 1:
            k, v = cache.narrow(3, 0, self.spans[0]).unbind()
            return _masked(q, k, v, self.visible, layer.scale, sinks).reshape(queries.shape)
        keys, values = cache
        parts = [
            _masked(q[i : i + 1], keys[i : i + 1, :, :span], values[i : i + 1, :, :span], None, layer.scale, sinks)
            for i, span in enumerate(self.spans)
        ]
        return torch.cat(parts).reshape(queries.shape)
