"""The weight of a quantized layer, as code that expects a tensor uses it."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from tiny_models import assert_same_logits, logits, patched, tiny, twin
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import skinnygemm as sg

N, K = 48, 64


@pytest.fixture
def model(device):
    model = nn.Sequential(nn.Linear(K, N)).to(device).requires_grad_(False)
    sg.torch.patch(model, "int4-g32")
    return model


@pytest.fixture(params=[torch.no_grad, torch.inference_mode, torch.enable_grad])
def mode(request):
    with request.param():
        yield


def test_it_is_a_parameter_of_a_linear_layer(model, device):
    layer, weight = model[0], model[0].weight
    assert isinstance(layer, nn.Linear) and isinstance(weight, nn.Parameter) and next(model.parameters()) is weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((N, K), torch.float32, device)
    assert (layer.out_features, layer.in_features) == (N, K) and "int4-g32" in repr(model)
    assert weight.numel() * weight.element_size() == weight.nbytes < N * K


def test_it_serves_where_a_weight_did(model, device):
    weight, x = model[0].weight, torch.randn(3, K, device=device)
    whole = sg.Weight.from_bytes(weight.to_bytes(), device)
    assert weight.format == whole.format == sg.Format("int4-g32-sf32") and weight.nbytes == whole.nbytes
    assert np.array_equal(weight.dequantize().cpu(), whole.dequantize())
    assert torch.equal(sg.linear(x, weight), sg.linear(x, whole))
    assert sg.explain(sg.linear, x, weight).kernel == sg.explain(sg.linear, x, whole).kernel
    assert np.array_equal(sg.Weight.concat([weight, whole]).dequantize(), np.tile(whole.dequantize(), (2, 1)))
    for part in [(0, 16, 16), (1, 32, 32)]:
        assert weight.narrow(*part).to_bytes() == whole.narrow(*part).to_bytes()
    assert torch.equal(sg.linear(x, weight[16:32]), sg.linear(x, whole.narrow(0, 16, 16)))
    assert torch.equal(sg.torch.Linear(weight)(x), sg.torch.Linear(whole)(x))


READS = {
    "linear": lambda w, x: functional.linear(x, w, x[0, :N]),
    "linear in three dimensions": lambda w, x: functional.linear(x.reshape(2, 3, K), w),
    "x @ w.T": lambda w, x: x @ w.T,
    "w @ x.T": lambda w, x: w @ x.T,
    "w @ batches": lambda w, x: w @ x.reshape(2, 3, K).mT,
    "w @ vector": lambda w, x: w @ x[0],
    "y @ w": lambda w, x: x[:, :N] @ w,
    "w @ w.T": lambda w, x: w @ w.T,
    "addmm": lambda w, x: torch.addmm(x[:, :N], x, w.t(), beta=2, alpha=0.5),
    "addmm with a matrix": lambda w, x: torch.addmm(x[:, :N], x, w.t()),
    "addmm with a scalar": lambda w, x: torch.addmm(x[0, :1], x, w.t()),
    "addmm with a column": lambda w, x: torch.addmm(x[:, :1], x, w.t()),
    "einsum": lambda w, x: torch.einsum("hnk,mk->mhn", w.view(3, 16, K), x),
    "slices": lambda w, x: functional.linear(x[:, 8:40], w[5:30, 8:40]),
    "split": lambda w, x: torch.cat(w.split(16)[::-1], 1),
    "rows": lambda w, x: w[[3, 1]] + w[2],
    "embedding": lambda w, x: functional.embedding(torch.tensor([4, 2], device=x.device), w),
    "reductions": lambda w, x: w.norm(dim=1) + w.abs().max() + w.mean() + w[1, 2].item(),
    "another type": lambda w, x: functional.linear(x.double(), w.double()),
    "integers": lambda w, x: (w * 100).to(torch.int32) + w.to(torch.int32),
    "copies": lambda w, x: w.clone() + w.detach() + w.data + w.T.contiguous().T + torch.empty_like(w).copy_(w),
    "new tensors": lambda w, x: torch.zeros_like(w) + w.new_ones(K),
    "lists": lambda w, x: torch.tensor(w.tolist()) + torch.tensor(np.asarray(w.cpu())),
    "convolution": lambda w, x: functional.conv1d(x.T[None], w[..., None]),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_what_the_dequantized_values_do(model, device, name, mode):
    weight, x = model[0].weight, torch.randn(6, K, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(READS[name](weight, x) + 0, READS[name](weight.dequantize(), x))


def test_a_product_does_not_dequantize(model, device, monkeypatch, mode):
    monkeypatch.setattr(sg.torch.PackedTensor, "_all_values", None)
    for name in ("linear", "linear in three dimensions", "x @ w.T", "w @ x.T", "w @ batches", "w @ vector"):
        assert READS[name](model[0].weight, torch.randn(6, K, device=device)).isfinite().all()


def _set(target, key, value):
    target[key] = value


WRITES = {
    "div_": lambda layer, new: layer.weight.div_(3),
    "through data": lambda layer, new: layer.weight.data.add_(new),
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "a row": lambda layer, new: _set(layer.weight, 3, new[3]),
    "a mask": lambda layer, new: _set(layer.weight.data, new > 0, 0),
    "a view of a view": lambda layer, new: layer.weight.T[8:16].view(8, 3, 16).fill_(2),
    "out": lambda layer, new: torch.mul(new, 2, out=layer.weight),
    "foreach": lambda layer, new: torch._foreach_add_([layer.weight], [new]),
    "init": lambda layer, new: nn.init.constant_(layer.weight, 0.3),
    "data": lambda layer, new: setattr(layer.weight, "data", new.clone()),
    "a parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new.clone())),
    "the state of parameters": lambda layer, new: layer.state_dict(keep_vars=True)["weight"].copy_(new),
    "pruning": lambda layer, new: prune.l1_unstructured(layer, "weight", 0.5, importance_scores=new),
    "a parametrization": lambda layer, new: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore::skinnygemm.PerformanceWarning")
@pytest.mark.parametrize("name", WRITES)
@torch.no_grad()
def test_a_write_reaches_the_layer_and_no_copy_of_it(model, device, name):
    dense = twin(nn.Sequential(nn.Linear(K, N, device=device)), model)
    dense[0].bias.copy_(model[0].bias)
    x, new = torch.randn(5, K, device=device), torch.randn(N, K, device=device)
    copies, before = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(x)
    for it in (model, dense):
        WRITES[name](it[0], new)
    assert not torch.equal(model(x), before) and all(torch.equal(it(x), before) for it in copies)
    torch.testing.assert_close(model(x), dense(x))


def test_a_write_keeps_the_format_only_if_that_is_exact(device):
    model = nn.Sequential(nn.Linear(K, N)).to(device).requires_grad_(False)
    sg.torch.patch(model, "int4-g32-sf16")
    weight, values = model[0].weight, model[0].weight.dequantize()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weight.div_(4)
    assert torch.equal(weight.dequantize(), values / 4) and weight.format.element == "int4"
    with pytest.warns(sg.PerformanceWarning, match="weight of '0' was given values that its format cannot hold"):
        weight[0, 0] = 0.123
    assert weight.format == sg.Format("f32") and weight[0, 0] == torch.tensor(0.123)
    assert sg.torch.patch(model, "int8").patched == {"0": "int8-channel-sf32"}


@pytest.mark.parametrize(
    "operation",
    [lambda w: w.t_(), lambda w: w.resize_(3), lambda w: w.view(torch.int32), lambda w: torch.from_dlpack(w)],
)
def test_what_it_cannot_do_names_the_layer_and_the_way_out(model, operation):
    with pytest.raises(sg.ArgumentError, match=r"int4-g32-sf32 weight of '0' cannot .* skip=\['0'\]"):
        operation(model[0].weight)


def test_an_array_of_its_values_cannot_be_written(model):
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.cpu().numpy()[0] = 1


def test_a_plain_tensor_does_not_take_it_as_its_data(model, device):
    plain = nn.Linear(K, N, device=device)
    for source in (model[0].weight, model[0].weight.data, model[0].weight.clone()):
        plain.weight.data = source
        for use in (lambda: plain(torch.ones(K, device=device)), lambda: plain.weight + 1, plain.weight.sum):
            with pytest.raises(RuntimeError, match="no memory that a plain tensor could share"):
                use()
        with pytest.raises(sg.Error, match="no memory that a plain tensor could share"):
            sg.reduce_sum(plain.weight)


def test_it_is_saved_alone_with_weights_only(model):
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, map_location="cpu", weights_only=True)["0.weight"].to_bytes() == model[0].weight.to_bytes()


def test_a_model_counts_it():
    dense = tiny()
    model = patched(dense, "int8")
    assert model.num_parameters() == dense.num_parameters()
    assert model.get_memory_footprint() == sum(it.nbytes for it in [*model.parameters(), *model.buffers()])
    assert dense.get_memory_footprint() / 4 < model.get_memory_footprint() < dense.get_memory_footprint() / 2


@pytest.mark.filterwarnings("ignore::skinnygemm.PerformanceWarning")
@pytest.mark.parametrize("tokens", [80, 130])
@pytest.mark.parametrize("tied", [False, True])
def test_the_vocabulary_can_be_resized(tokens, tied):
    dense = tiny(tie_word_embeddings=tied)
    model = patched(dense)
    reference = twin(dense, model)
    for it in (model, reference):
        torch.manual_seed(0)
        it.resize_token_embeddings(tokens)
    assert logits(model).shape[-1] == tokens
    assert_same_logits(model, reference)
