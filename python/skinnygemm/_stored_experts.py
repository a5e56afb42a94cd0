"""The experts of a checkpoint, before they are read."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from skinnygemm import _core, _selection
from skinnygemm._errors import CheckpointWarning

_Value = TypeVar("_Value")


class StoredStack:
    """One projection of a layer's experts, from ``Checkpoint.stacks`` or an ``ExpertLayer``."""

    __module__ = "skinnygemm"

    def __init__(self, stack: _core.StoredStack) -> None:
        self._stack = stack

    @property
    def name(self) -> str:
        """The name of its layers without the expert's number, such as ``mlp.experts.down_proj``."""
        return self._stack.name()

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(E, N, K)``. If its experts differ in shape, N and K are those of the first."""
        return self._stack.shape()

    @property
    def indices(self) -> list[int]:
        """The number that the model gives each of its experts, in the stack's order."""
        return self._stack.indices()

    @property
    def expert_map(self) -> npt.NDArray[np.int32]:
        """For each of the model's numbers, its place in this stack, or -1. It is the ``expert_map`` of a call."""
        return np.array(self._stack.expert_map(), np.int32)

    @property
    def layers(self) -> list[list[str]]:
        """For each expert, the names of the layers whose rows make its matrix: one, or the gate and then up."""
        return self._stack.layers()

    def select(self, indices: Iterable[int]) -> "StoredStack":
        """The experts with these numbers, in this order, such as the share of one device."""
        return StoredStack(self._stack.select(_selection.experts(indices, self.indices)))

    def groups(self) -> list["StoredStack"]:
        """Its experts, in as few stacks as have one shape and format each. No code is read."""
        return [StoredStack(group) for group in self._stack.groups()]

    def weight(self, device: Any = "cpu", *, rows: slice | None = None, columns: slice | None = None) -> _core.Weight:
        """Read one expert after the other into a stack for ``device``. They must have one shape and format.

        With ``rows`` or ``columns``, only that part of each is read.
        """
        _, n, k = self.shape
        part = _selection.ends("rows", rows, n) + _selection.ends("columns", columns, k)
        weight, warning = self._stack.weight(device, part)
        if warning is not None:
            warnings.warn(warning, CheckpointWarning, stacklevel=2)
        return weight

    def bias(self) -> npt.NDArray[Any] | None:
        """Its ``[E, N]`` bias as a NumPy array, or None if no expert has one. One that lacks it gets zeros."""
        return self._stack.bias()

    def __repr__(self) -> str:
        return f"StoredStack({self.name!r}, {self.shape})"


class ExpertLayer:
    """The two stacks that ``experts`` takes, from ``Checkpoint.expert_layers``. Both have the same experts."""

    __module__ = "skinnygemm"

    def __init__(self, layer: _core.ExpertLayer) -> None:
        self._layer = layer

    @property
    def name(self) -> str:
        """What the names of its stacks start with, such as ``model.layers.0.mlp.experts``, or ``blk.0`` in GGUF."""
        return self._layer.name()

    @property
    def gate_up(self) -> StoredStack:
        """``(E, 2I, H)``, or ``(E, I, H)`` without a gate.

        If the files have gate and up apart, the gate's rows come first. Otherwise rows keep the file's order.
        """
        return StoredStack(self._layer.gate_up())

    @property
    def down(self) -> StoredStack:
        """``(E, H, I)``."""
        return StoredStack(self._layer.down())

    @property
    def is_gated(self) -> bool:
        """Whether it needs a gated activation."""
        return self._layer.is_gated()

    @property
    def is_interleaved(self) -> bool:
        """Whether each row of the gate is followed by its partner, as in gpt-oss's safetensors."""
        return self._layer.is_interleaved()

    def select(self, indices: Iterable[int]) -> "ExpertLayer":
        """The experts with these numbers, in this order, such as the share of one device."""
        return ExpertLayer(self._layer.select(_selection.experts(indices, self.down.indices)))

    def groups(self) -> list["ExpertLayer"]:
        """Its experts, in as few layers as have one shape and format in each stack. Most models have one.

        The results of the groups, each called with its ``expert_map``, add up to that of the layer. No code is read.
        """
        return [ExpertLayer(group) for group in self._layer.groups()]

    def __repr__(self) -> str:
        return f"ExpertLayer({self.name!r}, gate_up={self.gate_up.shape}, down={self.down.shape})"


class ByName(Mapping[str, _Value]):
    """The stacks or the expert layers of ``model``. Each is made when it is looked up, so only a faulty one fails."""

    def __init__(self, model: str, kind: str, names: Iterable[str], make: Callable[[str], _Value]) -> None:
        self._model, self._kind, self._names, self._make = model, kind, dict.fromkeys(names), make

    def __getitem__(self, name: str) -> _Value:
        if name not in self:
            raise _selection.unknown(self._model, self._kind, name, self)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} {self._kind}s of {self._model!r}>"
