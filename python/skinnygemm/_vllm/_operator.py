"""The operators of vLLM's layers, which its compilation leaves whole.

vLLM keeps compiled graphs under a key that knows nothing of a weight's values, on which its packing depends. Its
offloaders also pass the bytes of many layers through one buffer. So a graph takes the bytes and a *handle*: a tensor of
one byte that stands for a Python object, which says what they mean when the call runs.
"""

from typing import Any

import torch

from skinnygemm import _core
from skinnygemm._errors import ArgumentError

# Unlike torch.library.custom_op, this adds no Python of its own to a call.
_LIBRARY = torch.library.Library("skinnygemm", "FRAGMENT")
# vLLM's own operator for each gated activation.
_GATES = {"swiglu": "silu_and_mul", "geglu": "gelu_and_mul", "geglu_tanh": "gelu_tanh_and_mul"}
_MOST_GATED_TOKENS = 128


def new_handle(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device=device)


def attach(handle: torch.Tensor, meaning: Any) -> None:
    vars(handle.untyped_storage())["skinnygemm"] = meaning


def _meaning(handle: torch.Tensor) -> Any:
    try:
        return vars(handle.untyped_storage())["skinnygemm"]
    except KeyError:
        raise ArgumentError("skinnygemm: a layer was called before it had loaded, or was copied since") from None


def _define(name: str, run: Any, describe: Any) -> Any:
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"skinnygemm::{name}", describe, lib=_LIBRARY)
    return getattr(torch.ops.skinnygemm, name).default


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    handle: torch.Tensor | None,
    columns: int,
    bias: torch.Tensor | None,
    batch_invariant: bool,
    out_dtype: torch.dtype | None,
    rms_norm: torch.Tensor | None = None,
    eps: float | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """``columns`` is the width of the result. A dense weight has no handle."""
    # A fused gate keeps the tensor cores idle while it is computed. With many tokens, a kernel of its own costs less.
    is_apart = activation in _GATES and residual is None and x.is_cuda and not batch_invariant
    if is_apart and x.numel() > _MOST_GATED_TOKENS * x.shape[-1]:
        both = _linear(x, weight, handle, 2 * columns, bias, False, out_dtype, rms_norm, eps)
        result = both.new_empty((*both.shape[:-1], columns))
        getattr(torch.ops._C, _GATES[str(activation)])(result, both)
        return result
    return _core.linear(
        x,
        weight if handle is None else _meaning(handle).over(weight),
        bias,
        batch_invariant=batch_invariant,
        out_dtype=out_dtype,
        rms_norm=rms_norm,
        eps=eps,
        activation=activation,
        residual=residual,
    )


def _product(x: Any, weight: Any, handle: Any, columns: int, bias: Any, _: bool, out_dtype: Any, *a: Any) -> Any:
    return x.new_empty((*x.shape[:-1], columns), dtype=out_dtype)


def _experts(
    x: torch.Tensor,
    handle: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
) -> torch.Tensor:
    result: torch.Tensor = _meaning(handle).run(x, ids, weights, gate_up, down, gate_up_bias, down_bias)
    return result


layer_linear = _define("layer_linear", _linear, _product)
layer_experts = _define("layer_experts", _experts, lambda x, *_: x.new_empty(x.shape))
