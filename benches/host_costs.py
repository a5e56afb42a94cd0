"""The time that the host spends: on an eager call, on compiling a kernel, and on loading one from the cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import report
import torch

import skinnygemm as sg

# Few enough that a GPU's queue never fills, so that the host never waits.
CALLS = 200


def eager_us(device: str) -> dict[str, float]:
    """On a layer so small that the kernel takes no time to speak of."""
    x, dense = (torch.randn(rows, 64, device=device).bfloat16() for rows in (1, 16))
    int4 = sg.quantize(dense, "int4")
    plain = torch.nn.Linear(64, 16, bias=False, device=device, dtype=dense.dtype).requires_grad_(False)
    layers = [sg.torch.Linear(weight) for weight in (dense, int4)]
    calls: dict[str, Callable[[], object]] = {
        "F.linear": lambda: torch.nn.functional.linear(x, dense),
        "sg.linear, borrowed bf16": lambda: sg.linear(x, dense),
        "sg.linear, int4": lambda: sg.linear(x, int4),
        "nn.Linear": lambda: plain(x),
        "sg.torch.Linear, bf16": lambda: layers[0](x),
        "sg.torch.Linear, int4": lambda: layers[1](x),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(51):
        for name, call in calls.items():
            if device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {f"{name} (µs)": statistics.median(times) for name, times in samples.items()}


def slowest_first_call_ms() -> float:
    """Over layers that each need a kernel of their own. The first also pays for loading the compiler."""
    times = []
    for name, n, m in [("int4", 4096, 1), ("int4", 28672, 16), ("int4-g32-asym", 4096, 32), ("bf16", 4096, 8)]:
        weight, x = (
            sg.quantize(torch.randn(n, 4096, device="cuda").bfloat16(), name),
            torch.randn(m, 4096).bfloat16().cuda(),
        )
        out = x.new_empty(m, n)
        torch.cuda.synchronize()
        start = time.perf_counter()
        sg.linear(x, weight, out=out)
        times.append((time.perf_counter() - start) * 1e3)
    return max(times)


def measure(device: str) -> dict[str, float]:
    figures = eager_us(device)
    if device == "cuda":
        with tempfile.TemporaryDirectory() as cache:
            # The second setting turns off NVRTC's own cache.
            env = os.environ | {"SKINNYGEMM_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            for name in ["First call, empty cache (ms)", "First call, filled cache (ms)"]:
                figures[name] = float(subprocess.check_output([sys.executable, __file__], env=env))
    report.print_table(["Host time", ""], ([name, f"{value:.1f}"] for name, value in figures.items()))
    return figures


if __name__ == "__main__":
    print(slowest_first_call_ms())
