"""Time one int4 decode layer of Llama 3 8B on a GPU: its four linear calls, with small kernels between them."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import report
import stand_ins
import torch
from contenders import copies_of
from graphs import replay_us
from operands import ROUNDING, Layer, check

import skinnygemm as sg
from skinnygemm import _core

HIDDEN = 4096
SHAPES = {"qkv": (6144, HIDDEN), "o": (HIDDEN, HIDDEN), "gate_up": (28672, HIDDEN), "down": (HIDDEN, 14336)}
Weights = dict[str, sg.Weight]


def normed_apart(x: torch.Tensor, weight: sg.Weight, gain: torch.Tensor, activation: str | None) -> torch.Tensor:
    return sg.linear(stand_ins.rms_norm(x, gain), weight, activation=activation)


def normed_by_linear(x: torch.Tensor, weight: sg.Weight, gain: torch.Tensor, activation: str | None) -> torch.Tensor:
    return sg.linear(x, weight, rms_norm=gain, activation=activation)


NORMS = {"apart": normed_apart, "rms_norm": normed_by_linear}


def decode(norms: str, x: torch.Tensor, gain: torch.Tensor, layer: tuple[Weights, torch.Tensor]) -> torch.Tensor:
    weights, cache = layer
    attended = stand_ins.attention(NORMS[norms](x, weights["qkv"], gain, None), cache)
    x = sg.linear(attended, weights["o"], residual=x)
    return sg.linear(NORMS[norms](x, weights["gate_up"], gain, "swiglu"), weights["down"], residual=x)


def only_read(layer: tuple[Weights, torch.Tensor]) -> None:
    for weight in layer[0].values():
        _core.read_only(weight, weight.nbytes, overlapped=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--norms", nargs="+", choices=list(NORMS), default=list(NORMS), help="who computes the norms")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: µs a layer")

    values = {name: Layer(n, k, "cuda") for name, (n, k) in SHAPES.items()}
    first = {name: it.int4() for name, it in values.items()}
    nbytes = sum(it.nbytes for it in first.values())
    copies = copies_of(lambda: {name: _core.duplicate(it) for name, it in first.items()}, nbytes // 2)
    gain, rows = (1 + torch.rand(HIDDEN, device="cuda")).bfloat16(), []
    for m in options.m:
        x = torch.randn(m, HIDDEN, device="cuda").bfloat16()
        exact = torch.rms_norm(x.double(), [HIDDEN], gain.double(), stand_ins.EPS) @ values["qkv"].dense.double().T
        for norms in options.norms:
            check(norms, NORMS[norms](x, first["qkv"], gain, None), exact, ROUNDING)
        layers = [(weights, stand_ins.cache(m)) for weights in copies]
        calls: list[Callable[[Any], Any]] = [only_read, *(partial(decode, norms, x, gain) for norms in options.norms)]
        rows.append([str(m), *(f"{replay_us(call, layers):.1f}" for call in calls)])
    report.print_table(["M", "floor", *options.norms], rows)


if __name__ == "__main__":
    main()
