"""Time skinnygemm beside cuBLAS, PyTorch's int4 kernel and Humming, by the method of docs/performance.md."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import host_costs
import report
import torch
from operands import GROUP, ROUNDING, Layer, check

import skinnygemm as sg
from skinnygemm import _core

LAYER_SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (1280, 8192)]
ROTATION_BYTES = 300 << 20
LEAST_CALLS = 32
REPLAYS = 15
MODES = ("chained", "separated")
# Ours, its floor, and its peers.
CONTESTS = {
    "int4": ("int4", "int4 floor", ["Humming int4", "torch int4"]),
    "borrowed bf16": ("bf16 borrowed", "bf16 floor", ["cuBLAS bf16"]),
    "bf16 Weight": ("bf16 Weight", "bf16 floor", ["cuBLAS bf16"]),
}


@dataclass
class Contender:
    copies: list[Any]
    call: Callable[[torch.Tensor, Any], Any]
    # The largest relative error that is accepted. None for a floor, which has no result.
    tolerance: float | None


def copies_of(make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(-(-ROTATION_BYTES // nbytes))]


def humming_layer(dense: torch.Tensor) -> Any:
    from humming.layer import HummingLayer

    config = {"dtype": "int4", "group_size": GROUP}
    layer = HummingLayer(dense.shape[0], dense.shape[1], weight_config=config, torch_dtype=dense.dtype).cuda()
    layer.load_from_unquantized(dense)
    layer.transform()
    return layer


def contenders(layer: Layer, skipped: list[str]) -> dict[str, Contender]:
    dense, int4_bytes = layer.dense, layer.int4_bytes
    ours, ours_dense = layer.int4(), sg.quantize(dense, "bf16")
    int4s = copies_of(lambda: _core.duplicate(ours), int4_bytes)
    weights = copies_of(lambda: _core.duplicate(ours_dense), dense.nbytes)
    tensors = copies_of(dense.clone, dense.nbytes)
    unsigned = (layer.codes + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
    torch_int4s = copies_of(lambda: (packed.clone(), layer.scales_and_zeros()), int4_bytes)

    result = {
        "int4 floor": Contender(int4s, lambda _, w: _core.read_only(w, int4_bytes, overlapped=True), None),
        "int4": Contender(int4s, sg.linear, ROUNDING),
        "torch int4": Contender(torch_int4s, lambda x, w: torch._weight_int4pack_mm(x, w[0], GROUP, w[1]), 0.01),
        "bf16 floor": Contender(weights, lambda _, w: _core.read_only(w, dense.nbytes, overlapped=True), None),
        "bf16 borrowed": Contender(tensors, sg.linear, ROUNDING),
        "bf16 Weight": Contender(weights, sg.linear, ROUNDING),
        "cuBLAS bf16": Contender(tensors, torch.nn.functional.linear, 0.01),
    }
    if "Humming int4" not in skipped:
        # It quantizes the values again on a grid of its own, so its error is that of int4.
        result["Humming int4"] = Contender(copies_of(lambda: humming_layer(dense), int4_bytes), lambda x, w: w(x), 0.2)
    return {name: it for name, it in result.items() if name not in skipped}


def replay_us(call: Callable[[Any], Any], copies: list[Any]) -> float:
    """The median time of one call in a graph that goes through every copy."""
    calls = len(copies) * -(-LEAST_CALLS // len(copies))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(copies[0])
        graph.capture_begin()
        for copy in itertools.islice(itertools.cycle(copies), calls):
            call(copy)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))) * 1e3 / calls


def measure(name: str, contender: Contender, x: torch.Tensor, exact: torch.Tensor) -> dict[str, float]:
    check(name, contender.call(x, contender.copies[0]), exact, contender.tolerance)
    small = torch.zeros(256, device="cuda")
    separator = replay_us(lambda _: small.add_(1), contender.copies)
    return {
        "chained": replay_us(lambda w: contender.call(x, w), contender.copies),
        "separated": replay_us(lambda w: (contender.call(x, w), small.add_(1)), contender.copies) - separator,
    }


def main() -> None:
    options = report.parser(__doc__, LAYER_SHAPES, [1, 8, 16]).parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: µs a call, chained / separated", flush=True)

    cells: list[dict[str, Any]] = []
    for n, k in options.shapes:
        report.progress(n, k)
        layer = Layer(n, k, "cuda")
        field = contenders(layer, options.skip)
        for m in options.m:
            x, exact = layer.batch(m)
            cells.append(
                {"n": n, "k": k, "m": m, "us": {name: measure(name, it, x, exact) for name, it in field.items()}}
            )
        del field
        torch.cuda.empty_cache()

    names = sorted(cells[0]["us"], key=lambda name: "bf16" in name)
    report.print_table(
        ["N × K", "M", *names],
        (
            [
                f"{c['n']} × {c['k']}",
                str(c["m"]),
                *("{chained:.1f} / {separated:.1f}".format(**c["us"][it]) for it in names),
            ]
            for c in cells
        ),
    )
    by_mode = [[{name: times[mode] for name, times in cell["us"].items()} for cell in cells] for mode in MODES]
    summary = {
        title: [report.speedup(times, ours, against) for against in (peers, [floor]) for times in by_mode]
        for title, (ours, floor, all_peers) in CONTESTS.items()
        if ours in names and floor in names and (peers := [peer for peer in all_peers if peer in names])
    }
    report.print_table(
        ["Geometric mean", "Against the fastest peer", "Share of the floor"],
        (
            [title, "{:.2f}× / {:.2f}×".format(*it[:2]), "{:.0%} / {:.0%}".format(*it[2:])]
            for title, it in summary.items()
        ),
    )
    host = {} if options.no_host_costs else host_costs.measure("cuda")
    report.write_json(
        options.json, {"device": torch.cuda.get_device_name(), "cells": cells, "summary": summary, "host": host}
    )


if __name__ == "__main__":
    main()
