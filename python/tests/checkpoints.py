"""Small checkpoints, written here or copied from the fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import skinnygemm as sg

FIXTURES = Path(__file__).parents[2] / "fixtures" / "checkpoints"


def write(folder, tensors, settings=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: torch.as_tensor(it).contiguous().clone() for name, it in tensors.items()}, folder / "model.safetensors"
    )
    if settings is not None:
        config["quantization_config"] = settings
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def copied(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / name, ignore=shutil.ignore_patterns("expected.*")))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    write(folder, tensors)


def without(prefix):
    """A change for `edit_tensors`."""
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def words(value, *shape):
    return np.full(shape, value, np.uint32).view(np.int32)


def gptq_layer(zeros, k=128, codes=0x88888888, groups=1):
    """Eight rows of four bits, with scales of 1."""
    return {
        "a.qweight": words(codes, k // 8, 8),
        "a.qzeros": words(zeros, groups, 1),
        "a.scales": np.ones((groups, 8), "f2"),
    }


def gptq_settings(**more):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | more


def values(checkpoint):
    return {name: weight.dequantize().tolist() for name, weight in checkpoint.items()}


def refused(path, *parts):
    with pytest.raises(sg.CheckpointError) as caught:
        list(sg.load(path).values())
    for part in parts:
        assert part in str(caught.value)
