"""The models and the calls of `generate` that the benchmark of whole models times on a GPU."""

import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers
from operands import GROUP

NEW_TOKENS = 128
ROUNDS = 3
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B, 12 layers": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}


class Call(NamedTuple):
    batch: int = 1
    prompt: int = 256
    samples: bool = False

    def __str__(self) -> str:
        return f"batch {self.batch}, prompt {self.prompt}" + ", sampled" * self.samples

    def run(self, model: Any, **settings: Any) -> Any:
        """The end token is looked for, but held back."""
        prompts = torch.randint(10, 50000, (self.batch, self.prompt), generator=torch.Generator().manual_seed(0)).cuda()
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9} if self.samples else {}
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "eos_token_id": 2, "pad_token_id": 2}
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths | sampling | settings)

    def seconds(self, model: Any, **settings: Any) -> float:
        start = time.perf_counter()
        self.run(model, **settings)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def median_seconds(self, model: Any, **settings: Any) -> float:
        return statistics.median(self.seconds(model, **settings) for _ in range(ROUNDS))


def build(name: str, device: str = "cuda") -> Any:
    """With random weights in bf16."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name], tie_word_embeddings=False, max_position_embeddings=8192)
    maker: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        return maker.from_config(config, dtype=torch.bfloat16).eval()


class TorchInt4(torch.nn.Module):
    """A layer on PyTorch's own int4 kernel. Its groups have the codes and scales that `quantize` gives."""

    def __init__(self, dense: torch.Tensor) -> None:
        super().__init__()
        groups = dense.float().unflatten(1, (-1, GROUP))
        least = torch.maximum(groups.amax(2) / 7, -groups.amin(2) / 8)
        nearest = least.bfloat16()
        scales = (nearest.view(torch.int16) + (nearest < least)).view(torch.bfloat16)
        codes = ((groups / scales[..., None]).round() + 8).clamp(0, 15).byte().flatten(1)
        self.codes = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        self.scales = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, GROUP, self.scales)
        return y.view(*x.shape[:-1], -1)


def build_on_torch_int4(name: str) -> Any:
    """A layer at a time, so that the dense model never exists."""
    model = build(name, "meta")
    shapes = {name: it.weight.shape for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)}
    for path, shape in shapes.items():
        model.set_submodule(path, TorchInt4(torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02))
    for module in model.modules():
        if any(it.is_meta for it in module.parameters(recurse=False)):
            module.to_empty(device="cuda").weight.normal_(float(module.weight.ndim == 1), 0.02)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    return model
