"""What version 1 stored opens, and gives the results that it gave then."""

import copy
import pickle

import pytest
import torch
from blocks import Layer
from checkpoints import FIXTURES
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import skinnygemm as sg

STORED = FIXTURES.parent / "model-v1"
EXPECTED = load_file(STORED / "expected.safetensors")


def test_single_layers():
    model = torch.load(FIXTURES.parent / "module-v1.pt", weights_only=False)
    assert model["packed"](torch.ones(2)).tolist() == [3.5] and model["dense"](torch.ones(2)).tolist() == [4, 6]
    assert model["weight"].dequantize().tolist() == [[1, 2]]


@pytest.mark.parametrize("name", ["packed", "packed and fused", "dense and fused"])
def test_a_pickle_becomes_a_module_of_today(name, device):
    layer = torch.load(STORED / "layers.pt", weights_only=False, map_location=device)[name]
    fresh = Layer().to(device)
    sg.torch.patch(fresh, "int8" if "packed" in name else None)
    fresh.load_state_dict(layer.state_dict())
    assert {name: type(it) for name, it in layer.named_modules()} == {
        name: type(it) for name, it in fresh.named_modules()
    }
    assert "fused" not in name or layer.mlp.gate_up_proj.are_joined()
    for it in (layer, fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(it(EXPECTED["x"].to(device)).cpu(), EXPECTED[name])


@pytest.mark.parametrize("name", ["packed", "packed and fused"])
@pytest.mark.parametrize("fuse", [False, True])
def test_a_state_dict_loads_and_is_saved_alike(name, fuse):
    layer, state = Layer(), torch.load(STORED / "states.pt", weights_only=True)[name]
    sg.torch.patch(layer, "int4", fuse=fuse)
    layer.load_state_dict(state)
    torch.testing.assert_close(layer(EXPECTED["x"]), EXPECTED[name])
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


def test_a_folder_loads_and_is_then_saved_for_transformers(tmp_path):
    model = sg.torch.from_pretrained(STORED / "folder")
    model.save_pretrained(tmp_path)
    for it in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(it(torch.arange(6)[None]).logits, EXPECTED["logits"])
    with pytest.raises(sg.CheckpointError, match=r"load it with sg\.torch\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(STORED / "folder", quantization_config=sg.torch.SkinnygemmConfig("int4"))


def test_experts_that_were_saved_one_by_one():
    """Those of the second layer differ in format."""
    stored = STORED / "experts"
    expected, state = load_file(stored / "expected.safetensors"), torch.load(stored / "state.pt", weights_only=True)
    for load in (sg.torch.from_pretrained, AutoModelForCausalLM.from_pretrained):
        model = load(stored / "folder")
        torch.testing.assert_close(model(torch.arange(6)[None]).logits, expected["logits"])
    del model.config.quantization_config
    fresh = AutoModelForCausalLM.from_config(model.config)
    sg.torch.patch(fresh, "int4", skip=["self_attn", "lm_head"])
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh(torch.arange(6)[None]).logits, expected["logits"])
    torch.testing.assert_close(fresh.state_dict(), state, rtol=0, atol=0)

    module = torch.load(stored / "module.pt", weights_only=False)
    for it in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        torch.testing.assert_close(it(expected["x"], expected["ids"], expected["weights"]), expected["y"])
        assert isinstance(it, sg.torch.Experts)
