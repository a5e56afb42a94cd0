"""Settings under which vLLM runs on a CPU and stays on loopback. It reads them as it is imported."""

import logging
import os
import sys

import pytest

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CACHE_ROOT": f"{sys.prefix}/cache",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="session")
def mixtures(tmp_path_factory):
    from mixtures import MIXTURES, write_mixture

    folder = tmp_path_factory.mktemp("models")
    for name, mixture in MIXTURES.items():
        write_mixture(folder / name, mixture)
    return folder


@pytest.fixture(scope="session")
def models(mixtures):
    """The models without experts: their folder, and the values of their layers."""
    import torch
    from tiny import CASES, write_case

    (folder := mixtures / "dense-models").mkdir()
    torch.manual_seed(0)
    return folder, {name: write_case(folder / name, case) for name, case in CASES.items()}


@pytest.fixture(scope="session")
def two_ranks(mixtures, models):
    """One pair of processes runs every model, as starting vLLM takes longer than that."""
    import loading
    from ranks import run_ranks

    return run_ranks(loading.__file__, mixtures, 2)


@pytest.fixture
def log():
    """Gives the plugin's messages so far."""
    logger, messages = logging.getLogger("vllm.skinnygemm"), []

    def record(entry):
        messages.append(entry.getMessage())
        return True

    # vLLM drops the handlers when it sets up its logging.
    logger.addFilter(record)
    yield messages.copy
    logger.removeFilter(record)


@pytest.fixture
def vllms_silu(monkeypatch):
    """Stands in for the compiled operator, which vLLM's wheel has only for GPUs. Gives the calls so far."""
    import torch

    calls = []

    def silu_and_mul(out, x):
        gate, up = x.chunk(2, -1)
        calls.append(out.copy_(torch.nn.functional.silu(gate) * up))

    monkeypatch.setattr(torch.ops._C, "silu_and_mul", silu_and_mul, raising=False)
    return calls
