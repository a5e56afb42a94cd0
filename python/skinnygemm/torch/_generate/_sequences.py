"""A batch of sequences on its way through a decoder: the prompts at once, and then a token at a time."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skinnygemm.torch._generate import _attention, _graphs
from skinnygemm.torch._generate._cache import capacity_for
from skinnygemm.torch._generate._decoder import Decoder, Gains
from skinnygemm.torch._generate._workspace import Workspaces

logger = logging.getLogger("skinnygemm")


class Sequences:
    """``lengths`` are those of the prompts, and at most ``steps`` tokens follow. Use it in a ``with`` statement.

    The angles are those for a text of at most ``restart`` tokens, until ``step`` meets a longer one.
    """

    def __init__(
        self, decoder: Decoder, workspaces: Workspaces, lengths: list[int], steps: int, restart: int | None = None
    ) -> None:
        self.decoder, self.workspaces, self.lengths = decoder, workspaces, lengths
        self.device, self.most = decoder.embedding.device, max(lengths) + steps
        self.uses_flash = all(_attention.has_flash(decoder.embedding, it.head_size) for it in decoder.attentions)
        self.is_invariant = decoder.attentions[0].out.batch_invariant
        self.restart = restart
        self.has_stepped, self.captures = False, _graphs.can_capture(self.device)
        self.retired: _graphs.Graph | None = None
        with _graphs.lasting():
            self.workspace = workspaces.take(decoder, len(lengths), self._capacity(), self.uses_flash)
            self.cache = self.workspace.cache
            self.cache.fill_tables(decoder, restart or self.most)
            workspaces.compile(decoder, sum(lengths), len(lengths))

    def __enter__(self) -> "Sequences":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        # The next call may be on another stream.
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        if kind is None:
            self.workspaces.give_back(self.workspace)

    def _capacity(self) -> int:
        return capacity_for(self.decoder, len(self.lengths), max(self.lengths), self.most)

    def prefill(self, prompts: Tensor) -> Tensor:
        """The logits after each row of ``prompts``, which are padded on the left."""
        decoder, cache, (batch, width) = self.decoder, self.cache, prompts.shape
        lengths = np.array(self.lengths)
        sequences, ends = np.repeat(np.arange(batch), lengths), lengths.cumsum()
        # How many tokens follow each in its prompt.
        later = ends[sequences] - 1 - np.arange(len(sequences))
        # A ring takes only the last tokens.
        capacities = list({it.shape[3] for it in cache.layers})
        rows = [(sequences + 1) * width - 1 - later, lengths[sequences] - 1 - later]
        rows += [np.where(later < it, sequences, batch) for it in capacities]
        places, positions, *of_rings = torch.from_numpy(np.array(rows, np.int32)).to(self.device)
        tokens, cached = prompts.to(self.device).flatten()[places], dict(zip(capacities, of_rings, strict=True))
        over_prompts = _attention.OverPrompts(self.lengths, tokens, self.uses_flash)
        last_rows = over_prompts.starts[1:] - 1
        torch.add(positions[last_rows], 1, out=self.workspace.positions)
        # A mask does not hide a NaN that an earlier call left.
        for layer in cache.layers if self.captures and not self.uses_flash else ():
            layer.zero_()

        def attend(i: int, qkv: Tensor, gains: Gains) -> Tensor:
            layer, stored = decoder.attentions[i], cache.layers[i]
            queries = layer.rotate(qkv, stored, cache.tables[layer.rope], (positions, cached[stored.shape[3]]), gains)
            return over_prompts(layer, queries, qkv)

        return decoder.logits(tokens, attend, last_rows)

    def _decode(self) -> Tensor:
        """Where it is captured, it reads nothing from the host that changes between steps or calls."""
        decoder, workspace, cache = self.decoder, self.workspace, self.cache
        lengths, places = workspace.positions + 1, (workspace.positions, workspace.sequences)
        known = None if _graphs.can_capture(self.device) else self.lengths
        by_shape: dict[Any, Any] = {}

        def attend(i: int, qkv: Tensor, gains: Gains) -> Tensor:
            layer, stored = decoder.attentions[i], cache.layers[i]
            shape, group = stored.shape, layer.query_heads // layer.kv_heads
            if (shape, group) not in by_shape:
                by_shape[shape, group] = (
                    _attention.FlashOverCache(lengths, shape, group, self.is_invariant)
                    if self.uses_flash
                    else _attention.MaskedOverCache(lengths, shape, known, self.is_invariant)
                )
            queries = layer.rotate(qkv, stored, cache.tables[layer.rope], places, gains)
            return by_shape[shape, group](layer, queries, stored)  # type: ignore[no-any-return]

        logits = decoder.logits(workspace.tokens, attend)
        workspace.positions.copy_(lengths)
        return logits

    def _grow(self) -> None:
        self.retired, self.workspace.graph = self.workspace.graph or self.retired, None
        with _graphs.lasting():
            self.cache.grow(self.decoder, self._capacity())
            self.cache.fill_tables(self.decoder, self.restart or self.most)

    def capture(self, work: Callable[[], Any], retired: _graphs.Graph | None) -> _graphs.Graph | None:
        """After a failure the call goes on without graphs."""
        try:
            return _graphs.Graph(work, self.device, retired or self.workspaces.retired_graph())
        except RuntimeError as error:
            logger.warning("generate goes on without a CUDA graph, as the capture failed: %s", error)
            self.captures = False
            return None

    def step(self, text: Tensor, tokens: Tensor) -> Tensor:
        """The logits after ``tokens``, which are the new last column of ``text``. The next step may overwrite them."""
        workspace, self.lengths = self.workspace, [it + 1 for it in self.lengths]
        if self.restart is not None and max(self.lengths) > self.restart:
            self.restart = None
            self._grow()
            return self.prefill(text)
        workspace.tokens.copy_(tokens)
        if max(self.lengths) > self.cache.capacity:
            self._grow()
        # A step outside the graph comes first, which loads every kernel.
        if workspace.graph is None and self.captures and self.has_stepped:
            workspace.graph, self.retired = self.capture(self._decode, self.retired), None
        self.has_stepped = True
        logits: Tensor = self._decode() if workspace.graph is None else workspace.graph.replay()
        return logits
