"""The methods of layers whose weight stays a tensor, and what all methods share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from skinnygemm._errors import CheckpointError, Error
from skinnygemm.torch import _operator


@contextmanager
def blaming(layer: Any) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"skinnygemm: {layer.prefix}: {error}") from None


class Call:
    """``announce`` is called whenever a layer is ready."""

    is_packed = False

    def __init__(self, announce: Callable[[], None]) -> None:
        super().__init__()
        self.announce, self.batch_invariant = announce, bool(envs.VLLM_BATCH_INVARIANT)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.announce()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        biases = [] if bias is None else [bias]
        result: torch.Tensor = _operator.linear(x, [layer.weight], "", biases, None, None, self.batch_invariant, None)
        return result


# These two derive from vLLM's, as models go by that to know that they may read a layer's weight.
@register_weight_loader_v2_supported_method
class SkinnygemmDenseMethod(Call, UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM checks this itself only without --quantization.
        with blaming(layer):
            if hasattr(layer, "pop_missing_shards") and (missing := layer.pop_missing_shards()):
                raise CheckpointError(f"the checkpoint lacks its parts {missing}")
        self.announce()


class SkinnygemmTableMethod(Call, UnquantizedEmbeddingMethod):
    """An output head, or an embedding, which some models use as one. The lookup stays vLLM's."""
