"""The architectures that our loop serves, and how each differs from Llama."""

from typing import Any, Literal, NamedTuple

from skinnygemm.torch import _blocks
from skinnygemm.torch._generate._provenance import NotServedError


class Architecture(NamedTuple):
    # The names of its classes start with this.
    prefix: str
    # Which layers have the config's sliding window. "listed" goes by its layer types.
    windows: Literal["none", "all", "listed"] = "none"
    has_head_norms: bool = False
    # Gemma has a norm on both sides of each block, gains that are stored less one, and angles for each layer type.
    is_gemma: bool = False
    # Phi-3 stores its projections joined, and has dropout on its residuals.
    is_phi: bool = False
    has_sinks: bool = False
    # The attribute of an MLP with experts that holds its router.
    router: str | None = None


_GEMMA = Architecture("Gemma3", "listed", has_head_norms=True, is_gemma=True)
ARCHITECTURES = {
    "LlamaForCausalLM": Architecture("Llama"),
    "MistralForCausalLM": Architecture("Mistral", "all"),
    "MinistralForCausalLM": Architecture("Ministral", "listed"),
    "MixtralForCausalLM": Architecture("Mixtral", "all", router="gate"),
    "Qwen2ForCausalLM": Architecture("Qwen2", "listed"),
    "Qwen3ForCausalLM": Architecture("Qwen3", "listed", has_head_norms=True),
    "Qwen3MoeForCausalLM": Architecture("Qwen3Moe", "all", has_head_norms=True, router="gate"),
    "Gemma3ForCausalLM": _GEMMA,
    "Gemma3ForConditionalGeneration": _GEMMA,
    "Phi3ForCausalLM": Architecture("Phi3", "all", is_phi=True),
    "GptOssForCausalLM": Architecture("GptOss", "listed", has_sinks=True, router="router"),
}


def architecture_of(model: Any) -> Architecture:
    kind = type(model)
    if kind.__name__ not in ARCHITECTURES or not kind.__module__.startswith("transformers.models."):
        raise NotServedError(f"a {kind.__name__} is not among the architectures that ours serves")
    return ARCHITECTURES[kind.__name__]


def body_of(model: Any) -> Any:
    """The module with the embedding and the layers of text."""
    return getattr(model.model, "language_model", model.model)


def _must_stay(layer: Any) -> bool:
    """An offloader moves each weight on its own, and another process may have one that is in shared memory."""
    return hasattr(layer, "_hf_hook") or any(it.is_cpu and it.is_shared() for it in layer.parameters())


def joints(body: Any) -> list[list[Any]]:
    """The layers that have the same input, each under any adapter, and whose memory may move."""
    blocks = [(it._modules, names) for it in body.modules() for names in (_blocks.QKV, _blocks.GATE_UP)]
    groups = [[own[name] for name in names] for own, names in blocks if all(name in own for name in names)]
    groups = [[getattr(it, "base_layer", it) for it in group] for group in groups]
    return [group for group in groups if not any(map(_must_stay, group))]
