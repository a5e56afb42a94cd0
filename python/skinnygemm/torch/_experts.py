"""Runs transformers' stacks of experts on one ``Linear`` for each."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from skinnygemm.torch._linear import Linear

# The names that checkpoints give to the parts of one expert.
_PARTS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_STACKED = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)\.(\d+)")


def is_stack(module: torch.nn.Module) -> bool:
    """Whether it has transformers' common interface for experts, with their weights in three dimensions."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def missing_part(layers: Iterable[str]) -> str | None:
    """The name of a layer that one expert lacks, and others of its block have."""
    experts: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for it in filter(None, map(_SEPARATE.fullmatch, layers)):
        experts[it[1]][int(it[2])].update({it[3]} & _PARTS.keys())
    for block, found in experts.items():
        parts = set().union(*found.values())
        for expert in range(len(found)):
            if lacking := parts - found.get(expert, set()):
                return f"{block}.{expert}.{min(lacking)}"
    return None


def stacks(layers: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each parameter that stacks experts: for each expert, the layers whose rows make its matrix."""
    found: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    separate = [it for it in map(_SEPARATE.fullmatch, layers) if it and it[3] in _PARTS]
    gated = {it[1] for it in separate if _PARTS[it[3]] == "gate"}
    for it in separate:
        part = _PARTS[it[3]]
        stack = "down_proj" if part == "down" else "gate_up_proj" if it[1] in gated else "up_proj"
        found[f"{it[1]}.{stack}"][int(it[2])][part] = it[0]
    for it in filter(None, map(_STACKED.fullmatch, layers)):
        found[it[1]][int(it[2])][""] = it[0]
    return {
        stack: [[name for _, name in sorted(experts[i].items())] for i in sorted(experts)]
        for stack, experts in found.items()
    }


def _project(experts: Any, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    stack = getattr(experts, name)
    if isinstance(stack, torch.Tensor):
        y = x @ (stack[expert] if experts.is_transposed else stack[expert].T)
    else:
        y = stack[expert](x)
    result: torch.Tensor = y + getattr(experts, name + "_bias")[expert] if experts.has_bias else y
    return result


def _forward(experts: Any, hidden_states: torch.Tensor, *routing: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
    chosen, shares = sorted([*routing, *named.values()], key=torch.is_floating_point)
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        if getattr(experts, "has_gate", True):
            inner = experts._apply_gate(_project(experts, "gate_up_proj", expert, hidden_states[tokens]))
        else:
            inner = experts.act_fn(_project(experts, "up_proj", expert, hidden_states[tokens]))
        result = _project(experts, "down_proj", expert, inner)
        if getattr(experts, "has_post_expert_norm", False):
            result = experts._apply_post_expert_norm(result, chosen[tokens, ranks])
        total.index_add_(0, tokens, result.float() * shares[tokens, ranks, None])
    return total.to(hidden_states.dtype)


def install(experts: torch.nn.Module, name: str, layers: list[Linear]) -> None:
    """Put ``layers`` in place of the parameter ``name``."""
    delattr(experts, name)
    setattr(experts, name, torch.nn.ModuleList(layers))
    # Or transformers would fill it with random values, as it does a parameter that was not loaded.
    getattr(experts, name)._is_hf_initialized = True
    experts.forward = functools.partial(_forward, experts)
