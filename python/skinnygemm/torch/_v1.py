"""Opens the pickles of version 1, where a child of a ``Linear`` held its weight, and fusing replaced layers.

Also those in which each expert of a quantized checkpoint was a ``Linear``.
"""

import sys
from functools import partial
from typing import Any

import torch

from skinnygemm.torch import _expert_kinds, _experts, _fusions, _joint, _stacks
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._linear import Linear
from skinnygemm.torch._tensor import PackedTensor, from_saved

# They name `_split` and `_gather` in this module.
sys.modules["skinnygemm.torch._joints"] = sys.modules[__name__]


def _forward(experts: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The ``forward`` of such experts. No code of ours sees them being unpickled, so their first use upgrades them."""
    upgrade_experts(experts)
    return type(experts).forward(experts, *args, **kwargs)


vars(_experts)["_forward"] = _forward


def upgrade_experts(model: torch.nn.Module) -> None:
    """Turn the lists of ``Linear`` that hold a model's experts into stacks."""
    for module in list(model.modules()):
        wrapped = "_old_forward" if "_old_forward" in vars(module) else "forward"
        if getattr(vars(module).get(wrapped), "func", None) is not _forward:
            continue
        is_invariant = False
        for name in _expert_kinds.projections(module):
            layers: Any = module._modules.get(name)
            if layers is not None:
                like, is_invariant = layers[0].weight, layers[0].batch_invariant
                weights = [it.weight._as_weight().to(CPU) for it in layers]
                transposed = _expert_kinds.is_transposed(module)
                projection = _stacks.gather(weights, transposed, like.dtype, like.device, like.device)
                delattr(module, name)
                _stacks.place(module, name, projection, like._contents.layer)
                _stacks.place_biases(module, name, [it.bias for it in layers], like)
        _experts.take_over(module, None)
        vars(module)["batch_invariant"] = is_invariant
        if wrapped == "forward":
            del vars(module)["forward"]


def _split() -> None:
    """A hook that gave the state dict of a fused block the usual names. ``_upgrade`` removes it."""


def _gather() -> None:
    """Its counterpart for loading."""


class PackedWeight(torch.nn.Module):
    """``Linear.__setstate__`` takes the weight from it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self.weight = from_saved(state["weight"], state["anchor"].device, None)


class Share(torch.nn.Module):
    """Some rows of a joint layer. It becomes a ``Linear`` once its block is there too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        block, joint = state["_home"]
        if "_modules" in vars(block):
            _upgrade(block, joint)
        else:
            vars(block)["__setstate__"] = partial(_restore, block, joint)


def _restore(block: Any, joint: str, state: dict[str, Any]) -> None:
    del vars(block)["__setstate__"]
    block.__setstate__(state)
    _upgrade(block, joint)


def _upgrade(block: Any, joint: str) -> None:
    shares = [it for it in block._modules.values() if isinstance(it, Share)]
    if not all("start" in vars(it) for it in shares):
        return
    whole = block._modules.pop(joint)
    for share in shares:
        rows = slice(vars(share)["start"], vars(share)["start"] + vars(share)["out_features"])
        weight = whole.weight.detach()[rows]
        if isinstance(weight, PackedTensor):
            weight = PackedTensor(weight._as_weight(), weight.dtype)
        bias = None if whole.bias is None else whole.bias.detach()[rows]
        layer = Linear(weight, bias, batch_invariant=whole.batch_invariant)
        kept = {name: value for name, value in vars(share).items() if "hook" in name or name == "training"}
        share.__class__, share.__dict__ = Linear, vars(layer) | kept  # type: ignore[assignment]
    for hooks in (block._state_dict_hooks, block._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(getattr(hook, "hook", hook), "func", None) in (_split, _gather):
                del hooks[key]
    _fusions.install(block, joint)
    _joint.join_again(getattr(block, joint).layers())
