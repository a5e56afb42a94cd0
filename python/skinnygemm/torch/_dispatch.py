"""What each of PyTorch's operators does with a ``PackedTensor``.

A few have a rule. Of the others, a view shares the contents, a write goes through the dequantized values and is stored
again, and anything else just gets those values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from skinnygemm.torch import _expert_operators, _operator  # noqa: F401
from skinnygemm.torch._contents import Contents, Memory
from skinnygemm.torch._tensor import FLOATS, Geometry, PackedTensor, wrap

aten = torch.ops.aten
# A rule gives NotImplemented where the general way must serve.
_RULES: dict[Any, Callable[..., Any]] = {}


def _rule(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def _is_traced(tensor: PackedTensor) -> bool:
    """Whether the compiler has put a tensor of its own in place of the buffer."""
    return type(tensor._contents.memory.buffer) is not torch.Tensor


def _plain(value: Any) -> Any:
    return tree_map_only(PackedTensor, PackedTensor._dense, value)


@_rule(aten.detach.default, aten.alias.default)
def _alias(tensor: PackedTensor) -> Any:
    return tensor._view(Geometry.of(tensor))


def _view(operator: Any, tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch works out the geometry, on a tensor that has no memory."""
    shape = Geometry.of_all(tensor._contents.memory).shape
    hollow = torch.empty(shape, dtype=tensor.dtype, device="meta").as_strided(*Geometry.of(tensor))

    def view_like(result: torch.Tensor) -> PackedTensor:
        if result.dtype != tensor.dtype or result.is_neg():
            raise tensor._contents.refusal(f"be viewed through {operator}")
        return tensor._view(Geometry.of(result))

    return tree_map_only(torch.Tensor, view_like, operator(hollow, *args, **kwargs))


@_rule(aten.clone.default, aten._to_copy.default)
def _copy(
    tensor: PackedTensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **more: Any
) -> Any:
    """A copy stays packed, whichever type of float it stands for."""
    contents, dtype, device = tensor._contents, dtype or tensor.dtype, torch.device(device or tensor.device)
    keeps_strides = memory_format in (None, torch.preserve_format) or tensor.is_contiguous()
    is_whole = (tensor._is_all(False) or tensor._is_all(True)) and keeps_strides
    if not is_whole or dtype not in (*FLOATS, torch.float64) or more.get("layout") not in (None, torch.strided):
        return NotImplemented
    buffer, packing = contents.memory
    if packing is None:
        return wrap(
            Contents(Memory(buffer.to(device, dtype, copy=True), None), contents.layer), dtype, Geometry.of(tensor)
        )
    if not _is_traced(tensor):
        return wrap(contents.copy(device), dtype, Geometry.of(tensor))
    if device != tensor.device:
        return NotImplemented
    return wrap(Contents(Memory(_operator.clone(buffer), packing)), dtype, Geometry.of(tensor))


@_rule(aten._pin_memory.default)
def _pin(tensor: PackedTensor, device: Any = None) -> Any:
    buffer, packing = tensor._contents.memory
    return wrap(
        Contents(Memory(buffer.pin_memory(), packing), tensor._contents.layer), tensor.dtype, Geometry.of(tensor)
    )


@_rule(aten.is_pinned.default)
def _is_pinned(tensor: PackedTensor, device: Any = None) -> Any:
    return tensor._contents.memory.buffer.is_pinned()


@_rule(aten.record_stream.default)
def _record_stream(tensor: PackedTensor, stream: Any) -> Any:
    return aten.record_stream.default(tensor._contents.memory.buffer, stream)


@_rule(aten.copy_.default)
def _overwrite(tensor: Any, source: Any, non_blocking: bool = False) -> Any:
    """One packed weight takes the values of another exactly, and its format with them."""
    are_packed = all(isinstance(it, PackedTensor) and not _is_traced(it) for it in (tensor, source))
    are_whole = are_packed and any(tensor._is_all(it) and source._is_all(it) for it in (False, True))
    if not are_whole or tensor.shape != source.shape or source._is_dense():
        return NotImplemented
    tensor._contents.overwrite(source._contents)
    return tensor


def _buffers(weights: list[Any], transposed: bool) -> tuple[list[torch.Tensor], str]:
    """Weights as our operators take them: each a plain tensor or a buffer, and the text of the packings."""
    tensors, texts = [], []
    for weight in weights:
        if isinstance(weight, PackedTensor) and weight._is_all(transposed) and not weight._is_dense():
            buffer, packing = weight._contents.runnable()
        elif isinstance(weight, PackedTensor) and weight._whole_contents and weight._is_dense():
            buffer, packing = weight._contents.memory
        else:
            buffer, packing = _plain(weight), None
        tensors.append(buffer)
        texts.append("" if packing is None else str(packing))
    return tensors, ";".join(texts)


@_rule(torch.ops.skinnygemm.linear.default)
def _linear(x: Any, weights: list[Any], packings: str, *more: Any) -> Any:
    tensors, texts = _buffers(weights, False)
    return _operator.linear(_plain(x), tensors, packings or texts, *_plain(more))


