"""Stacks, ``experts``, ``grouped_linear`` and ``Swiglu`` in Python. The conformance suite has the arithmetic."""

import pickle

import numpy as np
import pytest
import torch
from operands import int4, integers

import skinnygemm as sg

E, H, INNER = 4, 64, 32


def stack(n, k, device="cpu"):
    """A stack and its values."""
    weights, values = zip(*(int4(n, k, device) for _ in range(E)), strict=True)
    return sg.Weight.stack(weights), torch.stack(values)


def routing(tokens, device="cpu"):
    return torch.randint(E, (tokens, 2), device=device), torch.randint(1, 3, (tokens, 2), device=device) / 2


def grouped(x, values, ids):
    rows = x if x.ndim > ids.ndim else x[..., None, :]
    return (values[ids].double() @ rows.double()[..., None]).squeeze(-1)


def test_a_stack_has_its_experts(device):
    weight, values = stack(24, H, device)
    values = values.float().cpu().numpy()
    assert weight.shape == (E, 24, H) and weight[-1].shape == (24, H)
    for found, expected in [
        (weight, values),
        (weight[2], values[2]),
        (weight.narrow(0, 1, 2), values[1:3]),
        (weight.narrow(1, 8, 8), values[:, 8:16]),
        (sg.Weight.concat([weight, weight]), np.concatenate([values, values], 1)),
        (sg.Weight.from_bytes(weight.to_bytes()), values),
        (pickle.loads(pickle.dumps(weight)), values),
        (sg.torch.PackedTensor(weight).cpu(), values),
    ]:
        np.testing.assert_array_equal(found.dequantize(), expected)


def test_quantize_rounds_each_expert_alone(device):
    values = torch.randn(E, 24, H, device=device) * torch.arange(1, E + 1, device=device)[:, None, None]
    expected = [sg.quantize(it, "fp8").dequantize() for it in values]
    np.testing.assert_array_equal(sg.quantize(values, "fp8").dequantize(), expected)


@pytest.mark.parametrize("form", ["packed", "tensor", "borrowed", "transposed"])
def test_experts_is_the_weighted_sum(form, device):
    (gate_up, first), (down, second) = stack(INNER, H, device), stack(H, INNER, device)
    gate_up, down = {
        "packed": (gate_up, down),
        "tensor": (sg.torch.PackedTensor(gate_up), sg.torch.PackedTensor(down)),
        "borrowed": (first, second),
        "transposed": (first.mT.contiguous().mT, second.mT.contiguous().mT),
    }[form]
    x, (ids, weights) = integers(5, H, device=device), routing(5, device)
    biases, residual = [integers(E, n, device=device) for n in (INNER, H)], integers(5, H, device=device)
    inner = (grouped(x, first, ids) + biases[0][ids]).relu().to(x.dtype)
    expected = ((grouped(inner, second, ids) + biases[1][ids]) * weights[..., None]).sum(1) + residual
    options = {"gate_up_bias": biases[0], "down_bias": biases[1], "residual": residual, "activation": "relu"}
    out = torch.empty(5, H, device=device)
    assert sg.experts(x, gate_up, down, ids, weights, out=out, **options) is out
    assert torch.equal(out, expected.float())


def test_numpy_arrays_and_the_routers_weight_on_either_side():
    x, ids, weights = np.full((1, 1), 2, "f4"), np.zeros((1, 1), "i4"), np.full((1, 1), 0.5, "f4")
    arguments = x, np.ones((1, 2, 1), "f4"), np.ones((1, 1, 1), "f4"), ids, weights
    assert isinstance(sg.experts(*arguments), np.ndarray)
    assert sg.experts(*arguments).item() == pytest.approx(2 / (1 + np.exp(-2)))
    assert sg.experts(*arguments, weights_on_input=True).item() == pytest.approx(1 / (1 + np.exp(-1)))


@pytest.mark.parametrize("shape", [(2, 3, H), (2, 3, 2, H)])
def test_grouped_linear_takes_a_row_for_each_token_or_choice(shape, device):
    (weight, values), x = stack(24, H, device), integers(*shape, device=device)
    ids, expert_map = routing(6, device)[0].reshape(2, 3, 2), torch.tensor([3, -1, 0, 1], device=device)
    assert torch.equal(sg.grouped_linear(x, weight, ids), grouped(x, values, ids).to(x.dtype))
    expected = grouped(x, values, expert_map[ids]) * (ids != 1)[..., None]
    assert torch.equal(sg.grouped_linear(x, weight, ids, expert_map=expert_map), expected.to(x.dtype))


