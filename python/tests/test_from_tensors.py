"""Layers from tensors in memory are those that ``load`` gives from their files."""

import json

import numpy as np
import pytest
import torch
from checkpoints import FIXTURES, gptq_layer, gptq_settings, values
from safetensors.torch import load_file

import skinnygemm as sg


def everything(checkpoint):
    biases = {name: checkpoint.bias(name) for name in checkpoint}
    return {name: (checkpoint[name].to_bytes(), None if it is None else it.tobytes()) for name, it in biases.items()}


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*/model.safetensors")), ids=lambda file: file.parent.name)
def test_every_dialect_of_safetensors(file):
    text = next((path.read_text() for path in sorted(file.parent.glob("*config.json"))), None)
    config, tensors = text and json.loads(text), load_file(file)
    for given in (text, config, config and config.get("quantization_config", config)):
        assert everything(sg.from_tensors(tensors, given)) == everything(sg.load(file))


def test_tensors_are_copied_from_any_strides():
    layer = gptq_layer(0x77777777) | {"a.qweight": np.arange(128, dtype="i4").reshape(8, 16).T}
    expected = values(sg.from_tensors({name: it.copy(order="C") for name, it in layer.items()}, gptq_settings()))
    checkpoint = sg.from_tensors(layer, gptq_settings(pack_dtype=torch.int32))
    layer["a.scales"][:] = 0
    assert values(checkpoint) == expected and np.ptp(expected["a"]) == 15


def test_the_parameters_of_a_model_and_a_patched_one():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8))
    assert values(sg.from_tensors(dict(model.named_parameters()))) == {"0": model[0].weight.tolist()}
    sg.torch.patch(model, "int4-g32")
    assert values(sg.from_tensors(model.state_dict())) == {"0": model[0].weight.dequantize().tolist()}


@pytest.mark.parametrize(
    ("tensors", "config", "error", "cause"),
    [
        (gptq_layer(0), None, sg.CheckpointError, "a.qweight.*says which"),
        (gptq_layer(0), gptq_settings(rotation="hadamard"), sg.CheckpointError, "its rotation is"),
        (gptq_layer(0), "{", sg.CheckpointError, "the config.*not a JSON object"),
        ({}, None, sg.CheckpointError, "none of its tensors"),
        ({"a.weight": "text"}, None, sg.ArgumentTypeError, "from_tensors"),
        ([np.ones(2)], None, sg.ArgumentTypeError, "a mapping from names"),
        (gptq_layer(0), 4, sg.ArgumentTypeError, "a dict or JSON text"),
    ],
)
def test_what_cannot_be_read(tensors, config, error, cause):
    with pytest.raises(error, match=cause):
        sg.from_tensors(tensors, config)


def test_blocks_of_gguf():
    block = np.frombuffer(np.float16(0.5).tobytes() + np.arange(-16, 16, dtype="i1").tobytes(), "u1")
    weight = sg.from_gguf(np.tile(block, (3, 2)), "Q8_0")
    assert weight.dequantize().tolist() == [[code / 2 for code in range(-16, 16)] * 2] * 3
    for blocks, kind, cause in [(block[None, 1:], "Q8_0", "34"), (block[None], "Q9", "Q9"), (block, "Q8_0", "shape")]:
        with pytest.raises(sg.CheckpointError, match=cause):
            sg.from_gguf(blocks, kind)


def test_the_operands_of_matmul_nbits():
    codes, scales, sizes = np.full((2, 1, 8), 0x9A, "u1"), np.float32([1, 2]), {"n": 2, "k": 16, "block_size": 16}
    assert sg.from_matmul_nbits(codes, scales, **sizes).dequantize().tolist() == [[2, 1] * 8, [4, 2] * 8]
    weight = sg.from_matmul_nbits(codes, scales, np.uint8([9, 10]), **sizes)
    assert weight.dequantize().tolist() == [[1, 0] * 8, [0, -2] * 8]
    with pytest.raises(sg.CheckpointError, match='"B"'):
        sg.from_matmul_nbits(codes, scales, bits=8, **sizes)
