"""A decoder as plain data, and its forward pass with everything fused that the kernels can fuse.

The tokens of all sequences are the rows of one matrix, without padding. A dense layer is five calls and attention:

    norm + q, k, v  ->  rotary + cache  ->  attention  ->  o + residual  ->  norm + gate, up  ->  down + residual
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skinnygemm import _core
from skinnygemm.torch._operator import CURVES_OF_GATES

Gains = Sequence[Tensor]


class Norm(NamedTuple):
    """``gain`` is a place among the decoder's gains."""

    gain: int
    eps: float


class Matrix(NamedTuple):
    """One weight as the kernels take it. ``memory`` is what a packed one lies in."""

    weight: _core.Weight | Tensor
    bias: Tensor | None
    quantize_x: str | None
    batch_invariant: bool
    memory: Any

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return _core.linear(
            x, self.weight, self.bias, quantize_x=self.quantize_x, batch_invariant=self.batch_invariant, **options
        )


def _project(parts: tuple[Matrix, ...], x: Tensor, norm: Norm, gains: Gains, gate: str | None = None) -> Tensor:
    """Layers with the same input are one matrix, unless their weights could not be joined."""
    gain, eps = gains[norm.gain], norm.eps
    if len(parts) == 1:
        return parts[0](x, rms_norm=gain, eps=eps, activation=gate)
    if gate is None:
        return torch.cat([part(x, rms_norm=gain, eps=eps) for part in parts], 1)
    gates = parts[0](x, rms_norm=gain, eps=eps, activation=CURVES_OF_GATES[gate], out_dtype=torch.float32)
    return gates.mul_(parts[1](x, rms_norm=gain, eps=eps, out_dtype=torch.float32)).to(x.dtype)


def _add(residual: Tensor, matrix: Matrix, x: Tensor, norm_after: Norm | None, gains: Gains) -> Tensor:
    if norm_after is None:
        return matrix(x, residual=residual)
    return _core.rms_norm(matrix(x), gains[norm_after.gain], norm_after.eps, residual)


class Rope(NamedTuple):
    """A table of angles. ``arguments`` ask the model's rotary module for it."""

    arguments: tuple[str, ...]
    angles: int


class Attention(NamedTuple):
    norm: Norm
    qkv: tuple[Matrix, ...]
    head_norms: tuple[Norm, Norm] | None
    rope: Rope
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    # How many tokens a query sees, its own included. None for all.
    window: int | None
    # A logit for each head, which takes its share of the softmax and has no value.
    sinks: Tensor | None
    out: Matrix
    norm_after: Norm | None

    def rotate(self, qkv: Tensor, cache: Tensor, table: Tensor, places: tuple[Tensor, Tensor], gains: Gains) -> Tensor:
        """Gives the queries. ``places`` are each token's position and sequence."""
        both = self.head_norms
        norms = None if both is None else (gains[both[0].gain], gains[both[1].gain], both[0].eps)
        return _core.rotary(qkv, cache, table, *places, norms)

    def calls(self, x: Tensor, gains: Gains) -> Iterator[Callable[[], Any]]:
        yield partial(_project, self.qkv, x, self.norm, gains)
        yield partial(_add, x, self.out, x.new_zeros(len(x), self.query_heads * self.head_size), self.norm_after, gains)
        qkv = x.new_zeros(1, (self.query_heads + 2 * self.kv_heads) * self.head_size)
        cache, place = x.new_zeros(2, 1, self.kv_heads, 1, self.head_size), x.new_zeros(1, dtype=torch.int32)
        table = x.new_zeros(1, 2, self.rope.angles, dtype=torch.float32)
        yield partial(self.rotate, qkv, cache, table, (place, place), gains)


class Mlp(NamedTuple):
    norm: Norm
    gate_up: tuple[Matrix, ...]
    gate: str
    down: Matrix
    norm_after: Norm | None

    def add_to(self, x: Tensor, gains: Gains) -> Tensor:
        return _add(x, self.down, _project(self.gate_up, x, self.norm, gains, self.gate), self.norm_after, gains)

    def calls(self, x: Tensor, gains: Gains) -> Iterator[Callable[[], Any]]:
        yield partial(_project, self.gate_up, x, self.norm, gains, self.gate)
        yield partial(_add, x, self.down, x.new_zeros(len(x), self.down.weight.shape[1]), self.norm_after, gains)


