"""Small transformers models with random weights, and their dequantized twins."""

import copy

import torch
import transformers

import skinnygemm as sg

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
GPT2 = {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
TOKENS = torch.arange(1, 13).reshape(2, 6)


def tiny(kind="llama", device="cpu", **more):
    config = transformers.AutoConfig.for_model(kind, **(GPT2 if kind == "gpt2" else SIZES) | more)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.2)
    return model


def patched(model, format="int4-g32", **options):
    """A copy."""
    model = copy.deepcopy(model)
    sg.torch.patch(model, format, **options)
    return model


def is_packed(module):
    is_ours = isinstance(module, sg.torch.Linear | sg.torch.Experts)
    return is_ours and any(isinstance(it, sg.torch.PackedTensor) for it in module.parameters(recurse=False))


@torch.no_grad()
def twin(dense, model):
    """A copy of ``dense`` with the values of the packed layers of ``model``."""
    dense = copy.deepcopy(dense)
    for name, module in model.named_modules():
        if isinstance(module, sg.torch.Experts):
            for key, stack in module.named_parameters(name, recurse=False):
                dense.get_parameter(key).copy_(stack)
        elif is_packed(module):
            layer, values = dense.get_submodule(name), module.weight.dequantize()
            layer.weight.copy_(values if isinstance(layer, torch.nn.Linear) else values.T)
    return dense


@torch.no_grad()
def logits(model):
    device = next((it.device for it in model.parameters() if not it.is_meta), "cpu")
    return model(TOKENS.to(device), use_cache=False).logits


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4, check_device=False)
