"""Checks what a caller picks from a checkpoint: a name, a slice or some experts."""

import difflib
import itertools
import operator
from collections.abc import Iterable

from skinnygemm._errors import ArgumentError, ArgumentTypeError, UnknownLayerError

# Comparing a name with more than this many takes too long for a hint.
_MOST_COMPARED = 2000


def unknown(model: str, kind: str, name: object, names: Iterable[str]) -> UnknownLayerError:
    """The error for a name that is not among ``names``. ``kind`` is what those are, such as "layer"."""
    near = difflib.get_close_matches(str(name)[:200], list(itertools.islice(names, _MOST_COMPARED)), 1, 0)
    hint = f"its {kind}s have names such as {near[0]!r}" if near else "it has none"
    return UnknownLayerError(f"{model!r} has no {kind} {name!r}; {hint}")


def ends(what: str, part: slice | None, size: int) -> list[int]:
    """Python would clip a slice that reaches too far, and hide the mistake."""
    part = slice(None) if part is None else part
    try:
        start = 0 if part.start is None else operator.index(part.start)
        stop = size if part.stop is None else operator.index(part.stop)
        step = part.step
    except (AttributeError, TypeError):
        raise ArgumentTypeError(f"weight: {what} is {part!r}; it must be a slice of integers") from None
    if step not in (None, 1) or not 0 <= start < stop <= size:
        raise ArgumentError(f"weight: {what} is {part!r}; it must have 0 <= start < stop <= {size}, and no step")
    return [start, stop]


def experts(indices: Iterable[int], present: Iterable[int]) -> list[int]:
    """At least one of the numbers that are ``present``, and none twice."""
    try:
        chosen = [operator.index(index) for index in indices]
    except TypeError:
        raise ArgumentTypeError(f"select: indices is {indices!r}; it must be integers, such as a range") from None
    known, seen = set(present), set()
    if not chosen:
        raise ArgumentError("select: indices is empty; give at least one expert")
    for index in chosen:
        if index not in known:
            raise ArgumentError(f"select: there is no expert {index} among {len(known)} from {min(known)} on")
        if index in seen:
            raise ArgumentError(f"select: indices has expert {index} twice")
        seen.add(index)
    return chosen
