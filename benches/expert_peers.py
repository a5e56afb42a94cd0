"""The peers of the GPU benchmark of experts."""

import functools
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from contenders import HUMMING
from expert_layers import Contender, Shape, random_values, reference, repeated

# Humming applies this to the input of `down`.
SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a * b, 1.f + __expf(-a))"}
SETTINGS: dict[str, tuple[dict[str, Any], float]] = HUMMING | {"int4-g32": ({"dtype": "int4", "group_size": 32}, 0.2)}


def humming(shape: Shape, format: str, dependent_launch: bool = False) -> Contender | None:
    """Its indexed kernels. It leaves the sort and the weighted sum to its caller, and each is one launch here."""
    if format not in SETTINGS or any(size % SETTINGS[format][0].get("group_size", 32) for size in shape[2:]):
        return None
    from humming.forward import may_process_input
    from humming.layer import HummingLayer
    from humming.schema import HummingWeightSchema
    from humming.tune import get_heuristics_config
    from routing_kernels import sort_by_expert, weighted_sum

    settings, tolerance = SETTINGS[format]
    values, layers = random_values(shape, "cuda"), []
    for it in values:
        sizes = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "num_experts": shape.experts}
        layer = HummingLayer(*it.shape[1:], weight_config=dict(settings), torch_dtype=torch.bfloat16, **sizes).cuda()
        for name, part in HummingWeightSchema.quant_tensor(it, layer.weight_schema, torch.bfloat16).items():
            getattr(layer, name).data = repeated(part, shape.experts)
        layer.transform()
        layers.append(layer)

    @functools.cache
    def table_row(layer: int, pairs: int) -> Any:
        """Given its whole table, it would compile every row."""
        table = get_heuristics_config(layers[layer].humming_config, gemm_type="indexed")
        least, most, tuning = next(row for row in table if row[0] < pairs <= row[1])
        return least, most, tuning | {"use_pdl": True} if dependent_launch else tuning

    def call(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sort = functools.cache(functools.partial(sort_by_expert, ids, shape.experts))
        for i, layer in enumerate(layers):
            row, out = table_row(i, ids.numel()), x.new_empty(ids.numel(), values[i].shape[1])
            x = may_process_input(layer.humming_config, inputs=x, use_pdl=dependent_launch, **SWIGLU)[0] if i else x
            pairs, experts, length = sort(row[2]["block_shape"][0])
            x = layer(
                x,
                outputs=out,
                sorted_ids=pairs,
                expert_ids=experts,
                num_tokens_padded=length,
                top_k=1 if i else shape.top_k,
                valid_shape_m=ids.numel(),
                compute_config=json.dumps({"gemm_type": "indexed"}),
                tuning_config=json.dumps([row]),
            )
        return weighted_sum(x, weights)

    # Its rounding enters three times: in the gate, in its partner and in `down`.
    return Contender(call, reference(*values), 2 * tolerance)


def grouped_mm(shape: Shape, format: str) -> Contender | None:
    """What transformers runs by default."""
    if format != "bf16":
        return None
    from transformers.integrations import moe

    values = random_values(shape, "cuda")
    module: Any = SimpleNamespace(num_experts=shape.experts, act_fn=torch.nn.functional.silu, has_gate=True)
    module.has_bias, module.is_transposed, module.is_concatenated = False, False, True
    module.gate_up_proj, module.down_proj = (repeated(it, shape.experts) for it in values)
    module._apply_gate = functools.partial(moe._default_apply_gate, module)
    return Contender(functools.partial(moe.grouped_mm_experts_forward, module), reference(*values), 0.01)


# Each gives None for a format or a shape that it lacks.
Peers = dict[str, Callable[[Shape, str], Contender | None]]
PEERS: Peers = {
    "Humming": humming,
    "Humming, PDL": functools.partial(humming, dependent_launch=True),
    "grouped_mm": grouped_mm,
}
