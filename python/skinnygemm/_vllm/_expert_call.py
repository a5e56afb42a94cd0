"""One call of an expert layer, on the tensors that vLLM's layer holds at that moment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, apply_moe_activation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

from skinnygemm import _core

# vLLM's names for those activations that the kernels have and that take no parameter.
_PLAIN = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}

# Adds to the results of the first or the second projection, given its input.
Addend = Callable[[int, torch.Tensor, torch.Tensor], None]


def _fused_activation(name: str, settings: Any) -> str | _core.Swiglu | None:
    """As vLLM's ``apply_moe_activation`` has it. ``None`` if the kernels lack it."""
    if name == "silu":
        return "swiglu" if settings.clamp_limit is None else _core.Swiglu(limit=settings.clamp_limit)
    if name == "swigluoai":
        return _core.Swiglu(1.702, 1, 7, interleaved=True)
    if name == "swigluoai_uninterleave":
        return _core.Swiglu(settings.alpha, settings.beta, settings.clamp_limit)
    return _PLAIN.get(name)


class Span(NamedTuple):
    """A packed stack within a parameter's bytes."""

    start: int
    packing: _core.Packing

    def over(self, buffer: torch.Tensor) -> _core.Weight:
        size = self.packing.buffer_bytes
        return self.packing.over(buffer if len(buffer) == size else buffer[self.start : self.start + size])


@dataclass
class Group:
    """Experts that have the same formats. Most layers have one group, and a dense one has no spans."""

    # Their rows of the biases.
    rows: slice
    # For each of the router's ids, the expert's place in the group, or -1. None if that is the id.
    expert_map: torch.Tensor | None
    spans: tuple[Span, Span] | None = None


class ExpertCall:
    """``layer`` is a ``RoutedExperts``."""

    def __init__(self, layer: Any, groups: list[Group], batch_invariant: bool) -> None:
        self.groups, self.batch_invariant = groups, batch_invariant
        self.weights_on_input, self.kind = layer.apply_router_weight_on_input, layer.activation
        self.settings = ApplyMoEActivationConfig.from_configs(layer.moe_config, FusedMoEQuantConfig.make())
        self.activation = _fused_activation(self.kind.value, self.settings)

    def _operands(self, projection: int, stack: torch.Tensor, bias: Any) -> Iterator[tuple[Any, Any, Any]]:
        for group in self.groups:
            weight = stack if group.spans is None else group.spans[projection].over(stack)
            yield weight, bias if bias is None or len(self.groups) == 1 else bias[group.rows], group.expert_map

    def run(self, x: Any, ids: Any, weights: Any, gate_up: Any, down: Any, gate_up_bias: Any, down_bias: Any) -> Any:
        if self.activation is None:
            if self.weights_on_input:
                x, weights = (x[:, None] * weights[..., None]).to(x.dtype), torch.ones_like(weights)
            return self.run_apart(x, ids, weights, (gate_up, down), (gate_up_bias, down_bias))
        y, pairs = None, zip(self._operands(0, gate_up, gate_up_bias), self._operands(1, down, down_bias), strict=True)
        for i, ((first, first_bias, expert_map), (second, second_bias, _)) in enumerate(pairs, 1):
            y = _core.experts(
                x,
                first,
                second,
                ids,
                weights,
                activation=self.activation,
                gate_up_bias=first_bias,
                down_bias=second_bias,
                expert_map=expert_map,
                weights_on_input=self.weights_on_input,
                residual=y,
                out_dtype=None if i == len(self.groups) else torch.float32,
                batch_invariant=self.batch_invariant,
            )
        return y

    def run_apart(self, x: Any, ids: Any, weights: Any, stacks: Any, biases: Any, addend: Addend | None = None) -> Any:
        """With vLLM's own activation between the projections. ``weights`` multiply the results."""

        def project(projection: int, x: torch.Tensor) -> torch.Tensor:
            y, *others = [
                _core.grouped_linear(x, stack, ids, bias, expert_map=expert_map, batch_invariant=self.batch_invariant)
                for stack, bias, expert_map in self._operands(projection, stacks[projection], biases[projection])
            ]
            # Only one group has each expert, and the others give zeros.
            for other in others:
                y += other
            if addend is not None:
                addend(projection, x, y)
            return y

        first = project(0, x)
        hidden = first.new_empty((*ids.shape, first.shape[-1] // (2 if self.kind.is_gated else 1)))
        apply_moe_activation(self.kind, hidden.flatten(0, 1), first.flatten(0, 1), activation_config=self.settings)
        del first
        second = project(1, hidden)
        return _core.reduce_sum(second.mul_(weights[..., None]), 1, out_dtype=second.dtype)
