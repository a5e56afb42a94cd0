"""What a model keeps between calls of ``generate``: KV caches, each with the graph that was captured over it."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from skinnygemm import _core
from skinnygemm.torch._generate import _graphs
from skinnygemm.torch._generate._cache import KvCache
from skinnygemm.torch._generate._decoder import Decoder, fingerprint

# The last workspace is kept unless it takes more than this share of the card. Older ones are within the other limits.
_SHARE_OF_CARD = 1 / 16
_MOST_KEPT, _MOST_BYTES = 4, 256 << 20


class Sampler(NamedTuple):
    """A graph that draws tokens, with its inputs. ``warping`` describes the warpers that it has."""

    warping: Any
    scores: torch.Tensor
    noise: torch.Tensor
    graph: _graphs.Graph


class Workspace:
    """All that a decode step reads and writes beside the weights. One call has it at a time."""

    def __init__(self, decoder: Decoder, batch: int, capacity: int, key: Any) -> None:
        self.key, self.cache = key, KvCache(decoder, batch, capacity)
        self.tokens = decoder.embedding.new_zeros(batch, dtype=torch.int64)
        self.positions = torch.zeros_like(self.tokens, dtype=torch.int32)
        self.sequences = torch.arange(batch, dtype=torch.int32, device=self.tokens.device)
        self.graph: _graphs.Graph | None = None
        self.sampler: Sampler | None = None


def _card_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


@torch.no_grad()
def _finish(call: Callable[[], Any], stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        call()


class Workspaces:
    """Those of one model that no call has now. They do not keep its weights alive."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._forget(None)

    def _forget(self, key: Any) -> None:
        # The last one was used last.
        self._idle: list[Workspace] = []
        self._retired: list[_graphs.Graph] = []
        self._compiled: set[tuple[int, bool]] = set()
        self._key = key

    def take(self, decoder: Decoder, batch: int, capacity: int, settings: Any) -> Workspace:
        """A graph is reused only if the decoder is what it was, down to each address."""
        if not _graphs.can_capture(decoder.embedding.device):
            return Workspace(decoder, batch, capacity, None)
        key = fingerprint(decoder), _core.tuning_generation(), settings
        with self._lock:
            if key != self._key:
                self._forget(key)
            for workspace in self._idle:
                if (workspace.cache.batch, workspace.cache.capacity) == (batch, capacity):
                    self._idle.remove(workspace)
                    return workspace
            self._trim(0)
            key = self._key
        return Workspace(decoder, batch, capacity, key)

    def give_back(self, workspace: Workspace) -> None:
        """No work may still be queued on it."""
        with self._lock:
            if workspace.key is None or workspace.key is not self._key:
                return
            if workspace.cache.nbytes() > _SHARE_OF_CARD * _card_bytes(workspace.tokens.device):
                self._retire(workspace)
            else:
                self._idle.append(workspace)
                self._trim(1)

    def _trim(self, spared: int) -> None:
        while len(self._idle) > spared and (
            len(self._idle) > _MOST_KEPT or sum(it.cache.nbytes() for it in self._idle) > _MOST_BYTES
        ):
            self._retire(self._idle.pop(0))

    def _retire(self, workspace: Workspace) -> None:
        graphs = workspace.graph, None if workspace.sampler is None else workspace.sampler.graph
        self._retired += [it for it in graphs if it is not None]
        workspace.graph = workspace.sampler = None

    def retired_graph(self) -> _graphs.Graph | None:
        with self._lock:
            return self._retired.pop() if self._retired else None

    def compile(self, decoder: Decoder, prompt_tokens: int, batch: int) -> None:
        """A pass would compile its kernels one after the other. This has each kind of call made by a thread first."""
        like = decoder.embedding
        passes = {(prompt_tokens, False), (batch, True)} - self._compiled
        if like.is_cuda and passes:
            calls = [call for it in passes for call in decoder.calls(*it)]
            # Python starts no threads once its main one has ended. Any other error comes again in the pass itself.
            with contextlib.suppress(RuntimeError), ThreadPoolExecutor(len(calls)) as threads:
                list(threads.map(_finish, calls, [torch.cuda.current_stream(like.device)] * len(calls)))
            self._compiled |= passes
