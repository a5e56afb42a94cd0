"""The quantized checkpoints that the plugin takes. vLLM hands over their tensors, and ``load``'s reader reads them."""

from typing import Any

import torch

from skinnygemm import _core
from skinnygemm._checkpoint import Checkpoint, as_json
from skinnygemm._errors import CheckpointError

# Where writers put what config.json leaves out.
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")

# For each quant_method: the tensors that a layer may have, and the dimension of each that runs along N.
_WORDS = {"qweight": 1, "qzeros": 1, "scales": 1}
_ACTIVATIONS = dict.fromkeys(["input_scale", "input_zero_point", "input_global_scale"])
_TENSORS: dict[str, dict[str, int | None]] = {
    "gptq": {**_WORDS, "g_idx": None},
    "awq": {**_WORDS},
    "fp8": {"weight_scale": None, "weight_scale_inv": 0, **_ACTIVATIONS},
    "compressed-tensors": {
        **dict.fromkeys(["weight_packed", "weight_scale", "weight_zero_point"], 0),
        **dict.fromkeys(["weight_shape", "weight_g_idx", "weight_global_scale"]),
        **_ACTIVATIONS,
    },
}


class Dialect:
    """``settings`` is the model's quantization config, and ``side_files`` those of ``SIDE_FILES`` that it has."""

    def __init__(self, settings: dict[str, Any], side_files: dict[str, Any]) -> None:
        self.settings = settings
        files = {"config.json": {"quantization_config": settings}, **side_files}
        self.files = [(name, as_json(keys)) for name, keys in files.items()]
        self.name = str(settings.get("quant_method"))
        if self.name not in _TENSORS:
            raise CheckpointError(
                f"the model's quant_method is {self.name!r}; with vLLM, skinnygemm takes {', '.join(_TENSORS)}"
            )

    def tensors(self) -> dict[str, int | None]:
        """Besides ``weight``, which any layer may have."""
        found = dict(_TENSORS[self.name])
        groups = [it.get("weights") or {} for it in (self.settings.get("config_groups") or {}).values()]
        if groups and all(it.get("strategy") == "tensor" for it in groups):
            found |= dict.fromkeys(["weight_scale", "weight_zero_point"])
        return found

    def read(self, layer: str, tensors: dict[str, torch.Tensor]) -> _core.Weight:
        """Makes a model of this one layer, so that every layout has a single reader, with all of its checks."""
        named = [(f"{layer}.{role}", tensor) for role, tensor in tensors.items()]
        return Checkpoint._around(_core.Checkpoint.from_tensors(named, self.files), layer)[layer]
