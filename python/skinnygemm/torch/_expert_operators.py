"""``experts`` and ``grouped_linear`` on tensors: as registered operators for the compiler, and else as direct calls.

As with ``linear``, an operator takes a packed stack as its buffer and the text of its packing. With ``transposed``, a
stack that is a tensor has the shape ``[E, K, N]``.
"""

from typing import Any

import torch

from skinnygemm import _core
from skinnygemm._errors import ArgumentError
from skinnygemm.torch._module import needs_operator
from skinnygemm.torch._operator import parse, refuse_gradients, texts
from skinnygemm.torch._tensor import PackedTensor


def operand(stack: torch.Tensor, text: str, transposed: bool) -> _core.Weight | torch.Tensor:
    """What the kernels read, as ``[E, N, K]``."""
    if text:
        return parse(text).over(stack)
    if isinstance(stack, PackedTensor):
        if stack._is_all(transposed):
            return stack._contents.ready or stack._contents.operand(stack.dtype)
        stack = stack._dense()
    return stack.mT if transposed else stack


def _rows(operation: str, stack: torch.Tensor, text: str, transposed: bool, columns: int | None) -> int:
    """N of a stack, whose K must be ``columns``."""
    shape = parse(text).shape if text else (stack.mT if transposed else stack).shape
    if len(shape) != 3 or (columns is not None and shape[2] != columns):
        raise ArgumentError(f"{operation}: the rows of x have {columns} elements, but the stack is {list(shape)}")
    return shape[1]


def _check_devices(operation: str, x: torch.Tensor, *others: torch.Tensor | None) -> None:
    """A fake function also runs if only one operand is on the meta device, and must not make up a result then."""
    for other in others:
        if other is not None and other.device != x.device:
            raise ArgumentError(f"{operation}: x is on {x.device} but another operand is on {other.device}")


def _run_experts(
    x: torch.Tensor,
    stacks: list[torch.Tensor],
    packings: str,
    transposed: bool,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    weights_on_input: bool,
    batch_invariant: bool,
    quantize_x: str | None,
) -> torch.Tensor:
    gate_up_text, down_text = texts(packings, stacks)
    return _core.experts(
        x,
        operand(stacks[0], gate_up_text, transposed),
        operand(stacks[1], down_text, transposed),
        ids,
        weights,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        weights_on_input=weights_on_input,
        batch_invariant=batch_invariant,
        quantize_x=quantize_x,
    )


def _run_grouped_linear(
    x: torch.Tensor,
    stacks: list[torch.Tensor],
    packings: str,
    transposed: bool,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    batch_invariant: bool,
    out_dtype: torch.dtype,
    quantize_x: str | None,
) -> torch.Tensor:
    stack = operand(stacks[0], packings, transposed)
    return _core.grouped_linear(
        x,
        stack,
        ids,
        expert_map=expert_map,
        batch_invariant=batch_invariant,
        out_dtype=out_dtype,
        quantize_x=quantize_x,
    )


_experts = torch.library.custom_op("skinnygemm::experts", _run_experts, mutates_args=())
_grouped_linear = torch.library.custom_op("skinnygemm::grouped_linear", _run_grouped_linear, mutates_args=())
refuse_gradients(_experts)
refuse_gradients(_grouped_linear)


@_experts.register_fake
def _sum(x: torch.Tensor, stacks: Any, packings: str, transposed: bool, *more: Any) -> torch.Tensor:
    _check_devices("experts", x, *stacks, *more[:4])
    gate_up_text, down_text = texts(packings, stacks)
    _rows("experts", stacks[0], gate_up_text, transposed, x.shape[-1])
    return x.new_empty((*x.shape[:-1], _rows("experts", stacks[1], down_text, transposed, None)))


@_grouped_linear.register_fake
def _products(
    x: torch.Tensor,
    stacks: Any,
    packings: str,
    transposed: bool,
    ids: Any,
    expert_map: Any,
    _: bool,
    out_dtype: Any,
    quantize_x: Any,
) -> torch.Tensor:
    _check_devices("grouped_linear", x, *stacks, ids, expert_map)
    rows = _rows("grouped_linear", stacks[0], packings, transposed, x.shape[-1])
    return x.new_empty((*ids.shape, rows), dtype=out_dtype)


def experts(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, *more: Any) -> torch.Tensor:
    """``more`` is the arguments of the operator from ``transposed`` on."""
    run: Any = _experts if needs_operator(gate_up) else _run_experts
    result: torch.Tensor = run(x, [gate_up, down], "", *more)
    return result


def grouped_linear(x: torch.Tensor, stack: torch.Tensor, *more: Any) -> torch.Tensor:
    """``more`` is the arguments of the operator from ``transposed`` on."""
    run: Any = _grouped_linear if needs_operator(stack) else _run_grouped_linear
    result: torch.Tensor = run(x, [stack], "", *more)
    return result