def test_swiglu_is_a_value_with_a_text():
    swiglu = sg.Swiglu(1.702, 1, 7, True)
    assert (swiglu.alpha, swiglu.beta, swiglu.limit, swiglu.interleaved) == (pytest.approx(1.702), 1, 7, True)
    assert pickle.loads(pickle.dumps(swiglu)) == swiglu != sg.Swiglu()
    for activation in (swiglu, str(swiglu)):
        y = sg.linear(torch.ones(1), torch.tensor([[8.0], [-9.0]]), activation=activation)
        assert y.item() == pytest.approx(-42 / (1 + np.exp(-1.702 * 7)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_layer_takes_any_swiglu(dynamic):
    torch.compiler.reset()
    layer, x = sg.torch.Linear(int4(32, H)[0]), integers(3, H)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for activation in (sg.Swiglu(1.702, 1, 7, True), sg.Swiglu(1.702, 1, 3, True), sg.Swiglu(), "relu2"):
        expected = sg.linear(x, layer.weight, activation=activation)
        assert torch.equal(compiled(x, activation=activation), expected)


def layer(device="cpu", tokens=3):
    ids, weights = routing(tokens, device)
    stacks = {"gate_up": stack(2 * INNER, H, device)[0], "down": stack(H, INNER, device)[0]}
    return {"x": integers(tokens, H, device=device), **stacks, "ids": ids, "weights": weights}


def test_explain_has_both_projections():
    plan = sg.explain(sg.experts, **layer())
    assert plan.down.target == plan.target and plan.down.kernel and plan.down.down is None


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"x": integers(3, 48)}, ValueError, "48"),
        ({"ids": torch.zeros(3, 2)}, TypeError, "ids"),
        ({"ids": torch.zeros(4, 2, dtype=torch.int32)}, ValueError, "ids"),
        ({"weights": torch.ones(3, 3)}, ValueError, "weights"),
        ({"gate_up": integers(2 * INNER, H)}, ValueError, "gate_up"),
        ({"down": integers(E + 1, H, INNER)}, ValueError, "down"),
        ({"down_bias": integers(H)}, ValueError, "down_bias"),
        ({"activation": None}, TypeError, "activation"),
        ({"activation": "relu"}, ValueError, "down"),
    ],
)
def test_a_wrong_operand_is_named(change, kind, cause):
    with pytest.raises(kind, match=f"^experts: .*{cause}") as caught:
        sg.experts(**layer() | change)
    assert isinstance(caught.value, sg.Error)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda: sg.Weight.stack([]), ValueError, "no weights"),
        (lambda: sg.Weight.stack([int4(16, H)[0], int4(32, H)[0]]), ValueError, "same shape and format"),
        (lambda: sg.Weight.stack([stack(16, H)[0]]), ValueError, "a stack already"),
        (lambda: stack(16, H)[0][E], IndexError, "no expert 4 among 4"),
        (lambda: int4(16, H)[0][0], TypeError, "no stack"),
        (lambda: sg.linear(integers(1, H), stack(16, H)[0]), ValueError, "stack"),
        (lambda: sg.Swiglu(limit=-1), ValueError, "limit"),
    ],
)
def test_a_misuse_is_named(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call()


@pytest.mark.parametrize("tokens", [1, 8, 300])
@pytest.mark.usefixtures("gpu")
def test_a_graph_follows_new_ids_without_a_stale_counter(tokens):
    operands = layer("cuda", tokens)
    operands["ids"].zero_()
    sg.experts(**operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = sg.experts(**operands)
    graph.replay()
    for _ in range(2):
        operands["ids"].random_(E)
        graph.replay()
        assert torch.equal(y, sg.experts(**operands))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.usefixtures("gpu")
def test_a_call_does_not_wait_for_the_gpu(tokens):
    operands = layer("cuda", tokens)
    expected = sg.experts(**operands)
    torch.cuda.synchronize()
    # About a second of work lies ahead of the call, and must still be there after it.
    torch.cuda._sleep(2_000_000_000)
    (slept := torch.cuda.Event()).record()
    y = sg.experts(**operands)
    assert not slept.query()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.usefixtures("gpu")
def test_few_tokens_take_two_launches_at_most(tokens):
    operands = layer("cuda", tokens)
    sg.experts(**operands)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sg.experts(**operands)
        torch.cuda.synchronize()
    on_gpu = [it for it in profile.events() if it.device_type == torch.autograd.DeviceType.CUDA]
    launches = [it.name for it in on_gpu if not it.is_user_annotation]
    assert 1 <= len(launches) <= 2, launches
