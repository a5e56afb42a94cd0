"""GPTQ checkpoints of real models' shapes, with random weights: four bits, symmetric, in groups of 128."""

import functools
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
from safetensors.numpy import save_file

GROUP = 128
COMMON: dict[str, Any] = {"hidden_act": "silu", "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "head_dim": 128}
COMMON |= {"num_attention_heads": 32, "tie_word_embeddings": False, "dtype": "bfloat16", "rope_theta": 5e5}
LLAMA: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
LLAMA |= {"num_hidden_layers": 32, "model_type": "llama", "vocab_size": 128256}
MODELS: dict[str, dict[str, Any]] = {
    # vLLM runs Llama on the code of transformers, and Mistral, whose layers are the same, on its own.
    "llama": LLAMA | {"architectures": ["LlamaForCausalLM"]},
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"]},
    "qwen3-30b": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4, "num_hidden_layers": 48}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
Tensors = dict[str, npt.NDArray[Any]]
generator = np.random.default_rng(0)


def floats(*shape: int, spread: float) -> npt.NDArray[Any]:
    return ((generator.random(shape, np.float32) - 0.5) * (12**0.5 * spread)).astype(ml_dtypes.bfloat16)


@functools.cache
def drawn(n: int, k: int, gain: float, variant: int) -> Tensors:
    """Layers share a few variants, as drawing them takes longer than the benchmark. Each has its own memory later."""
    nibbles = generator.integers(1, 16, (2, k // 8, n, 4), np.uint8)
    return {
        "qweight": (nibbles[0] | nibbles[1] << 4).view(np.int32)[..., 0],
        "qzeros": np.full((k // GROUP, n // 8), 0x77777777, np.int32),
        "scales": ((1 + generator.random((k // GROUP, n))) * gain * k**-0.5 / 6.5).astype(np.float16),
        "g_idx": np.arange(k, dtype=np.int32) // GROUP,
    }


def decoder_layer(config: dict[str, Any]) -> Tensors:
    hidden, keys = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
    queries, experts = config["num_attention_heads"] * config["head_dim"], config.get("num_experts", 0)
    # Each layer adds little to its input, so that different tokens stay different, and choose different experts.
    linear = {"self_attn.q": (queries, hidden, 1.0, 0), "self_attn.o": (hidden, queries, 0.05, 0)}
    linear |= {"self_attn.k": (keys, hidden, 1, 0), "self_attn.v": (keys, hidden, 1, 1)}
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    for i, mlp in enumerate([f"mlp.experts.{it}" for it in range(experts)] or ["mlp"]):
        linear |= {f"{mlp}.gate": (inner, hidden, 1, i % 7), f"{mlp}.up": (inner, hidden, 1, 7 + i % 5)}
        linear |= {f"{mlp}.down": (hidden, inner, 0.05, i % 3)}
    tensors = {f"{name}_proj.{role}": it for name, kind in linear.items() for role, it in drawn(*kind).items()}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if experts:
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], config["head_dim"])
        tensors["mlp.gate.weight"] = floats(experts, hidden, spread=hidden**-0.5)
    return tensors | {f"{name}.weight": np.ones(size, ml_dtypes.bfloat16) for name, size in norms.items()}


def write_model(folder: Path, name: str, layers: int | None) -> None:
    config: dict[str, Any] = COMMON | MODELS[name] | ({} if layers is None else {"num_hidden_layers": layers})
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    folder.mkdir(parents=True)
    tensors = {"model.embed_tokens.weight": floats(vocabulary, hidden, spread=1)}
    tensors["lm_head.weight"] = floats(vocabulary, hidden, spread=2 * hidden**-0.5)
    save_file(tensors | {"model.norm.weight": np.ones(hidden, ml_dtypes.bfloat16)}, folder / "ends.safetensors")
    for i in range(config["num_hidden_layers"]):
        tensors = {f"model.layers.{i}.{name}": it for name, it in decoder_layer(config).items()}
        save_file(tensors, folder / f"layer-{i}.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
