"""The memory behind a ``PackedTensor``. It is to that what a storage is to a tensor: all views share it."""

import itertools
import os
import tempfile
import warnings
from typing import NamedTuple

import torch

from skinnygemm import _core, _streams
from skinnygemm._errors import ArgumentError, Error, PerformanceWarning

CPU = torch.device("cpu")
_SERIAL_NUMBERS = itertools.count(1)


class CannotJoinError(Error):
    """Says why some weights cannot share a buffer."""


class Memory(NamedTuple):
    """Packed bytes and what they mean. Without a packing, ``buffer`` is the values themselves, contiguous."""

    buffer: torch.Tensor
    packing: _core.Packing | None


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    # An inference tensor could not be loaded into later.
    with torch.inference_mode(False):
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
    if buffer.is_cpu:
        _core.ask_for_huge_pages(buffer)
    return buffer


def store(weight: _core.Weight, device: torch.device) -> Memory:
    """Copy the bytes of a weight to a new tensor, as they are."""
    buffer = _allocate(weight.nbytes, device)
    _core.copy_into(weight, buffer)
    return Memory(buffer, _core.Packing.of(weight))


def _shares_its_buffer(packing: _core.Packing) -> bool:
    return packing != packing.alone()


def _copy_rows(source: torch.Tensor, its_packing: _core.Packing, to: torch.Tensor, packing: _core.Packing) -> None:
    ranges = zip([*its_packing.planes(), its_packing.columns()], [*packing.planes(), packing.columns()], strict=True)
    for (start, end), (to_start, to_end) in ranges:
        to[to_start:to_end].copy_(source[start:end])
    _streams.wait_for(to)


def _same_columns(a: torch.Tensor, a_packing: _core.Packing, b: torch.Tensor, b_packing: _core.Packing) -> bool:
    """With act-order, the weights in one buffer must order their columns alike."""
    return torch.equal(a[slice(*a_packing.columns())].cpu(), b[slice(*b_packing.columns())].cpu())


