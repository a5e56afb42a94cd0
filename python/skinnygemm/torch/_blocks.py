"""Recognizes Llama-style blocks by what their ``forward`` does, so that a look-alike is never fused."""

import ast
import functools
import inspect
import textwrap
from typing import Any

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")

_MLP = "self.down_proj(self.act_fn(self.gate_proj({x})) * self.up_proj({x}))"
_LAYER = """
residual = hidden_states
hidden_states = self.input_layernorm(hidden_states)
hidden_states, _ = self.self_attn({arguments})
hidden_states = residual + hidden_states
residual = hidden_states
hidden_states = self.post_attention_layernorm(hidden_states)
hidden_states = self.mlp(hidden_states)
hidden_states = residual + hidden_states
return hidden_states
"""


@functools.cache
def _source(forward: Any) -> tuple[list[str], list[ast.stmt]]:
    """The parameters after ``self``, and the statements after the docstring. Both are empty without the source."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return [], []
    if not isinstance(function, ast.FunctionDef):
        return [], []
    return [it.arg for it in function.args.args[1:]], function.body[ast.get_docstring(function) is not None :]


def parameters(forward: Any) -> list[str]:
    return _source(forward)[0]


def _is(body: list[ast.stmt], text: str) -> bool:
    return [ast.dump(it) for it in body] == [ast.dump(it) for it in ast.parse(text).body]


def has_body(forward: Any, text: str) -> bool:
    return _is(_source(forward)[1], text)


def is_gated_mlp(forward: Any) -> bool:
    names, body = _source(forward)
    value = _MLP.format(x=names[0]) if len(names) == 1 else "None"
    return len(names) == 1 and (_is(body, f"return {value}") or _is(body, f"down_proj = {value}\nreturn down_proj"))


def only_projects(forward: Any) -> bool:
    """Whether an attention uses its input for nothing but its leading dimensions and its projections, and those for
    nothing else."""
    names, body = _source(forward)
    nodes = [node for statement in body for node in ast.walk(statement)]
    projections = [f"self.{name}(hidden_states)" for name in QKV]
    calls = [ast.unparse(it) for it in nodes if isinstance(it, ast.Call | ast.Subscript)]
    harmless = sum(call in (*projections, "hidden_states.shape[:-1]") for call in calls)
    return (
        names[:1] == ["hidden_states"]
        and all(it in calls for it in projections)
        and harmless == sum(isinstance(it, ast.Name) and it.id == "hidden_states" for it in nodes)
        and sum(isinstance(it, ast.Attribute) and it.attr in QKV for it in nodes) == len(QKV)
    )


def is_decoder_layer(forward: Any) -> bool:
    """Whether it is Llama's, and hands each of its arguments on to its attention."""
    names, body = _source(forward)
    calls = [node for it in body for node in ast.walk(it) if isinstance(node, ast.Call)]
    given = [it.arg for call in calls if ast.unparse(call.func) == "self.self_attn" for it in call.keywords if it.arg]
    arguments = ", ".join([*(f"{name}={name}" for name in given), "**kwargs"])
    return names[:1] == ["hidden_states"] and set(given) == set(names) and _is(body, _LAYER.format(arguments=arguments))
