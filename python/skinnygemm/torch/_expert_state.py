"""An ``Experts`` in a state dict. A packed projection is there expert by expert, each as a packed ``Linear`` would be.

So a file does not depend on how the experts are grouped into stacks, and a reader can take single ones.
"""

from collections.abc import Mapping
from typing import Any

import torch

from skinnygemm import _core
from skinnygemm._errors import ArgumentError, Error
from skinnygemm.torch import _offload, _stacks
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._state import is_placeholder
from skinnygemm.torch._tensor import SAVED_KEY, PackedTensor, around, saved_weight


def _keys(module: Any, name: str, prefix: str, suffix: str = SAVED_KEY) -> list[str]:
    return [f"{prefix}{name}.{i}.{suffix}" for i in range(_stacks.shape(module, name)[0])]


def save(module: Any, name: str, state: dict[str, Any], prefix: str) -> None:
    """Amend what ``nn.Module`` has put in ``state`` for one projection."""
    if not isinstance(state.get(prefix + name), PackedTensor):
        if prefix + name in state:
            # Safetensors takes nothing but contiguous tensors.
            state[prefix + name] = state[prefix + name].contiguous()
        return
    stacks = [_offload.weight_of(module, it) for it in _stacks.names(module, name)]
    for its_name in _stacks.names(module, name):
        del state[prefix + its_name]
    keys = _keys(module, name, prefix)
    if stacks[0].is_meta:
        state.update({key: torch.empty(0, dtype=torch.uint8, device="meta") for key in keys})
    else:
        experts = _stacks.scatter(stacks, _stacks.members(module, name), module._transposed)
        state.update({key: torch.from_numpy(_core.save_weight(it)) for key, it in zip(keys, experts, strict=True)})
    # The architecture has no key for this one, so each expert has its row.
    if not getattr(module, "has_bias", False) and state.pop(f"{prefix}{name}_bias", None) is not None:
        rows = _offload.weight_of(module, f"{name}_bias").detach()
        state.update({key: it.clone() for key, it in zip(_keys(module, name, prefix, "bias"), rows, strict=True)})


def _read(module: Any, name: str, saved: Mapping[str, Any], device: torch.device, runs_on: torch.device) -> Any:
    """The projection whose experts are the values of ``saved``."""
    experts = []
    for key, data in saved.items():
        try:
            experts.append(saved_weight(data, CPU))
        except Error as error:
            raise type(error)(f"{key}: {error}") from None
    wanted = _stacks.shape(module, name)[1:][:: -1 if module._transposed else 1]
    for key, expert in zip(saved, experts, strict=True):
        if expert.shape != wanted:
            raise ArgumentError(f"size mismatch for {key}: it has shape {expert.shape}, the module {wanted}")
    return _stacks.gather(experts, module._transposed, getattr(module, name).dtype, device, runs_on)


def _take(module: Any, name: str, projection: _stacks.Projection, assigns: bool) -> None:
    """In place if the module has such stacks already, so that a captured graph follows."""
    own = getattr(module, name)
    if own.is_meta and not assigns:
        return
    new = projection.named(name)
    is_alike = projection.members == _stacks.members(module, name) and all(
        isinstance(it := getattr(module, its_name), PackedTensor) and it.stride() == stack.stride()
        for its_name, stack in new.items()
    )
    if is_alike and not assigns:
        for its_name, stack in new.items():
            getattr(module, its_name)._contents.overwrite(stack._contents)
        return
    device = projection.stacks[0].device if own.is_meta else own.device
    stacks: Any = [it if it.device == device else torch.nn.Parameter(it.to(device), False) for it in projection.stacks]
    for its_name in () if assigns else _stacks.names(module, name):
        if isinstance(old := getattr(module, its_name), PackedTensor):
            stacks[0]._contents.succeed(old._contents, module._buffers.get(f"{name}_maps"))
    _stacks.place(module, name, projection._replace(stacks=stacks), own._contents.layer)


def _load_biases(module: Any, name: str, state: dict[str, Any], prefix: str) -> None:
    """Those of single experts, which the architecture lacks."""
    key, keys = f"{prefix}{name}_bias", _keys(module, name, prefix, "bias")
    if getattr(module, "has_bias", False) or f"{name}_bias" not in module._parameters:
        return
    rows = [state.pop(it, None) for it in keys]
    if given := [it for it in rows if it is not None]:
        state[key] = torch.stack([torch.zeros_like(given[0]) if it is None else it for it in rows])


def prepare_to_load(
    module: Any,
    name: str,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Load one packed projection, and leave its own stacks in ``state``, so that ``nn.Module`` has nothing to do."""
    own, plain = module._parameters.get(name), state.get(prefix + name)
    if not isinstance(own, PackedTensor):
        return
    _load_biases(module, name, state, prefix)
    keys, assigns = _keys(module, name, prefix), bool(metadata.get("assign_to_params_buffers"))
    saved = {key: state.pop(key) for key in keys if key in state}
    if plain is not None and not is_placeholder(plain):
        if saved:
            unexpected.append(prefix + name)
        elif isinstance(plain, PackedTensor) or getattr(plain, "shape", None) != _stacks.shape(module, name):
            # nn.Module copies the one, and has the error for the other.
            return
        else:
            # Dense experts keep exactly their values.
            values = plain.detach().to(plain.device if own.is_meta else own.device, own.dtype, copy=True)
            _take(module, name, _stacks.Projection([around(values, None, module._transposed)]), assigns)
            keys = []
    if len(saved) < len(keys):
        missing += [key for key in keys if key not in saved]
        if saved:
            errors.append(
                f"{prefix}{name}: it has {len(saved)} of {len(keys)} experts, which can only be loaded together"
            )
    elif saved:
        try:
            _take(module, name, _read(module, name, saved, CPU, CPU if own.is_meta else own.device), assigns)
        except Error as error:
            errors.append(str(error))
    state.update({prefix + it: getattr(module, it) for it in _stacks.names(module, name)})


def adopt(module: Any, name: str) -> None:
    """A hook that offloads the module has its state dict. Pack the stacks once, so that each call only copies bytes."""
    hook, own = _offload.offloader(module), module._parameters.get(name)
    if hook is None or not isinstance(own, PackedTensor) or name in hook.weights_map:
        return
    keys = _keys(module, name, "")
    if keys[0] not in hook.weights_map:
        return
    saved = {key: hook.weights_map[key] for key in keys}
    projection = _read(module, name, saved, CPU, torch.device(hook.execution_device))
    if projection.members != _stacks.members(module, name):
        raise ArgumentError(f"{own._contents.describe()} is offloaded with a state whose experts have other formats")
    tensors: dict[str, torch.Tensor] = dict(projection.named(name))
    for stack in projection.stacks:
        stack._contents.layer = own._contents.layer
    if not getattr(module, "has_bias", False) and f"{name}_bias" in module._parameters:
        tensors[f"{name}_bias"] = torch.stack([hook.weights_map[it] for it in _keys(module, name, "", "bias")])
    _offload.keep(hook, keys, tensors)
