"""PyTorch's compilers and transforms get the right result or an error, and never pass over a layer."""

import io

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import skinnygemm as sg

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def network(format, device="cpu"):
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32, bias=False)).to(device)
    sg.torch.patch(model.eval().requires_grad_(False), format)
    return model


@pytest.fixture(params=[None, "int4-g32"])
def format(request):
    torch.compiler.reset()
    return request.param


@pytest.mark.parametrize("state", [nn.Module.state_dict, lambda it: dict(it.named_parameters())])
def test_a_functional_call_uses_the_state_that_it_is_given(format, device, state):
    model, other, x = network(format, device), network(format, device), torch.randn(3, 64, device=device)
    before = model(x)
    assert torch.equal(functional_call(model, state(other), x), other(x)) and torch.equal(model(x), before)


@torch.no_grad()
def test_inductor_may_freeze_the_weights(format, device):
    model, x = network(format, device), torch.randn(3, 64, device=device)
    expected = model(x)
    with torch._inductor.config.patch(freezing=True):
        assert torch.equal(torch.compile(model, fullgraph=True)(x), expected)


@torch.no_grad()
def test_a_compiled_model_follows_a_new_format_and_a_write(device):
    torch.compiler.reset()
    model, x = network("int4-g32", device), torch.randn(3, 64, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for edit in [
        lambda: None,
        lambda: model.load_state_dict(network("fp8").state_dict()),
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[0].weight, "data", torch.randn(48, 64, device=device)),
        lambda: model.cpu().to(device),
    ]:
        edit()
        assert torch.equal(compiled(x), model(x))


@torch.no_grad()
def test_compiled_code_may_read_the_weight():
    torch.compiler.reset()
    weight, x = network("int4-g32")[0].weight, torch.randn(3, 64)

    def read(x):
        return (weight @ x.T.to(weight.dtype)).T + weight[:, 3] + weight.float().sum()

    torch.testing.assert_close(torch.compile(read, fullgraph=True, backend="aot_eager")(x), read(x))


def test_an_exported_model_and_a_traced_graph_hold_the_operator(format):
    model, x, other = network(format), torch.randn(3, 64), torch.randn(3, 64)
    for graph in (torch.export.export(model, (x,)).module(), make_fx(model)(x)):
        assert "skinnygemm.linear" in graph.code and torch.equal(graph(other), model(other))


def test_a_tracer_that_cannot_see_a_call_is_refused(format):
    model, x = network(format), torch.randn(3, 64)
    for function in (model, lambda x: sg.linear(x, model[0].weight), sg.reduce_sum, lambda x: sg.cast(x, "f16")):
        with pytest.raises(sg.ArgumentError, match=r"torch\.jit\.trace cannot record it"):
            torch.jit.trace(function, x)
        with forward_ad.dual_level(), pytest.raises(sg.ArgumentError, match="has no gradient"):
            function(forward_ad.make_dual(x, x))
    with FlopCounterMode(display=False), forward_ad.dual_level(), pytest.raises(sg.ArgumentError, match="no gradient"):
        model(forward_ad.make_dual(x, x))
    with pytest.raises(sg.ArgumentError, match="ONNX exporter"):
        torch.onnx.export(model, (x,), io.BytesIO(), dynamo=False)
    with pytest.raises(sg.ArgumentError, match="see only operators"):
        make_fx(lambda x: sg.linear(x, model[0].weight))(x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.vmap(f)(x),
    ],
)
@pytest.mark.parametrize("by_product", [False, True])
def test_a_transform_is_right_or_refused(transform, by_product):
    weight, x = network("int4-g32")[0].weight, torch.randn(3, 64)
    expected = transform(lambda x: x @ weight.dequantize().T, x)
    try:
        result = transform((lambda x: x @ weight.T) if by_product else sg.torch.Linear(weight), x)
    except sg.Error as error:
        assert not by_product, error
    else:
        torch.testing.assert_close(result, expected)


def without_memory():
    for start in (0, 2):
        x = torch.ones(4, 64)[start : start + 2]
        x.untyped_storage().resize_(0)
        yield x
    x = torch.ones(4, 64)[2:]
    x.untyped_storage().resize_(3 * 64 * 4)
    yield x
    with FakeTensorMode():
        fake = torch.ones(4, 64)[2:]
    yield fake
    yield torch.ones(4, 64, device="meta")[2:]
    yield torch._efficientzerotensor((2, 64))


def test_a_tensor_without_memory_is_refused():
    good = torch.ones(2, 64)
    for bad in without_memory():
        for call in [
            lambda it: sg.linear(it, good),
            lambda it: sg.linear(good, it),
            lambda it: sg.linear(good, torch.ones(64, 64), residual=it),
            lambda it: sg.linear(good, torch.ones(64, 64), out=it),
            lambda it: sg.quantize(it, "int8"),
            lambda it: sg.cast(it, "f16"),
            sg.reduce_sum,
        ]:
            with pytest.raises(sg.ArgumentError):
                call(bad)


def test_a_distributed_tensor_is_refused(tmp_path):
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.ones(4, 64), init_device_mesh("cpu", (1,)), [Replicate()])
        for part in (x, x[2:]):
            with pytest.raises(sg.ArgumentError, match="DTensor"):
                sg.linear(part, torch.ones(8, 64))
    finally:
        torch.distributed.destroy_process_group()
