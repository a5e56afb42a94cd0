"""The graphs and caches of `generate`: when they are reused, when they are not, and when their memory goes."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generating import assert_agree, fast, prompts

import skinnygemm as sg
from skinnygemm.torch._generate import _cache, _graphs, _workspace


@pytest.fixture
def captures(with_graphs, monkeypatch):
    made, graph = [], _graphs.Graph
    monkeypatch.setattr(_graphs, "Graph", lambda *arguments: made.append(None) or graph(*arguments))
    return made


def kept(model):
    return model._skinnygemm_generate.workspaces._idle


def test_one_graph_serves_other_prompts_settings_and_modes(with_graphs, captures):
    model = fast("gemma3_text", with_graphs)
    with torch.inference_mode():
        assert_agree(model, prompts([9, 4], with_graphs))
    tokens = assert_agree(model, prompts([2, 30], with_graphs), repetition_penalty=1.2, max_new_tokens=12)
    assert len(captures) == 1 and not tokens.is_inference()
    for lengths in ([3], [5, 5], [7]):
        assert_agree(model, prompts(lengths, with_graphs))
    assert len(captures) == 2


def test_a_sampler_is_reused_only_with_its_own_settings(with_graphs, captures):
    model, counts = fast("llama 3", with_graphs), []
    for mode, temperature in [(torch.inference_mode, 0.1), (torch.no_grad, 0.1), (torch.no_grad, 5.0)]:
        with mode():
            assert_agree(model, prompts([3, 4], with_graphs), do_sample=True, temperature=temperature, top_p=0.9)
        counts.append(len(captures))
    assert counts == [2, 2, 3]


def layer(model):
    return model.model.layers[1]


def replace_parameter(module, name="weight"):
    setattr(module, name, torch.nn.Parameter(torch.randn_like(getattr(module, name)), requires_grad=False))


def other(model, format="int4-g32"):
    return fast("qwen3_moe", model.device, format=format).state_dict()


EDITS = {
    "a load in place": lambda it: it.load_state_dict(other(it)),
    "a load of another format": lambda it: it.load_state_dict(other(it, "int8")),
    "a load by assignment": lambda it: it.load_state_dict(other(it), assign=True),
    "a gain in place": lambda it: layer(it).self_attn.k_norm.weight.neg_(),
    "a new gain": lambda it: replace_parameter(layer(it).input_layernorm),
    "a new router": lambda it: replace_parameter(layer(it).mlp.gate),
    "a new embedding": lambda it: replace_parameter(it.model.embed_tokens),
    "a dense projection": lambda it: setattr(layer(it).self_attn, "v_proj", torch.nn.Linear(64, 64).to(it.device)),
    "eps": lambda it: setattr(it.model.norm, "variance_epsilon", 9.0),
    "the scale of attention": lambda it: setattr(layer(it).self_attn, "scaling", 2.0),
    "top_k": lambda it: setattr(layer(it).mlp.gate, "top_k", 1),
    "the frequencies": lambda it: it.model.rotary_emb.inv_freq.mul_(3),
    "a round trip": lambda it: it.to("cpu").bfloat16().float().to("cuda" if it.was_on_gpu else "cpu"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_graph_never_outlives_an_edit(edit, with_graphs):
    model, inputs = fast("qwen3_moe", with_graphs), prompts([6, 3], with_graphs)
    model.was_on_gpu, settings = with_graphs == "cuda", {"output_logits": True, "return_dict_in_generate": True}
    before = model.generate(**inputs, max_new_tokens=8, **settings).logits
    EDITS[edit](model)
    assert_agree(model, inputs)
    assert not torch.allclose(model.generate(**inputs, max_new_tokens=8, **settings).logits[-1], before[-1], atol=1e-4)


def test_a_load_in_place_keeps_the_graph_and_no_load_keeps_old_weights(with_graphs, captures):
    model, inputs = fast("llama 3", with_graphs, format=None), prompts([4], with_graphs)
    assert_agree(model, inputs)
    model.load_state_dict(fast("llama 3", format=None).state_dict())
    assert_agree(model, inputs)
    assert len(captures) == 1
    model = fast("llama 3", with_graphs)
    assert_agree(model, inputs)
    model.load_state_dict(fast("llama 3", format="int8").state_dict())
    assert not model.lm_head.weight._contents._retired


def test_a_nan_of_one_call_does_not_reach_the_next(with_graphs):
    model = fast("llama 3", with_graphs)
    model.model.embed_tokens.weight[0] = torch.nan
    model.generate(torch.zeros(1, 20, dtype=torch.long, device=with_graphs), max_new_tokens=4, pad_token_id=1)
    model.model.embed_tokens.weight[0] = 1
    assert_agree(model, prompts([3], with_graphs))


def test_memory_follows_the_tokens_and_little_is_kept(with_graphs, monkeypatch):
    model, stop = (
        fast(device=with_graphs, max_position_embeddings=1 << 24),
        lambda text, _: text[:, 0] * 0 + text.shape[1] > 9,
    )
    model.generate(**prompts([4], with_graphs), max_new_tokens=10**7, stopping_criteria=[stop])
    assert [it.cache.capacity for it in kept(model)] == [1280]
    for batch in range(2, 8):
        assert_agree(model, prompts([2] * batch, with_graphs), max_new_tokens=3)
    assert [it.cache.batch for it in kept(model)] == [4, 5, 6, 7]
    monkeypatch.setattr(_workspace, "_MOST_BYTES", 1000)
    assert_agree(model, prompts([2], with_graphs))
    assert [it.cache.batch for it in kept(model)] == [1]
    monkeypatch.setattr(_workspace, "_SHARE_OF_CARD", 1e-9)
    assert_agree(model, prompts([2], with_graphs))
    assert not kept(model)


def test_a_large_batch_gets_little_room_ahead():
    decoder = sg.torch._generate._reader.read(fast())
    assert _cache.capacity_for(decoder, 1 << 20, 20, 10**6) == 56
    assert all(n <= _cache.capacity_for(decoder, 1 << 20, n, n) <= 1.25 * n + 8 for n in range(1, 5000, 37))


def test_threads_generate_side_by_side(with_graphs):
    model = fast("gemma3_text", with_graphs)
    inputs = [prompts([3 + i] * (1 + i % 2), with_graphs) for i in range(4)]
    together = threading.Barrier(len(inputs), timeout=120)

    def in_step(text, _):
        together.wait()
        return text[:, 0] < 0

    def generate(i):
        with torch.cuda.stream(torch.cuda.Stream() if with_graphs == "cuda" and i > 1 else None):
            settings = {"do_sample": True, "top_k": 1} if i % 2 else {}
            return model.generate(**inputs[i], max_new_tokens=8, stopping_criteria=[in_step], **settings).cpu()

    for _ in range(2):
        with ThreadPoolExecutor(len(inputs)) as threads:
            results = list(threads.map(generate, range(len(inputs))))
        assert all(torch.equal(it, assert_agree(model, inputs[i]).cpu()) for i, it in enumerate(results))


def test_a_call_that_fails_or_is_nested_leaves_the_next_one_right(with_graphs):
    def interrupts(text, _):
        if text.shape[1] == 8:
            assert torch.equal(model.generate(**inner, max_new_tokens=8), inner_tokens)
        if text.shape[1] == 10:
            raise KeyboardInterrupt
        return text[:, 0] < 0

    model = fast("llama 3", with_graphs)
    inner, outer = prompts([2], with_graphs), prompts([4], with_graphs)
    inner_tokens, tokens = assert_agree(model, inner), assert_agree(model, outer, max_new_tokens=5)
    assert torch.equal(model.generate(**outer, max_new_tokens=5, stopping_criteria=[interrupts]), tokens)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompts([4], with_graphs), max_new_tokens=9, stopping_criteria=[interrupts])
    assert_agree(model, prompts([4], with_graphs))


def test_a_model_goes_with_its_last_reference(device):
    model = fast("mixtral", device)
    model.generate(**prompts([4], device), max_new_tokens=4)
    gc.collect(), gc.disable()
    try:
        references = [weakref.ref(it) for it in (model, model.model.layers[0], *kept(model))]
        del model
        assert not any(it() for it in references)
    finally:
        gc.enable()


def test_the_cards_memory_is_released_and_does_not_creep(gpu):
    def generate(batch):
        model.generate(**prompts([4] * batch, "cuda"), max_new_tokens=4)

    gc.collect()
    empty, model = torch.cuda.memory_allocated(), fast(device="cuda", dtype=torch.bfloat16)
    for _ in range(2):
        reserved = torch.cuda.memory_reserved()
        for batch in [*range(1, 8)] * 2:
            generate(batch)
    assert torch.cuda.memory_reserved() == reserved
    model.to("cpu")
    assert torch.cuda.memory_allocated() == empty


@pytest.mark.parametrize("synchronize", [torch.cuda.synchronize, torch.accelerator.synchronize])
def test_another_thread_may_synchronize_during_captures(synchronize, gpu, caplog):
    def generate():
        return [model.generate(**prompts([3] * batch, "cuda"), max_new_tokens=5) for batch in range(1, 9)]

    model, rounds = fast(device="cuda"), 0
    model.generate(**prompts([3], "cuda"), max_new_tokens=5)
    with ThreadPoolExecutor(1) as other_thread:
        results = other_thread.submit(generate)
        while not results.done():
            synchronize(), torch.ones(1 << 20, device="cuda").sum().item(), torch.cuda.empty_cache()
            rounds += 1
    assert rounds > 1 and "without a CUDA graph" not in caplog.text
    assert torch.equal(results.result()[2], assert_agree(model, prompts([3] * 3, "cuda"), max_new_tokens=5))


def test_a_capture_that_another_thread_breaks_past_pytorch_costs_us_only_time(gpu, monkeypatch, caplog):
    def begin_and_break(*arguments):
        begin(*arguments)
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(torch._C._cuda_synchronize.__wrapped__).exception() is not None

    model, begin = fast(device="cuda"), _graphs._begin
    with monkeypatch.context() as patched:
        patched.setattr(_graphs, "_begin", begin_and_break)
        assert_agree(model, prompts([4], "cuda"), do_sample=True)
    assert "without a CUDA graph" in caplog.text
    assert_agree(model, prompts([4], "cuda"), do_sample=True)
    assert kept(model)[0].graph is not None
