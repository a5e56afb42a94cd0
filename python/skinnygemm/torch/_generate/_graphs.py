"""Captures CUDA graphs in a way that disturbs other threads as little as CUDA allows."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from skinnygemm import _core

# Held during a capture, and by our own draws of random numbers.
LOCK = threading.Lock()


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For tensors that a later call writes, which may not be in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One of PyTorch's pool might be in use by another thread, whose work would then be captured."""
    return torch.cuda.ExternalStream(_core.new_stream(device), device)


@functools.cache
def _capturing(index: int) -> threading.RLock:
    return threading.RLock()


def _after_any_capture(synchronize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(synchronize)
    def wrapper(*index: int) -> None:
        with _capturing(index[0] if index and index[0] >= 0 else torch.cuda.current_device()):
            synchronize(*index)

    return wrapper


@functools.cache
def _guard_synchronizing() -> None:
    """CUDA fails any thread that synchronizes a device during a capture. With this, PyTorch's two ways wait instead."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        setattr(torch._C, name, _after_any_capture(getattr(torch._C, name)))


def _begin(graph: torch.cuda.CUDAGraph, device: torch.device, pool: tuple[int, int]) -> None:
    """PyTorch refuses every draw from a generator that takes part in a capture, and for good if that fails. Our graphs
    draw nothing, so it is given a copy of the generator's state to take part."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(pool, capture_error_mode="relaxed")  # type: ignore[arg-type,unused-ignore]
    finally:
        generator.graphsafe_set_state(state)


class Graph:
    """``result`` is what ``work`` gave, and each replay writes it anew.

    It takes over the memory pool of ``retired``, which must never be replayed again. PyTorch would otherwise keep every
    pool reserved until memory runs out. Raises a RuntimeError if the device is synchronized past PyTorch.
    """

    result: Any

    def __init__(self, work: Callable[[], Any], device: torch.device, retired: "Graph | None") -> None:
        self.graph = graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if retired is None else retired.graph.pool()
        if retired is not None:
            del retired.result
        with LOCK:
            _guard_synchronizing()
            capturing = _capturing(device.index)
        with capturing, LOCK, lasting(), torch.cuda.stream(_stream(device)):
            _begin(graph, device, pool)
            try:
                self.result = work()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    # The allocator would go on taking the capture for unfinished, and release no memory.
                    with contextlib.suppress(RuntimeError):
                        torch._C._cuda_endAllocateToPool(device.index, pool)
                    raise

    def replay(self) -> Any:
        self.graph.replay()
        return self.result
