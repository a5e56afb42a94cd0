"""The method of layers that become a ``Weight``: those of a quantized checkpoint, and those to be quantized.

The layer's parameters hold no memory. They only catch the tensors that vLLM's models send their way, whole, since a
rank's share of packed codes may end within a word, a group or a block. The tensors also say whether the layer is
quantized at all, so no list of exceptions in the config has to be understood.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import ModelWeightParameter

from skinnygemm import _core
from skinnygemm._errors import ArgumentError, CheckpointError
from skinnygemm._vllm._dialects import Dialect
from skinnygemm._vllm._methods import Call, SkinnygemmDenseMethod, SkinnygemmTableMethod, blaming
from skinnygemm._vllm._operator import linear_by_buffer, packed_buffer
from skinnygemm._vllm._shards import Share

_Tensors = Iterable[tuple[str, torch.Tensor]]


@register_weight_loader_v2_supported_method
class SkinnygemmPackedMethod(Call, LinearMethodBase):
    """For one layer. ``source`` is the checkpoint's dialect, or the format to quantize to."""

    requires_device_loading = False

    def __init__(self, announce: Callable[[], None], source: Dialect | str) -> None:
        super().__init__(announce)
        self.source, self.is_dense, self.is_done = source, False, False
        self.as_linear, self.as_head = SkinnygemmDenseMethod(announce), SkinnygemmTableMethod(announce)
        # By the shard that they are for, and by their role.
        self.caught: dict[tuple[Any, ...], dict[str, torch.Tensor]] = defaultdict(dict)

    @property
    def is_packed(self) -> bool:  # type: ignore[override]
        return bool(self.is_done or self.caught or self.share.pieces)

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
        shape = (sum(output_partition_sizes), input_size_per_partition)
        self.share = Share(layer, shape, input_size, attributes["weight_loader"])
        # Models look at the shape, the type and the device of a weight as they are built.
        self.stand_in = layer.weight = ModelWeightParameter(
            data=torch.full((1,), torch.nan, dtype=params_dtype).expand(shape),
            input_dim=1,
            output_dim=0,
            weight_loader=partial(self._catch, layer, "weight"),
        )
        for role, along_n in self.source.tensors().items() if isinstance(self.source, Dialect) else ():
            layer.register_parameter(role, self._catcher(layer, role, along_n, torch.empty(0)))
        layer.load_weights = partial(self._load, layer)

    def _catcher(self, layer: Any, role: str, along_n: int | None, empty: torch.Tensor) -> Any:
        catcher: Any = torch.nn.Parameter(empty, requires_grad=False)
        # Models that reorder or split a layer's rows go by output_dim.
        catcher.weight_loader, catcher.output_dim = partial(self._catch, layer, role), along_n
        return catcher

    def _refuse_reload(self) -> None:
        if self.is_done:
            raise ArgumentError("its weight is packed, and cannot be loaded again; start a new engine")

    def _load(self, layer: Any, tensors: _Tensors) -> Iterator[str]:
        """Without this, vLLM would warn that each tensor differs in type from the parameter that catches it."""
        own = getattr(type(layer), "load_weights", None)
        for name, tensor in tensors:
            parameter = layer._parameters.get(name)
            with blaming(layer):
                self._refuse_reload()
                # Some writers give every layer a bias, of zeros where the model has none.
                if parameter is None and (name != "bias" or tensor.any()):
                    raise CheckpointError(f"the checkpoint has a tensor {name!r} for it, which it has no use for")
            if parameter is not None and own is not None:
                yield from own(layer, [(name, tensor)])
            elif parameter is not None:
                parameter.weight_loader(parameter, tensor)
                yield name

    def _catch(self, layer: Any, role: str, parameter: Any, tensor: torch.Tensor, *shard: Any, **named: Any) -> None:
        shard = tuple(it for it in (*shard, *named.values()) if it is not None)
        with blaming(layer):
            self._refuse_reload()
            if isinstance(self.source, str):
                # Before it is cut, so that the values do not depend on the number of ranks.
                self.share.add(_core.quantize(tensor.cpu(), self.source), shard)
            elif role == "weight" and tensor.is_floating_point() and tensor.itemsize > 1:
                if not self.is_dense:
                    parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
                    self._stay_dense(layer)
                self.share.loader(parameter, tensor, *shard)
            else:
                self.caught[shard][role] = tensor.cpu()
            if self.is_dense and self.caught:
                roles = sorted({role for tensors in self.caught.values() for role in tensors})
                raise CheckpointError(f"it has a dense weight and also {roles}; all its parts must be of one kind")

    def _stay_dense(self, layer: Any) -> None:
        self.is_dense = True
        layer.quant_method = self.as_head if isinstance(layer, ParallelLMHead) else self.as_linear

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_done:
            return
        if not self.caught and layer.weight is not self.stand_in:
            # The model has tied it to another layer's weight.
            self._stay_dense(layer)
            layer.quant_method.process_weights_after_loading(layer)
            return
        with blaming(layer):
            while self.caught and isinstance(self.source, Dialect):
                shard, tensors = self.caught.popitem()
                self.share.add(self.source.read(layer.prefix.strip(".") or "layer", tensors), shard)
            if not self.share.pieces:
                raise CheckpointError(
                    "no weight came for it: the checkpoint has none, or the model fills it in a way of its own"
                )
            buffer = packed_buffer(self.share.joined(), self.stand_in.device)
        layer.register_buffer("skinnygemm", buffer, persistent=False)
        # Code that reads a layer's weight for itself must fail, and code that asks for its device must not.
        layer.weight = self._catcher(layer, "weight", 0, self.stand_in.new_empty(0))
        self.is_done = True
        self.announce()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        result: torch.Tensor = linear_by_buffer(x, layer.skinnygemm, self.share.shape[0], bias, self.batch_invariant)
        return result
