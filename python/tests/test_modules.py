import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from tiny_models import tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

import skinnygemm as sg


def network(format=None, device="cpu", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), Conv1D(32, 48)).to(device, dtype)
    sg.torch.patch(model, format)
    return model


@pytest.fixture(params=[None, "int4-g32"])
def format(request):
    return request.param


def test_patching_keeps_the_parameters_and_the_results(device):
    model = nn.Sequential(nn.Linear(64, 48), Conv1D(32, 48), nn.Linear(32, 8, bias=False)).to(device).eval()
    x, parameters, state = (
        torch.randn(2, 3, 64, device=device),
        list(model.parameters()),
        copy.deepcopy(model.state_dict()),
    )
    expected, report = model(x), sg.torch.patch(model)
    assert report.patched == dict.fromkeys("012", "f32") and report.bytes_before == report.bytes_after
    assert all(type(layer) is sg.torch.Linear and not layer.training for layer in model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(load(save(model.state_dict())), state, check_device=False, rtol=0, atol=0)
    model.load_state_dict(state, assign=True)
    assert model[1].weight.T.is_contiguous()
    with pytest.warns(sg.PerformanceWarning, match="changed no layer. Skipped '0' and 2 more: it is patched already"):
        assert sg.torch.patch(model).skipped == dict.fromkeys("012", "it is patched already")
    assert set(sg.torch.patch(model, "int8").patched.values()) == {"int8-channel-sf32"}
    torch.testing.assert_close(model(x), expected, atol=0.01, rtol=0)


def test_tied_weights_stay_tied():
    model = nn.ModuleDict(
        {name: nn.Linear(32, 16) for name in ("head", "a", "b", "c")} | {"table": nn.Embedding(16, 32)}
    )
    model.head.weight, model.b.weight, model["again"] = model.table.weight, model.a.weight, model.c
    report = sg.torch.patch(model, "int8")
    assert report.tied == {"head": "table.weight"} and report.patched["head"] == "f32" and "table.weight" in str(report)
    assert report.bytes_before == 3 * 16 * 32 * 4
    for it in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert it.head.weight is it.table.weight and it.a.weight is it.b.weight and it.again is it.c


@pytest.mark.filterwarnings("ignore:patch changed no layer")
def test_skip_takes_parts_of_names_and_patterns():
    def skipped(skip):
        model = nn.ModuleDict({"layers": nn.ModuleList(nn.ModuleDict({"up": nn.Linear(2, 2)}) for _ in range(11))})
        return [int(name.split(".")[1]) for name in sg.torch.patch(model, skip=skip).skipped]

    assert skipped(["layers.1"]) == skipped("1.up") == [1]
    assert skipped(["layers.1*", "layers.2.up"]) == [1, 2, 10] and len(skipped(["up"])) == 11
    with pytest.raises(sg.ArgumentError, match="'lm_haed', which matches no linear layer"):
        skipped(["lm_haed"])


def test_what_cannot_be_swapped_is_reported_and_still_works():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), Doubled(8, 8), nn.Linear(8, 8)).eval()
    x, seen = torch.randn(1, 3, 8), []
    hook = model[2].register_forward_hook(lambda *_: seen.append(1))
    with torch.no_grad():
        expected, report = model(x), sg.torch.patch(model, "f32")
        assert list(report.patched) == ["2"] and len(report.skipped) == 4 and "Doubled" in report.skipped["1"]
        torch.testing.assert_close(model(x), expected)
        hook.remove()
        model(x)
    assert len(seen) == 2


def test_a_layers_own_state_stays(format):
    model = nn.Sequential(nn.Linear(64, 48))
    model[0].register_buffer("count", torch.tensor(3))
    model[0].register_buffer("scratch", torch.zeros(2), persistent=False)
    model[0].gain, model[0].norm, model[0].note = nn.Parameter(torch.ones(48)), nn.LayerNorm(48), "kept"
    model[0].register_state_dict_post_hook(lambda _, state, prefix, __: state.update({prefix + "more": torch.ones(1)}))
    keys = model.state_dict().keys() - {"0.weight"}
    sg.torch.patch(model, format)
    assert model.state_dict().keys() - {"0.weight", "0.skinnygemm.weight"} == keys
    assert (model[0].count, model[0].note, model[0].half().scratch.dtype) == (3, "kept", torch.float16)


