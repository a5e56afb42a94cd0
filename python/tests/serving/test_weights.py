"""Packed weights are parameters like any other: vLLM counts, draws, reloads, offloads and frees them."""

import gc
import weakref

import pytest
import torch
from checkpoints import edit_tensors
from loading import call, inputs, load, mixed
from mixtures import HIDDEN, MIXTURES, write_mixture
from safetensors.torch import load_file
from tiny import BLOCK
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.utils import initialize_model

import skinnygemm as sg


def outputs(model):
    attention = model.get_submodule(f"{BLOCK}.{'attn' if 'GptOss' in type(model).__name__ else 'self_attn'}")
    return torch.cat([call(attention.qkv_proj, inputs(HIDDEN)), mixed(model)], 1)


def addresses(model):
    return {name: (it.data_ptr(), it.shape, it.dtype) for name, it in model.named_parameters() if it.numel()}


def sizes(model):
    return {name: it.nbytes for name, it in model.named_parameters() if it.numel()}


def reload(model, folder):
    with set_current_vllm_config(model.engine_config):
        tensors = load_file(folder / "model.safetensors")
        reload_weights_from_iterator(model.engine_config, model, iter(tensors.items()), True)


@pytest.fixture(params=["direct", "layerwise"])
def reload_mode(request, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)


def test_the_parameters_are_the_whole_model(mixtures):
    """vLLM's figure for the model's memory is what PyTorch has allocated."""
    model = load(mixtures / "gptq")
    held = sum(it.nbytes for name, it in model.named_parameters() if "_proj" in name or "experts" in name)
    tensors = load_file(mixtures / "gptq" / "model.safetensors")
    stored = sum(it.nbytes for name, it in tensors.items() if name.endswith(("qweight", "qzeros", "scales")))
    assert stored <= held <= 1.05 * stored
    experts = model.get_submodule(f"{BLOCK}.mlp.experts.routed_experts")
    experts.w2_weight.data = torch.zeros_like(experts.w2_weight)
    assert not mixed(model).any()


@pytest.mark.parametrize("name", ["dense", "at-load", "gptq"])
def test_a_model_that_is_dropped_frees_its_weights(mixtures, name):
    model = load(mixtures / name, MIXTURES[name].options)
    parameters = [weakref.ref(it) for it in model.parameters()]
    del model
    gc.collect()
    assert not any(it() is not None for it in parameters)


@pytest.mark.parametrize(
    "name",
    ["dense", "at-load", "gptq", "awq-shared", "compressed-int4", "fp8-deepseek", "modelopt-nvfp4", "mxfp4-gpt-oss"],
)
def test_dummy_weights_have_about_the_size_of_the_real_ones(mixtures, name):
    given = {"options": MIXTURES[name].options, "dtype": "float32" if name == "at-load" else "float16"}
    real, dummy = (load(mixtures / name, load_format=it, **given) for it in ("auto", "dummy"))
    assert sizes(dummy) == pytest.approx(sizes(real), rel=0.02)
    assert mixed(dummy).isfinite().all() and mixed(dummy).any()


@pytest.mark.parametrize("name", ["dense", "at-load", "gptq", "gptq-mixed", "compressed-nvfp4", "mxfp4-gpt-oss"])
def test_new_weights_are_written_over_the_old(mixtures, tmp_path, reload_mode, name):
    model = load(mixtures / name, MIXTURES[name].options)
    before, places = outputs(model), addresses(model)
    expected = outputs(load(write_mixture(tmp_path, MIXTURES[name], seed=1), MIXTURES[name].options))
    for folder, values in [(tmp_path, expected), (mixtures / name, before)]:
        # As after a sleep of level 2.
        for parameter in model.parameters():
            parameter.data.zero_()
        reload(model, folder)
        assert torch.equal(outputs(model), values) and addresses(model) == places
    assert not torch.equal(before, expected)


def test_real_weights_can_follow_dummy_ones(mixtures, reload_mode):
    model = load(mixtures / "at-load", MIXTURES["at-load"].options, load_format="dummy")
    reload(model, mixtures / "at-load")
    assert torch.equal(outputs(model), outputs(load(mixtures / "at-load", MIXTURES["at-load"].options)))


def test_weights_that_bypass_vllms_reload_are_refused(mixtures):
    model = load(mixtures / "at-load", MIXTURES["at-load"].options)
    before = outputs(model)
    for layer, shape in [("self_attn.q_proj", (128, 128)), ("mlp.experts.1.up_proj", (192, 128))]:
        with pytest.raises(sg.ArgumentError, match="its weight is packed, so new weights must come through"):
            model.load_weights([(f"{BLOCK}.{layer}.weight", torch.ones(shape))])
    assert torch.equal(outputs(model), before)


def test_new_weights_of_another_format_are_refused(mixtures, tmp_path, reload_mode):
    model = load(mixtures / "gptq")
    write_mixture(tmp_path, MIXTURES["gptq"])
    edit_tensors(tmp_path, lambda it: it.update({name: it[name].float() for name in it if name.endswith("scales")}))
    with pytest.raises(sg.CheckpointError, match=r"its new weight is .*-sf32, packed otherwise than .*-sf16"):
        reload(model, tmp_path)


def test_an_offloader_sees_the_packed_size_before_the_weights_come(mixtures):
    built, loaded = load(mixtures / "gptq", make=initialize_model, cpu_offload_gb=1), load(mixtures / "gptq")
    assert sum(sizes(built).values()) == pytest.approx(sum(sizes(loaded).values()), rel=0.05)


def test_an_offloader_may_pass_the_bytes_through_any_buffer(mixtures):
    model, expected = load(mixtures / "gptq-mixed", cpu_offload_gb=1), outputs(load(mixtures / "gptq-mixed"))
    for parameter in model.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.zero_()
    assert torch.equal(outputs(model), expected)
