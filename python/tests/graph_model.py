"""Stand-ins for a CUDA graph and for FlashAttention, with which the CPU takes the path of a GPU."""

import itertools

import torch
from torch.utils._pytree import tree_map

from skinnygemm.torch._generate import _attention, _graphs, _workspace


class Graph:
    """Like a real one, it runs nothing at first, goes on reading the memory that it saw, and has one result."""

    def __init__(self, work, device, retired):
        self.work, self.result, self.addresses = work, None, self.addresses_of(work)
        if retired is not None:
            retired.work = None

    @staticmethod
    def addresses_of(work):
        cache = getattr(work, "__self__", None) and work.__self__.cache
        return cache and [it.data_ptr() for it in (*cache.layers, *cache.tables.values())]

    @_graphs.lasting()
    def replay(self):
        assert self.addresses_of(self.work) == self.addresses, "the cache has moved since the capture"
        result = self.work()
        self.result = result if self.result is None else tree_map(torch.Tensor.copy_, self.result, result)
        return self.result


def flash(q, k, v, starts, longest, is_causal, scale, seqused_k=None, window_size_left=None):
    results = []
    for i, ((first, end), (key, key_end)) in enumerate(
        zip(*(itertools.pairwise(it.tolist()) for it in starts), strict=True)
    ):
        used = key_end - key if seqused_k is None else int(seqused_k[i])
        assert end - first <= longest[0] and used <= min(longest[1], key_end - key)
        keys, values = (it[key : key + used].repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (k, v))
        scores = torch.einsum("qhd,khd->qhk", q[first:end], keys) * scale
        # The last query lines up with the last key.
        age = (torch.arange(used - (end - first), used)[:, None] - torch.arange(used))[:, None]
        hidden = (age < 0) & is_causal | (age > (used if window_size_left is None else window_size_left))
        scores = scores.masked_fill(hidden, -torch.inf)
        results.append((torch.einsum("qhk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)))
    return [torch.cat(it) for it in zip(*results, strict=True)]


def install(monkeypatch, with_flash):
    monkeypatch.setattr(_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(_graphs, "Graph", Graph)
    monkeypatch.setattr(_workspace, "_card_bytes", lambda device: 1 << 30)
    monkeypatch.setattr(_attention, "has_flash", lambda *_: with_flash)
    monkeypatch.setattr(_attention, "_flash", flash)
