"""Which loop `generate` takes, and that all which ours cannot serve gets transformers' own result."""

import copy
import functools
import io

import peft
import pytest
import safetensors.torch
import torch
import transformers
from generating import assert_agree, both, dense, fast, prompts, runs_of_our_loop
from tiny_models import tiny
from transformers.models.llama import modeling_llama

import skinnygemm as sg
from skinnygemm.torch._generate import _architectures, _reader, _rehearsal

INPUTS = prompts([6, 3])
HOLE = torch.tensor([[1, 1, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1]])


class Reverse(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return -scores


@pytest.fixture(scope="module")
def model():
    return fast()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"logits_processor": [Reverse()]}, "logits processor Reverse"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"typical_p": 0.5, "do_sample": True}, "typical_p"),
        ({"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        ({"guidance_scale": 2.0}, "Guidance"),
        ({"use_cache": False}, "use_cache"),
        ({"prefix_allowed_tokens_fn": lambda *_: [4, 5]}, "PrefixConstrainedLogitsProcessor"),
        ({"generation_config": transformers.GenerationConfig(from_the_future=3)}, "from_the_future"),
        ({"attention_mask": HOLE}, "not padding on the left"),
        ({"attention_mask": HOLE.flip(1)}, "not padding on the left"),
        ({"position_ids": torch.arange(6).expand(2, 6) * 2}, "position_ids"),
        ({"input_ids": None, "inputs_embeds": torch.ones(2, 6, 64)}, "inputs_embeds"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_call_that_is_not_on_the_list_takes_transformers_loop(model, settings, reason):
    assert_agree(model, {}, is_fast=False, **INPUTS | settings)
    path = sg.torch.generate_path(model)
    assert path.is_fast and reason in path.last_refusal and reason in str(path)


def test_beams_and_a_users_cache_take_transformers_loop(model):
    ours, theirs = both(model, INPUTS, is_fast=False, num_beams=2)
    assert torch.equal(ours.sequences, theirs.sequences)
    cache = transformers.DynamicCache(config=model.config)
    name = next(it for it in ("cache", "past_key_values") if it in theirs)
    with runs_of_our_loop() as runs:
        model.generate(**INPUTS, max_new_tokens=3, **{name: cache})
    assert not runs and cache.get_seq_length() == 8


def test_autocast_and_watchers_of_all_modules_or_operators(model):
    with torch.autocast("cpu"):
        assert_agree(model, INPUTS, is_fast=False)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_agree(model, INPUTS, is_fast=False)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert_agree(model, INPUTS, is_fast=False, max_new_tokens=2)
    assert_agree(model, INPUTS)


@pytest.mark.parametrize("kind", ["llama", "phi3", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_a_hook_or_another_forward_on_any_module_that_runs_is_noticed(kind):
    model, ran = fast(kind), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.add(module)):
        model(**INPUTS)
    for name, module in ((name, it) for name, it in model.named_modules() if it in ran):
        for register in (module.register_forward_hook, module.register_forward_pre_hook):
            with register(lambda *_: None):
                assert sg.torch.generate_path(model).reason == f"{repr(name) if name else 'the model'} has a hook"
        module.forward = functools.partial(module.forward)
        assert not sg.torch.generate_path(model).is_fast, name
        del module.forward
    assert sg.torch.generate_path(model).is_fast


def test_a_hook_runs_and_recorded_outputs_leave_none_behind():
    model = fast()
    with model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: -output):
        steered = assert_agree(model, INPUTS, is_fast=False)
    model(**INPUTS, output_hidden_states=True)
    assert not torch.equal(assert_agree(model, INPUTS), steered)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half"), (torch.nn.Embedding, "forward")],
)
def test_replaced_code_is_noticed(model, owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert_agree(model, INPUTS, is_fast=False)
    assert name in sg.torch.generate_path(model).reason


def test_replaced_modules_and_dropout_are_noticed():
    model = fast(attention_dropout=0.5)
    assert_agree(model.train(), INPUTS, is_fast=False)
    assert "model.eval()" in sg.torch.generate_path(model).reason
    model.eval().model.layers[0].input_layernorm = torch.nn.LayerNorm(64)
    assert_agree(model, INPUTS, is_fast=False)
    assert sg.torch.generate_path(model).reason == "'model.layers.0.input_layernorm' is a LayerNorm"
    assert_agree(fast().train(), INPUTS)


def test_a_window_that_only_the_cache_has_is_left_to_transformers():
    model = dense(sliding_window=3)
    assert not sg.torch.patch(model, "int4").generate.is_fast
    assert_agree(model, INPUTS, is_fast=False)


def test_a_transformers_that_computes_something_else_is_noticed(monkeypatch):
    """It is as if a later version gave Llama norms of its heads."""
    monkeypatch.setitem(
        _architectures.ARCHITECTURES, "Qwen3ForCausalLM", _architectures.Architecture("Qwen3", "listed")
    )
    _rehearsal._verdicts.cache_clear()
    model = dense("qwen3")
    path = sg.torch.patch(model, "int4").generate
    assert not path.is_fast and "miniature" in path.reason and "differs by" in path.reason
    assert_agree(model, INPUTS, is_fast=False)
    _rehearsal._verdicts.cache_clear()


def test_patch_draws_no_random_numbers():
    # No other test has rehearsed this config.
    model = dense(rms_norm_eps=1.234e-5)
    state = torch.get_rng_state()
    assert sg.torch.patch(model, "int4").generate.is_fast and torch.equal(torch.get_rng_state(), state)


def test_the_report_says_which_loop_and_why():
    assert "generate takes skinnygemm's loop: its layers are fused" in str(sg.torch.patch(dense(), "int4"))
    other = tiny("gpt2")
    assert "transformers' loop: a GPT2LMHeadModel is not among" in str(sg.torch.patch(other, "int4"))
    assert_agree(other, INPUTS, is_fast=False)
    assert sg.torch.patch(torch.nn.Sequential(torch.nn.Linear(8, 8))).generate is None
    assert "is not patched" in sg.torch.patch(dense("mixtral"), "int4", skip=["experts"]).generate.reason


@pytest.mark.parametrize("on", [True, False])
def test_each_way_in_has_the_switch_and_a_saved_model_keeps_it(on, tmp_path):
    dense().save_pretrained(tmp_path / "dense")
    patched, load = dense(), transformers.AutoModelForCausalLM.from_pretrained
    sg.torch.patch(patched, "int4", fast_generate=on, quantize_x="int8")
    patched.save_pretrained(tmp_path / "packed")
    config = sg.torch.SkinnygemmConfig("int4", fast_generate=on, quantize_x="int8")
    ours = sg.torch.from_pretrained(tmp_path / "packed", fast_generate=on, quantize_x="int8")
    for model in (patched, load(tmp_path / "dense", quantization_config=config), ours, load(tmp_path / "packed")):
        with runs_of_our_loop() as runs:
            model.generate(**INPUTS, max_new_tokens=2)
        assert len(runs) == on == sg.torch.generate_path(model).is_fast
        assert model.model.layers[1].mlp.up_proj.quantize_x == str(sg.Format("int8"))


def are_joined(model):
    decoder = _reader.read(model)
    return all(len(it.qkv) == 1 for it in decoder.attentions) and all(len(it.gate_up) == 1 for it in decoder.mlps)


@pytest.mark.parametrize("format", [None, "int4"])
def test_weights_stay_joined_through_copies_casts_and_loads(format, device):
    model = fast(format=format).to(device)
    file = io.BytesIO()
    torch.save(model, file)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, copy.deepcopy(model), restored, copy.deepcopy(model).bfloat16().float()):
        assert are_joined(each)
        assert_agree(each, prompts([3], device))
    model.load_state_dict(fast(format=format and "int8").state_dict())
    assert are_joined(model)


def test_joined_parameters_keep_their_identity_and_safetensors_takes_them(tmp_path):
    model = dense(tie_word_embeddings=False)
    before, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    sg.torch.patch(model)
    assert are_joined(model) and all(
        a == b and before[a] is it for a, (b, it) in zip(before, model.named_parameters(), strict=True)
    )
    safetensors.torch.save_model(model, tmp_path / "file")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), dict(state), rtol=0, atol=0)
    model.state_dict()["model.layers.0.mlp.up_proj.weight"].zero_()
    assert not model.model.layers[0].mlp.up_proj.weight.any()


