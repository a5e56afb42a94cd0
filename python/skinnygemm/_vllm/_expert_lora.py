"""LoRA on experts. vLLM wraps only a method that has a *modular kernel*, and gives that the adapters' tensors."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from skinnygemm import _core


def _supports(*_: Any) -> bool:
    return True


class SkinnygemmExperts(LoRAExpertsMixin, FusedMoEExpertsModular):
    """Each pair of an adapter and an expert is one matrix of a stack, so an adapter is two grouped products."""

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_supports)
    _supports_activation = _supports_parallel_config = staticmethod(_supports)

    def __init__(self, moe_config: Any, quant_config: Any, layer: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.layer, self.method = layer, layer.quant_method

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def moe_problem_size(self, a1: Any, w1: Any, w2: Any, topk_ids: Any) -> tuple[int, ...]:
        """vLLM would take the sizes from the weights, which may be bytes."""
        moe = self.moe_config
        return moe.num_local_experts, len(a1), moe.intermediate_size_per_partition, a1.shape[-1], topk_ids.shape[1]

    def workspace_shapes(self, tokens: int, rows: int, hidden: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def _choices(self, ids: torch.Tensor, expert_map: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The adapter and the local expert of each choice. The adapter is -1 where either is missing."""
        context = self._lora_context
        adapters = context.local_token_lora_mapping
        if adapters is None:
            adapters = context.punica_wrapper._token_lora_indices[: len(ids)]
        experts = ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids])
        is_used = (adapters >= 0) & (context.adapter_enabled[adapters] != 0)
        return torch.where(is_used[:, None] & (experts >= 0), adapters[:, None], -1), experts

    def apply(self, output: Any, hidden_states: Any, w1: Any, w2: Any, topk_weights: Any, **given: Any) -> None:
        context, call, ids = self._lora_context, self.method.call, given["topk_ids"]
        adapters, experts = self._choices(ids, given["expert_map"])

        def multiply(x: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
            # All experts may share one matrix. An id below zero gives zeros.
            matrices = adapters if stack.shape[1] == 1 else adapters * stack.shape[1] + experts.clamp(min=0)
            return _core.grouped_linear(x, stack.flatten(0, 1), matrices, batch_invariant=call.batch_invariant)

        def add(projection: int, x: torch.Tensor, y: torch.Tensor) -> None:
            first = (context.w13_lora_a_stacked, context.w2_lora_a_stacked)[projection]
            second = (context.w13_lora_b_stacked, context.w2_lora_b_stacked)[projection]
            count, is_interleaved = len(first), getattr(call.activation, "interleaved", False)
            parts = y.unflatten(-1, (-1, count)).unbind(-1) if is_interleaved else y.chunk(count, -1)
            for part, a, b in zip(parts, first, second, strict=True):
                # Where experts are split unevenly, vLLM pads an adapter to the largest share.
                part += multiply(multiply(x, a[..., : x.shape[-1]]), b[:, :, : part.shape[-1]])

        # vLLM has multiplied the input by them already.
        weights = torch.ones_like(topk_weights) if given["apply_router_weight_on_input"] else topk_weights
        output.copy_(call.run_apart(hidden_states, ids, weights, (w1, w2), self.method.biases(self.layer), add))


def modular_kernel(layer: Any) -> Any:
    tables, arguments = layer._expert_routing_tables(), {"layer": layer}
    return make_moe_kernel(FusedMoEQuantConfig.make(), layer.moe_config, SkinnygemmExperts, tables, None, arguments)
