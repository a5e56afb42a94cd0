"""Cuts a rank's share from whole weights.

vLLM's own loader says what that share is: it is given the numbers of the rows in place of their values, and puts each
where the row belongs. So replicated heads, padding and a model's own kinds of layers need no code here.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import ModelWeightParameter

from skinnygemm import _core
from skinnygemm._errors import CheckpointError
from skinnygemm._vllm._matrices import Matrix


def _runs(numbers: torch.Tensor) -> list[tuple[int, int, int]]:
    """The place, the first number and the length of each run of consecutive numbers. A -1 is in none."""
    breaks = (numbers.diff() != 1) | (numbers[:-1] < 0)
    starts = [0, *(breaks.nonzero().flatten() + 1).tolist()]
    ends, values = [*starts[1:], len(numbers)], numbers.tolist()
    return [(start, values[start], end - start) for start, end in zip(starts, ends, strict=True) if values[start] >= 0]


def _zeros(n: int, k: int, like: _core.Format, place: _core.Staged) -> _core.Weight:
    """Padding that can be joined to a weight without widening its scales."""
    format = _core.Format(f"{like.element}-channel-s{like.scale_dtype}")
    return _core.quantize_for(torch.zeros(n, k, dtype=torch.float32, device="cpu"), format, place)


class Share:
    """The ``shape`` that this rank has of a layer with ``columns`` in all. ``loader`` is the layer's weight loader."""

    def __init__(
        self, layer: Any, shape: tuple[int, int], columns: int, loader: Callable[..., None], place: _core.Staged
    ) -> None:
        self.layer, self.shape, self.columns, self.loader, self.place = layer, shape, columns, loader, place

    def _places(self, dim: int, size: int, shard: tuple[Any, ...]) -> torch.Tensor:
        """For each row or column of the share, the one of ``size`` that goes there, or -1."""
        places = torch.zeros(self.shape[dim], dtype=torch.int64, device="cpu")
        probe = ModelWeightParameter(data=places.unsqueeze(1 - dim), input_dim=1, output_dim=0, weight_loader=None)
        probe.tp_rank, probe.tp_size = self.layer.tp_rank, self.layer.tp_size
        try:
            self.loader(probe, torch.arange(1, size + 1, device="cpu").unsqueeze(1 - dim), *shard)
        except (AssertionError, IndexError, RuntimeError) as error:
            raise CheckpointError(f"a weight of {size} rows does not fit it, as the config has it: {error}") from error
        return places - 1

    def cut(self, matrix: Matrix, shard: tuple[Any, ...]) -> dict[int, _core.Weight]:
        """The pieces of the share that a matrix has, by the row at which each starts.

        ``shard`` is what vLLM passed to the loader after the tensor, such as ``("q",)``.
        """
        k = matrix.shape[1]
        if k != self.columns:
            raise CheckpointError(f"its weight has {k} columns, but the config asks for {self.columns}")
        dim = int(self.shape[1] < k)
        runs = _runs(self._places(dim, matrix.shape[dim], shard))
        pieces = {place: matrix.part(dim, start, length) for place, start, length in runs}
        if isinstance(self.layer, ParallelLMHead):
            real = self.layer.num_org_embeddings_per_partition
            if real < self.shape[0]:
                pieces[real] = _zeros(self.shape[0] - real, k, matrix.part(0, 0, 1).format, self.place)
        return pieces

    def joined(self, pieces: dict[int, _core.Weight]) -> _core.Weight:
        row, parts = 0, []
        while row in pieces:
            parts.append(pieces[row])
            row += parts[-1].shape[0]
        if row != self.shape[0]:
            raise CheckpointError(f"the checkpoint has no weight for its rows from {row} on, of {self.shape[0]}")
        return parts[0] if len(parts) == 1 else _core.concat_for(parts, self.place)
