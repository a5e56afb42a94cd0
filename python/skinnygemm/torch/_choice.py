"""Which linear layers of a model are patched, and which of those can be quantized."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from skinnygemm._errors import ArgumentError, ArgumentTypeError
from skinnygemm.torch import _adapters, _offload
from skinnygemm.torch._linear import Linear, is_conv1d, is_plain_linear, is_quantized
from skinnygemm.torch._tensor import FLOATS, PackedTensor

# Modules that hand a child's weight to an operator of their own.
_READERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def matches(name: str, pattern: str) -> bool:
    """A layer under an adapter also goes by the name that it had before."""
    return any(
        f".{pattern}." in f".{it}." or fnmatchcase(it, pattern) for it in (name, name.replace(".base_layer", ""))
    )


def linear_layers(model: torch.nn.Module) -> dict[str, Any]:
    found = model.named_modules(remove_duplicate=False)
    return {name: it for name, it in found if isinstance(it, torch.nn.Linear) or is_conv1d(it)}


def as_patterns(who: str, skip: Any) -> list[str]:
    patterns = [] if skip is None else [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"{who}: skip has a {type(pattern).__name__}; it must have names of layers")
    return patterns


def matching(who: str, patterns: list[str], names: Iterable[str]) -> set[str]:
    """The names that match a pattern. A pattern that matches none is an error."""
    found = [{name for name in names if matches(name, pattern)} for pattern in patterns]
    for pattern, its_names in zip(patterns, found, strict=True):
        if not its_names:
            raise ArgumentError(f"{who}: skip has {pattern!r}, which matches no linear layer of the model")
    return set().union(*found)


def _obstacle(module: Any, parent: torch.nn.Module, quantizes: bool, is_skeleton: bool) -> str | None:
    if type(module) is Linear:
        if not quantizes or is_quantized(module.weight):
            return "it is patched already"
    elif not is_plain_linear(module):
        return f"a {type(module).__name__} may do more than nn.Linear"
    if isinstance(parent, _READERS):
        return f"its {type(parent).__name__} reads the weight itself"
    if not _offload.has_own_forward(module):
        return "its forward has been replaced"
    if _offload.offloader(module) is not None and not isinstance(module.weight, PackedTensor):
        return "it is offloaded; load with a SkinnygemmConfig to offload packed layers"
    has_place = is_skeleton or _offload.offloader(module) is not None
    for tensor in (module.weight, module.bias):
        if tensor is not None and (type(tensor) not in (torch.nn.Parameter, PackedTensor)):
            return f"it holds a {type(tensor).__name__}, not a plain parameter"
        if tensor is not None and (tensor.dtype not in FLOATS or not (has_place or tensor.is_cpu or tensor.is_cuda)):
            return f"it is {tensor.dtype} on {tensor.device}"
    return None


def choose(
    model: torch.nn.Module, skipped: set[str], quantizes: bool, is_skeleton: bool = False
) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers to patch, and why each other one stays. A skeleton is a model that has not been loaded yet."""
    layers, adapters = linear_layers(model), _adapters.adapter_layers(model)
    reasons: dict[int, str] = {}
    for name, module in layers.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        asked = "it is in skip" if name in skipped else "it belongs to an adapter" if id(module) in adapters else None
        if reason := asked or _obstacle(module, parent, quantizes, is_skeleton):
            reasons.setdefault(id(module), reason)
    chosen = {name: module for name, module in layers.items() if id(module) not in reasons}
    return chosen, {name: reasons[id(module)] for name, module in layers.items() if name not in chosen}


def place(tensor: torch.Tensor) -> Any:
    """Equal for tensors that start at the same element."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.numel() and not tensor.is_meta else id(tensor)


def ties(model: torch.nn.Module, chosen: dict[str, Any], declared: dict[str, str] | None = None) -> dict[str, str]:
    """For each chosen layer whose weight is also something else: the name of that.

    ``declared`` maps tensors to those that they will be tied to.
    """
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    places = {name: place(tensors.get((declared or {}).get(name, name), it)) for name, it in tensors.items()}
    own, others = {f"{name}.weight" for name in chosen}, defaultdict(list)
    for name in tensors:
        if name not in own:
            others[places[name]].append(name)
    return {name: found[0] for name in chosen if (found := others[places[f"{name}.weight"]])}
