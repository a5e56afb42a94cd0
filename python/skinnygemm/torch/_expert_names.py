"""Which layers of a checkpoint make up each stack of experts."""

import re
from collections import defaultdict
from collections.abc import Iterable

# The names that checkpoints give to the parts of one expert.
_PARTS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_STACKED = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)\.(\d+)")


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
