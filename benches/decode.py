"""Tokens per second of whole transformers models, before and after patching.

On a GPU: a model of Llama 3 8B's shape with random weights, one decode step in a CUDA graph.
On the CPU: `generate` with a real model.
"""

import copy
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import report
import torch
import transformers
from operands import GROUP

import skinnygemm as sg

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
CACHE_TOKENS = 512
BATCHES = (1, 16)
ATTENTIONS = ("sdpa", "grouped")
OURS = ("bf16", "bf16, fused", "int4", "int4, fused")
ROUNDS = 7
REPLAYS = 4
CPU_TOKENS = 64
# The logits of two models with the same weights differ by less than this after 32 layers in bf16. Unrelated ones: 1.4.
MOST_ERROR = 0.25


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


class Free(torch.nn.Module):
    """A layer that launches nothing, which leaves the time of the rest of the model."""

    def __init__(self, dense: torch.Tensor) -> None:
        super().__init__()
        self.result = torch.randn(max(BATCHES), 1, len(dense), dtype=dense.dtype, device=dense.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.result[: len(x)]


def twin(model: Any) -> Any:
    """New modules around the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def patched(model: Any, format: str | None, fuse: bool = False) -> Any:
    result = twin(model)
    sg.torch.patch(result, format, fuse=fuse)
    return result


def swapped(model: Any, make: Callable[[torch.Tensor], torch.nn.Module]) -> Any:
    result = twin(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            result.set_submodule(name, make(module.weight))
    return result


def grouped_attention(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> tuple[Any, None]:
    """For one new token. The heads that share a key are its queries, where transformers copies the cache for each."""
    queries = q.reshape(*k.shape[:2], -1, k.shape[-1])
    return torch.nn.functional.scaled_dot_product_attention(queries, k, v, mask, scale=scaling).flatten(1)[
        :, None
    ], None


def gpu_models() -> dict[str, Any]:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("llama", **LLAMA_3_8B)
        maker: Any = transformers.AutoModelForCausalLM
        model = maker.from_config(config, dtype=torch.bfloat16).eval()
    ours = {name: patched(model, None if "bf16" in name else "int4", "fused" in name) for name in OURS}
    return {"PyTorch bf16": model, "PyTorch int4": swapped(model, TorchInt4), "none": swapped(model, Free), **ours}


def decode_step(model: Any, batch: int) -> Callable[[], torch.Tensor]:
    """Each call takes the next place of a static cache, and attends to all of it under a mask."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
    tokens = torch.arange(batch, device=model.device)[:, None]
    places, position = torch.arange(CACHE_TOKENS, device=model.device), torch.zeros_like(tokens)

    def step() -> torch.Tensor:
        mask = (places <= position)[:, None, None]
        logits: torch.Tensor = model(tokens, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        position.add_(1)
        return logits

    return step


class Graph:
    def __init__(self, model: Any, batch: int, attention: str) -> None:
        model.config._attn_implementation = attention
        self.step, self.graph = decode_step(model, batch), torch.cuda.CUDAGraph()
        start = time.perf_counter()
        self.step()
        torch.cuda.synchronize()
        self.first_seconds = time.perf_counter() - start
        with torch.cuda.graph(self.graph):
            self.logits = self.step()

    def seconds(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        for _ in range(REPLAYS):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / REPLAYS


def capture(models: dict[str, Any]) -> dict[tuple[str, int, str], Graph]:
    """The first step of each of ours compiles its kernels, as neither our cache nor NVRTC's has them."""
    transformers.AttentionInterface.register("grouped", grouped_attention)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(SKINNYGEMM_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        keys = itertools.product(ATTENTIONS, BATCHES, models)
        return {(attention, batch, name): Graph(models[name], batch, attention) for attention, batch, name in keys}


def time_graphs(graphs: dict[tuple[str, int, str], Graph]) -> list[dict[str, Any]]:
    rounds = [{key: graph.seconds() for key, graph in graphs.items()} for _ in range(ROUNDS)]
    figures = []
    for attention, name, batch in itertools.product(ATTENTIONS, OURS, BATCHES):
        keys = [(attention, batch, it) for it in (name, f"PyTorch {name[:4]}", "none")]
        ours, theirs, free = (batch / statistics.median(times[key] for times in rounds) for key in keys)
        logits, reference = (graphs[key].logits.float() for key in keys[:2])
        error, first = float((logits - reference).norm() / reference.norm()), graphs[keys[0]].first_seconds
        if not error <= MOST_ERROR:
            raise SystemExit(f"the logits of {keys[0]} are wrong by {error:.2f}")
        rates = {"ours": ours, "theirs": theirs, "speed": ours / theirs, "bound": free / theirs}
        figures.append({"attention": attention, "name": name, "batch": batch, **rates, "first": first})
    header = ["Attention", "Weights", "Batch", "Tokens/s", "PyTorch", "Speed", "With free layers", "First step"]
    row = "{attention}|{name}|{batch}|{ours:.0f}|{theirs:.0f}|{speed:.2f}×|{bound:.2f}×|{first:.1f} s"
    report.print_table(header, (row.format(**it).split("|") for it in figures))
    return figures


def mebibytes(model: Any) -> float:
    return float(model.get_memory_footprint()) / 2**20


def on_cpu(name: str) -> dict[str, Any]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    models = {"PyTorch bf16": model, "bf16": patched(model, None), "int4": patched(model, "int4")}

    def rate(model: Any) -> float:
        time.sleep(report.PAUSE_SECONDS)
        start = time.perf_counter()
        model.generate(
            torch.arange(100, 108)[None], min_new_tokens=CPU_TOKENS, max_new_tokens=CPU_TOKENS, do_sample=False
        )
        return CPU_TOKENS / (time.perf_counter() - start)

    rounds = [{name: rate(it) for name, it in models.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(it[name] for it in rounds) for name in models}
    rows = [
        [name, f"{mebibytes(models[name]):.0f}", f"{it:.1f}", f"{it / rates['PyTorch bf16']:.2f}×"]
        for name, it in rates.items()
    ]
    report.print_table(["Weights", "MiB", "Tokens/s", "Speed"], rows)
    return rates


@torch.no_grad()
def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model for the CPU")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{report.device_name(args.device)}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    report.write_json(args.json, on_cpu(args.model) if args.device == "cpu" else time_graphs(capture(gpu_models())))


if __name__ == "__main__":
    main()
