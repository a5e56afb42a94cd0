"""Tokens per second of whole calls of transformers' `generate`, beside what a user would otherwise get.

On a GPU the models have random weights, and a published model's shape. On the CPU it is a real model.
"""

import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import report
import torch
import transformers
import whole_models
from whole_models import NEW_TOKENS, Call

import skinnygemm as sg

LLAMA, QWEN = whole_models.CONFIGS
LONG = Call(prompt=8000)
# Our runs: the model, its format, and the calls. The first of them all meets empty caches.
OURS = [
    (LLAMA, "int4", [Call(), Call(samples=True), Call(batch=16), LONG]),
    (QWEN, "int4", [Call()]),
    (LLAMA, None, [Call()]),
]
CPU_ROUNDS = 7
CPU_TOKENS = 64
# After 32 layers in bf16, two ways to the same logits differ by less than this. Unrelated ones differ by 1.4.
MOST_ERROR = 0.25


class Peer(NamedTuple):
    """With a static cache, which makes transformers compile the step and run it from a CUDA graph."""

    name: str
    model: str
    call: Call


PEERS = [
    *(Peer("bf16, compiled", LLAMA, it) for it in (Call(), Call(batch=16), LONG)),
    *(Peer("PyTorch's int4, compiled", LLAMA, it) for it in (Call(), LONG)),
    *(Peer(f"bf16, compiled, {it}", QWEN, Call()) for it in ("batched_mm", "grouped_mm")),
]


def row(name: str, model: str, call: Call, seconds: float, **more: float) -> dict[str, Any]:
    return {"name": name, "model": model, "call": str(call), "rate": call.batch * NEW_TOKENS / seconds, **more}


def busy_seconds(model: Any, call: Call) -> float:
    """How long the GPU has any work during a call. Kernels overlap, so it is less than the sum of their times."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call.seconds(model)
    events = profile.profiler.kineto_results.events()
    spans = sorted((it.start_ns(), it.end_ns()) for it in events if it.device_type().name == "CUDA")
    busy = reached = 0
    for start, end in spans:
        busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
    return busy / 1e9


def check(model: Any, call: Call) -> None:
    """Against one pass of transformers' own forward over the same text."""
    result = call.run(model, output_logits=True, return_dict_in_generate=True)
    theirs = model(result.sequences[:1, :-1], logits_to_keep=NEW_TOKENS).logits[0].float()
    error = float((torch.stack(result.logits)[:, 0] - theirs).norm() / theirs.norm())
    if not error <= MOST_ERROR or sg.torch.generate_path(model).last_refusal:  # type: ignore[union-attr]
        raise SystemExit(f"{call}: the logits are wrong by {error:.2f}; {sg.torch.generate_path(model)}")


def time_ours(name: str, format: str | None, calls: list[Call]) -> Iterator[dict[str, Any]]:
    report.progress(f"{name}, {format}")
    model = whole_models.build(name)
    sg.torch.patch(model, format)
    for call in calls:
        first, seconds = call.seconds(model), call.median_seconds(model)
        # The second call at a new length has its kernels, but no graph.
        longer = call._replace(prompt=call.prompt + 1000 - 2000 * (call == LONG))
        longer.seconds(model)
        model.to(model.device)
        new_length = longer.seconds(model) - longer.median_seconds(model)
        check(model, call)
        more = {"first": first, "new_length": new_length, "over_busy": seconds / busy_seconds(model, call)}
        yield row(f"ours, {format or 'bf16'}", name, call, seconds, **more)


@torch.no_grad()
def time_peer(peer: Peer, all_warm: Any, turn: Any) -> list[dict[str, Any]]:
    """In a process of its own. Peers compile side by side, and are timed one at a time."""
    try:
        model = (whole_models.build_on_torch_int4 if "int4" in peer.name else whole_models.build)(peer.model)
        if "grouped_mm" in peer.name:
            # transformers would switch to batched_mm for the steps.
            model.set_experts_implementation = lambda *_: None
        first = peer.call.seconds(model, cache_implementation="static")
        peer.call.seconds(model, cache_implementation="static")
    finally:
        all_warm.wait()
    with turn:
        report.progress(f"{peer.model}, {peer.name}, {peer.call}")
        seconds = peer.call.median_seconds(model, cache_implementation="static")
        rows = [row(peer.name, peer.model, peer.call, seconds, first=first)]
        if peer.call == Call() and peer.name in ("bf16, compiled", "bf16, compiled, batched_mm"):
            rows.append(row("bf16", peer.model, peer.call, min(peer.call.seconds(model) for _ in range(2))))
    return rows


def time_peers(peers: list[Peer]) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(peers), context) as processes:
        shared = manager.Barrier(len(peers)), manager.Lock()
        for peer, job in [(it, processes.submit(time_peer, it, *shared)) for it in peers]:
            if job.exception() is None:
                yield from job.result()
            else:
                print(f"{peer.name} does not run {peer.model}: {str(job.exception())[:300]}")


def on_gpu(jobs: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(SKINNYGEMM_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        rows = [it for run in OURS for it in time_ours(*run)]
    del os.environ["CUDA_CACHE_DISABLE"]
    torch.cuda.empty_cache()
    for start in range(0, len(PEERS), jobs) if jobs else ():
        rows += time_peers(PEERS[start : start + jobs])
    columns = {"rate": "{:.0f}", "first": "{:.1f} s", "new_length": "{:.3f} s", "over_busy": "{:.2f}×"}
    report.print_table(
        ["Model", "Call", "Weights", "Tokens/s", "First call", "A new length", "Over its GPU time"],
        (
            [
                it["model"],
                it["call"],
                it["name"],
                *(text.format(it[key]) if key in it else "" for key, text in columns.items()),
            ]
            for it in sorted(rows, key=lambda it: (it["model"], it["call"], it["rate"]))
        ),
    )
    return rows


def on_cpu(name: str) -> dict[str, Any]:
    dense: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    options: dict[str, Any] = {
        "bf16": {},
        "int4": {"format": "int4"},
        "int4, quantize_x": {"format": "int4", "quantize_x": "int8-g128"},
        "int4, transformers' loop": {"format": "int4", "fast_generate": False},
    }
    models = {"PyTorch bf16": dense} | {name: copy.deepcopy(dense) for name in options}
    for name, it in options.items():
        sg.torch.patch(models[name], **it)

    def rate(model: Any) -> float:
        time.sleep(report.PAUSE_SECONDS)
        start = time.perf_counter()
        model.generate(
            torch.arange(100, 108)[None], min_new_tokens=CPU_TOKENS, max_new_tokens=CPU_TOKENS, do_sample=False
        )
        return CPU_TOKENS / (time.perf_counter() - start)

    rounds = [{name: rate(it) for name, it in models.items()} for _ in range(CPU_ROUNDS)]
    rates = {name: statistics.median(it[name] for it in rounds) for name in models}
    rows = [
        [name, f"{models[name].get_memory_footprint() / 2**20:.0f}", f"{it:.1f}", f"{it / rates['PyTorch bf16']:.2f}×"]
        for name, it in rates.items()
    ]
    report.print_table(["Weights", "MiB", "Tokens/s", "Speed"], rows)
    return rates


@torch.no_grad()
def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model for the CPU")
    parser.add_argument(
        "--jobs", type=int, default=3, help="peers on the GPU at once, of up to 20 GB each; 0 runs none"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{report.device_name(args.device)}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    report.write_json(args.json, on_cpu(args.model) if args.device == "cpu" else on_gpu(args.jobs))


if __name__ == "__main__":
    main()
