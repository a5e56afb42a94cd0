"""Streams, graphs and the kernel cache."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from operands import exact, int4, integers

import skinnygemm as sg

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("m", [1, 2048])
def test_a_call_follows_the_current_stream_and_does_not_wait_for_it(m):
    (weight, values), x, later = (
        int4(1024, 512, "cuda"),
        integers(m, 512, device="cuda"),
        integers(m, 512, device="cuda"),
    )
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        sg.linear(x, weight)
        torch.cuda._sleep(500_000_000)
        y = sg.linear(x.copy_(later), weight)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, exact(later, values))


@pytest.mark.parametrize("m", [1, 2048])
def test_a_graph_survives_other_calls(m):
    # No other test has this format, so its kernels are first loaded during the capture.
    values, x = integers(1000, 768, device="cuda"), integers(m, 768, device="cuda")
    weight = sg.Weight.from_codes(values.to(torch.int8), "int8-g48", torch.ones(1000, 16))
    garbage, graph = [weight.to("cpu").to("cuda")], torch.cuda.CUDAGraph()
    # A graph that an earlier test has left must not be destroyed during the capture.
    gc.collect()
    with torch.cuda.graph(graph):
        y = sg.linear(x, weight)
        garbage.clear()
        gc.collect()
    sg.linear(integers(4096, 768, device="cuda"), weight)
    torch.cuda.empty_cache()
    x.copy_(integers(m, 768))
    graph.replay()
    assert torch.equal(y, sg.linear(x, weight))
    assert torch.equal(y, exact(x, values))


@pytest.mark.parametrize("role", ["x", "weight", "packed x", "bias"])
def test_an_operand_may_come_from_the_kernel_just_before(role):
    """Our own kernel lets the next one start early, and here it writes that one's operand at its very end."""
    sources = [integers(16, 8192, device="cuda").sign() for _ in range(2)]
    projection = (torch.rand(512, 8192, device="cuda") < 0.002).bfloat16()
    (packed, values), tokens = int4(512, 512, "cuda"), integers(16, 512, device="cuda")
    operand = torch.zeros(16, 512, device="cuda", dtype=torch.bfloat16)
    arguments = {
        "x": (operand, values),
        "weight": (tokens, operand),
        "packed x": (operand, packed),
        "bias": (tokens, packed, operand),
    }[role]
    results, graph = [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(50):
            sg.linear(sources[i % 2], projection, out=operand)
            results.append(sg.linear(*arguments, out_dtype="f32"))
    graph.replay()
    for i, result in enumerate(results):
        operand.copy_(exact(sources[i % 2], projection))
        assert torch.equal(result, exact(*(values if it is packed else it for it in arguments), dtype=torch.float32))


@pytest.mark.parametrize(
    "options", [{"kernel": "blas"}, {"quantize_x": "fp8"}, {"quantize_x": "int8", "kernel": "blas"}]
)
def test_scratch_is_pytorchs_and_bounded(options):
    weight, x = int4(16384, 4096, "cuda")[0], integers(20000, 4096, device="cuda")
    out = x.new_empty(20000, 16384)
    assert sg.explain(sg.linear, x, weight, **options).copies
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sg.linear(x, weight, out=out, **options)
    assert 0 < torch.cuda.max_memory_allocated() - before <= 64 << 20
    assert torch.cuda.memory_allocated() == before


ONE_CALL = """
import torch, skinnygemm as sg
x = torch.ones(1, 256, dtype=torch.bfloat16).cuda()
assert sg.linear(x, x).item() == 256
"""


def start(cache, **env):
    env = os.environ | {"SKINNYGEMM_CACHE_DIR": str(cache)} | env
    return subprocess.Popen([sys.executable, "-c", ONE_CALL], env=env, stderr=subprocess.PIPE, text=True)


def errors(*processes):
    return [message for process in processes if (message := process.communicate(timeout=200)[1]) and process.returncode]


def test_the_cache_under_races_and_damage(tmp_path):
    cache, no_compiler = tmp_path / "cache", {"SKINNYGEMM_CUDA_LIBS": str(tmp_path)}
    racing = [start(cache) for _ in range(8)]
    unwritable, helpless = start("/proc/no/such/folder"), start(tmp_path / "empty", **no_compiler)
    assert errors(*racing, unwritable) == []
    assert "pip install nvidia-cuda-nvrtc" in errors(helpless)[0]

    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    assert errors(start(cache)) == []
    assert errors(start(cache, **no_compiler)) == []
