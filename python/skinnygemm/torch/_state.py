"""A ``Linear`` in a state dict. A packed weight is there in the saved layout, under a key of its own."""

from typing import Any

import torch

from skinnygemm._errors import Error
from skinnygemm.torch import _offload, _views
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._tensor import SAVED_KEY, PackedTensor, from_saved, saved


def _read(given: Any, own: PackedTensor, device: torch.device) -> PackedTensor:
    if isinstance(given, PackedTensor):
        return given
    tensor = from_saved(given, device, own.dtype, runs_on=CPU if own.is_meta else own.device)
    tensor._contents.layer = own._contents.layer
    return tensor


class SavedWeight(torch.nn.Module):
    """Lets code that follows the keys of a state dict, as ``functional_call`` does, swap a layer's weight."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self._of_layer: dict[str, Any] = layer._parameters

    def __getattr__(self, name: str) -> Any:
        return self._of_layer[name] if name == "weight" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            return
        own = self._of_layer[name]
        self._of_layer[name] = _read(value, own, CPU if own.is_meta else own.device)


def save(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Amend what ``nn.Module`` has put in ``state``."""
    weight = state.get(prefix + "weight")
    if isinstance(weight, PackedTensor):
        del state[prefix + "weight"]
        weight = _offload.weight_of(layer)
        no_values = torch.empty(0, dtype=torch.uint8, device="meta")
        state[prefix + SAVED_KEY] = no_values if weight.is_meta else saved(weight._as_contents())
    elif weight is not None and (layer.transposed or layer._for_conv1d):
        # Safetensors takes nothing but contiguous tensors.
        state[prefix + "weight"] = (weight if layer.transposed else weight.T).contiguous()
    for key in (prefix + "weight", prefix + "bias") if layer._was_joined else ():
        if type(state.get(key)) is torch.Tensor:
            state[key] = _views.alone(state[key])


def is_placeholder(value: Any) -> bool:
    """Whether it is what ``save_pretrained`` puts under the usual key of a packed weight."""
    return isinstance(value, torch.Tensor) and value.shape == (1,)


def prepare_to_load(
    layer: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Put the saved weight in ``state`` as a tensor that ``nn.Module`` can load. If there is none, the layer's own."""
    own, key, saved_key = layer._parameters.get("weight"), prefix + "weight", prefix + SAVED_KEY
    plain = state.get(key)
    is_turned = layer._for_conv1d and not layer.transposed and not isinstance(own, PackedTensor)
    if is_turned and isinstance(plain, torch.Tensor) and plain.ndim == 2:
        state[key] = plain.T
    if layer._is_router and own is not None and not isinstance(own, PackedTensor) and saved_key in state:
        # A router stays plain, so it takes the values of a packed one.
        try:
            state[key] = from_saved(state.pop(saved_key), CPU, own.dtype)._dense()
        except Error as error:
            errors.append(f"{saved_key}: {error}")
    if not isinstance(own, PackedTensor) or (isinstance(plain, PackedTensor) and saved_key not in state):
        return
    if key in state and not is_placeholder(plain):
        unexpected.append(key)
    state[key] = own
    if saved_key not in state:
        missing.append(saved_key)
        return
    assigns = metadata.get("assign_to_params_buffers") and not own.is_meta
    try:
        weight = _read(state.pop(saved_key), own, own.device if assigns else CPU)
    except Error as error:
        errors.append(f"{saved_key}: {error}")
        return
    if weight.shape == own.shape:
        state[key] = weight
    else:
        errors.append(
            f"size mismatch for {saved_key}: it has shape {tuple(weight.shape)}, the module {tuple(own.shape)}"
        )
