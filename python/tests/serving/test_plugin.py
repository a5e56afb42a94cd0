"""What the plugin takes, what it leaves to vLLM, and what it refuses."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import writers
from checkpoints import edit_settings, edit_tensors, write
from loading import CODES, call, configure, inputs, load
from safetensors.torch import load_file
from tiny import BLOCK, CASES, GPTQ, HIDDEN, SIZES, dense, write_case
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.utils import initialize_model

import skinnygemm as sg
from skinnygemm._vllm import register

Q, K, UP = (f"{BLOCK}.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj"))


def written(folder, name):
    write_case(folder, CASES[name])
    return folder


def methods(model):
    return {name: type(it.quant_method).__name__ for name, it in model.named_modules() if hasattr(it, "quant_method")}


@pytest.mark.parametrize(("name", "own"), [("dense", None), ("awq", "awq"), ("fp8-tensor", "fp8")])
def test_it_changes_nothing_unless_it_is_asked_for(tmp_path, log, name, own):
    config = configure(written(tmp_path, name), quantization=None, dtype="bfloat16")
    assert config.model_config.quantization == own
    assert not type(config.quant_config).__module__.startswith("skinnygemm") and not log()


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("dense", "4 linear (dense), 1 output head (dense); vLLM keeps nothing"),
        ("at-load-fp8-tensor", "3 linear (quantized to e4m3fn-tensor), 1 linear (dense), 1 output head (dense);"),
        ("gptq-partly", "2 linear (dense), 2 linear (gptq), 1 output head (dense);"),
        ("fp8-tensor", "4 linear (fp8), 1 output head (fp8); vLLM keeps 1 Attention (Fp8KVCacheMethod)"),
    ],
)
def test_one_line_says_what_went_where(tmp_path, log, name, ours):
    load(written(tmp_path, name), CASES[name].options)
    (line,) = log()
    assert line.startswith(f"skinnygemm runs {ours}")


@pytest.mark.parametrize("name", ["dense-tied-bf16", "gptq"])
def test_a_stored_copy_of_a_tied_head_is_not_kept(tmp_path, name):
    edit_tensors(written(tmp_path, name), lambda it: it.update({"lm_head.weight": it["model.embed_tokens.weight"]}))
    model = load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def mixtral(folder, writer, settings):
    shapes = {f"self_attn.{part}_proj": (128, 128) for part in "qkvo"}
    shapes |= {f"block_sparse_moe.experts.{i}.w{part}": (128, 128) for i in range(2) for part in (1, 2, 3)}
    layers = {f"{BLOCK}.{name}": writer(torch.randn(shape))[0] for name, shape in shapes.items()}
    tensors = {f"{name}.{role}": it for name, stored in layers.items() for role, it in stored.items()}
    config = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 2}
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2}
    return write(folder, tensors, settings, **sizes, **config, tie_word_embeddings=True)


@pytest.mark.parametrize(("writer", "settings"), [(dense, None), (writers.gptq, GPTQ | {"sym": True})])
def test_experts_get_the_method_that_they_have_without_it(tmp_path, log, writer, settings):
    """The models are only built: vLLM's wheel has no kernels for experts on a CPU."""
    arguments = {"make": initialize_model, "dtype": "bfloat16"}
    with skip_checkpoint_backend_selection() if settings else nullcontext():
        model = load(mixtral(tmp_path, writer, settings), **arguments)
        ours, theirs = methods(model), methods(load(tmp_path, quantization=None, **arguments))
    (experts,) = [name for name, it in model.named_modules() if isinstance(it, RoutedExperts)]
    assert ours[experts] == theirs[experts] and ours[f"{BLOCK}.self_attn.qkv_proj"].startswith("Skinnygemm")
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    layer = model.get_submodule(f"{BLOCK}.self_attn.o_proj")
    layer.quant_method.process_weights_after_loading(layer)
    assert "vLLM keeps" in log()[0] and "1 RoutedExperts" in log()[0].split("vLLM keeps")[1]


def test_experts_that_vllm_cannot_take_are_refused(tmp_path):
    with pytest.raises(sg.CheckpointError, match=r"which is left to vLLM, but vLLM does not take this.*desc_act"):
        load(mixtral(tmp_path, writers.gptq, GPTQ | {"desc_act": True}))