class Contents:
    """On the host, the bytes stay packed for the device that last needed them, so that an offloader only copies.

    ``layer`` is a name for messages.
    """

    def __init__(self, memory: Memory, layer: str | None = None) -> None:
        self.layer, self.serial_number = layer, next(_SERIAL_NUMBERS)
        # Memory that a CUDA graph may still read.
        self._retired: list[torch.Tensor] = []
        self._hold(memory)

    def _hold(self, memory: Memory) -> None:
        self.memory = memory
        # The native module takes this without calling `operand`, which sets it.
        self.ready: _core.Weight | None = None

    def describe(self) -> str:
        what = "dense" if self.memory.packing is None else self.memory.packing.format
        return f"this {what} weight" if self.layer is None else f"the {what} weight of {self.layer!r}"

    def refusal(self, what: str) -> ArgumentError:
        hint = "its layer's name in skip" if self.layer is None else f"skip=[{self.layer!r}]"
        return ArgumentError(f"{self.describe()} cannot {what}; to keep it a plain tensor, patch or load with {hint}")

    def weight(self) -> _core.Weight:
        """The values as a ``Weight``. It shares the memory, so it is good only until the next write."""
        buffer, packing = self.memory
        if buffer.is_meta:
            raise self.refusal("be read while it is on the meta device, as when it is offloaded")
        if packing is not None:
            return packing.over(buffer)
        format = _core.Format(str(buffer.dtype).removeprefix("torch."))
        return _core.quantize_for(buffer, format, _core.Staged(buffer.device))

    def runnable(self) -> Memory:
        """The memory, repacked first if it came from a GPU and has not run on the CPU since."""
        buffer, packing = self.memory
        if packing is not None and type(buffer) is torch.Tensor and buffer.is_cpu and not packing.suits(CPU):
            self._hold(store(packing.over(buffer).to(CPU), CPU))
        return self.memory

    def operand(self, dtype: torch.dtype) -> _core.Weight | torch.Tensor:
        """What a kernel reads."""
        buffer, packing = self.runnable()
        if packing is not None:
            self.ready = self.weight()
            return self.ready
        if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            _streams.note_capture(buffer, dtype)
        return buffer

    def _packed_for(self, device: torch.device) -> Memory:
        buffer, packing = self.memory
        if packing is None or packing.suits(device):
            return self.memory
        staged = store(packing.over(buffer).to(_core.Staged(device)), CPU)
        if buffer.is_cpu and device.type == "cuda" and not _shares_its_buffer(packing):
            self._hold(staged)
        return staged

    def copy(self, device: torch.device) -> "Contents":
        """The same values in a new buffer of their own."""
        if device.type not in ("cpu", "cuda", "meta"):
            raise self.refusal(f"move to {device}, as it runs on cpu and cuda")
        if self.memory.buffer.is_meta and device.type != "meta":
            raise self.refusal("be copied from the meta device, where it has no values")
        buffer, packing = self._packed_for(device) if device.type == "cuda" else self.memory
        if packing is None:
            return Contents(Memory(buffer.to(device, copy=True), None), self.layer)
        copy = _allocate(packing.alone().buffer_bytes, device)
        if _shares_its_buffer(packing) and not copy.is_meta:
            _copy_rows(buffer, packing, copy.zero_(), packing.alone())
        elif not copy.is_meta:
            _streams.wait_for(copy.copy_(buffer))
        return Contents(Memory(copy, packing.alone()), self.layer)

    def _replace(self, memory: Memory) -> None:
        """A graph that was captured over the old memory then gives NaN, and neither stale values nor a fault."""
        buffer, packing = self.memory
        if packing is not None and _streams.captured_types(buffer):
            for start, end in packing.planes():
                buffer[start:end] = 0xFF
            _streams.wait_for(buffer)
            self._retired.append(buffer)
        self._hold(memory)

    def succeed(self, old: "Contents", companion: torch.Tensor | None) -> None:
        """Take the place of ``old``, which keeps its values. A graph that was captured over it then gives NaN.

        ``companion`` is a tensor that such a graph reads too.
        """
        if _streams.captured_types(old.memory.buffer):
            self._retired += [old.memory.buffer, *([] if companion is None else [companion])]
            old._replace(old.copy(old.memory.buffer.device).memory)
        self._retired += old._retired

    def overwrite(self, source: "Contents") -> None:
        """Take the values and the format of another weight of this shape: in place, unless they do not fit."""
        buffer, packing = self.memory
        if buffer.is_meta or source is self:
            return
        captured = _streams.captured_types(buffer)
        if packing is None and captured:
            buffer.copy_(torch.from_numpy(source.weight().dequantize()))
            return
        source = Contents(source.memory)
        if source.memory.packing is None:
            source = Contents(store(source.weight(), CPU))
        new_buffer, new = source._packed_for(buffer.device)
        assert new is not None
        merged = packing and packing.overwritten_by(new)
        if (
            packing is not None
            and merged is not None
            and all(merged.serves_plans_for(packing, dtype) for dtype in captured)
            and (not _shares_its_buffer(packing) or _same_columns(buffer, packing, new_buffer, new))
        ):
            _copy_rows(new_buffer, new, buffer, merged)
            self._hold(Memory(buffer, merged))
        else:
            self._replace(Contents(Memory(new_buffer, new)).copy(buffer.device).memory)

    def assign(self, values: torch.Tensor, dtype: torch.dtype) -> None:
        """Take these values, as a tensor of ``dtype`` would. If the format cannot hold them, it is given up."""
        buffer, packing = self.memory
        assert packing is not None
        rounded = values.to(dtype)
        for attempt in (self.weight(), _requantized(values, packing.format, buffer.device)):
            if attempt is not None and torch.equal(torch.from_numpy(attempt.dequantize()).to(dtype), rounded.cpu()):
                self.overwrite(Contents(store(attempt.to(_core.Staged(buffer.device)), CPU)))
                return
        warnings.warn(
            f"{self.describe()} was given values that its format cannot hold, so it is now {dtype}; "
            f"patch the model with a format to quantize it again",
            PerformanceWarning,
            stacklevel=2,
        )
        with torch.inference_mode(False):
            self._replace(Memory(rounded.detach().clone(), None))

    def move_to_file(self, folder: str | None) -> None:
        """Keep the bytes in a file that has no name, so that the system can drop them from memory."""
        buffer, packing = self.memory
        if folder is not None:
            os.makedirs(folder, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix="skinnygemm-") as file:
            file.write(buffer.numpy().data)
            file.flush()
            with torch.inference_mode(False):
                self._hold(Memory(torch.from_file(file.name, size=len(buffer), dtype=torch.uint8, device=CPU), packing))

    def share(self) -> None:
        """As ``Tensor.share_memory_``, which moves the bytes."""
        self.runnable().buffer.share_memory_()
        self._hold(self.memory)


def _requantized(values: torch.Tensor, format: _core.Format, device: torch.device) -> _core.Weight | None:
    try:
        return _core.quantize_for(values, format, _core.Staged(device))
    except ArgumentError:
        return None


def are_joined(parts: list[Contents]) -> bool:
    """Whether they lie one below the other in one buffer."""
    packings = [part.memory.packing for part in parts if part.memory.packing is not None]
    addresses = {part.memory.buffer.data_ptr() for part in parts}
    return len(packings) == len(parts) and len(addresses) == 1 and _core.Packing.stacked(packings) == packings


def join(parts: list[Contents]) -> None:
    """Move weights on one device to one buffer, one below the other. Raises before it changes anything."""
    memories = [(buffer, packing) for buffer, packing in (part.runnable() for part in parts) if packing is not None]
    places = _core.Packing.stacked([packing for _, packing in memories])
    if places is None or len(memories) < len(parts):
        raise CannotJoinError("its projections differ in format, or have a number of rows that is no multiple of 16")
    if not all(_same_columns(*memories[0], *memory) for memory in memories):
        raise CannotJoinError("its projections differ in the order of their columns")
    joint = _allocate(places[0].buffer_bytes, memories[0][0].device).zero_()
    for part, memory, place in zip(parts, memories, places, strict=True):
        _copy_rows(*memory, joint, place)
        # Each gets a tensor of its own, as a compiled graph takes each for an input.
        part._replace(Memory(joint.detach(), place))
