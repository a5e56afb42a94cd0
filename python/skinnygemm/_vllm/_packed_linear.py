"""The method of linear layers that are packed: those of a quantized checkpoint, and those to be quantized.

The tensors say whether a layer is quantized at all, so no list of exceptions in the config has to be understood.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import ModelWeightParameter

from skinnygemm import _core
from skinnygemm._errors import CheckpointError
from skinnygemm._vllm._catching import CatchingMethod, Loading, is_float
from skinnygemm._vllm._matrices import Matrix
from skinnygemm._vllm._methods import SkinnygemmDenseMethod, SkinnygemmTableMethod, blaming
from skinnygemm._vllm._operator import attach, new_handle
from skinnygemm._vllm._shards import Share


def _load_weights(layer: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
    """Without this, vLLM would warn that each tensor differs in type from the parameter that catches it."""
    own = getattr(type(layer), "load_weights", None)
    for name, tensor in tensors:
        parameter = layer._parameters.get(name)
        # Some writers give every layer a bias, of zeros where the model has none.
        if parameter is None and (name != "bias" or tensor.any()):
            with blaming(layer.prefix):
                raise CheckpointError(f"the checkpoint has a tensor {name!r} for it, which it has no use for")
        if parameter is not None and own is not None:
            yield from own(layer, [(name, tensor)])
        elif parameter is not None:
            parameter.weight_loader(parameter, tensor)
            yield name


def _load(layer: Any, param: Any, loaded_weight: torch.Tensor, *shard: Any, **named: Any) -> None:
    with blaming(layer.prefix):
        key = tuple(it for it in (*shard, *named.values()) if it is not None)
        layer.skinnygemm.take(layer, param, loaded_weight, key)


@register_weight_loader_v2_supported_method
class SkinnygemmPackedMethod(CatchingMethod, LinearMethodBase):
    """With ``seems_dense``, the checkpoint's config leaves the layer out, so it is built as a dense one."""

    def __init__(self, loading: Loading, seems_dense: bool) -> None:
        super().__init__(loading)
        self.seems_dense, self.is_dense, self.is_packed = seems_dense, False, loading.is_dummy
        # vLLM's config is at hand only while the model is built.
        self.as_linear, self.as_head = SkinnygemmDenseMethod(self.announce, True), SkinnygemmTableMethod(self.announce)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.settle(layer, layer.prefix, params_dtype)
        shape = (sum(output_partition_sizes), input_size_per_partition)
        self.share = Share(layer, shape, input_size, attributes["weight_loader"], self.place)
        self.rows, self.handle = shape[0], new_handle(self.device)
        data = torch.empty(shape, dtype=params_dtype) if self.seems_dense else self.stand_in(*shape)
        if self.seems_dense:
            # While this mark is there, no weight has come.
            data[0, 0] = torch.nan
        weight = ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=None)
        self.register(layer, "weight", weight, _load)
        for role, along_n in self.loading.dialect.tensors().items() if self.loading.dialect else ():
            catcher = self.catcher()
            # Models that reorder or split a layer's rows go by this.
            catcher.output_dim = along_n
            self.register(layer, role, catcher, _load)
        layer.load_weights = MethodType(_load_weights, layer)

    def take(self, layer: Any, parameter: Any, tensor: torch.Tensor, shard: tuple[Any, ...]) -> None:
        if self.is_announcement(parameter):
            return
        self.check_is_loading(layer)
        role = parameter.skinnygemm_name
        if self.loading.dialect and role == "weight" and is_float(tensor):
            if not is_float(parameter):
                parameter.data = torch.empty(self.share.shape, dtype=self.dtype, device=parameter.device)
            self._stay_dense(layer)
            self.share.loader(parameter, tensor, *shard)
        else:
            self.is_packed = True
            self.catch(shard, role, tensor)
        if self.is_dense and self.is_packed:
            raise CheckpointError("it has both a dense weight and codes or scales; all its parts must be of one kind")

    def _stay_dense(self, layer: Any) -> None:
        self.is_dense = True
        layer.quant_method = self.as_head if isinstance(layer, ParallelLMHead) else self.as_linear

    def cut(self, key: Any, matrix: Matrix) -> dict[int, _core.Weight]:
        return self.share.cut(matrix, key)

    def submit_join(self, pieces: dict[Any, Future[Any]]) -> Future[_core.Weight]:
        def join() -> _core.Weight:
            return self.share.joined({row: it for piece in pieces.values() for row, it in piece.result().items()})

        return self.loading.packers.submit(join)

    def packed_bytes(self) -> int:
        return math.prod(self.share.shape) * self.loading.format.bits // 8

    def random(self) -> _core.Weight:
        values = torch.empty(self.share.shape, dtype=self.dtype, device=self.device).uniform_(-1e-2, 1e-2)
        return _core.quantize_for(values, self.loading.format, self.place)

    def install(self, layer: Any, joined: _core.Weight) -> None:
        attach(self.handle, *self.store(layer.weight, [joined]))

    def process_weights_after_loading(self, layer: Any) -> None:
        is_tied = not hasattr(layer.weight, "skinnygemm_name")
        # A model may fill a dense weight without its loader.
        if not self.is_packed and (is_tied or (self.seems_dense and not layer.weight[0, 0].isnan())):
            self._stay_dense(layer)
            self.as_linear.checks_parts = False
            self.announce()
            return
        if is_tied:
            self.register(layer, "weight", self.catcher(), _load)
        super().process_weights_after_loading(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.multiply(layer, x, bias, self.handle, self.rows)
