"""Time whole mixture-of-experts layers on the CPU, by the method of docs/performance.md."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import cpu_peers
import expert_layers
import ggml
import report
import torch
from expert_layers import DISTINCT, SHAPES, Contender, Routing, Shape
from operands import check

import skinnygemm as sg

ROTATION_BYTES = 256 << 20
ROUNDS = 7
# The tokens of one lap, so that it goes through most experts.
LAP_TOKENS = 64
# The relative error that rounding to Q4_K causes in a layer's result.
Q4_K_ERROR = 0.2

Lap = Callable[[], Any]


def checked_lap(name: str, contender: Contender, x: torch.Tensor, routings: list[Routing]) -> Lap:
    check(name, contender.call(x, *routings[0]), contender.reference(x, *routings[0]).double(), contender.tolerance)
    return lambda: [contender.call(x, *routing) for routing in routings]


def plain_lap(shape: Shape, format: str, x: torch.Tensor, calls: int) -> Lap:
    """Two plain calls, with the rows of one token's experts joined in the first and their columns in the second."""
    inner = shape.top_k * shape.inner
    sizes = [(2 * inner, shape.hidden), (shape.hidden, inner)]
    first, second = (sg.quantize((torch.randn(size) * 0.02).bfloat16(), format) for size in sizes)
    copies = list(
        zip(cpu_peers.weights(first, ROTATION_BYTES), cpu_peers.weights(second, ROTATION_BYTES), strict=False)
    )
    turns = [copies[i % len(copies)] for i in range(calls)]
    return lambda: [sg.linear(sg.linear(x, gate_up, activation="swiglu"), down) for gate_up, down in turns]


def in_turns(laps: dict[str, Lap], calls: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in laps}
    for _ in range(ROUNDS):
        for name, lap in laps.items():
            time.sleep(report.PAUSE_SECONDS)
            start = time.perf_counter()
            lap()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def operands(shape: Shape, m: int) -> tuple[torch.Tensor, list[Routing]]:
    routings = [expert_layers.routing(shape, m, False, "cpu") for _ in range(-(-LAP_TOKENS // m))]
    return torch.randn(m, shape.hidden).bfloat16(), routings


def against_plain(shape: Shape, format: str) -> tuple[float, float]:
    x, routings = operands(shape, 1)
    ours = checked_lap(format, expert_layers.ours(shape, format, "cpu"), x, routings)
    times = in_turns({"ours": ours, "plain": plain_lap(shape, format, x, len(routings))}, len(routings))
    return times["ours"], times["plain"]


def against_ggml(shape: Shape, batches: list[int]) -> list[tuple[float, float]]:
    own, values = expert_layers.ours(shape, "q4_k", "cpu", "int8-g256"), expert_layers.random_values(shape, "cpu")
    peer, found = ggml.Experts(values, [e % DISTINCT for e in range(shape.experts)], cpu_peers.THREADS), []
    for m in batches:
        x, routings = operands(shape, m)
        laps = {"ours": checked_lap("ours", own, x.float(), routings), "ggml": peer.lap(x, routings)}
        check("ggml", laps["ggml"](), expert_layers.reference(*values)(x, *routings[-1]).double(), Q4_K_ERROR)
        times = in_turns(laps, len(routings))
        found.append((times["ours"], times["ggml"]))
    return found


def main() -> None:
    parser = report.parser(__doc__)
    layers = [(name, SHAPES[name]) for name in ["qwen3-30b", "qwen3-next", "deepseek-v3/8"]]
    parser.add_argument(
        "--layers", nargs="+", type=expert_layers.parse_layer, default=layers, metavar="NAME|E,TOP_K,H,I"
    )
    parser.add_argument("--formats", nargs="*", default=["int4", "q4_k", "mxfp4"], help="against plain calls, at M = 1")
    parser.add_argument("--m", nargs="*", type=int, default=[1, 16, 256], help="against ggml")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{report.device_name('cpu')}, {cpu_peers.THREADS} threads: µs a layer", flush=True)

    rows = []
    for layer, shape in options.layers:
        report.progress(layer)
        rows += [(layer, it, 1, "two plain calls", *against_plain(shape, it)) for it in options.formats]
        times = zip(options.m, against_ggml(shape, options.m) if options.m else [], strict=True)
        rows += [(layer, "q4_k with quantize_x", m, "ggml", *both) for m, both in times]
    table = ([*map(str, row), f"{ours:.0f}", f"{other:.0f}", f"{other / ours:.2f}×"] for *row, ours, other in rows)
    report.print_table(["Layer", "Format", "M", "Against", "Ours", "Theirs", "Speed"], table)
    report.write_json(options.json, {"device": report.device_name("cpu"), "rows": rows})


if __name__ == "__main__":
    main()
