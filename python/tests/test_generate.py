"""The fast loop of `generate` gives what transformers' own gives for the same patched model."""

import copy

import pytest
import torch
import transformers
from generating import KINDS, assert_agree, both, dense, fast, prompts, randomized, runs_of_our_loop, sizes, their_loop
from tokenizers import Tokenizer, models, pre_tokenizers

import skinnygemm as sg
from skinnygemm.torch._generate import _attention, _cache


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_has_transformers_logits_with_padding_and_past_a_window(kind, way):
    model = fast(kind, way)
    assert_agree(model, prompts([11, 1, 4], way), max_new_tokens=10)
    assert_agree(model, prompts([3], way), max_new_tokens=5)


def distance(logits, exact):
    return float((logits - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "gemma3_text", "phi3", "gpt_oss"])
def test_16_bit_logits_are_as_near_to_those_of_f32_as_transformers(kind, dtype, device):
    # With every expert chosen, no rounding changes the routing.
    more = {"qwen3_moe": {"num_experts_per_tok": 6}, "gpt_oss": {"num_experts_per_tok": 5}}.get(kind, {})
    model, inputs = fast(kind, device, dtype, **more), prompts([11, 1, 4], device)
    with runs_of_our_loop() as runs:
        ours = model.generate(**inputs, max_new_tokens=10, output_logits=True, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    text = {"input_ids": ours.sequences[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)}
    theirs, exact = (it(**text).logits[:, 10:].float() for it in (model, copy.deepcopy(model).float()))
    assert runs and distance(torch.stack(ours.logits, 1), exact) < 1.25 * distance(theirs, exact)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (None, {}),
        ("fp8", {"fuse": True}),
        ("int4-g32", {"skip": ["k_proj", "layers.0.mlp.up_proj", "lm_head"]}),
        ("bf16", {}),
    ],
)
def test_any_format_and_layers_that_cannot_be_joined(format, options, way):
    assert_agree(fast("qwen2", way, format=format, options=options), prompts([5, 8], way))


def test_gemma_for_text_and_images_is_served_for_text(device):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=sizes("gemma3_text"),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
        image_token_index=96,
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config), device, torch.float32)
    assert sg.torch.patch(model, "int4-g16").generate.is_fast
    inputs = prompts([9, 3], device)
    assert_agree(model, inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])})
    inputs["input_ids"][:, -2] = 96
    assert_agree(model, inputs, is_fast=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
        {"do_sample": True, "min_p": 0.3, "num_return_sequences": 2},
        {
            "no_repeat_ngram_size": 2,
            "bad_words_ids": [[3], [5, 7]],
            "suppress_tokens": [9],
            "begin_suppress_tokens": [8],
        },
        {"max_new_tokens": 1},
        {"early_stopping": True, "length_penalty": 1.2, "guidance_scale": 1.0},
        {"min_new_tokens": 3, "eos_token_id": [5, 500], "do_sample": True, "top_k": 0},
        {"logits_processor": [transformers.TopKLogitsWarper(9)], "min_length": 8, "eos_token_id": 5},
    ],
    ids=" ".join,
)
def test_the_same_seed_gives_the_same_tokens_and_scores(settings, way):
    ours, theirs = both(fast(device=way), prompts([6, 2], way), output_scores=True, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and ours.keys() == theirs.keys()
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-4)


def test_a_nan_is_not_sampled_from():
    model = fast()
    model.model.norm.weight[3] = torch.nan
    with pytest.raises(RuntimeError, match="scores have a NaN"):
        model.generate(**prompts([3]), do_sample=True, max_new_tokens=2)


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value)

    def end(self):
        self.events.append(torch.tensor(-1))


@pytest.mark.parametrize("least", [0, 4])
def test_end_tokens_pad_and_stop_as_in_transformers_and_the_streamer_sees_it(least, way):
    model, inputs = fast("llama 3", way), prompts([6, 2, 5], way)
    free = assert_agree(model, inputs, max_new_tokens=12)
    ends = [int(free[row, 6 + step]) for row, step in enumerate([1, 6, 3])]
    settings = {"eos_token_id": ends, "min_new_tokens": least, "max_new_tokens": 12}
    ours, theirs = Recorder(), Recorder()
    tokens = model.generate(**inputs, **settings, streamer=ours)
    with their_loop(model):
        assert torch.equal(model.generate(**inputs, **settings, streamer=theirs), tokens)
    assert least or (tokens.shape[1] <= 13 and tokens[0, 8:].eq(0).all() and tokens.shape[1] > 8)
    assert [it.tolist() for it in ours.events] == [it.tolist() for it in theirs.events]
    assert all(it.is_cpu for it in ours.events)


def test_a_stopping_criterion_of_the_users_is_called_once_for_each_token(way):
    def stops(text, scores, **_):
        seen.append(text.shape[1])
        return torch.arange(2, device=way) + 9 == text.shape[1]

    model, seen = fast(device=way), []
    with runs_of_our_loop() as runs:
        tokens = model.generate(**prompts([6, 2], way), max_new_tokens=9, stopping_criteria=[stops], eos_token_id=95)
    assert runs and seen == [7, 8, 9, 10] and tokens[0, -1] == 0
    assert torch.equal(assert_agree(model, prompts([6, 2], way), stopping_criteria=[stops], eos_token_id=95), tokens)


def test_an_early_end_draws_no_further_random_numbers(way):
    model, draws = fast(device=way), []
    for count in (3, 30):
        torch.manual_seed(0)
        stop = [lambda text, _: torch.full((1,), text.shape[1] == 7, device=way)]
        model.generate(**prompts([4], way), do_sample=True, max_new_tokens=count, stopping_criteria=stop)
        draws.append(torch.rand(3, device=way).tolist())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "qwen3"])
