"""The mixture-of-experts layers that the benchmarks run: their shapes, values and routings."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

import skinnygemm as sg

# Experts have this many different values in turn, each copy at an address of its own.
DISTINCT = 3


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-next": Shape(512, 10, 2048, 512),
    # The share of one of eight ranks.
    "deepseek-v3/8": Shape(256, 8, 7168, 256),
    "mixtral": Shape(8, 2, 4096, 14336),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
}

# Takes x, the ids and the weights.
Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Routing = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Contender:
    call: Call
    # The same layer in f32, and the largest relative error that is accepted against it.
    reference: Call
    tolerance: float


def parse_layer(text: str) -> tuple[str, Shape]:
    if text in SHAPES:
        return text, SHAPES[text]
    sizes = text.split(",")
    if len(sizes) != len(Shape._fields) or not all(it.isdecimal() and int(it) for it in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not EXPERTS,TOP_K,HIDDEN,INNER, nor one of {', '.join(SHAPES)}")
    return text, Shape(*map(int, sizes))


def random_values(shape: Shape, device: str) -> list[torch.Tensor]:
    """The distinct experts of `gate_up` and `down`, in bf16."""
    sizes = [(2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)]
    return [(torch.randn(DISTINCT, n, k, device=device) * k**-0.5).bfloat16() for n, k in sizes]


def repeated(distinct: torch.Tensor, experts: int) -> torch.Tensor:
    """It goes through bytes, as PyTorch cannot index every narrow type."""
    turns = torch.arange(experts, device=distinct.device) % DISTINCT
    return distinct.contiguous().view(torch.uint8)[turns].view(distinct.dtype)


def reference(gate_up: torch.Tensor, down: torch.Tensor) -> Call:
    def call(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        y = torch.zeros(x.shape, device=x.device)
        for i in range(DISTINCT):
            gate, up = (x.float() @ gate_up[i].float().T).chunk(2, dim=1)
            share = torch.where(ids % DISTINCT == i, weights, 0).sum(1, keepdim=True)
            y += share * ((torch.nn.functional.silu(gate) * up) @ down[i].float().T)
        return y

    return call


def ours(shape: Shape, format: str, device: str, quantize_x: str | None = None) -> Contender:
    distinct = [sg.quantize(it, format) for it in random_values(shape, device)]
    gate_up, down = (sg.Weight.stack([it[e % DISTINCT] for e in range(shape.experts)]) for it in distinct)
    values = [torch.from_numpy(it.dequantize()).to(device) for it in distinct]

    def call(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return sg.experts(x, gate_up, down, ids, weights, quantize_x=quantize_x)

    return Contender(call, reference(*values), 0.07 if quantize_x else 0.005)


def routing(shape: Shape, tokens: int, skewed: bool, device: str) -> Routing:
    """With `skewed`, a tenth of the experts are drawn as often as all the others together."""
    odds = torch.ones(shape.experts, device=device)
    if skewed:
        favourites = max(1, shape.experts // 10)
        odds[:: shape.experts // favourites][:favourites] = (shape.experts - favourites) / favourites
    ids = torch.multinomial(odds.expand(tokens, -1), shape.top_k)
    return ids.int(), torch.randn(ids.shape, device=device).softmax(1)
