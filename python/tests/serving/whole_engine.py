"""Runs tiny models in vLLM's whole engine, on the device that vLLM is installed for, against transformers.

    python python/tests/serving/whole_engine.py [--jobs N] [--engine JSON] [CASE ...]

A case is a model of ``MODELS`` and a mode of ``MODES``, such as ``gptq:graphs``. The engine's log-probabilities may be
twice as far from those of transformers in f32 as those of transformers in bf16 are.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import torch
import writers
from mixtures import GPTQ, MIXTURES, Mixture, twin, write_adapter, write_mixture
from torch.overrides import TorchFunctionMode

MODELS = MIXTURES | {
    "llama": Mixture("llama", partial(writers.gptq, size=64), GPTQ),
    "mistral": Mixture("mistral", options={"format": "int4"}),
    # With these sizes, vLLM has a kernel of its own for a dense first projection.
    "deepseek-wide": replace(MIXTURES["fp8-deepseek"], sizes={"hidden_size": 7168, "q_lora_rank": 1536}),
}
MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {},
    "lora": {"enable_lora": True, "max_lora_rank": 8},
    "sleep": {"enable_sleep_mode": True},
    "offload": {"cpu_offload_gb": 1},
    "prefetch": {"offload_group_size": 1, "offload_num_in_group": 1},
    "dummy": {"load_format": "dummy"},
}
USUAL = [f"{it}:{mode}" for it in ("llama", "gptq", "deepseek-wide", "mxfp4-gpt-oss") for mode in ("eager", "graphs")]
USUAL += ["mistral:graphs", "awq-shared:graphs", "gptq:lora", "gptq:sleep", "gptq:offload", "gptq:prefetch"]
USUAL += ["dense:graphs", "at-load:dummy"]
PROMPTS = [[(7919 * i + 31 * j * j + 5) % 512 for j in range(n)] for i, n in enumerate([9, 5, 17, 3, 140])]


def generate(engine, **more):
    """For each prompt, its tokens and the five best log-probabilities of each step."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False, logprobs=5)
    runs = []
    for prompts in (PROMPTS[:1], PROMPTS[1:]):
        results = engine.generate([{"prompt_token_ids": it} for it in prompts], sampling, use_tqdm=False, **more)
        for prompt, (it,) in zip(prompts, [result.outputs for result in results], strict=True):
            runs.append((prompt, list(it.token_ids), [{k: p.logprob for k, p in row.items()} for row in it.logprobs]))
    return runs


class NearTies(TorchFunctionMode):
    """Finds the tokens for which a router all but ties. Rounding then decides which expert they get."""

    def __init__(self, count):
        super().__init__()
        self.found = torch.zeros(count, dtype=torch.bool)

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if function in (torch.topk, torch.Tensor.topk) and arguments[0].shape[:-1] == self.found.shape:
            scores, k = arguments[0], result.values.shape[-1]
            last, following = scores.sort(descending=True).values[:, k - 1 : k + 1].T
            self.found |= last - following < 0.03 * scores.nan_to_num(neginf=0).std()
        return result


def errors(runs, folder):
    """The mean errors of the engine and of transformers in bf16, over the tokens whose experts are certain."""
    exact, rounded, found = twin(folder), twin(folder).bfloat16(), []
    for prompt, tokens, steps in runs:
        ids = torch.tensor([prompt + tokens[:-1]])
        with torch.no_grad():
            other = rounded(ids).logits[0].float().log_softmax(-1)
            with NearTies(ids.numel()) as ties:
                truth = exact(ids).logits[0].log_softmax(-1)
        for row, best in enumerate(steps, len(prompt) - 1):
            for token, value in () if ties.found[row] else best.items():
                found.append((value - truth[row, token], other[row, token] - truth[row, token]))
    assert len(found) >= sum(len(best) for *_, steps in runs for best in steps) / 3
    return torch.tensor(found).abs().mean(0).tolist()


def check(case, folder, arguments):
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    name, mode = case.split(":")
    model = replace(MODELS[name], sizes=MODELS[name].sizes | {"num_hidden_layers": 3})
    write_mixture(folder, model, dtype=torch.bfloat16)
    usual = {"dtype": "bfloat16", "max_model_len": 192, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    usual |= {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02, "enable_prefix_caching": False}
    usual |= {"skip_tokenizer_init": True, "additional_config": {"skinnygemm": model.options}}
    engine = LLM(str(folder), quantization="skinnygemm", **usual | MODES[mode] | arguments)
    if mode == "dummy":
        generate(engine)
        engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        engine.collective_rpc("reload_weights")
    checks = [(generate(engine), folder)]
    if mode == "lora":
        adapter = write_adapter(folder / "adapter", folder, 1)
        checks.append((generate(engine, lora_request=LoRARequest("adapter", 1, str(adapter))), adapter))
    for level in (1, 2) if mode == "sleep" else ():
        engine.sleep(level)
        engine.wake_up()
        if level == 2:
            engine.collective_rpc("reload_weights")
        assert generate(engine) == checks[0][0], f"the results changed in a sleep of level {level}"
    for ours, theirs in (errors(*it) for it in checks):
        print(f"RESULT {case}: a mean error of {ours:.4f}, and {theirs:.4f} in transformers", flush=True)
        assert ours <= 2 * theirs


def run(case, arguments):
    """In a process of its own. Returns whether it passed."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"VLLM_CACHE_ROOT": f"{folder}/cache"}
        command = [sys.executable, __file__, "--folder", folder, "--engine", json.dumps(arguments), case]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    has_passed = done.returncode == 0 and "skinnygemm runs" in done.stdout
    lines = [it for it in done.stdout.splitlines() if it.startswith("RESULT") or not has_passed]
    print("\n".join([*lines, f"{'PASSED' if has_passed else 'FAILED'} {case}"]), flush=True)
    return has_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=USUAL)
    parser.add_argument("--jobs", type=int, default=1, help="engines that run side by side")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        check(*options.cases, options.folder, options.engine)
    else:
        with ThreadPoolExecutor(options.jobs) as pool:
            sys.exit(not all(list(pool.map(partial(run, arguments=options.engine), options.cases))))
