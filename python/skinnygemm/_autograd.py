"""Keeps autograd and the tracers from missing a call. The native module imports this once one of them is active."""

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from skinnygemm._errors import NO_GRADIENT, ArgumentError


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, result: list[torch.Tensor], *_inputs: torch.Tensor) -> torch.Tensor:
        # In a list, so that autograd takes it for a new tensor and not for an input that is passed through.
        return result[0]

    @staticmethod
    def backward(_ctx: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise ArgumentError(NO_GRADIENT)


def refuse_gradient(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    """Tie ``result`` to ``inputs``, so that a backward pass fails instead of silently leaving them out."""
    apply: Any = _InferenceOnly.apply
    tied: torch.Tensor = apply([result], *inputs)
    return tied


def refuse_tracers(operation: str, tensors: list[torch.Tensor]) -> None:
    """Fail if a trace or a tangent would be made without this call, which is not one of PyTorch's operators."""
    if torch._C._is_tracing():
        raise ArgumentError(
            f"{operation}: torch.jit.trace cannot record it, nor can the ONNX exporter that is built on that; "
            f"use torch.compile or torch.export on a module of sg.torch"
        )
    modes = torch._C._TorchDispatchModeKey
    is_traced = any(torch._C._get_dispatch_mode(mode) for mode in (modes.PROXY, modes.FAKE))
    if is_traced or torch._ops._get_dispatch_mode_pre_dispatch(modes.PROXY):
        raise ArgumentError(f"{operation}: make_fx and fake tensors see only operators; use a module of sg.torch")
    # Within one of PyTorch's operators, autograd has seen to the tangents already.
    is_within = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if not is_within and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise ArgumentError(f"{operation}: {NO_GRADIENT}")
