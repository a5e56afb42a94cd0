"""vLLM's layers, built by its models and filled by its loaders, against the values in the checkpoint."""

import loading
import pytest
import torch
import writers
from bounds import assert_within_bound
from checkpoints import write
from loading import RUNS, inputs
from tiny import CASES, FUSED, GPTQ, HIDDEN, SIZES, VOCABULARY

import skinnygemm as sg

# These models are sound, whatever vLLM adds to their configs.
pytestmark = pytest.mark.filterwarnings("error::skinnygemm.CheckpointWarning")


def expected(models, name):
    layers, options = dict(models[1][name]), CASES[name].options
    for layer, (values, bias) in layers.items() if options else ():
        if layer.split(".")[-1] not in ["lm_head", *options.get("skip", [])]:
            layers[layer] = torch.from_numpy(sg.quantize(values, options["format"]).dequantize()), bias
    return layers


def check_columns(outputs, layers, dtype, rank, count):
    x = inputs(HIDDEN, dtype)
    assert {it.dtype for it in outputs.values()} == {dtype}
    assert_within_bound(outputs["lm_head"], x, *layers["lm_head"])
    for name, parts in FUSED.items():
        shares = [
            [it if it is None or part.endswith(("k_proj", "v_proj")) else it.chunk(count)[rank] for it in layers[part]]
            for part in parts
        ]
        for y, share in zip(outputs[name].split([len(it[0]) for it in shares], 1), shares, strict=True):
            assert_within_bound(y, x, *share)


@pytest.mark.parametrize(("name", "code"), RUNS)
def test_one_rank(models, name, code):
    outputs, layers, dtype = loading.outputs(models[0], name, code), expected(models, name), CASES[name].dtype
    check_columns(outputs, layers, dtype, 0, 1)
    for layer in ("self_attn.o_proj", "mlp.down_proj"):
        assert_within_bound(outputs[layer], inputs(layers[layer][0].shape[1], dtype), *layers[layer])


@pytest.mark.parametrize(("name", "code"), RUNS)
def test_two_ranks(models, two_ranks, name, code):
    layers, dtype = expected(models, name), CASES[name].dtype
    for rank, results in enumerate(two_ranks):
        check_columns(results[name, code], layers, dtype, rank, 2)
        for layer in ("self_attn.o_proj", "mlp.down_proj"):
            (values, bias), y = layers[layer], results[name, code][layer]
            x = inputs(values.shape[1], dtype)
            if dtype == torch.float32:
                assert_within_bound(y, x, values, bias)
                continue
            # vLLM adds the partial sums in the model's type, so each of them is rounded, and then their sum.
            halves = [a.double() @ b.double().T for a, b in zip(x.chunk(2, 1), values.chunk(2, 1), strict=True)]
            first, second = halves[0] + bias.double(), halves[1]
            assert ((y - first - second).abs() <= torch.finfo(dtype).eps * (first.abs() + second.abs())).all()


def test_rows_that_the_model_reorders_keep_their_scales(tmp_path):
    """Falcon stores each head's q, k and v together, and vLLM sorts them along each tensor's output dimension."""
    shapes = {"self_attention.query_key_value": (288, 96), "self_attention.dense": (96, 96)}
    shapes |= {"mlp.dense_h_to_4h": (384, 96), "mlp.dense_4h_to_h": (96, 384)}
    layers = {name: writers.gptq(torch.randn(shape), shuffle=3) for name, shape in shapes.items()}
    tensors = {f"transformer.h.0.{name}.{role}": it for name in layers for role, it in layers[name][0].items()}
    config = SIZES | {"architectures": ["FalconForCausalLM"], "model_type": "falcon", "multi_query": False}
    model = loading.load(write(tmp_path, tensors, GPTQ | {"desc_act": True}, **config))
    values = layers["self_attention.query_key_value"][1].unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)
    assert_within_bound(model.transformer.h[0].self_attention.query_key_value(inputs(96))[0], inputs(96), values)


@pytest.mark.parametrize("name", ["awq", "compressed-nvfp4", "fp8-tensor", "gptq-act-order-f16"])
def test_the_padding_of_the_vocabulary_is_zero(models, name):
    head = loading.load(models[0] / name).lm_head
    logits = head.quant_method.apply(head, inputs(HIDDEN))
    assert logits.shape[1] == 256 and logits[:, :VOCABULARY].all() and not logits[:, VOCABULARY:].any()
