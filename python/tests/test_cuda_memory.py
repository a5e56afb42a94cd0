"""A GPU's memory over a long run, and when it runs out. These count on having the card to themselves."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from operands import exact, int4, integers

import skinnygemm as sg

pytestmark = pytest.mark.usefixtures("gpu")


def free_bytes():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def test_a_long_run_holds_no_more_at_its_end():
    layers = [(int4(n, k)[0], integers(300, k, device="cuda")) for n, k in [(512, 256), (136, 1024)]]
    options = [{}, {"kernel": "blas"}, {"quantize_x": "int8"}, {"activation": "swiglu"}]

    def run(rounds):
        for _, (on_cpu, x) in itertools.product(range(rounds), layers):
            weight = on_cpu.to("cuda")
            for m, chosen in itertools.product([1, 3, 8, 16, 40, 64, 300], options):
                sg.reduce_absmax(sg.linear(x[:m], weight, **chosen))

    # The first round loads the kernels. A leak of a weight or of scratch would take hundreds of megabytes.
    run(1)
    before = free_bytes()
    run(2000)
    assert free_bytes() >= before
    held = [layers[0][0].to("cuda") for _ in range(200)]
    assert free_bytes() < before, f"{len(held)} weights must show"


def test_the_weights_of_layers_take_their_bytes_from_pytorch():
    weight = sg.quantize(torch.randn(1024, 2048), "int4")
    size = 64 * weight.nbytes_on("cuda")
    sg.torch.Linear(weight).cuda()
    free, allocated = free_bytes(), torch.cuda.memory_allocated()
    layers = [sg.torch.Linear(weight).cuda() for _ in range(64)]
    counted, taken = torch.cuda.memory_allocated() - allocated, free - free_bytes()
    print(f"counted {counted / size:.4f}, taken from the card {taken / size:.4f}")
    assert size == sum(it.weight.nbytes for it in layers) <= counted <= 1.05 * size
    # PyTorch takes blocks of this size from the driver in segments of 20 MiB.
    assert taken <= 1.05 * size + 20 * 2**20
    layers.clear()
    assert torch.cuda.memory_allocated() == allocated


def fill_the_card():
    blocks, size = [], 1 << 36
    while size >= 512:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    return blocks


def without_memory():
    """In a process of its own, so that cuBLASLt and each kernel are first loaded while the card is full."""
    (on_cpu, values), x = int4(4096, 4096), integers(2048, 4096, device="cuda")
    weight, dense, out = on_cpu.to("cuda"), values.cuda(), torch.empty_like(x)
    expected, blocks = exact(x.cpu(), values), fill_the_card()
    with pytest.raises(sg.OutOfMemoryError, match=r"allocating \d+ bytes on cuda:0"):
        on_cpu.to("cuda")
    with pytest.raises(sg.OutOfMemoryError):
        sg.linear(x, weight, out=out, kernel="blas")
    for operand, rows in itertools.product([weight, dense], [1, 2048]):
        try:
            assert torch.equal(sg.linear(x[:rows], operand, out=out[:rows]).cpu(), expected[:rows])
        except sg.OutOfMemoryError as error:
            assert "memory" in str(error)

    blocks.clear()
    torch.cuda.empty_cache()
    for operand, kernel in itertools.product([on_cpu.to("cuda"), dense], [None, "blas"]):
        assert torch.equal(sg.linear(x, operand, kernel=kernel).cpu(), expected)


def test_a_full_card_gives_errors_and_the_next_call_works():
    program = f"import {Path(__file__).stem} as it; it.without_memory()"
    done = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
