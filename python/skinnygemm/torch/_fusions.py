"""Gives Llama-style blocks fewer calls. Each keeps its class, its children and its hooks, and gets another ``forward``.

That checks at every call that nothing which it would pass over has been replaced or hooked. Otherwise the block's
own runs.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch

from skinnygemm.torch import _blocks, _joint
from skinnygemm.torch._contents import CannotJoinError
from skinnygemm.torch._joint import Joint, has_hooks, is_untouched
from skinnygemm.torch._linear import Linear, Projections

# By the name of the class, in PyTorch or transformers.
_GATES = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
    "PytorchGELUTanh": "geglu_tanh",
}
JOINTS = {"qkv_proj": _blocks.QKV, "gate_up_proj": _blocks.GATE_UP}


def _class_is_unchanged(module: Any) -> bool:
    """A decoder layer from a pickle of version 1 has no note of it."""
    forward = type(module).forward
    return module.__dict__.get("_fused_forward", forward) is forward


def _call(joint: Joint, x: Any, activation: str | None, operands: _joint.Operands) -> Any:
    """Without hooks there is no need for the way through ``nn.Module``."""
    return (joint if has_hooks(joint) else joint.forward)(x, activation=activation, operands=operands)


def _attention(module: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """Its projections then only take their columns."""
    operands = module.qkv_proj.operands()
    if operands is not None and _class_is_unchanged(module):
        hidden_states = Projections(_call(module.qkv_proj, hidden_states, None, operands), operands[0], operands[1])
    return type(module).forward(module, hidden_states, *args, **kwargs)


def gate_of(function: Any) -> str | None:
    kind = type(function)
    if kind is torch.nn.GELU:
        return "geglu" if function.approximate == "none" else "geglu_tanh"
    return _GATES.get(kind.__name__) if kind.__module__.startswith(("torch.", "transformers.")) else None


def _gated(module: Any, x: Any) -> Any:
    """The input of an MLP's down projection from one call, or None if the MLP has been edited."""
    function = module._modules.get("act_fn")
    operands, activation = module.gate_up_proj.operands(), gate_of(function)
    if operands is None or activation is None or not is_untouched(function) or not _class_is_unchanged(module):
        return None
    gate, up = operands[1]
    return _call(module.gate_up_proj, x, activation, operands) if gate.shape == up.shape else None


def _mlp(module: Any, *args: Any, **kwargs: Any) -> Any:
    inner = _gated(module, args[0]) if len(args) == 1 and not kwargs else None
    return type(module).forward(module, *args, **kwargs) if inner is None else module.down_proj(inner)


def _takes_residual(mlp: Any) -> bool:
    """A hook must see the output of the MLP alone."""
    forward = getattr(mlp, "forward", None)
    if not isinstance(forward, partial) or forward.func is not _mlp or has_hooks(mlp):
        return False
    down = mlp._modules.get("down_proj")
    return type(down) is Linear and is_untouched(down)


def _layer(module: Any, names: list[str], hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function, so it keeps its place and its parameters."""
    if not _class_is_unchanged(module):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    kwargs.update({names[i]: value for i, value in enumerate(args)})
    attended, _ = module.self_attn(hidden_states=module.input_layernorm(hidden_states), **kwargs)
    hidden_states = hidden_states + attended
    normed, mlp = module.post_attention_layernorm(hidden_states), module.mlp
    # A wider residual must stay as wide.
    is_plain = hidden_states.dtype == normed.dtype and not torch._C._is_any_autocast_enabled()
    inner = _gated(mlp, normed) if is_plain and _takes_residual(mlp) else None
    if inner is None:
        return hidden_states + mlp(normed)
    # It has no hooks.
    return mlp._modules["down_proj"].forward(inner, residual=hidden_states)


def _apply(module: Any, joint: str, *args: Any, **kwargs: Any) -> Any:
    """``to`` and its like move each weight to new memory of its own."""
    were_joined = getattr(module, joint).are_joined()
    result = type(module)._apply(module, *args, **kwargs)
    if were_joined:
        _joint.join_again(getattr(module, joint).layers())
    return result


def _after_loading(joint: str, module: Any, _: Any) -> None:
    _joint.join_after_loading(getattr(module, joint).layers())


def install(module: Any, joint: str) -> None:
    """Make a block use a joint. Its layers need not lie together."""
    vars(module)[joint] = Joint(module, JOINTS[joint])
    module.forward = partial(_attention if joint == "qkv_proj" else _mlp, module)
    module._fused_forward, module._apply = type(module).forward, partial(_apply, module, joint)
    module.register_load_state_dict_post_hook(partial(_after_loading, joint))


def _obstacle(module: Any, joint: str, users: Counter[int]) -> str | None:
    layers, is_mlp = [getattr(module, name) for name in JOINTS[joint]], joint == "gate_up_proj"
    if joint not in vars(module):
        if "forward" in vars(module):
            return "its forward has been replaced"
        if hasattr(module, joint) or not (_blocks.is_gated_mlp if is_mlp else _blocks.only_projects)(
            type(module).forward
        ):
            return f"the forward of a {type(module).__name__} is not Llama's"
    # The block is fused again once its adapters are taken out.
    layers = [getattr(it, "base_layer", it) for it in layers]
    if reason := _joint.obstacle(layers):
        return reason
    if any(users[id(it.weight)] > 1 for it in layers):
        return "a projection shares its weight"
    if is_mlp and gate_of(module.act_fn) is None:
        return f"no gated activation has a {type(module.act_fn).__name__}"
    return None if all(map(is_untouched, [*layers, module.act_fn] if is_mlp else layers)) else "a part of it has hooks"


def _fuse(module: Any, joint: str, users: Counter[int]) -> str:
    if reason := _obstacle(module, joint, users):
        raise CannotJoinError(reason)
    layers = [getattr(module, name) for name in JOINTS[joint]]
    _joint.join([getattr(it, "base_layer", it) for it in layers])
    if joint not in vars(module):
        install(module, joint)
    if any(type(it) is not Linear for it in layers):
        raise CannotJoinError("a projection has an adapter")
    return "q, k and v" if joint == "qkv_proj" else str(gate_of(module.act_fn))


def fuse(model: torch.nn.Module, only_again: bool = False) -> tuple[dict[str, str], dict[str, str]]:
    """Returns what was fused in each block, and why each other block with such projections was not.

    With ``only_again``, it sees just to the blocks that are fused already, whose layers may be new.
    """
    fused, unfused = {}, {}
    users = Counter(id(it) for _, it in model.named_parameters(remove_duplicate=False))
    blocks: dict[str, Any] = dict(model.named_modules())
    for name, module in blocks.items():
        for joint, names in JOINTS.items():
            if all(it in module._modules for it in names) and (joint in vars(module) or not only_again):
                try:
                    fused[name] = _fuse(module, joint, users)
                except CannotJoinError as error:
                    unfused[name] = str(error)
    for name, module in () if only_again else blocks.items():
        has_fused_mlp = "gate_up_proj" in getattr(module._modules.get("mlp"), "__dict__", ())
        if (
            has_fused_mlp
            and "forward" not in vars(module)
            and _blocks.is_decoder_layer(forward := type(module).forward)
        ):
            module.forward, module._fused_forward = partial(_layer, module, _blocks.parameters(forward)[1:]), forward
        is_ours = getattr(module.forward, "func", None) is _layer
        if is_ours and f"{name}.mlp".removeprefix(".") in fused and _takes_residual(module.mlp):
            fused[name] = "the residual of the MLP"
    return fused, unfused
