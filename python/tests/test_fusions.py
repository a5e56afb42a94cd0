"""Activations, residuals and batch invariance, alone and in Llama-style blocks."""

import copy
import io
import pickle

import pytest
import torch
from operands import exact, int4, integers
from tiny_models import TOKENS, logits, tiny
from torch.nn import functional

import skinnygemm as sg

CURVES = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@pytest.mark.parametrize("activation", [*CURVES, *GATES])
@pytest.mark.parametrize("m", [1, 70])
def test_each_activation_is_pytorchs(device, activation, m):
    (weight, values), x, bias = int4(64, 128, device), integers(m, 128, device=device) / 32, integers(64, device=device)
    sums = exact(x, values, bias, torch.float64)
    gate, rest = sums.chunk(2, -1) if activation in GATES else (sums, 1)
    residual = integers(*gate.shape, device=device)
    y = sg.linear(x, weight, bias, activation=activation, residual=residual, out_scale=0.5, out_dtype="f32")
    expected = (CURVES[GATES.get(activation, activation)](gate) * rest + residual) / 2
    torch.testing.assert_close(y.double(), expected, rtol=1e-6, atol=2e-6)


def test_out_may_be_the_residual_but_not_a_part_of_it(device):
    (weight, values), x, stream = int4(16, 128, device), integers(3, 128, device=device), integers(4, 16, device=device)
    expected = exact(x, values, stream[1:])
    with pytest.raises(sg.Error, match="out overlaps residual"):
        sg.linear(x, weight, residual=stream[:3], out=stream[1:])
    assert torch.equal(sg.linear(x, weight, residual=stream[1:], out=stream[1:]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "unknown activation .tanh.; use relu, gelu"),
        ({"activation": functional.silu}, "activation is of type function"),
        ({"activation": "swiglu"}, "N = 15, which is odd"),
        ({"residual": torch.zeros(3, 15)}, r"residual has shape \[3, 15\]"),
        ({"residual": torch.zeros(15, dtype=torch.int32)}, "residual is i32"),
        ({"batch_invariant": True, "quantize_x": "int8-tensor"}, "depends on every row"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(sg.Error, match=message):
        sg.linear(torch.zeros(2, 8), torch.zeros(15, 8), **options)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_patched_model_can_be_batch_invariant(device, format):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.Linear(512, 96)).to(device, torch.bfloat16)
    sg.torch.patch(model.requires_grad_(False), format, batch_invariant=True)
    x = torch.randn(300, 1024, device=device).bfloat16()
    assert torch.equal(torch.cat([model(row) for row in x.split(1)]), model(x))


def pair(format, *args, **more):
    """The same model, patched with and without the fusions, and the first one's report."""
    plain = tiny(*args, **more)
    fused = copy.deepcopy(plain)
    sg.torch.patch(plain, format)
    return fused, plain, sg.torch.patch(fused, format, fuse=True)


@pytest.mark.parametrize("format", [None, "int4-g32"])
@pytest.mark.parametrize(
    ("kind", "gate", "has_residual"),
    [("llama", "swiglu", True), ("qwen2", "swiglu", True), ("qwen3", "swiglu", True), ("gemma2", "geglu_tanh", False)],
)
def test_fused_blocks_give_the_same_logits(device, format, kind, gate, has_residual):
    fused, plain, report = pair(format, kind, device)
    first = {name.removeprefix("model.layers.0"): what for name, what in report.fused.items() if ".0" in name}
    assert first == {".self_attn": "q, k and v", ".mlp": gate} | (
        {"": "the residual of the MLP"} if has_residual else {}
    )
    torch.testing.assert_close(logits(fused), logits(plain), rtol=1e-4, atol=1e-4)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(*(it.generate(TOKENS.to(device), **options) for it in (fused, plain)))
    x, (ours, theirs) = torch.randn(3, 64, device=device), (it.model.layers[0] for it in (fused, plain))
    torch.testing.assert_close(ours.self_attn.k_proj(x), theirs.self_attn.k_proj(x))
    torch.testing.assert_close(ours.mlp(x), theirs.mlp(x))


@pytest.mark.parametrize("format", [None, "int4-g32"])
def test_a_fused_model_saves_and_loads_as_an_unfused_one(format, tmp_path):
    (fused, plain, _), (other, _, _) = pair(format, "qwen2"), pair(format, "qwen2")
    state, expected = fused.state_dict(), logits(fused)
    assert state.keys() == plain.state_dict().keys()
    assert all(torch.equal(state[key], value) for key, value in plain.state_dict().items())
    other.load_state_dict(state)
    fused.save_pretrained(tmp_path)
    torch.save(fused, file := io.BytesIO())
    file.seek(0)
    twins = [copy.deepcopy(fused), torch.load(file, weights_only=False), sg.torch.from_pretrained(tmp_path, fuse=True)]

    lacking = "model.layers.0.self_attn.k_proj.bias"
    zeroed = {key: value * 0 for key, value in state.items() if key.endswith("proj.bias") and key != lacking}
    assert lacking in fused.load_state_dict(zeroed, strict=False).missing_keys
    attention = fused.model.layers[0].self_attn
    assert torch.equal(attention.k_proj.bias, plain.state_dict()[lacking]) and not attention.q_proj.bias.any()
    assert all(torch.equal(logits(it), expected) for it in (other, *twins))
    with pytest.raises(RuntimeError, match=r"size mismatch for .*k_proj\.bias"):
        fused.load_state_dict({lacking: torch.zeros(5)}, strict=False)


def test_a_fused_model_compiles_whole(device):
    fused, _, _ = pair("int4-g32", "llama", device)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(fused))


def test_hooks_see_what_they_saw():
    model, seen = tiny(), []
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, args, y: seen.append(args[0]))
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, y: seen.append(y))
    logits(model)
    report = sg.torch.patch(model, fuse=True)
    logits(model)
    assert report.unfused == {"model.layers.0.self_attn": "a part of it has hooks"}
    torch.testing.assert_close(seen[2:], seen[:2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", [None, "int4-g32"])
def test_a_fused_layer_makes_four_calls_wherever_it_has_been(device, format, monkeypatch):
    (fused, _, _), calls = pair(format), []
    for name in ("linear", "joined_linear"):
        call = getattr(sg._core, name)
        monkeypatch.setattr(sg._core, name, lambda *args, call=call, **more: calls.append(1) or call(*args, **more))
    for change in [
        lambda it: it.to(device),
        lambda it: it.bfloat16(),
        copy.deepcopy,
        lambda it: pickle.loads(pickle.dumps(it)),
        lambda it: it.load_state_dict(pair(format and "fp8")[1].state_dict()) and it,
        lambda it: it.cpu(),
    ]:
        fused = change(fused)
        calls.clear()
        logits(fused)
        assert len(calls) == 2 * 4 + 1


class LookAlike(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (torch.nn.Linear(32, 32) for _ in range(3))
        self.act_fn = torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def test_what_cannot_be_fused_says_why():
    assert sg.torch.patch(LookAlike(), fuse=True).unfused == {"": "the forward of a LookAlike is not Llama's"}
    report = sg.torch.patch(tiny(hidden_act="relu", num_hidden_layers=1), "int8", skip=["k_proj"], fuse=True)
    assert not report.fused
    assert list(report.unfused.values()) == ["not all of its projections are patched", "no gated activation has a ReLU"]
