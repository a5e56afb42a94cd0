"""What the plugin takes, what it leaves to vLLM, and what it refuses."""

import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import writers
from bounds import assert_within_bound
from checkpoints import edit_settings, edit_tensors, without
from loading import CODES, configure, inputs, load
from mixtures import MIXTURES, twin
from safetensors.torch import load_file
from tiny import BLOCK, CASES, HIDDEN, dense, write_case
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import deepseek_v2
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

import skinnygemm as sg
from skinnygemm._vllm import register

Q, K, UP = (f"{BLOCK}.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj"))


def written(folder, name):
    write_case(folder, CASES[name])
    return folder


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


def test_a_tied_head_keeps_codes_of_its_own(tmp_path):
    values = write_case(tmp_path, CASES["awq"])["lm_head"][0]
    model = load(tmp_path, make=initialize_model, hf_overrides=CODES["Mistral"])
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    model.lm_head.tie_weights(model.model.embed_tokens)
    model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
    assert_within_bound(model.compute_logits(inputs(HIDDEN)), inputs(HIDDEN), values)
    assert model.model.embed_tokens.weight.is_floating_point()


def test_a_model_may_fill_a_layer_that_the_config_leaves_dense(tmp_path):
    edit_settings(written(tmp_path, "fp8-blocks"), ignored_layers=[f"{BLOCK}.self_attn.o_proj"])
    model = load(tmp_path, make=initialize_model, hf_overrides=CODES["Mistral"])
    layer = model.get_submodule(f"{BLOCK}.self_attn.o_proj")
    with pytest.raises(sg.CheckpointError, match="no weight came for it"):
        layer.quant_method.process_weights_after_loading(layer)
    layer.weight.data.copy_(values := torch.randn(HIDDEN, HIDDEN))
    layer.quant_method.process_weights_after_loading(layer)
    assert_within_bound(layer.quant_method.apply(layer, inputs(HIDDEN)), inputs(HIDDEN), values)


def test_scales_of_the_cache_reach_vllms_attention(tmp_path):
    edit_tensors(written(tmp_path, "fp8-tensor"), lambda it: it.update({f"{K}.k_scale": torch.tensor(0.25)}))
    model = load(tmp_path, make=initialize_model, hf_overrides=CODES["Mistral"])
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    assert model.get_submodule(f"{BLOCK}.self_attn.attn").k_scale == 0.25


@pytest.mark.parametrize("name", ["compressed-fp8", "compressed-int4"])
def test_the_checkpoint_chooses_the_type_of_the_cache(tmp_path, monkeypatch, name):
    # vLLM's attention for CPUs refuses a cache of FP8 without AVX-512. It does not run here.
    monkeypatch.setattr(CPUAttentionBackend, "supports_kv_cache_dtype", lambda dtype: True)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    edit_settings(written(tmp_path, name), kv_cache_scheme=scheme)
    model = load(tmp_path, make=initialize_model, dtype="bfloat16", hf_overrides=CODES["Mistral"])
    assert model.get_submodule(f"{BLOCK}.self_attn.attn").kv_cache_dtype == "fp8"


def test_other_settings_are_read_as_from_vllms_own_config(tmp_path):
    edit_settings(written(tmp_path, "fp8-blocks"), ignored_layers=["lm_head"])
    ours, theirs = (configure(tmp_path, quantization=it, dtype="bfloat16").quant_config for it in ("skinnygemm", None))
    for name in ("weight_block_size", "ignored_layers", "is_checkpoint_fp8_serialized", "activation_scheme"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert not hasattr(ours, "kv_cache_scheme") and not hasattr(
        configure(written(tmp_path, "dense")).quant_config, "bits"
    )


@pytest.mark.parametrize(
    ("name", "is_read"), [("fp8-deepseek", False), ("gptq", False), ("at-load", False), ("dense", True)]
)
def test_a_model_reads_only_a_dense_weight_itself(mixtures, monkeypatch, name, is_read):
    """On Hopper, DeepSeek-V3 has a kernel of its own for one layer, if it finds a weight of bf16 there."""

    def make(vllm_config):
        hopper = SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda _: True)
        monkeypatch.setattr(deepseek_v2, "current_platform", hopper)
        with set_default_torch_dtype(torch.bfloat16):
            return deepseek_v2.DeepSeekV2FusedQkvAProjLinear(7168, [1536, 576], vllm_config.quant_config, Q)

    assert load(mixtures / name, MIXTURES[name].options, make=make, dtype="bfloat16")._use_min_latency_gemm == is_read


