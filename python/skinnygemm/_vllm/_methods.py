"""The methods of linear layers whose weight stays dense, and what all methods share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from skinnygemm._errors import CheckpointError, Error
from skinnygemm._vllm._operator import layer_linear


@contextmanager
def blaming(prefix: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"skinnygemm: {prefix}: {error}") from None


class Method:
    """``announce`` is called whenever a layer is ready."""

    is_packed = False

    def __init__(self, announce: Callable[[], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.announce, self.batch_invariant = announce, bool(envs.VLLM_BATCH_INVARIANT)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.announce()

    def multiply(self, layer: Any, x: Any, bias: Any, handle: torch.Tensor | None, rows: int) -> torch.Tensor:
        # A router may want its logits in f32.
        out_dtype = layer.out_dtype if isinstance(layer, GateLinear) else None
        result: torch.Tensor = layer_linear(x, layer.weight, handle, rows, bias, self.batch_invariant, out_dtype)
        return result


class _Dense(Method):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.multiply(layer, x, bias, None, layer.weight.shape[0])


# These two derive from vLLM's, as models go by that to know that they may read a layer's weight.
@register_weight_loader_v2_supported_method
class SkinnygemmDenseMethod(_Dense, UnquantizedLinearMethod):
    """With ``checks_parts``, each part of a fused layer must have come."""

    def __init__(self, announce: Callable[[], None], checks_parts: bool) -> None:
        super().__init__(announce)
        self.checks_parts = checks_parts

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM checks this itself only without --quantization. A later load may bring only some weights.
        if self.checks_parts and hasattr(layer, "pop_missing_shards") and (missing := layer.pop_missing_shards()):
            with blaming(layer.prefix):
                raise CheckpointError(f"the checkpoint lacks its parts {missing}")
        self.checks_parts = False
        self.announce()


class SkinnygemmTableMethod(_Dense, UnquantizedEmbeddingMethod):
    """An output head, or an embedding, which some models use as one. The lookup stays vLLM's."""