class Mixture(NamedTuple):
    norm: Norm
    router: Matrix
    top_k: int
    renormalizes: bool
    gate_up: Matrix
    activation: str
    down: Matrix

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _core.top_k(self.router(x), self.top_k, self.renormalizes)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        gate_up, down = self.gate_up, self.down
        return _core.experts(
            x,
            gate_up.weight,
            down.weight,
            ids,
            weights,
            activation=self.activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            residual=residual,
            quantize_x=down.quantize_x,
            batch_invariant=down.batch_invariant,
        )

    def add_to(self, x: Tensor, gains: Gains) -> Tensor:
        normed = _core.rms_norm(x, gains[self.norm.gain], self.norm.eps, None)
        return self._experts(normed, *self._route(normed), x)

    def calls(self, x: Tensor, gains: Gains) -> Iterator[Callable[[], Any]]:
        yield partial(_core.rms_norm, x, gains[self.norm.gain], self.norm.eps, None)
        yield partial(self._route, x)
        no_ids = x.new_full((len(x), self.top_k), -1, dtype=torch.int32)
        yield partial(self._experts, x, no_ids, no_ids.float(), x)


# Takes the number of a layer, its q, k and v side by side, and the gains. Gives what attention makes of them.
Attend = Callable[[int, Tensor, Gains], Tensor]


class Decoder(NamedTuple):
    """It refers to the model's own memory, and has no copy of any of it."""

    embedding: Tensor
    embedding_scale: Tensor | None
    rotary: torch.nn.Module
    attentions: tuple[Attention, ...]
    mlps: tuple[Mlp | Mixture, ...]
    norm: Norm
    head: Matrix
    logit_cap: float | None
    stored_gains: tuple[Tensor, ...]
    # Gemma stores each gain less one.
    gain_offset: float

    def gains(self) -> Gains:
        stored = self.stored_gains
        if not self.gain_offset:
            return stored
        return torch.cat(stored).float().add_(self.gain_offset).split_with_sizes([it.shape[0] for it in stored])

    def logits(self, tokens: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        """For each of ``tokens``, or for the rows that ``wanted`` lists."""
        x, gains = torch.embedding(self.embedding, tokens), self.gains()
        if self.embedding_scale is not None:
            x *= self.embedding_scale.to(x.dtype)
        for i, (attention, mlp) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            attended = attend(i, _project(attention.qkv, x, attention.norm, gains), gains)
            if wanted is not None and i == len(self.mlps) - 1:
                x, attended = x[wanted], attended[wanted]
            x = mlp.add_to(_add(x, attention.out, attended, attention.norm_after, gains), gains)
        logits = _project((self.head,), x, self.norm, gains)
        return logits if self.logit_cap is None else logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)

    def calls(self, tokens: int, with_head: bool) -> Iterator[Callable[[], Any]]:
        """One of each kind of call in a pass over this many tokens, on zeros. None depends on another."""
        x, gains = self.embedding.new_zeros(tokens, self.embedding.shape[1]), self.gains()
        for block in [self.attentions[0], *{type(it): it for it in self.mlps}.values()]:
            yield from block.calls(x, gains)
        if with_head:
            yield partial(_project, (self.head,), x, self.norm, gains)


def fingerprint(it: Any) -> Any:
    """All that a captured graph depends on: addresses, layouts and numbers, but no values. It keeps nothing alive."""
    if isinstance(it, tuple):
        return tuple([fingerprint(part) for part in it])
    if type(it) is Tensor:
        return it.data_ptr(), it.dtype, it.shape, it.stride()
    # A packed weight has its memory beside it, and the rotary module runs outside the graph.
    return None if isinstance(it, _core.Weight | torch.nn.Module) else it