def test_the_report_has_the_large_parameters_that_stay():
    model = tiny("mixtral", num_local_experts=4)
    report = sg.torch.patch(model, "int4", skip=["lm_head", "experts"])
    large = {name for name, it in model.named_parameters() if name.endswith(("_proj", "_tokens.weight", "head.weight"))}
    assert report.left_alone == {name: model.get_parameter(name).nbytes for name in large}
    assert "Left 'model.layers.0.mlp.experts.gate_up_proj' and 1 more alone: 0.4 MiB" in str(report)
    with pytest.warns(sg.PerformanceWarning, match="changed no layer. The model has no nn.Linear"):
        sg.torch.patch(nn.Conv1d(4, 4, 1), "int4")


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[2, 3] = torch.nan
    for arguments, cause in [
        ((model, "int4"), r"'1'.*array\[2, 3\] is NaN"),
        ((model, "int9"), "int9"),
        ((model[0],), "from_module"),
    ]:
        with pytest.raises(sg.ArgumentError, match=cause):
            sg.torch.patch(*arguments)
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    with pytest.raises(sg.ArgumentTypeError, match=r"as in Linear\(weight, bias\)"):
        sg.torch.Linear(8, 8)
    with pytest.raises(sg.ArgumentError, match=r"it must be \[8\] on cpu"):
        sg.torch.Linear(model[0].weight, torch.ones(3))


def test_a_module_moves_and_changes_type(format, device):
    model, x = network(format), torch.randn(5, 64)
    expected = model(x)
    model.to(device, torch.bfloat16)
    assert str(model[0].weight.device).startswith(device) and model[0].bias.dtype == torch.bfloat16
    result = model(x.to(device, torch.bfloat16))
    torch.testing.assert_close(result, expected.to(device, torch.bfloat16), atol=0.01, rtol=0)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(model.float()(x.to(device)), result)
    torch.testing.assert_close(model.cpu()(x), expected, atol=0.01, rtol=0)


def test_the_state_does_not_depend_on_the_device(format, device):
    model, other, x = network(format, device), network(format), torch.randn(5, 64)
    state = load(save(model.state_dict()))
    other.load_state_dict(state)
    torch.testing.assert_close(other(x), model(x.to(device)).cpu())
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(model)(x.to(device)), model(x.to(device)))
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(torch.load(file, map_location="cpu", weights_only=False)(x), other(x))


def test_a_state_that_does_not_fit_is_refused():
    model = network("int4")
    state, weight = model.state_dict(), model[0].weight
    for wrong, cause in [
        (state | {"0.skinnygemm.weight": state["2.skinnygemm.weight"]}, "size mismatch for 0.skinnygemm.weight"),
        (state | {"0.skinnygemm.weight": state["0.skinnygemm.weight"][:-1]}, "cut short"),
        (network().state_dict(), 'Missing key.*"0.skinnygemm.weight"'),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            model.load_state_dict(wrong)
        assert model[0].weight is weight


def test_a_gradient_is_refused(format):
    for model in (network(format), torch.compile(network(format), fullgraph=True, backend="aot_eager")):
        with pytest.raises(sg.ArgumentError, match="has no gradient"):
            model(torch.randn(2, 64, requires_grad=True)).sum().backward()


@torch.no_grad()
def test_one_compiled_graph_serves_every_batch_and_follows_the_weights(format, device):
    torch.compiler.reset()
    model, other = (network(format, device, torch.bfloat16) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    compiled(torch.randn(3, 64).to(device, torch.bfloat16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 16, 300):
            x = torch.randn(m, 64).to(device, torch.bfloat16)
            assert torch.equal(compiled(x), model(x))
        assert torch.equal(torch.compile(other, fullgraph=True, dynamic=True)(x), other(x))
        model.load_state_dict(other.state_dict())
        assert torch.equal(compiled(x), other(x))