def test_the_cache_grows_with_the_tokens(kind, way, monkeypatch):
    monkeypatch.setattr(_cache, "_MOST_AHEAD", 4)
    monkeypatch.setattr(_attention, "_LONG_CACHE", 10)
    assert_agree(fast(kind, way), prompts([1, 1] if kind == "mistral" else [5, 2], way), max_new_tokens=20)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_returned_cache_lets_transformers_go_on(kind, way):
    model, inputs = fast(kind, way), prompts([9, 2], way)
    whole = assert_agree(model, inputs, max_new_tokens=9)
    first, _ = both(
        model, inputs, eos_token_id=[], stopping_criteria=[lambda text, _: text[:, 0] * 0 + text.shape[1] == 13]
    )
    name = next(it for it in ("cache", "past_key_values") if it in first)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    assert torch.equal(
        model.generate(first.sequences, attention_mask=mask, max_new_tokens=5, **{name: first[name]}), whole
    )


def test_a_chat_with_longer_and_longer_prompts(way):
    model, text = fast("gemma3_text", way), prompts([3], way)["input_ids"]
    for turn in range(1, 5):
        text = torch.cat([assert_agree(model, {"inputs": text + (text == 0)}, max_new_tokens=4), text[:, :turn]], 1)


def test_a_pipeline_and_stop_strings(device):
    # To find stop strings, transformers first decodes that last word.
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(95)} | {"abcdef": 95}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    model, texts = fast("llama 3", device), ["w3 w9 w4", "w7"]
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    with runs_of_our_loop() as runs:
        ours = pipeline(texts, max_new_tokens=6, do_sample=False, batch_size=2)
    with their_loop(model):
        assert runs and ours == pipeline(texts, max_new_tokens=6, do_sample=False, batch_size=2)
    inputs = prompts([4], device)
    third = tokenizer.decode(assert_agree(model, inputs)[0, 6])
    assert assert_agree(model, inputs, stop_strings=[third], tokenizer=tokenizer).shape[1] <= 7
    assert assert_agree(model, inputs, max_time=1e-9).shape[1] == 5


def test_long_rope_changes_its_angles_at_its_limit(way):
    model = fast("phi3", way, original_max_position_embeddings=12, sliding_window=None)
    for lengths in [[4, 2], [13, 2], [4]]:
        assert_agree(model, prompts(lengths, way))
    # Across the limit, each step has the logits of a pass over the whole text.
    for lengths in [[8, 3], [12]]:
        inputs = prompts(lengths, way)
        result = both(model, inputs)[0]
        for step, logits in enumerate(result.logits):
            text = result.sequences[:1, : lengths[0] + step]
            torch.testing.assert_close(logits[:1], model(text).logits[:, -1], rtol=0, atol=5e-5)


@pytest.mark.parametrize("limit", [{"max_new_tokens": 4.5}, {"max_new_tokens": float("inf")}, {"max_length": 10**30}])
def test_a_limit_may_be_a_float_or_huge(limit, way):
    stop = [lambda text, _: text[:, 0] * 0 + text.shape[1] > 9]
    assert_agree(fast(device=way), prompts([3], way), **{"max_new_tokens": None} | limit, stopping_criteria=stop)


def test_dynamic_rope_is_served_below_its_limit(device):
    model = fast("mistral", device, rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=12)
    for length, is_fast in [(4, True), (9, False), (4, True)]:
        ours, theirs = both(model, prompts([length], device), is_fast)
        assert not is_fast or torch.equal(ours.sequences, theirs.sequences)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_invariant_model_gives_a_sequence_the_same_bits_in_any_batch(dtype, device):
    model = fast("qwen3_moe", device, dtype, options={"batch_invariant": True})
    inputs, settings = (
        prompts([70, 9, 30], device),
        {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True},
    )
    together = torch.stack(model.generate(**inputs, **settings).logits)
    alone = torch.stack(model.generate(inputs["input_ids"][1:2, -9:], **settings).logits)
    assert torch.equal(together[:, 1:2], alone)


def test_heads_as_tokens_give_the_same_attention(way):
    assert_agree(fast("gpt_oss", way, options={"batch_invariant": True}), prompts([8, 3], way))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_quantize_x_reaches_every_quantized_layer_on_both_paths(kind, device):
    model, inputs = dense(kind, device), prompts([5, 2], device)
    exact = copy.deepcopy(model)
    sg.torch.patch(exact, "int8"), sg.torch.patch(model, "int8", quantize_x="int8-g32", fuse=True)
    layer, x = model.model.layers[0].self_attn.o_proj, torch.randn(3, 128, device=device)
    assert torch.equal(layer(x), sg.linear(x, layer.weight, layer.bias, quantize_x="int8-g32"))
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    ours, theirs, unquantized = (*both(model, inputs, max_new_tokens=1), both(exact, inputs, max_new_tokens=1)[0])
    assert distance(ours.logits[0], theirs.logits[0]) < 0.3 * distance(unquantized.logits[0], theirs.logits[0]) < 0.03


def test_quantize_x_is_checked_before_any_layer_is_swapped():
    model = dense()
    with pytest.raises(sg.ArgumentError, match=r"patch: .*quantize_x"):
        sg.torch.patch(model, "int4", quantize_x="int4")
    with pytest.raises(sg.ArgumentError, match="quantized weights, and the model has none"):
        sg.torch.patch(model, quantize_x="int8")
    assert not any(isinstance(it, sg.torch.Linear) for it in model.modules())
