"""Time whole mixture-of-experts layers on a GPU, by the method of docs/performance.md."""

import argparse
import itertools
import runpy
from collections import defaultdict
from typing import Any

import expert_layers
import report
import torch
from expert_layers import SHAPES, Contender, Routing, Shape
from expert_peers import PEERS, Peers
from graphs import separated_us
from operands import check

OURS = "ours"
ROUTINGS = 16
# Fewer than a plain call gets, as a layer can take milliseconds.
REPLAYS = 3
# For each case: our format, and `quantize_x`.
CASES: dict[str, tuple[str, str | None]] = {
    **{name: (name, None) for name in ["int4", "int4-g32", "mxfp4", "fp8", "bf16"]},
    "fp8xfp8": ("fp8-b128", "fp8-g128"),
}
# A mean is taken over the batches up to each of these.
RANGES = (1, 16, 1 << 30)


def default_layers(case: str) -> list[tuple[str, Shape]]:
    return [(name, shape) for name, shape in SHAPES.items() if (case == "mxfp4") == name.startswith("gpt-oss")]


def measure(name: str, contender: Contender, x: torch.Tensor, routings: list[Routing], timed: bool) -> float:
    exact = contender.reference(x, *routings[0]).double()
    check(name, contender.call(x, *routings[0]), exact, contender.tolerance)
    return separated_us(lambda routing: contender.call(x, *routing), routings, REPLAYS) if timed else 1.0


def measure_layer(case: str, layer: str, shape: Shape, peers: Peers, options: argparse.Namespace) -> list[Any]:
    made = {name: make(shape, case) for name, make in peers.items()}
    field = {OURS: expert_layers.ours(shape, CASES[case][0], "cuda", CASES[case][1])}
    field |= {name: it for name, it in made.items() if it is not None}
    cells = []
    for routing, m in itertools.product(options.routings, options.m):
        x = torch.randn(m, shape.hidden, device="cuda").bfloat16()
        routings = [expert_layers.routing(shape, m, routing == "skewed", "cuda") for _ in range(ROUTINGS)]
        times = {name: measure(f"{case}: {name}", it, x, routings, not options.check) for name, it in field.items()}
        cells.append({"case": case, "layer": layer, "routing": routing, "m": m, "us": times})
    return cells


def print_times(case: str, cells: list[Any]) -> None:
    names = list(dict.fromkeys(name for cell in cells for name in cell["us"]))

    def row(cell: Any) -> list[str]:
        times = (f"{cell['us'][name]:.1f}" if name in cell["us"] else "" for name in names)
        return [cell["layer"], cell["routing"], str(cell["m"]), *times]

    report.print_table([case, "Routing", "M", *names], map(row, cells))


def print_summary(cells: list[Any]) -> None:
    means: dict[tuple[str, str, int], list[Any]] = defaultdict(list)
    for cell in (cell for cell in cells if len(cell["us"]) > 1):
        means[cell["case"], cell["routing"], min(it for it in RANGES if cell["m"] <= it)].append(cell)
    rows = []
    for (case, routing, _), chosen in means.items():
        times = [{OURS: it["us"][OURS], "peer": min(us for n, us in it["us"].items() if n != OURS)} for it in chosen]
        mean, worst = report.speedup(times, OURS, ["peer"]), min(it["peer"] / it[OURS] for it in times)
        batches = ", ".join(map(str, dict.fromkeys(cell["m"] for cell in chosen)))
        rows.append([case, routing, batches, f"{mean:.2f}×", f"{worst:.2f}×"])
    report.print_table(["Case", "Routing", "M", "Against the fastest peer", "Worst cell"], rows)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=["int4", "mxfp4", "fp8", "bf16"])
    parser.add_argument("--layers", nargs="+", type=expert_layers.parse_layer, metavar="NAME|E,TOP_K,H,I")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048])
    parser.add_argument("--routings", nargs="+", choices=["even", "skewed"], default=["even", "skewed"])
    parser.add_argument("--peers", metavar="FILE", help="a Python file with more PEERS, as expert_peers.py has them")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="columns to leave out, by name")
    parser.add_argument("--check", action="store_true", help="compile and check every contender, but time none")
    options = parser.parse_args()
    peers = PEERS | (runpy.run_path(options.peers)["PEERS"] if options.peers else {})
    peers = {name: make for name, make in peers.items() if name not in options.skip}
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: µs a layer", flush=True)

    cells = []
    for case in options.cases:
        for layer, shape in options.layers or default_layers(case):
            report.progress(f"{case}, {layer}")
            cells += measure_layer(case, layer, shape, peers, options)
            torch.cuda.empty_cache()
    if not options.check:
        for case in options.cases:
            print_times(case, [cell for cell in cells if cell["case"] == case])
        print_summary(cells)
        report.write_json(options.json, {"device": torch.cuda.get_device_name(), "cells": cells})


if __name__ == "__main__":
    main()