def test_scales_of_the_cache_reach_vllms_attention(tmp_path):
    edit_tensors(written(tmp_path, "fp8-tensor"), lambda it: it.update({f"{K}.k_scale": torch.tensor(0.25)}))
    model = load(tmp_path, make=initialize_model, hf_overrides=CODES["Mistral"])
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    assert model.get_submodule(f"{BLOCK}.self_attn.attn").k_scale == 0.25


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", ["dense", "gptq"])
def test_a_layer_is_one_operator_with_vllms_setting_of_batch_invariance(tmp_path, monkeypatch, name, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    layer, graphs = load(written(tmp_path, name)).get_submodule(f"{BLOCK}.mlp.gate_up_proj"), []

    def record(graph, _):
        graphs.append([it for it in graph.graph.nodes if it.op.startswith("call")])
        return graph.forward

    torch.compiler.reset()
    compiled, x = torch.compile(layer, backend=record, fullgraph=True, dynamic=True), torch.randn(300, HIDDEN)
    assert all(torch.equal(compiled(x[:m]), layer(x[:m])) for m in (5, 300))
    ((node,),) = graphs
    operator, position = ("linear", 6) if name == "dense" else ("linear_by_buffer", 4)
    assert node.target == getattr(torch.ops.skinnygemm, operator).default and node.args[position] is invariant
    assert not invariant or all(torch.equal(layer(x)[:m], layer(x[:m])) for m in (1, 7, 40))


def test_a_packed_layer_keeps_no_other_copy_and_refuses_new_weights(tmp_path):
    model = load(written(tmp_path, "dense"), {"format": "int4"})
    layer = model.get_submodule(f"{BLOCK}.mlp.gate_up_proj")
    assert [name for name, it in layer.named_parameters() if it.numel()] == ["bias"]
    assert [(it.dtype, it.numel() < 416 * HIDDEN) for it in layer.buffers()] == [(torch.uint8, True)]
    before = call(layer, inputs(HIDDEN))
    with pytest.raises(sg.ArgumentError, match=r"gate_up_proj: its weight is packed.*start a new engine"):
        model.load_weights([(f"{UP}.weight", torch.ones(208, HIDDEN))])
    assert torch.equal(call(layer, inputs(HIDDEN)), before)


@pytest.mark.parametrize(
    ("name", "options", "arguments", "cause"),
    [
        ("dense", "int4", {}, "it must be an object"),
        ("dense", {"fromat": "int4"}, {}, "has the key 'fromat'"),
        ("dense", {"format": "int7"}, {}, "additional-config: skinnygemm: .*int7"),
        ("dense", {"skip": ["o_proj"]}, {}, "there is no format"),
        ("dense", {"format": "int4", "skip": "o_proj"}, {}, "a list of names"),
        ("dense", {"format": "int4", "skip": ["q_proj"]}, {}, "'q_proj', which matches none"),
        ("gptq", {"format": "int8"}, {}, "the checkpoint is gptq already"),
        ("gptq", {}, {"cpu_offload_gb": 1}, "cannot be offloaded"),
        ("gptq", {}, {"load_format": "dummy"}, "--load-format dummy"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, name, options, arguments, cause):
    with pytest.raises(sg.Error, match=cause):
        load(written(tmp_path, name), options, **arguments)


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def replaced(layer, writer, *shape):
    def change(tensors):
        without((f"{layer}.q", f"{layer}.s", f"{layer}.g"))(tensors)
        tensors.update({f"{layer}.{role}": it for role, it in writer(torch.randn(shape))[0].items()})

    return change


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("dense", without(K), r"qkv_proj: the checkpoint lacks its parts \['.*k'"),
        ("gptq", without(K), "qkv_proj: the checkpoint has no weight for its rows from 96 on"),
        ("gptq", without(f"{BLOCK}.mlp.down_proj"), "down_proj: no weight came for it"),
        ("gptq", without(f"{Q}.scales"), 'qkv_proj.qweight": its scales are missing'),
        ("gptq-act-order-f16", without(f"{Q}.g_idx"), "g_idx is missing"),
        ("gptq", lambda it: it.update({f"{Q}.smooth": torch.ones(96)}), "a tensor 'smooth' for it"),
        ("gptq-fused-on-disk", lambda it: it.update({f"{BLOCK}.mlp.down_proj.bias": torch.ones(96)}), "'bias' for it"),
        ("gptq", replaced(K, dense, 48, 96), "all its parts must be of one kind"),
        ("gptq", replaced(K, writers.gptq, 48, 64), "has 64 columns, but the config asks for 96"),
        ("gptq", replaced(K, writers.gptq, 40, 96), "a weight of 40 rows does not fit"),
    ],
)
def test_a_faulty_checkpoint_is_refused(tmp_path, name, change, cause):
    edit_tensors(written(tmp_path, name), change)
    with pytest.raises(sg.CheckpointError, match=cause):
        load(tmp_path)


def test_parts_of_different_widths_are_refused(tmp_path):
    edit_tensors(written(tmp_path, "gptq"), replaced(K, lambda it: writers.gptq(it, bits=8), 48, 96))
    edit_settings(tmp_path, dynamic={"+:.*k_proj": {"bits": 8}})
    with pytest.raises(sg.ArgumentError, match=r"qkv_proj: concat: .*the same element"):
        load(tmp_path)


def test_another_method_or_layout_is_refused(tmp_path):
    edit_settings(written(tmp_path, "awq"), version="gemv")
    with pytest.raises(sg.CheckpointError, match=r"gemv.*an unknown layout"):
        load(tmp_path)
    edit_settings(tmp_path, quant_method="quark")
    with pytest.raises(ValueError, match="quant_method is 'quark'; with vLLM, skinnygemm takes gptq"):
        load(tmp_path)


START = """
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
load_general_plugins()
print("offered:", "skinnygemm" in QUANTIZATION_METHODS)
"""


def test_another_version_of_vllm_starts_and_is_told_why_it_lacks_the_plugin(tmp_path):
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = subprocess.check_output(
        [sys.executable, "-c", START], env=environment, text=True, stderr=subprocess.STDOUT
    )
    assert "--quantization skinnygemm is not available, as it needs vLLM 0.35, and this is 0.99.0" in output
    assert "offered: False" in output and "Traceback" not in output


def test_a_vllm_that_lacks_an_interface_starts_too(monkeypatch, log):
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    register()
    (line,) = log()
    assert "does not fit this build of vLLM: ImportError" in line
