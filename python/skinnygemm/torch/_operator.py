"""The registered operators, which ``torch.compile`` leaves whole. A packed weight is its buffer and a text."""

import functools
from typing import Any

import torch

from skinnygemm import _core, _streams
from skinnygemm._errors import NO_GRADIENT, ArgumentError

if torch.__version__ < "2.7":
    raise ImportError(f"skinnygemm.torch needs PyTorch 2.7 or later, not {torch.__version__}")

CURVES_OF_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}

parse = functools.lru_cache(maxsize=4096)(_core.Packing)


def compute(
    x: torch.Tensor,
    weights: list[Any],
    biases: list[torch.Tensor],
    residual: torch.Tensor | None,
    activation: str | None,
    batch_invariant: bool,
    out_dtype: torch.dtype | None,
    quantize_x: str | None,
) -> torch.Tensor:
    """``linear`` with the rows of ``weights`` as one weight. Several take no residual or type, and only a gate."""
    if len(weights) > 1:
        joined = _core.joined_linear(x, weights, biases, activation, batch_invariant, quantize_x)
        if joined is not None:
            return joined
    call = functools.partial(_core.linear, x, batch_invariant=batch_invariant, quantize_x=quantize_x)
    if len(weights) == 1:
        return call(weights[0], *biases, activation=activation, residual=residual, out_dtype=out_dtype)
    # They no longer lie together, as after one was replaced.
    parts = [(weight, *biases[i : i + 1]) for i, weight in enumerate(weights)]
    if activation is None:
        return torch.cat([call(*part) for part in parts], -1)
    gate = call(*parts[0], activation=CURVES_OF_GATES[activation], out_dtype=torch.float32)
    return (gate * call(*parts[1], out_dtype=torch.float32)).to(_natural_type(x))


def activation_text(activation: Any) -> Any:
    """An activation as an operator takes it. The compiler cannot call ``str`` on a ``Swiglu``, but reads attributes."""
    if not isinstance(activation, _core.Swiglu):
        return activation
    limit = "" if activation.limit is None else f",limit={activation.limit}"
    order = ",interleaved" if activation.interleaved else ""
    return f"swiglu(alpha={activation.alpha},beta={activation.beta}{limit}{order})"


def _natural_type(x: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if x.itemsize == 1 else x.dtype


def texts(packings: str, weights: list[torch.Tensor]) -> list[str]:
    return packings.split(";") if packings else [""] * len(weights)


@torch.library.custom_op("skinnygemm::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    packings: str,
    biases: list[torch.Tensor],
    residual: torch.Tensor | None,
    activation: str | None,
    batch_invariant: bool,
    out_dtype: torch.dtype | None,
    quantize_x: str | None = None,
) -> torch.Tensor:
    """As ``compute``. ``packings`` has the packing of each weight that is a buffer of bytes, with ";" between."""
    pairs = zip(weights, texts(packings, weights), strict=True)
    operands = [parse(text).over(weight) if text else weight for weight, text in pairs]
    return compute(x, operands, biases, residual, activation, batch_invariant, out_dtype, quantize_x)


@linear.register_fake
def _result(
    x: torch.Tensor,
    weights: Any,
    packings: str,
    biases: Any,
    residual: Any,
    activation: Any,
    _: bool,
    out_dtype: Any,
    quantize_x: Any = None,
) -> torch.Tensor:
    rows = 0
    for weight, text in zip(weights, texts(packings, weights), strict=True):
        shape = parse(text).shape if text else weight.shape
        if len(shape) != 2:
            raise ArgumentError(f"linear: weight must have two dimensions, [N, K], but its shape is {list(shape)}")
        n, k = shape
        if (weight.device, k) != (x.device, x.shape[-1]):
            raise ArgumentError(f"linear: x is {list(x.shape)} on {x.device} but weight is {[n, k]} on {weight.device}")
        rows += n
    # This also runs if only a bias is on the meta device, and must not make up a result then.
    for addend in [*biases, x if residual is None else residual]:
        if addend.device != x.device:
            raise ArgumentError(f"linear: x is on {x.device} but a bias or residual is on {addend.device}")
    columns = rows // 2 if activation is not None and _core.is_gated(activation) else rows
    return x.new_empty((*x.shape[:-1], columns), dtype=out_dtype or _natural_type(x))


# It works on the host, so a CUDA graph cannot hold it. PyTorch knows that tag from version 2.8 on.
_ON_THE_HOST: dict[str, Any] = {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("skinnygemm::dequantize", mutates_args=(), **_ON_THE_HOST)
def dequantize(buffer: torch.Tensor, packing: str) -> torch.Tensor:
    return torch.from_numpy(parse(packing).over(buffer).dequantize()).to(buffer.device)


@dequantize.register_fake
def _values(buffer: torch.Tensor, packing: str) -> torch.Tensor:
    return buffer.new_empty(parse(packing).shape, dtype=torch.float32)


@torch.library.custom_op("skinnygemm::clone", mutates_args=())
def clone(buffer: torch.Tensor) -> torch.Tensor:
    """A copy that has finished before a kernel reads it, which the compiler's own need not have."""
    copy = buffer.clone()
    _streams.wait_for(copy)
    return copy


@clone.register_fake
def _copy(buffer: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(buffer)


# The compiler traces the backward pass ahead of time. As an operator, the refusal waits until that pass is run.
@torch.library.custom_op("skinnygemm::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise ArgumentError(NO_GRADIENT)


@_refuse_gradient.register_fake
def _gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _kind(value: Any) -> Any:
    """The shape and type of a tensor that wants a gradient, a list of those for a list, and otherwise None."""
    if isinstance(value, list):
        return [_kind(it) for it in value]
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) and value.requires_grad else None


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.kinds = [_kind(it) for it in inputs]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    def refusal(kind: Any) -> Any:
        return [refusal(it) for it in kind] if isinstance(kind, list) else kind and _refuse_gradient(gradient, *kind)

    return tuple(map(refusal, ctx.kinds))


def refuse_gradients(operator: Any) -> None:
    """Have a backward pass through the operator raise an error."""
    operator.register_autograd(_backward, setup_context=_remember)


refuse_gradients(linear)
