"""Layers that accelerate has placed or offloaded.

It wraps the ``forward`` of a module, and keeps its hook in ``_hf_hook``. A hook that offloads leaves the parameters on
the meta device, and fetches them by name from its ``weights_map`` for each call.
"""

import functools
from collections import ChainMap
from typing import Any

import torch

from skinnygemm.torch._contents import CPU
from skinnygemm.torch._tensor import SAVED_KEY, PackedTensor, from_saved


def main_device(device_map: dict[str, Any]) -> torch.device:
    """Where accelerate runs what a ``device_map`` offloads."""
    devices = [torch.device(it) for it in device_map.values() if it != "disk"]
    return next((it for it in devices if it != CPU), CPU)


def place_of(device_map: dict[str, Any], key: str) -> Any:
    """The entry of a ``device_map`` for a tensor. The longest name counts."""
    names = [name for name in device_map if f"{key}.".startswith(f"{name}.") or not name]
    return device_map[max(names, key=len)] if names else CPU


def offloader(module: torch.nn.Module) -> Any:
    """The hook that offloads the module, or None."""
    hook = vars(module).get("_hf_hook")
    return next((it for it in getattr(hook, "hooks", [hook]) if getattr(it, "offload", False)), None)


def weight_of(module: Any, name: str = "weight") -> Any:
    """A parameter of the module, from where it is kept if it is offloaded."""
    hook, own = offloader(module), getattr(module, name)
    return hook.weights_map.get(name, own) if hook is not None and own.is_meta else own


def serve(hook: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Have a hook fetch these, whatever it has under their names."""
    hook.weights_map = ChainMap(tensors, hook.weights_map)


def keep(hook: Any, saved_keys: list[str], tensors: dict[str, torch.Tensor]) -> None:
    """Have a hook fetch ``tensors``, made from what it has under ``saved_keys``, and keep them where that is."""
    # Behind what `serve` has added lies accelerate's own map.
    theirs = hook.weights_map
    while isinstance(theirs, ChainMap):
        theirs = theirs.maps[-1]
    in_memory = getattr(theirs.dataset, "state_dict", theirs.dataset)
    if theirs.prefix + saved_keys[0] in in_memory:
        # So that the host holds them once. A state dict loads in this form too.
        for key in saved_keys:
            del in_memory[theirs.prefix + key]
        in_memory.update({theirs.prefix + name: it for name, it in tensors.items()})
    else:
        for tensor in tensors.values():
            if isinstance(tensor, PackedTensor):
                tensor._contents.move_to_file(getattr(theirs.dataset, "save_folder", None))
    serve(hook, tensors)


def adopt(layer: Any) -> None:
    """A new hook has the layer's state dict. Pack the saved weight once, so that each call only copies bytes."""
    hook, own = offloader(layer), layer._parameters.get("weight")
    if hook is None or not isinstance(own, PackedTensor) or "weight" in hook.weights_map:
        return
    given = hook.weights_map.get(SAVED_KEY)
    if given is None:
        return
    runs_on = torch.device(hook.execution_device)
    weight = given if isinstance(given, PackedTensor) else from_saved(given, CPU, own.dtype, runs_on)
    weight._contents.layer = own._contents.layer
    keep(hook, [SAVED_KEY], {"weight": weight})


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether a call runs the ``forward`` of its class, at most within accelerate's wrapper."""
    forward = module.forward
    if isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks":
        forward = vars(module)["_old_forward"]
    return bool(forward == type(module).forward.__get__(module))


def rebind(module: torch.nn.Module) -> None:
    """Have accelerate's wrapper call the ``forward`` of the class that the module has now."""
    # Once a hook is removed, the method that it wrapped stays behind as an attribute.
    name = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if name in vars(module):
        vars(module)[name] = type(module).forward.__get__(module)


def move_hook(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Wrap ``new`` as ``old`` was, without placing its parameters again."""
    if isinstance(old.forward, functools.partial):
        wrapper = functools.update_wrapper(functools.partial(old.forward.func, new), new.forward)
        vars(new).update(_hf_hook=old._hf_hook, _old_forward=new.forward, forward=wrapper)