def test_shared_memory_neither_spoils_a_state_dict_nor_is_left():
    model, name = fast(format=None, intermediate_size=4096), "model.layers.0.mlp.up_proj.weight"
    earlier = model.state_dict()[name]
    values = earlier.clone()
    model.share_memory()
    in_the_freed_memory = [torch.zeros(8192, 64) for _ in range(8)]
    assert torch.equal(earlier, values) and not in_the_freed_memory[0].any()
    assert model.state_dict()[name].is_shared()
    assert_agree(model, INPUTS)
    unpatched = dense().share_memory()
    sg.torch.patch(unpatched)
    assert all(it.is_shared() for it in unpatched.parameters())


def test_prompt_tuning_leaves_the_model_fast():
    model = fast()
    wrapped = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert_agree(wrapped, INPUTS, is_fast=False)
    assert_agree(model, INPUTS)


def test_an_adapter_takes_transformers_loop_until_it_is_gone(with_graphs):
    model, inputs = fast("llama 3", with_graphs), prompts([6, 3], with_graphs)
    plain = assert_agree(model, inputs)
    wrapped = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )
    adapted = assert_agree(wrapped, inputs, is_fast=False)
    assert "has an adapter" in sg.torch.generate_path(wrapped).reason and not torch.equal(adapted, plain)
    with pytest.warns(sg.PerformanceWarning, match="cannot hold"):
        merged = copy.deepcopy(wrapped).merge_and_unload()
    assert torch.equal(assert_agree(merged, inputs), adapted)
    assert torch.equal(assert_agree(wrapped.unload(), inputs), plain)