def _on_stacks(operator: Any, x: Any, stacks: list[Any], packings: str, transposed: bool, *more: Any) -> Any:
    tensors, texts = _buffers(stacks, transposed)
    return operator(_plain(x), tensors, packings or texts, transposed, *_plain(more))


for _it in (torch.ops.skinnygemm.experts.default, torch.ops.skinnygemm.grouped_linear.default):
    _RULES[_it] = partial(_on_stacks, _it)


def _matrix(tensor: Any) -> tuple[PackedTensor, bool] | None:
    """If each matrix of a tensor is the same whole weight or its transpose: that weight, and which of the two."""
    if not isinstance(tensor, PackedTensor) or (tensor.ndim == 3 and tensor.stride(0) != 0 and len(tensor) != 1):
        return None
    whole = Geometry.of_all(tensor._contents.memory)
    if len(whole.shape) != 2:
        return None
    own = Geometry(tuple(tensor.shape[-2:]), tensor.stride()[-2:], int(tensor.storage_offset()))
    for is_transposed, geometry in enumerate([whole, whole.transposed()]):
        if own == geometry:
            return tensor._view(None), bool(is_transposed)
    return None


def _multiply(x: Any, weight: PackedTensor, biases: list[Any]) -> Any:
    # PyTorch has the error for these.
    if x.dtype != weight.dtype or x.dtype not in FLOATS or x.shape[-1] != weight.shape[1]:
        return NotImplemented
    return _linear(x, [weight], "", biases, None, None, False, None)


@_rule(aten.mm.default, aten.bmm.default)
def _product(left: Any, right: Any) -> Any:
    """``x @ weight.T`` and ``weight @ x`` run on the kernels."""
    if left.ndim != right.ndim or left.shape[:-2] != right.shape[:-2]:
        return NotImplemented
    if (found := _matrix(right)) and found[1]:
        return _multiply(left, found[0], [])
    if (found := _matrix(left)) and not found[1]:
        result = _multiply(_plain(right).mT, found[0], [])
        return result if result is NotImplemented else result.mT.contiguous()
    return NotImplemented


@_rule(aten.mv.default)
def _product_with_vector(matrix: Any, vector: Any) -> Any:
    found = _matrix(matrix)
    return _multiply(vector, found[0], []) if found and not found[1] and vector.ndim == 1 else NotImplemented


@_rule(aten.addmm.default)
def _product_with_bias(bias: Any, x: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    found = _matrix(right)
    is_plain = beta == 1 and alpha == 1 and x.ndim == 2 and bias.dtype == x.dtype
    return _multiply(x, found[0], [bias]) if found and found[1] and is_plain else NotImplemented


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[PackedTensor]:
    arguments = operator._schema.arguments
    given = dict(zip((it.name for it in arguments), args, strict=False)) | kwargs
    targets = [given.get(it.name) for it in arguments if it.alias_info is not None and it.alias_info.is_write]
    return [it for it in tree_leaves(targets) if isinstance(it, PackedTensor)]


def _write(operator: Any, targets: list[PackedTensor], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in operator.tags:
        raise targets[0]._contents.refusal(f"change its shape or its memory through {operator}")
    if any(map(_is_traced, targets)):
        raise targets[0]._contents.refusal("be written within compiled code")
    # In f32 the values are exact, so that scaling them by a power of two keeps their format. Other operators insist
    # that their operands have one type.
    is_exact = torch.Tag.pointwise in operator.tags and "out" not in kwargs and targets[0].dtype in FLOATS
    values = {
        it._contents: it._all_values(torch.float32 if is_exact and not it._is_dense() else it.dtype) for it in targets
    }
    originals: dict[int, tuple[torch.Tensor, PackedTensor]] = {}

    def stand_in(tensor: PackedTensor) -> torch.Tensor:
        if tensor._contents not in values:
            return tensor._dense()
        view = tensor._within(values[tensor._contents].detach())
        originals[id(view)] = view, tensor
        return view

    args, kwargs = tree_map_only(PackedTensor, stand_in, (args, kwargs))
    result = operator(*args, **kwargs)
    for view, tensor in originals.values():
        if view.shape != tensor.shape:
            raise tensor._contents.refusal(f"be resized by {operator}")
    for tensor in {it._contents: it for it in targets}.values():
        if not (tensor._is_dense() or tensor.is_meta):
            tensor._contents.assign(values[tensor._contents], tensor.dtype)
    return tree_map_only(torch.Tensor, lambda it: originals.get(id(it), (it, it))[1], result)


def _needs_no_values(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return bool(name.startswith("new_") or name.endswith("_like"))


def dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(operator)
    if rule is not None and (result := rule(*args, **kwargs)) is not NotImplemented:
        return result
    # In inference mode, operators such as `linear` come before PyTorch has expressed them through others.
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if targets := _written(operator, args, kwargs):
        return _write(operator, targets, args, kwargs)
    first = args[0] if args else None
    if isinstance(first, PackedTensor) and operator.is_view:
        return _view(operator, *args, **kwargs)
    if isinstance(first, PackedTensor) and _needs_no_values(operator):
        args = (torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:])
    return operator(*_plain(args), **_plain(kwargs))


PackedTensor._dispatch = staticmethod(dispatch)
