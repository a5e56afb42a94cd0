"""Recognizes the modules of transformers that hold a layer's experts, and finds out what they compute.

Nearly all have a common interface, through which transformers itself runs them on other kernels. Its flags say how the
weights are stored, and ``_apply_gate`` is the activation. Llama 4 has no such interface, and is known by its source.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from skinnygemm import _core
from skinnygemm.torch import _blocks, _hub_kernels
from skinnygemm.torch._contents import CPU

# The attributes that an activation is made of.
GATE_ATTRIBUTES = ("_apply_gate", "act_fn", "alpha", "swiglu_alpha", "limit", "swiglu_limit")
_KNOWN_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm")

_LLAMA4_EXPERTS = """
hidden_states = hidden_states.view(self.gate_up_proj.shape[0], -1, self.hidden_size)
gate_up = torch.bmm(hidden_states, self.gate_up_proj)
gate, up = gate_up.chunk(2, dim=-1)
next_states = torch.bmm(up * self.act_fn(gate), self.down_proj)
next_states = next_states.view(-1, self.hidden_size)
return next_states
"""
_LLAMA4_BLOCK = """
hidden_states = hidden_states.reshape(-1, self.hidden_dim)
router_scores, router_logits = self.router(hidden_states)
routed_in = hidden_states.repeat(router_scores.shape[1], 1)
routed_in = routed_in * router_scores.transpose(0, 1).reshape(-1, 1)
routed_out = self.experts(routed_in)
out = self.shared_expert(hidden_states)
out.add_(routed_out.reshape(router_scores.shape[1], -1, routed_out.shape[-1]).sum(dim=0))
return out, router_logits
"""

_CURVES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
# Small values tell the curves apart, and large ones show any clamp.
_MAGNITUDES = (0, 0.01, 0.3, 1, 1.7, 2.5, 4, 6.5, 9, 15, 40, 300, 6e4, 1e9)


def has_interface(module: torch.nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def is_llama4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_llama4_block(module: torch.nn.Module) -> bool:
    """Whether it gives every expert every token, times a score that is zero unless the router chose that expert."""
    return type(module).__name__ == "Llama4TextMoe" and _blocks.has_body(type(module).forward, _LLAMA4_BLOCK)


def holds_experts(module: torch.nn.Module) -> bool:
    return has_interface(module) or is_llama4(module)


def is_transposed(module: Any) -> bool:
    """Whether its stacks are ``[E, K, N]``."""
    return is_llama4(module) or bool(module.is_transposed)


def projections(module: torch.nn.Module) -> tuple[str, str]:
    """The names of its two stacks."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def unknown_forward(module: torch.nn.Module) -> str | None:
    """Why the ``forward`` of its class may compute something that we do not, if it may."""
    forward: Any = type(module).forward
    if is_llama4(module):
        is_known = _blocks.has_body(forward, _LLAMA4_EXPERTS)
    else:
        # The interface wraps it, and gives the wrapper the name and the module of the original.
        is_known = getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"
    if not is_known:
        return f"a {type(module).__name__} has a forward of its own"
    flags = [name for name, value in vars(module).items() if name.startswith("has_") and value is True]
    return next((f"it has the unknown option {name}" for name in flags if name not in _KNOWN_FLAGS), None)


def is_hooked(module: Any) -> bool:
    """Those of transformers do not count, as they only record outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(not getattr(it, "__module__", "").startswith("transformers.") for it in hooks)


def activate(module: Any, values: torch.Tensor) -> Any:
    """The module's own activation, on a matrix of results of its first projection."""
    if is_llama4(module):
        gate, up = values.chunk(2, dim=-1)
        return up * module.act_fn(gate)
    return module._apply_gate(values) if getattr(module, "has_gate", True) else module.act_fn(values)


def _number(module: torch.nn.Module, *names: str) -> float | None:
    values = (getattr(module, name, None) for name in names)
    return next((float(it) for it in values if isinstance(it, int | float) and 0 < it < 1e38), None)


def _candidates(module: torch.nn.Module, values: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Each activation of the kernels that may be the module's, with its result."""
    if not getattr(module, "has_gate", True):
        yield from ((name, curve(values)) for name, curve in _CURVES.items())
        return
    gate, up = values.chunk(2, dim=-1)
    yield from ((name, _CURVES[curve](gate) * up) for name, curve in _GATES.items())
    alpha, limit = _number(module, "alpha", "swiglu_alpha") or 1.0, _number(module, "limit", "swiglu_limit")
    for beta, interleaved in itertools.product((0, 1), (False, True)):
        g, u = (values[:, ::2], values[:, 1::2]) if interleaved else (gate, up)
        if limit is not None:
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
        yield str(_core.Swiglu(alpha, beta, limit, interleaved)), g * torch.sigmoid(alpha * g) * (u + beta)


def fused_activation(module: torch.nn.Module) -> str | None:
    """The activation of the kernels that gives what the module's own does, or None. Both are tried on a grid."""
    # A child with a state, such as a norm or a learned curve, may change, and a hook must not see the grid.
    has_state = any(list(it.parameters()) or list(it.buffers()) or is_hooked(it) for it in module.children())
    if has_state or getattr(module, "has_post_expert_norm", False):
        return None
    points = torch.tensor([sign * it for it in _MAGNITUDES for sign in (1, -1)], dtype=torch.float64, device=CPU)
    triples = torch.cartesian_prod(points, points, points)
    # The columns vary independently, so that halves and interleaved columns give different results.
    values = torch.cat([triples, 0.7 * triples[:, 2:].roll(5, 0)], 1)
    try:
        with _hub_kernels.set_aside(module):
            theirs = activate(module, values.clone()).double()
    except Exception:
        # It needs the layer's own width, type or device, as none of ours does.
        return None
    for name, ours in _candidates(module, values):
        if ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-6, atol=1e-6):
            return name
    return None
