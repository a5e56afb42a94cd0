"""Tells a user's ``forward`` from the one that transformers gives a norm or an activation as it loads a model on a GPU.

That one is a kernel from the Hugging Face Hub. It computes what the class does, so our code may stand in for either.
The package ``kernels`` binds it to the module, and notes where it came from in ``_kernel_repo``.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, cast

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_default(role: str, repository: str, function: Any) -> bool:
    """A kernel that the user has chosen may compute something else."""
    from transformers.integrations import hub_kernels

    defaults: Any = getattr(hub_kernels, "get_kernel_mapping_transformers", dict)()
    of_devices = defaults.get(role, {}).values()
    layers = (it for modes in of_devices for it in (modes.values() if isinstance(modes, dict) else [modes]))
    return (repository, function.__qualname__) in (
        (getattr(it, "_repo_id", None), f"{it.layer_name}.forward") for it in layers
    )


def _has_default(module: Any) -> bool:
    forward, source = module.__dict__.get("forward"), module.__dict__.get("_kernel_repo")
    if source is None or not isinstance(forward, MethodType):
        return False
    return bool(_is_default(module.kernel_layer_name, getattr(source, "_repo_id", ""), forward.__func__))


def keeps_its_forward(module: Any) -> bool:
    """Whether the module's ``forward`` computes what that of its class does."""
    forward, kind = module.__dict__.get("forward"), cast(Any, type(module))
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return forward is None
    # A pickle brings a kernel back as the method of the class.
    return forward.__func__ is kind.forward or _has_default(module)


@contextmanager
def set_aside(model: torch.nn.Module) -> Iterator[None]:
    """Within it, those modules run their class's code, which takes any device and type."""
    kernels = {it: vars(it).pop("forward") for it in model.modules() if _has_default(it)}
    try:
        yield
    finally:
        for module, forward in kernels.items():
            vars(module)["forward"] = forward
