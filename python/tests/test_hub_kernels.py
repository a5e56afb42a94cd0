"""On a GPU, transformers gives norms and activations kernels from the Hub. Stand-ins take their place here."""

import copy
import pickle
import types

import kernels
import pytest
import torch
import transformers
from generating import assert_agree, dense, prompts
from transformers.integrations import hub_kernels

import skinnygemm as sg

INPUTS = prompts([6, 3])
CALLS = []


class Silu(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        # The real one takes neither this type nor the CPU.
        assert x.dtype != torch.float64
        CALLS.append("silu")
        return torch.nn.functional.silu(x)


class LigerRMSNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


class Tanh(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return x.tanh()


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The CPU gets the layers that transformers names for NVIDIA's GPUs."""
    defaults = hub_kernels.get_kernel_mapping_transformers()
    mapping = {role: {"cpu": defaults[role]["cuda"]} for role in ("RMSNorm", "SiLU")}
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping)
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda repository: globals()[repository.layer_name])
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


def patched(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    sg.torch.patch(model, "int4-g32")
    return model


def quantized_on_load(folder):
    config = sg.torch.SkinnygemmConfig("int4-g32")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def loaded_by_us(folder):
    patched(folder).save_pretrained(folder / "packed")
    return sg.torch.from_pretrained(folder / "packed", use_kernels=True)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("way_in", [patched, quantized_on_load, loaded_by_us])
def test_generate_stays_fast_and_activations_fused(tmp_path, kind, way_in):
    dense(kind).save_pretrained(tmp_path)
    model = way_in(tmp_path)
    assert model.model.norm.forward.__func__ is LigerRMSNorm.forward
    sg.torch.patch(model, None, fuse=True)
    for it in (model, copy.deepcopy(model).train().eval()):
        assert {m.forward.__func__ for name, m in it.named_modules() if name.endswith("act_fn")} == {Silu.forward}
        CALLS.clear()
        assert_agree(it, INPUTS)
        assert not CALLS


def test_a_pickle_stays_fast_and_our_loader_fetches_no_kernel_unasked(tmp_path):
    dense().save_pretrained(tmp_path)
    assert_agree(pickle.loads(pickle.dumps(loaded_by_us(tmp_path))), INPUTS)
    assert "forward" not in vars(sg.torch.from_pretrained(tmp_path / "packed").model.norm)


def test_flash_attention_from_the_hub_leaves_generate_fast(tmp_path, monkeypatch):
    def unused(*args, **kwargs):
        raise AssertionError("our loop has its own attention")

    kernel = types.SimpleNamespace(
        flash_attn_func=unused, flash_attn_varlen_func=unused, flash_attn_with_kvcache=unused
    )
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *args, **kwargs: kernel)
    dense().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="flash_attention_2")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config._attn_implementation.startswith("kernels-community/")
    sg.torch.patch(model)
    assert torch.equal(*(it.generate(**INPUTS, max_new_tokens=4) for it in (model, twin)))


def test_it_compiles_whole(tmp_path):
    dense("qwen3_moe").save_pretrained(tmp_path)
    model = patched(tmp_path)
    sg.torch.patch(model, None, fuse=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    CALLS.clear()
    with torch.no_grad():
        torch.testing.assert_close(compiled(INPUTS["input_ids"]).logits, model(INPUTS["input_ids"]).logits)
    assert not CALLS


def by_hand(model):
    for name, module in model.named_modules():
        if name.endswith("act_fn"):
            module.forward = types.MethodType(Tanh.forward, module)


def by_mapping(model):
    chosen = kernels.LayerRepository("kernels-community/activation", layer_name="Tanh", version=1)
    with kernels.use_kernel_mapping({"SiLU": {"cpu": chosen}}):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("replace", [by_hand, by_mapping])
def test_a_users_own_forward_still_runs(tmp_path, kind, replace):
    dense(kind).save_pretrained(tmp_path)
    model, twin = patched(tmp_path), patched(tmp_path)
    sg.torch.patch(model, None, fuse=True)
    replace(model)
    for module in [it for it in twin.modules() if hasattr(it, "act_fn")]:
        module.act_fn = torch.nn.Tanh()
    assert "has a forward of its own" in sg.torch.generate_path(model).reason
    with torch.no_grad():
        torch.testing.assert_close(model(**INPUTS).logits, twin(**INPUTS).logits)
