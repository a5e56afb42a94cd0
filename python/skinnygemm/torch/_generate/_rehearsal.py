"""Checks our decoder against the installed version of transformers, which may compute something new.

Both run a miniature of the model: the same class and config, with small sizes and random weights, in f32 on the CPU.
"""

import copy
import functools
from typing import Any

import torch
import transformers

from skinnygemm.torch import _patch
from skinnygemm.torch._generate import _reader
from skinnygemm.torch._generate._architectures import architecture_of, body_of
from skinnygemm.torch._generate._provenance import NotServedError
from skinnygemm.torch._generate._sequences import Sequences
from skinnygemm.torch._generate._workspace import Workspaces

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 4,
}
_LENGTHS, _STEPS = [5, 2], 2
# Rounding gives about a hundredth of this.
_MOST_ERROR = 1e-3


def _small_config(body: Any) -> Any:
    config = copy.deepcopy(body.config)
    vars(config).pop("quantization_config", None)
    config.head_dim = body.layers[0].self_attn.head_dim
    for name, size in _SIZES.items():
        if getattr(config, name, None):
            setattr(config, name, size)
    config.num_hidden_layers = 2
    if getattr(config, "layer_types", None):
        config.layer_types = (list(dict.fromkeys(config.layer_types)) * 2)[:2]
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config._attn_implementation = config._experts_implementation = "eager"
    config.dtype = torch.float32
    return config


def _miniature(model: Any) -> Any:
    """It leaves PyTorch's random generators alone."""
    with torch.device("meta"):
        twin = getattr(transformers, f"{architecture_of(model).prefix}ForCausalLM")(_small_config(body_of(model)))
    twin = twin.to_empty(device="cpu").float().eval()
    generator = torch.Generator().manual_seed(0)
    for tensor in [*twin.parameters(), *twin.buffers()]:
        tensor.normal_(float(tensor.ndim < 2), 0.2, generator=generator)
    twin.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=_STEPS + 1, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    return twin


def _error(model: Any) -> float:
    twin, width = _miniature(model), max(_LENGTHS)
    mask = (torch.arange(width, 0, -1) <= torch.tensor(_LENGTHS)[:, None]).long()
    prompts = torch.arange(1, mask.numel() + 1).view_as(mask) * mask
    theirs = twin.generate(prompts, attention_mask=mask)
    _patch.swap(twin, None, set())
    with Sequences(_reader.read(twin), Workspaces(), _LENGTHS, _STEPS) as sequences:
        ours, text = [sequences.prefill(prompts)], theirs.sequences
        ours += [sequences.step(text[:, : i + 1], text[:, i]) for i in range(width, width + _STEPS)]
    wanted = torch.stack(theirs.logits)
    return float((torch.stack(ours) - wanted).norm() / wanted.norm())


@functools.lru_cache(maxsize=256)
def _verdicts(kind: str, config: str) -> list[str | None]:
    """A place for the result, so that the cache does not hold the model."""
    return []


def check(model: Any) -> None:
    """Each class and config is rehearsed once."""
    verdicts = _verdicts(type(model).__name__, repr(vars(body_of(model).config)))
    if not verdicts:
        version = f"transformers {transformers.__version__}"
        try:
            with (
                torch.device("cpu"),
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
            ):
                error = _error(model)
            verdicts.append(None if error < _MOST_ERROR else f"on a miniature of it, {version} differs by {error:.2g}")
        except Exception as cause:
            verdicts.append(f"a miniature of it fails with {version}: {cause!r}")
    if verdicts[0] is not None:
        raise NotServedError(verdicts[0])
