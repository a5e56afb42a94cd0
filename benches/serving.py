"""Times the steps of vLLM's engine on skinnygemm and on Humming, for GPTQ models with random weights.

Each engine is a process. They load one by one, compile side by side, and are timed one by one.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from random_gptq import MODELS, write_model

CONTENDERS: dict[str, dict[str, Any]] = {
    "skinnygemm": {"quantization": "skinnygemm"},
    "Humming": {"kernel_config": {"linear_backend": "humming", "moe_backend": "humming"}},
}
BATCHES, PREFILL, REPEATS = (1, 16), 2048, 5
# A step's time is the difference between runs of these many tokens, which leaves out the prompt.
SHORT, LONG = 16, 144


def meet(barrier: Any) -> None:
    """Wait for the other engines, unless one has failed."""
    with contextlib.suppress(threading.BrokenBarrierError):
        barrier.wait()


def start_engine(arguments: dict[str, Any], turn: Any, barrier: Any) -> tuple[Any, float]:
    """The engine, and the seconds that its weights took to load."""
    from vllm import LLM
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load, seconds = BaseModelLoader.load_model, []

    def timed(*given: Any, **named: Any) -> Any:
        meet(barrier)
        with turn:
            start = time.perf_counter()
            model = load(*given, **named)
            seconds.append(time.perf_counter() - start)
        meet(barrier)
        return model

    BaseModelLoader.load_model = timed
    usual: dict[str, Any] = {"skip_tokenizer_init": True, "max_model_len": PREFILL + 8, "max_num_seqs": max(BATCHES)}
    usual |= {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.05, "enable_prefix_caching": False}
    return LLM(**usual | arguments), seconds[0]


def measure(arguments: dict[str, Any], turn: Any, barrier: Any, results: Any) -> None:
    # The timer of the loader must be in the worker's process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import SamplingParams

    def seconds(batch: int, prompt: int, count: int) -> float:
        prompts = [{"prompt_token_ids": [7919 * i + 31 * j % 5000 for j in range(prompt)]} for i in range(batch)]
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    def step(batch: int) -> float:
        return (seconds(batch, 32, LONG) - seconds(batch, 32, SHORT)) / (LONG - SHORT)

    cases: dict[str, Any] = {f"step at batch {batch}, ms": lambda batch=batch: step(batch) for batch in BATCHES}
    cases[f"prefill of {PREFILL}, ms"] = lambda: seconds(1, PREFILL, 1)
    try:
        engine, loading = start_engine(arguments, turn, barrier)
        for case in cases.values():
            case()
    except BaseException:
        barrier.abort()
        raise
    meet(barrier)
    with turn:
        times = {name: statistics.median(case() for _ in range(REPEATS)) * 1e3 for name, case in cases.items()}
    results.update(times | {"loading, s": loading})
    print(arguments["model"], arguments.get("quantization", "Humming"), dict(results), file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
        with ProcessPoolExecutor(mp_context=context) as pool:
            for job in [pool.submit(write_model, Path(folder, it), it, options.layers) for it in options.models]:
                job.result()
        results = {(model, name): manager.dict() for model in options.models for name in CONTENDERS}
        turn, barrier, engines = manager.Lock(), manager.Barrier(len(results)), []
        for (model, name), result in results.items():
            arguments = options.engine | {"model": str(Path(folder, model))}
            for key, value in CONTENDERS[name].items():
                arguments[key] = arguments.get(key, {}) | value if isinstance(value, dict) else value
            engines.append(context.Process(target=measure, args=(arguments, turn, barrier, result)))
            engines[-1].start()
        for engine in engines:
            engine.join()
        print(f"| Model | | {' | '.join(CONTENDERS)} | Speed |\n|---|---|---|---|---|")
        for model in options.models:
            ours, theirs = (dict(results[model, name]) for name in CONTENDERS)
            for case in ours | theirs:
                a, b = (it.get(case, float("nan")) for it in (ours, theirs))
                print(f"| {model} | {case} | {a:.3g} | {b:.3g} | {b / a:.2f}× |")
    raise SystemExit(any(engine.exitcode for engine in engines))


if __name__ == "__main__":
    main()
