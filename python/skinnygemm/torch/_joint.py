"""One call for several layers with the same input. They stay what they are, and only their weights move together."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled
from torch.nn.modules import module as _modules

from skinnygemm import _core
from skinnygemm._errors import ArgumentError
from skinnygemm.torch import _contents, _operator, _views
from skinnygemm.torch._hub_kernels import keeps_its_forward
from skinnygemm.torch._linear import Linear, autocast, is_quantized
from skinnygemm.torch._module import needs_operator
from skinnygemm.torch._tensor import PackedTensor


def has_hooks(module: Any) -> bool:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) > 0


def has_global_hooks() -> bool:
    """Whether there is a hook on all modules."""
    return len(_modules._global_forward_hooks) + len(_modules._global_forward_pre_hooks) > 0


def is_untouched(module: Any) -> bool:
    """Whether a call of it would compute what its class does, and run no hook of its own."""
    return len(module._forward_hooks) + len(module._forward_pre_hooks) == 0 and keeps_its_forward(module)


def obstacle(layers: list[Any]) -> str | None:
    """Why the weights of these cannot be joined."""
    if not all(type(it) is Linear and not it.transposed and "weight" in it._parameters for it in layers):
        return "not all of its projections are patched"
    if any(it.weight.is_meta for it in layers):
        return "its weights are on the meta device"
    if not all(type(it.weight) is torch.nn.Parameter or getattr(it.weight, "_whole_contents", None) for it in layers):
        return "a weight is no plain parameter"
    kinds = {
        (
            it.weight.shape[1],
            it.batch_invariant,
            it.weight.format if is_quantized(it.weight) else it.weight.dtype,
            type(it.weight),
            it.weight.device,
            None if it.bias is None else it.bias.dtype,
        )
        for it in layers
    }
    return "its projections differ in format, size or bias" if len(kinds) > 1 else None


def _lie_together(tensors: list[Any]) -> bool:
    if any(isinstance(it, PackedTensor) for it in tensors):
        contents = [getattr(it, "_whole_contents", None) for it in tensors]
        return None not in contents and _contents.are_joined(contents)  # type: ignore[arg-type]
    storage, ends = tensors[0].untyped_storage(), [it.data_ptr() + it.nbytes for it in tensors]
    are_whole = all(it.is_contiguous() and it.untyped_storage() is storage for it in tensors)
    return are_whole and ends[:-1] == [it.data_ptr() for it in tensors[1:]]


def as_one(tensors: Sequence[Any]) -> torch.Tensor | None:
    """A view of the rows of some plain tensors, if they lie one below the other."""
    first = tensors[0]
    are_alike = all(
        isinstance(it, torch.Tensor) and (it.dtype, it.shape[1:]) == (first.dtype, first.shape[1:]) for it in tensors
    )
    if not (are_alike and _lie_together(list(tensors))):
        return None
    whole: torch.Tensor = first.detach().as_strided(
        (sum([it.shape[0] for it in tensors]), *first.shape[1:]), first.stride()
    )
    return whole


def are_joined(layers: list[Any]) -> bool:
    layers = [getattr(it, "base_layer", it) for it in layers]
    return all(type(it) is Linear for it in layers) and _lie_together([it.weight for it in layers])


def waits_for_a_gpu(layers: list[Any]) -> bool:
    """Whether a weight is on the host but packed for a GPU. Joining would repack it, and the way back again."""
    weights = [it for layer in layers for it in layer.parameters() if isinstance(it, PackedTensor) and it.is_cpu]
    packings = [it._contents.memory.packing for it in weights]
    return any(it is not None and not it.suits(_contents.CPU) for it in packings)


def _bring_together(tensors: list[Any]) -> None:
    if _lie_together(tensors):
        return
    if len(set(map(id, tensors))) < len(tensors):
        raise _contents.CannotJoinError("a projection shares its weight")
    if isinstance(tensors[0], PackedTensor):
        _contents.join([it._contents for it in tensors])
        return
    with torch.inference_mode(tensors[0].is_inference()):
        parts = _views.one_below_the_other([it.data for it in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.data = part


def join(layers: list[Any]) -> None:
    """Move the weights of layers that have no ``obstacle`` into one buffer, and their biases into another."""
    _bring_together([it.weight for it in layers])
    if layers[0].bias is not None:
        _bring_together([it.bias for it in layers])
    for layer in layers:
        layer._was_joined = True


def join_again(layers: list[Any]) -> None:
    """Apart, they give the same results in more calls. So it is no error if an edit keeps them from joining."""
    layers = [getattr(it, "base_layer", it) for it in layers]
    if obstacle(layers) is None:
        with contextlib.suppress(_contents.CannotJoinError):
            join(layers)


def join_after_loading(layers: list[Any]) -> None:
    """Packed weights have moved if they took another format."""
    if all(is_quantized(getattr(it, "weight", None)) for it in layers):
        join_again(layers)


# Some layers, their weights and their biases.
Operands = tuple[list[Any], list[Any], list[Any]]


class Joint(torch.nn.Module):
    """The children ``names`` of a block as one layer. It has no state, and is not among the block's modules."""

    def __init__(self, block: torch.nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        # In a tuple, so that the block does not become a child.
        self._home = block, names

    def layers(self) -> list[Any]:
        block, names = self._home
        return [block._modules.get(name) for name in names]

    def operands(self) -> Operands | None:
        """None if one call would not do what theirs do."""
        if has_global_hooks():
            return None
        layers: list[Any] = []
        (block, names), weights, biases = self._home, [], []
        for name in names:
            layers.append(layer := block._modules.get(name))
            if (
                type(layer) is not Linear
                or not is_untouched(layer)
                or layer.batch_invariant != layers[0].batch_invariant
                or layer.quantize_x != layers[0].quantize_x
            ):
                return None
            weight, bias = layer.operands()
            weights.append(weight)
            if bias is not None:
                biases.append(bias)
        return (layers, weights, biases) if len(biases) in (0, len(weights)) else None

    def forward(self, input: torch.Tensor, *, activation: str | None = None, operands: Operands | None = None) -> Any:
        """The results of the layers, side by side. ``activation`` is a gated one of ``linear``."""
        operands = self.operands() if operands is None else operands
        if operands is None and activation is None:
            return torch.cat([layer(input) for layer in self.layers()], -1)
        if operands is None:
            raise ArgumentError(f"{' or '.join(self._home[1])} has been replaced or has hooks; call the block itself")
        layers, weights, biases = operands
        if _is_any_autocast_enabled():
            input, weights = autocast(input, weights)
        options = activation, layers[0].batch_invariant, None, layers[0].quantize_x
        if needs_operator(weights[0]):
            return _operator.linear(input, weights, "", biases, None, *options)
        return _operator.compute(input, weights, biases, None, *options)

    def _whole(self, name: str) -> Any:
        tensors = [getattr(layer, name) for layer in self.layers()]
        if tensors[0] is None or is_quantized(tensors[0]):
            return None if tensors[0] is None else _core.Weight.concat(tensors)
        whole = as_one(tensors)
        if whole is None:
            raise ArgumentError(f"the {name} of {' or '.join(self._home[1])} has been replaced; read each layer's own")
        return whole

    @property
    def weight(self) -> Any:
        """A view of all the rows, or if they are packed a ``Weight`` with their values."""
        return self._whole("weight")

    @property
    def bias(self) -> Any:
        return self._whole("bias")

    @property
    def in_features(self) -> int:
        return int(self.layers()[0].in_features)

    @property
    def out_features(self) -> int:
        return sum(layer.out_features for layer in self.layers())

    def are_joined(self) -> bool:
        return are_joined(self.layers())

    # A copy of a parameter has memory of its own. The block may not be there yet when this is restored, but they are.
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "joined": self.layers() if self.are_joined() else None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        layers = state.pop("joined")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if layers is not None and all("_parameters" in getattr(it, "__dict__", ()) for it in layers):
            join_again(layers)
