"""Threads that pack a model's weights side by side, while the worker's own thread copies them to the device."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

_Result = TypeVar("_Result")

_MOST_THREADS = 16
# The bytes of a checkpoint that may be in work. This bounds the host's memory.
_AHEAD = 2**30


class Layer(Protocol):
    def start(self) -> int:
        """Submit the layer's jobs, and return the bytes that they read."""


class Packers:
    """``ranks`` is the number of workers that share this host's cores."""

    def __init__(self, ranks: int) -> None:
        self.count = min(max(len(os.sched_getaffinity(0)) // ranks, 1), _MOST_THREADS)
        self.pool: ThreadPoolExecutor | None = None
        self.unfinished: deque[tuple[Future[Any], int]] = deque()
        self.unfinished_bytes = 0
        # Layers whose tensors have come, in that order; and the bytes of those that have been started.
        self.waiting: dict[Layer, None] = {}
        self.started: dict[Layer, int] = {}

    def submit(self, job: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """Jobs begin in order, so one may wait for those before it."""
        self.pool = self.pool or ThreadPoolExecutor(self.count, "skinnygemm")
        return self.pool.submit(job, *arguments)

    def throttle(self, job: Future[Any], size: int) -> None:
        """Wait while the unfinished jobs hold too many bytes. This one holds ``size``."""
        self.unfinished.append((job, size))
        self.unfinished_bytes += size
        while self.unfinished_bytes > _AHEAD:
            oldest, its_size = self.unfinished.popleft()
            wait([oldest])
            self.unfinished_bytes -= its_size

    def enlist(self, layer: Layer) -> None:
        self.waiting[layer] = None

    def start_from(self, layer: Layer) -> None:
        """Start this layer, whose turn it is, and some of those that will follow."""
        self.waiting.pop(layer, None)
        if self.started.pop(layer, None) is None:
            layer.start()
        while self.waiting and sum(self.started.values()) < _AHEAD:
            del self.waiting[following := next(iter(self.waiting))]
            self.started[following] = following.start()
        if not self.started and self.pool is not None:
            # The threads end when they have done what is left.
            self.pool.shutdown(wait=False)
            self.pool, self.unfinished, self.unfinished_bytes = None, deque(), 0
