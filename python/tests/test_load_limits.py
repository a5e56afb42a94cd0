"""The stated limits hold in 1.5 GiB: a model at all of them opens, and one past any is refused."""

import json
import struct
import subprocess
import sys

import pytest
import torch
from checkpoints import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")

OPEN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 29, 3 << 29))
import skinnygemm as sg
try:
    print(len(sg.load(sys.argv[1])), "layers")
except sg.CheckpointError as error:
    print(error)
"""


@pytest.fixture
def opened(tmp_path, monkeypatch):
    # Each thread of NumPy's BLAS would take address space of its own.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return lambda: subprocess.check_output([sys.executable, "-c", OPEN, tmp_path], text=True)


def shard(path, shapes):
    """Of f16 zeros. A shape is its text and its number of values."""
    entries, end = [], 0
    for name, (shape, count) in shapes:
        entries.append(f'"{name}":{{"dtype":"F16","shape":{shape},"data_offsets":[{end},{(end := end + 2 * count)}]}}')
    header = f"{{{','.join(entries)}}}".encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(end))


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [
        ('{"a":0}', 3_900_000, "100000 objects"),
        ("[]", 10_000_000, "100000 objects"),
        ("0", 15_000_000, "1000000 values"),
        ('"text"', 5_000_000, "32000000 bytes"),
    ],
)
def test_a_config_that_would_swell(tmp_path, opened, item, count, limit):
    (write(tmp_path, {"a.weight": torch.ones(2, 2)}) / "config.json").write_text(f'{{"a":[{f"{item}," * count}0]}}')
    assert f"limit of {limit}" in opened()


@pytest.mark.parametrize(
    ("name_bytes", "experts", "cause"),
    [(20_000, 100_000, "the limit is 500"), (480, 200_001, "limit of 200000"), (480, 200_000, "200000 layers")],
)
def test_a_stack_whose_experts_each_have_its_name(tmp_path, opened, name_bytes, experts, cause):
    shard(tmp_path / "model.safetensors", [("x" * name_bytes + ".experts.up_proj", ([experts, 1, 2], 2 * experts))])
    assert cause in opened()


def test_a_model_at_every_limit(tmp_path, opened):
    weight_map = {}
    for first in range(0, 900_000, 450_000):
        names = [f"{i:x>{88 if first else 80}}.weight" for i in range(first, first + 450_000)]
        shapes = [("[1,2]", 2) if first + i < 200_000 else ("[1]", 1) for i in range(len(names))]
        shard(tmp_path / str(first), zip(names, shapes, strict=True))
        weight_map |= dict.fromkeys(names, str(first))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "config.json").write_text(json.dumps({"a": [dict.fromkeys("abcdefghi", "x" * 22)] * 99_000}))
    assert opened() == "200000 layers\n"
