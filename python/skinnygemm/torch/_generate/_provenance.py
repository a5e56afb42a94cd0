"""Tells whether a module would run only the code of transformers and PyTorch, which ours can stand in for."""

import os
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch

from skinnygemm._errors import Error
from skinnygemm.torch import _fusions
from skinnygemm.torch._hub_kernels import keeps_its_forward

# Where the package `kernels` is installed, transformers has it wrap some of its functions.
_PACKAGES = ("transformers", "torch", "skinnygemm", "kernels")
_FOLDERS = tuple(os.path.dirname(it.origin) + os.sep for it in map(find_spec, _PACKAGES) if it and it.origin)


class NotServedError(Error):
    """Says why a model or a call takes transformers' own loop."""


def is_original(function: Any) -> bool:
    """A wrapper takes the name and the module of what it wraps, but its code still names its file."""
    if not isinstance(function, FunctionType):
        return (
            not callable(function) or isinstance(function, type) or type(function).__module__.split(".")[0] in _PACKAGES
        )
    is_there = function.__code__.co_filename.startswith(_FOLDERS)
    return is_there and is_original(getattr(function, "__wrapped__", None))


def check_functions(owner: Any, names: Iterable[str]) -> None:
    """``owner`` is a class or a Python module. It need not have them all."""
    for name in names:
        if not is_original(getattr(owner, name, None)):
            raise NotServedError(f"{owner.__name__}.{name} has been replaced")


def edit_of(module: torch.nn.Module) -> str | None:
    """What a call of this very module would run beside the ``forward`` of its class."""
    own = vars(module)
    if own["_forward_hooks"] or own["_forward_pre_hooks"]:
        hooks = [*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values()]
        # transformers leaves its own in place once it has recorded outputs.
        if any(getattr(it, "__name__", None) != "output_capturing_hook" or not is_original(it) for it in hooks):
            return "has a hook"
    if "_norm" in own:
        return "has a _norm of its own"
    if "forward" in own and not keeps_its_forward(module):
        is_fused = isinstance(own["forward"], partial) and own["forward"].func.__module__ == _fusions.__name__
        if not is_fused:
            return "is placed by accelerate" if "_hf_hook" in own else "has a forward of its own"
    return "has gradient checkpointing" if own["training"] and own.get("gradient_checkpointing") else None
