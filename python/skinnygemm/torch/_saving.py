"""Makes transformers' ``save_pretrained`` write a model with packed layers so that its loader brings it back.

transformers asks only a quantizer that loaded the model, and a patched one has none. So this wraps the method. A model
without packed layers is saved as it always was.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from skinnygemm.torch import _choice, _fusions, _v1
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._experts import Experts
from skinnygemm.torch._linear import is_quantized
from skinnygemm.torch._module import PackedModule
from skinnygemm.torch._tensor import SAVED_KEY, PackedTensor

_save_pretrained = PreTrainedModel.save_pretrained


def _mark(model: Any) -> dict[str, Any] | None:
    """The ``SkinnygemmConfig`` of the model as it is now, or None if it has no packed layer."""
    layers = _choice.layers(model)
    ours = [it for it in layers.values() if isinstance(it, PackedModule)]
    weights = [getattr(it, name) for it in ours for name in _choice.weight_names(it)]
    formats = Counter(it.format for it in weights if isinstance(it, PackedTensor))
    if not formats:
        return None
    quantizers = {it.quantize_x for it in ours if any(map(is_quantized, it.parameters(recurse=False)))}
    return {
        "quant_method": "skinnygemm",
        "format": str(formats.most_common(1)[0][0]),
        "skip": [name for name, it in layers.items() if not isinstance(it, PackedModule)],
        "fuse": any(joint in vars(it) for it in model.modules() for joint in _fusions.JOINTS),
        "batch_invariant": all(it.batch_invariant for it in ours),
        "quantize_x": quantizers.pop() if len(quantizers) == 1 else None,
        "fast_generate": getattr(model, "_skinnygemm_generate", True) is not None,
    }


def _placeholders(model: Any, state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """One NaN under the key that the architecture has for each packed weight.

    Our quantizer reads the saved weight in its place. Without us, transformers refuses its shape, where it would fill a
    missing tensor with random values.
    """
    stacks = {name for name, it in model.named_modules(remove_duplicate=False) if isinstance(it, Experts)}
    layers = [key.removesuffix(f".{SAVED_KEY}") for key in state if key.endswith(f".{SAVED_KEY}")]
    keys = [
        it.rpartition(".")[0] if it.rsplit(".", 2)[0] in stacks and it[-1].isdigit() else f"{it}.weight"
        for it in layers
    ]
    return {key: torch.full((1,), torch.nan, dtype=model.dtype, device=CPU) for key in keys}


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: it for key, it in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


@functools.wraps(_save_pretrained)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    _v1.upgrade_experts(self)
    # With an adapter, transformers saves only that.
    mark = None if getattr(self, "_hf_peft_config_loaded", False) else _mark(self)
    if mark is None:
        return _save_pretrained(self, *args, **kwargs)
    call = inspect.signature(_save_pretrained).bind(self, *args, **kwargs)
    given = call.arguments.get("state_dict")
    state = self.state_dict() if given is None else given
    # The original format may cut and join weights, which saved ones cannot be.
    call.arguments.update(state_dict={**state, **_placeholders(self, state)}, save_original_format=False)
    # With a quantizer, transformers would ask that for the state dict.
    with _replaced(self.config, "quantization_config", mark), _replaced(self, "hf_quantizer", None):
        return _save_pretrained(*call.args, **call.kwargs)


PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
