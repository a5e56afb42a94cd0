"""An edit or a hook does to a fused model what it does to an unfused one."""

import pytest
import torch
from test_fusions import pair
from tiny_models import assert_same_logits, is_packed, logits
from torch.nn import Parameter
from torch.nn.utils import prune

import skinnygemm as sg


def doubled(_, args, y):
    return 2 * y


def new_layer(like):
    return torch.nn.Linear(like.in_features, like.out_features, device=like.weight.device)


def random(like):
    return torch.randn(like.shape, device=like.device) * 0.2


EDITS = {
    "a hook": lambda block, name: getattr(block, name).register_forward_hook(doubled),
    "a pre-hook": lambda block, name: getattr(block, name).register_forward_pre_hook(lambda _, args: args[0] * 2),
    "a hook on the block": lambda block, _: block.register_forward_pre_hook(halve_input, with_kwargs=True),
    "a new layer": lambda block, name: setattr(block, name, new_layer(getattr(block, name))),
    "a new layer of ours": lambda block, name: setattr(
        block, name, sg.torch.Linear.from_module(new_layer(getattr(block, name)), "int8")
    ),
    "a new forward": lambda block, name: setattr(it := getattr(block, name), "forward", new_layer(it).forward),
    "data": lambda block, name: setattr(it := getattr(block, name).weight, "data", random(it)),
    "a parameter": lambda block, name: setattr(it := getattr(block, name), "weight", Parameter(random(it.weight))),
    "a write": lambda block, name: getattr(block, name).weight[:8].zero_(),
    "a bias": lambda block, name: setattr(it := getattr(block, name), "bias", Parameter(random(it.weight[:, 0]))),
    "a state": lambda block, name: (it := getattr(block, name)).load_state_dict(
        {key: value.flip(0) if key == "weight" else value for key, value in dict(it.named_parameters()).items()}
        if not is_packed(it)
        else sg.torch.Linear(sg.quantize(random(it.weight).cpu(), "fp8")).state_dict()
    ),
    "pruning": lambda block, name: prune.random_unstructured(getattr(block, name), "weight", 0.5),
}


def halve_input(_, args, kwargs):
    return ((args[0] / 2,), kwargs) if args else (args, kwargs | {"hidden_states": kwargs["hidden_states"] / 2})


@pytest.mark.filterwarnings("ignore::skinnygemm.PerformanceWarning")
@pytest.mark.parametrize("format", [None, "int4-g32"])
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_after_fusing_does_what_it_does_without(device, format, edit):
    for block, name in [("self_attn", "k_proj"), ("mlp", "gate_proj"), ("mlp", "up_proj"), ("mlp", "down_proj")]:
        fused, plain, _ = pair(format, "llama", device)
        before = logits(fused)
        for model in (fused, plain):
            torch.manual_seed(1)
            EDITS[edit](getattr(model.model.layers[0], block), name)
        assert not torch.allclose(logits(fused), before, atol=1e-3)
        assert_same_logits(fused, plain)


@pytest.mark.parametrize(
    "edit",
    [
        lambda mlp: mlp.act_fn.register_forward_hook(doubled),
        lambda mlp: mlp.register_forward_hook(doubled),
        lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU()),
        lambda mlp: setattr(mlp, "forward", lambda x: x),
    ],
)
def test_so_does_an_edit_of_an_mlp_and_a_global_hook(edit):
    fused, plain, _ = pair("int4-g32")
    before, calls = logits(fused), []
    with torch.nn.modules.module.register_module_forward_hook(lambda it, *_: calls.append(type(it))):
        logits(fused), logits(plain)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    for model in (fused, plain):
        edit(model.model.layers[1].mlp)
    assert not torch.allclose(logits(fused), before, atol=1e-3)
    assert_same_logits(fused, plain)
