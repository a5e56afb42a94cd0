"""Plans, without running them."""

from collections.abc import Callable
from typing import Any

from skinnygemm import _core
from skinnygemm._errors import ArgumentTypeError

_OPERATIONS = (
    _core.cast,
    _core.dequantize_linear,
    _core.dynamic_quantize,
    _core.experts,
    _core.fake_quantize,
    _core.grouped_linear,
    _core.linear,
    _core.quantize_linear,
    _core.reduce_absmax,
    _core.reduce_max,
    _core.reduce_mean,
    _core.reduce_min,
    _core.reduce_sum,
)


def explain(operation: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> _core.Plan:
    """Say how ``operation(*args, **kwargs)`` would run, and why each other kernel was not chosen.

    With ``target``, such as ``"sm_90a"``, the plan is for that kind of processor, which need not be present.
    Nothing is compiled, launched or written.
    """
    if not any(operation is known for known in _OPERATIONS):
        raise ArgumentTypeError(
            f"explain: the first argument must be an operation, as in explain(sg.linear, x, weight), "
            f"not a {type(operation).__name__}"
        )
    return _core.explain(operation, args, kwargs, target)
