"""Opens the pickles of version 1, where a child of a ``Linear`` held its weight, and fusing replaced layers."""

import sys
from functools import partial
from typing import Any

import torch

from skinnygemm.torch import _fusions, _joint
from skinnygemm.torch._linear import Linear
from skinnygemm.torch._tensor import PackedTensor, from_saved

# They name `_split` and `_gather` in this module.
sys.modules["skinnygemm.torch._joints"] = sys.modules[__name__]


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
