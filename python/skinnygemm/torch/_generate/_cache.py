"""The KV cache, and the tables of the rotary embedding, which grow with it.

A layer has ``[2, batch, KV heads, capacity, head size]``. Padding is not stored: a token lies at its position. A layer
with a sliding window has room for only that, as a ring, since attention does not depend on the order of the keys.
"""

from typing import Any

import torch
from torch import Tensor

from skinnygemm.torch._generate._decoder import Decoder

# Room is made ahead for as many positions as take these bytes, within the bounds below.
_BYTES_AHEAD = 128 << 20
_LEAST_AHEAD, _MOST_AHEAD = 32, 1024


def capacity_for(decoder: Decoder, batch: int, length: int, most: int) -> int:
    """The positions to make room for, when ``length`` are needed now and ``most`` may be.

    Few sizes occur, so that calls can share a graph. None depends on an earlier call, as attention's rounding does
    depend on the size.
    """
    per_position = sum(2 * it.kv_heads * it.head_size for it in decoder.attentions) * decoder.embedding.itemsize * batch
    ahead = min(max(_BYTES_AHEAD // per_position, _LEAST_AHEAD), _MOST_AHEAD)
    wanted = min(length + ahead, most)
    # A quarter of the larger, as a power of two.
    unit = 1 << max(wanted, ahead).bit_length() - 3
    return -(-wanted // unit) * unit


class KvCache:
    def __init__(self, decoder: Decoder, batch: int, capacity: int) -> None:
        self.batch, self.capacity = batch, 0
        self.layers = [decoder.embedding.new_empty(2, batch, it.kv_heads, 0, it.head_size) for it in decoder.attentions]
        self.grow(decoder, capacity)

    def grow(self, decoder: Decoder, capacity: int) -> None:
        """It goes a layer at a time, so that the old cache and the new one never both exist. The tables are unset."""
        for i, attention in enumerate(decoder.attentions):
            old, own = self.layers[i], min(capacity, attention.window or capacity)
            if own > old.shape[3]:
                self.layers[i] = old.new_zeros(*old.shape[:3], own, attention.head_size)
                self.layers[i][..., : old.shape[3], :] = old
        ropes = {it.rope for it in decoder.attentions}
        self.tables = {it: decoder.embedding.new_empty(capacity, 2, it.angles, dtype=torch.float32) for it in ropes}
        self.capacity = capacity

    def fill_tables(self, decoder: Decoder, most: int) -> None:
        """Some rotary modules change their angles at a length, so they are shown no position from ``most`` on."""
        positions = torch.arange(self.capacity, device=decoder.embedding.device).clamp_(max=most - 1)[None]
        for rope, table in self.tables.items():
            for half, values in zip(
                table.unbind(1), decoder.rotary(decoder.embedding, positions, *rope.arguments), strict=True
            ):
                half.copy_(values[0, :, : rope.angles])

    def nbytes(self) -> int:
        return sum(it.nbytes for it in self.layers)

    def export(self, to: Any, lengths: list[int], width: int) -> None:
        """Fill one of transformers' caches, in which each sequence is padded on the left to ``width``."""
        like = self.layers[0]
        positions = torch.arange(-width, 0, device=like.device) + like.new_tensor(lengths, dtype=torch.int64)[:, None]
        for i, layer in enumerate(self.layers):
            slots: Tensor = (positions % layer.shape[3])[:, None, :, None]
            both = layer.gather(3, slots.expand(*layer.shape[:3], width, layer.shape[4]))
            to.update(*both.masked_fill_(positions[:, None, :, None] < 0, 0), i)
