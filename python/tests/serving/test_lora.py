"""vLLM's LoRA layers around ours, against transformers with the adapter added to its weights."""

import pytest
import torch
from loading import call, inputs, load, mixed
from mixtures import HIDDEN, MIXTURES, twin, write_adapter
from test_experts import assert_close, block_output
from tiny import BLOCK
from vllm.config import set_current_vllm_config
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.worker.workspace import init_workspace_manager

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_num_batched_tokens": 256}
# The adapter of each token. 0 is none.
ADAPTERS = (2, 0, 1, 1, 2)


def with_adapters(model, folders):
    config = model.engine_config
    init_workspace_manager(torch.device("cpu"))
    with set_current_vllm_config(config):
        manager = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        model = manager.create_lora_manager(model, config)
        requests = {LoRARequest(f"adapter {i}", i, str(it)) for i, it in enumerate(folders, 1)}
        manager.set_active_adapters(requests, LoRAMapping(ADAPTERS, ADAPTERS, is_prefill=True))
    return model


@pytest.mark.parametrize("name", ["dense", "at-load", "gptq", "gptq-mixed"])
def test_each_token_gets_its_adapter(mixtures, tmp_path, vllms_silu, name):
    folders = [write_adapter(tmp_path / str(seed), mixtures / name, seed) for seed in (1, 2)]
    model = with_adapters(load(mixtures / name, MIXTURES[name].options, **LORA), folders)
    twins, x = [twin(it) for it in (mixtures / name, *folders)], inputs(HIDDEN)
    assert_close(mixed(model), torch.stack([block_output(twins[it])[row] for row, it in enumerate(ADAPTERS)]))
    layer = f"{BLOCK}.self_attn.o_proj"
    expected = torch.stack([twins[it].get_submodule(layer)(x)[row] for row, it in enumerate(ADAPTERS)])
    assert_close(call(model.get_submodule(layer), x), expected)