def test_latent_attention_gets_the_values_of_its_packed_projection(mixtures):
    layer = f"{BLOCK}.self_attn.kv_b_proj"
    values = get_and_maybe_dequant_weights(load(mixtures / "fp8-deepseek").get_submodule(layer))
    assert torch.equal(values, twin(mixtures / "fp8-deepseek").get_submodule(layer).weight)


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
    assert node.target == torch.ops.skinnygemm.layer_linear.default and node.args[5] is invariant
    assert not invariant or all(torch.equal(layer(x)[:m], layer(x[:m])) for m in (1, 7, 40))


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
        ("gptq", {}, {"load_format": "sharded_state"}, "--load-format sharded_state"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, name, options, arguments, cause):
    with pytest.raises(sg.Error, match=cause):
        load(written(tmp_path, name), options, **arguments)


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
    with pytest.raises(sg.ArgumentError, match=r"qkv_proj: the parts are .*int8.*of one K and element"):
        load(tmp_path)


def test_another_method_or_layout_is_refused(tmp_path):
    edit_settings(written(tmp_path, "awq"), version="gemv")
    with pytest.raises(sg.CheckpointError, match=r"gemv.*an unknown layout"):
        load(tmp_path)
    edit_settings(tmp_path, version="gemm", bits=7)
    with pytest.raises(sg.CheckpointError, match=r"config describes no known format.*int7"):
        load(tmp_path)
    edit_settings(tmp_path, quant_method="quark")
    with pytest.raises(ValueError, match="quant_method is 'quark'; with vLLM, skinnygemm takes gptq"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "is 'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "auto-round", "bits": 4}}, "is 'auto-round'"),
        ({"quantization_config": {"quant_method": "deepseek_v4_fp8"}}, "is 'deepseek_v4_fp8'"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "from MLX"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "from MLX"),
    ],
)
def test_a_checkpoint_that_only_load_reads_is_refused(tmp_path, keys, cause):
    with pytest.raises(ValueError, match=f"{cause}; with vLLM, skinnygemm takes gptq"):
        configure(written(tmp_path, "dense"), hf_overrides=keys)


def pretend_version(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "vllm" else real(name))


def test_a_later_vllm_is_tried_with_one_warning(tmp_path, monkeypatch, log):
    pretend_version(monkeypatch, "0.99.0rc1")
    register()
    configure(written(tmp_path, "gptq"), quantization=None, hf_overrides={"quantization_config": None})
    assert not log()
    load(tmp_path)
    warning, line = log()
    assert "is tried, though it is tested with vLLM 0.35 and 0.36, and this is 0.99.0rc1" in warning
    assert line.startswith("skinnygemm runs 4 linear (gptq)")


def test_a_later_vllm_that_lacks_an_interface_is_named(tmp_path, monkeypatch):
    pretend_version(monkeypatch, "1.2.0")
    monkeypatch.delitem(sys.modules, "skinnygemm._vllm._routing", raising=False)
    monkeypatch.delattr("vllm.model_executor.layers.fused_moe.router.gate_linear.GateLinear")
    with pytest.raises(sg.Error, match=r"something that this vLLM lacks .*'GateLinear'.*and this is 1\.2\.0"):
        load(written(tmp_path, "gptq"), hf_overrides=CODES["Mistral"])


def test_an_older_vllm_starts_and_is_told_why_it_lacks_the_plugin(monkeypatch, log):
    pretend_version(monkeypatch, "0.34.1")
    register()
    (line,) = log()
    assert "is not available, as it is tested with vLLM 0.35 and 0.36, and this is 0.34.1, which is older" in line


def test_a_vllm_that_lacks_an_interface_starts_too(monkeypatch, log):
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    register()
    (line,) = log()
    assert "does not fit this build of vLLM: ImportError" in line
