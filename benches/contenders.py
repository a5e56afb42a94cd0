"""What the GPU benchmark times: for each case our call, the floor and the peers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from operands import GROUP, ROUNDING, Layer

import skinnygemm as sg
from skinnygemm import _core

ROTATION_BYTES = 300 << 20
FP8 = torch.float8_e4m3fn
# Past this, PyTorch's int4 kernel takes ten times as long as Humming.
TORCH_INT4_TOKENS = 64
# Humming's settings for each format. It quantizes the values on a grid of its own, so its error is that of the format.
HUMMING: dict[str, tuple[dict[str, Any], float]] = {
    "int4": ({"dtype": "int4", "group_size": GROUP}, 0.2),
    "fp8": ({"dtype": "float8e4m3"}, 0.04),
    "int8": ({"dtype": "int8"}, 0.04),
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, 0.3),
    "nvfp4": ({"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}, 0.3),
}


@dataclass
class Contender:
    copies: list[Any]
    call: Callable[[torch.Tensor, Any], Any]
    # The largest relative error that is accepted. None for a floor, which has no result.
    tolerance: float | None
    # The values that it multiplies by, where they are not the layer's own.
    values: torch.Tensor | None = None
    most_tokens: int = 1 << 30


# What makes each contender of a case, by name.
Field = dict[str, Callable[[], Contender]]


def copies_of(make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(-(-ROTATION_BYTES // nbytes))]


def ours(weight: sg.Weight, values: torch.Tensor | None = None, **options: Any) -> Contender:
    copies = copies_of(lambda: _core.duplicate(weight), weight.nbytes)
    return Contender(copies, partial(sg.linear, **options), ROUNDING, values)


def quantized(layer: Layer, format: str, **options: Any) -> Contender:
    weight = sg.quantize(layer.dense, format)
    return ours(weight, torch.from_numpy(weight.dequantize()).cuda(), **options)


def floor(of: Contender) -> Contender:
    return Contender(of.copies, lambda _, w: _core.read_only(w, w.nbytes, overlapped=True), None)


def humming_layers(layer: Layer, format: str) -> list[Any]:
    from humming.layer import HummingLayer

    def make() -> Any:
        made = HummingLayer(*layer.dense.shape, weight_config=dict(HUMMING[format][0]), torch_dtype=torch.bfloat16)
        made.cuda().load_from_unquantized(layer.dense)
        made.transform()
        return made

    return copies_of(make, sum(it.nbytes for it in make().parameters()))


def humming(layers: Callable[[], list[Any]], format: str, batches: list[int], dependent_launch: bool) -> Contender:
    """Its heuristic leaves dependent launch off on Hopper, though that is often faster."""
    from humming.tune import get_heuristics_config

    # Its own table of kernels, less the rows for other batches, which would take minutes to compile.
    table = [
        (least, most, tuning | {"use_pdl": True} if dependent_launch else tuning)
        for least, most, tuning in get_heuristics_config(layers()[0].humming_config)
        if any(least < m <= most for m in batches)
    ]
    text = json.dumps(table)
    return Contender(layers(), lambda x, w: w(x, tuning_config=text), HUMMING[format][1])


def torch_int4(layer: Layer) -> Contender:
    unsigned = (layer.codes + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
    copies = copies_of(lambda: (packed.clone(), layer.scales_and_zeros()), layer.int4_bytes)
    return Contender(
        copies, lambda x, w: torch._weight_int4pack_mm(x, w[0], GROUP, w[1]), 0.01, None, TORCH_INT4_TOKENS
    )


def weight_only(format: str, layer: Layer, batches: list[int]) -> Field:
    own = ours(layer.int4()) if format == "int4" else quantized(layer, format)
    field: Field = {"floor": partial(floor, own), "ours": lambda: own}
    layers = cache(partial(humming_layers, layer, format))
    for name, dependent_launch in [("Humming", False), ("Humming, PDL", True)]:
        field[name] = partial(humming, layers, format, batches, dependent_launch)
    more: dict[str, Field] = {
        "int4": {"PyTorch": partial(torch_int4, layer)},
        "fp8": {"ours, FNUZ": partial(quantized, layer, "e4m3fnuz")},
    }
    return field | more.get(format, {})


def fp8_by_fp8(layer: Layer, _: list[int]) -> Field:
    """With one scale for each operand, which is the fastest form of `_scaled_mm`."""
    codes, scale = layer.codes.float().to(FP8), torch.full((), 2.0**-8, device="cuda")
    one, values = torch.ones_like(scale), codes.float() * scale
    own = ours(sg.Weight.from_codes(codes, "fp8-tensor", scale), values, x_scale=one)
    tensors = copies_of(codes.clone, codes.nbytes)
    return {
        "floor": partial(floor, own),
        "ours": lambda: own,
        "ours, borrowed": lambda: Contender(
            tensors, partial(sg.linear, x_scale=one, weight_scale=scale), ROUNDING, values
        ),
        "PyTorch": lambda: Contender(
            tensors, lambda x, w: torch._scaled_mm(x, w.T, one, scale, out_dtype=torch.bfloat16), 0.01, values
        ),
    }


def dense(layer: Layer, _: list[int]) -> Field:
    own, tensors = ours(sg.quantize(layer.dense, "bf16")), copies_of(layer.dense.clone, layer.dense.nbytes)
    return {
        "floor": partial(floor, own),
        "ours": lambda: own,
        "ours, borrowed": lambda: Contender(tensors, sg.linear, ROUNDING),
        "cuBLAS": lambda: Contender(tensors, torch.nn.functional.linear, 0.01),
    }


# For each case: the type of x, and what makes its contenders. Those whose names start with "ours" are ours.
CASES: dict[str, tuple[torch.dtype, Callable[[Layer, list[int]], Field]]] = {
    **{format: (torch.bfloat16, partial(weight_only, format)) for format in HUMMING},
    "fp8xfp8": (FP8, fp8_by_fp8),
    "bf16": (torch.bfloat16, dense),
}
