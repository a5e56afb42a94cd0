"""PEFT's adapters. It wraps a layer in a module that has it as ``base_layer``, beside the adapters' own layers."""

import functools
from typing import Any

import torch

from skinnygemm.torch._tensor import PackedTensor


def adapter_layers(model: torch.nn.Module) -> set[int]:
    """The identities of the modules that belong to an adapter."""
    parts = [getattr(it, name, None) for it in model.modules() for name in getattr(it, "adapter_layer_names", ())]
    return {id(it) for part in parts if isinstance(part, torch.nn.Module) for it in part.modules()}


def align(wrapper: Any) -> None:
    """Tell a wrapper whether the weight of our layer is ``[K, N]``. PEFT goes by the class, and would merge wrongly."""
    base = wrapper._modules.get("base_layer")
    if type(base).__module__ == "skinnygemm.torch":
        for module in wrapper.modules():
            if hasattr(module, "fan_in_fan_out"):
                module.fan_in_fan_out = base.transposed


def _make_dense(module: torch.nn.Module) -> None:
    for layer in module.modules():
        if isinstance(weight := layer._parameters.get("weight"), PackedTensor):
            layer.weight = torch.nn.Parameter(weight._dense().detach(), weight.requires_grad)


def _on_registration(parent: torch.nn.Module, name: str, module: Any) -> None:
    if type(module).__module__.startswith("peft."):
        align(module)
        # An adapter's own version of a module starts as a copy of the model's, and is stored as a plain tensor.
        if (copies := module._modules.get("modules_to_save")) is not None:
            vars(copies)["_skinnygemm_stays_dense"] = True
            _make_dense(copies)
    elif "_skinnygemm_stays_dense" in vars(parent) and module is not None:
        _make_dense(module)


@functools.cache
def watch() -> None:
    """From now on, see to each wrapper as PEFT puts it into a model."""
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
