"""The method of expert layers whose weights stay dense, and what it shares with that of packed ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from skinnygemm._errors import CheckpointError
from skinnygemm._vllm._expert_call import ExpertCall, Group
from skinnygemm._vllm._methods import Method, blaming
from skinnygemm._vllm._operator import attach, layer_experts, new_handle


def can_serve(moe: Any) -> bool:
    """Experts that move between ranks, and other ways to send tokens or adapters there, need vLLM's own kernels."""
    parallel, lora = moe.moe_parallel_config, get_current_vllm_config().lora_config
    has_other_transport = parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter"
    has_sharded_adapters = moe.is_lora_enabled and lora.fully_sharded_loras and parallel.tp_size > 1
    return not (parallel.enable_eplb or has_other_transport or has_sharded_adapters)


class ExpertsMethod(FusedMoEMethodBase):
    """The router, the shared experts and the sum over the ranks stay with vLLM's runner."""

    batch_invariant: bool

    def prepare(self, layer: Any) -> None:
        """Call this while the layer is built."""
        self.handle = new_handle(torch.empty(0).device)
        count = layer.global_num_experts + layer.expert_map_manager.num_fused_shared_experts
        # For each of the router's ids, the expert's number on this rank, or -1.
        self.local: list[int] = list(range(count)) if layer._expert_map is None else layer._expert_map.tolist()[:count]
        self.has_biases = (self.moe.has_bias,) * 2

    def expert_map(self, members: Sequence[int]) -> torch.Tensor | None:
        """For a stack that has the experts with these numbers on this rank."""
        places = {member: place for place, member in enumerate(members)}
        found = [places.get(it, -1) for it in self.local]
        return None if found == list(range(len(found))) else self.handle.new_tensor(found, dtype=torch.int32)

    def make_ready(self, layer: Any, groups: list[Group]) -> None:
        self.call = ExpertCall(layer, groups, self.batch_invariant)
        attach(self.handle, self.call)
        if self.moe.is_lora_enabled and self.moe_kernel is None:
            from skinnygemm._vllm._expert_lora import modular_kernel

            self.moe_kernel: Any = modular_kernel(layer)

    def biases(self, layer: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return (layer.w13_bias if self.has_biases[0] else None, layer.w2_bias if self.has_biases[1] else None)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It describes the activations, which are not quantized."""
        return FusedMoEQuantConfig.make()

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **shared_experts: Any) -> Any:
        stacks = layer.w13_weight, layer.w2_weight
        return layer_experts(x, self.handle, topk_ids, topk_weights, *stacks, *self.biases(layer))


class SkinnygemmDenseExpertsMethod(Method, ExpertsMethod):
    """vLLM's own loaders fill the stacks, and the kernels read them in place."""

    def __init__(self, announce: Callable[[], None], moe: Any) -> None:
        super().__init__(announce, moe)
        self.call = None  # type: ignore[assignment]

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.prepare(layer)
        rows = intermediate_size_per_partition * (2 if self.moe.is_act_and_mul else 1)
        shapes: dict[str, tuple[int, ...]] = {
            "w13_weight": (rows, hidden_size),
            "w2_weight": (hidden_size, intermediate_size_per_partition),
        }
        shapes |= {"w13_bias": (rows,), "w2_bias": (hidden_size,)} if self.moe.has_bias else {}
        for name, shape in shapes.items():
            parameter = torch.nn.Parameter(torch.zeros(num_experts, *shape, dtype=params_dtype), requires_grad=False)
            set_weight_attrs(parameter, attributes)
            layer.register_parameter(name, parameter)
        # vLLM checks that weights came only without --quantization. So each matrix starts with a mark.
        for marks in self._marks(layer):
            marks.fill_(torch.nan)

    def _marks(self, layer: Any) -> list[torch.Tensor]:
        firsts = layer.w13_weight.data.chunk(2 if self.moe.is_act_and_mul else 1, 1)
        return [stack[:, 0, 0] for stack in (*firsts, layer.w2_weight.data)]

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.call is None:
            for (expert,) in torch.stack(self._marks(layer)).isnan().any(0).nonzero().tolist():
                with blaming(layer.layer_name):
                    raise CheckpointError(f"a weight of its expert {self.local.index(expert)} is missing, or is NaN")
            self.make_ready(layer, [Group(slice(None), self.expert_map(range(len(layer.w2_weight))))])
        self.announce()
