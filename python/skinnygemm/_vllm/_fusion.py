"""A pass of vLLM's compilation that moves the norm, the gated activation and the residual into our linear layers.

It sees the graph after autograd, in which vLLM's norms are still single operators and an activation is decomposed.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.platforms import current_platform

from skinnygemm import _core
from skinnygemm._vllm import _operator
from skinnygemm._vllm._operator import layer_linear

_aten = torch.ops.aten
_CURVES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "swiglu": functional.silu,
    "geglu": functional.gelu,
    "geglu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)
_CONVERT = torch.ops.prims.convert_element_type.default


def _arguments(node: Node) -> dict[str, Any]:
    """All of an operator's, by name."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip([it.name for it in declared], node.args, strict=False)) | node.kwargs
    return {it.name: given.get(it.name, it.default_value) for it in declared}


def _change(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((_arguments(node) | changes).values()), {}
    # The compiler lays out each argument like the one that it has recorded here.
    node.meta["eager_input_vals"] = map_arg((node.args, {}), lambda it: it.meta["val"])


def _are_alike(a: Node, b: Node) -> bool:
    first, second = a.meta["val"], b.meta["val"]
    return first.dtype == second.dtype and statically_known_true(sym_eq(first.shape, second.shape))


def _is_free_linear(node: Any) -> bool:
    """Whether it is our layer, and nothing follows the product yet."""
    if not isinstance(node, Node) or node.target is not layer_linear:
        return False
    return all(_arguments(node)[it] is None for it in ("activation", "residual", "out_dtype"))


def _formula(node: Any, inputs: dict[Node, str]) -> Any:
    """What a node computes from ``inputs``, as nested tuples, without casts between their type and f32."""
    if not isinstance(node, Node) or node in inputs:
        return inputs.get(node, node) if isinstance(node, Node) else node
    if node.target is _CONVERT and node.args[1] in (torch.float32, next(iter(inputs)).meta["val"].dtype):
        return _formula(node.args[0], inputs)
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return node
    return (node.target, *[_formula(it, inputs) for it in _arguments(node).values()])


@functools.cache
def _gated_formulas() -> dict[Any, str]:
    """Traced here, as each version of PyTorch decomposes the curves in its own way."""
    formulas = {}
    with unset_fake_temporarily():
        halves = [torch.empty(2, device="cpu", dtype=torch.float32) for _ in range(2)]
        for name, curve in _CURVES.items():
            gate, up, *_, result, _ = fwd_only(_gating(curve), halves).graph.nodes
            formulas[_formula(result, {gate: "gate", up: "up"})] = name
    return formulas


def _gating(curve: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return lambda gate, up: curve(gate) * up


def _halves(linear: Node) -> dict[Node, str] | None:
    """The gate and the up projection, if nothing else reads the layer's result."""
    found, (*others, width) = {}, linear.meta["val"].shape
    for user in linear.users:
        cut = _arguments(user) if user.target is _aten.slice.Tensor else {}
        if cut.get("dim") not in (-1, len(others)) or cut["step"] != 1 or user.meta["val"].shape[-1] * 2 != width:
            return None
        found[user] = {0: "gate", None: "gate", width // 2: "up"}.get(cut["start"], "")
    return found if sorted(found.values()) == ["gate", "up"] else None


def _fuse_activation(linear: Node) -> None:
    halves = _halves(linear)
    up = [it for it, role in (halves or {}).items() if role == "up"]
    if halves is None or len(up[0].users) != 1:
        return
    (product,) = up[0].users
    activation = _gated_formulas().get(_formula(product, halves))
    if activation is None or not _are_alike(product, up[0]):
        return
    # A value on the way that something else reads would need the unfused layer too.
    inner, pending = set(), [product]
    while pending:
        inner.add(node := pending.pop())
        pending += [] if node in halves else node.all_input_nodes
    if all(set(it.users) <= inner for it in inner - {product}):
        _change(linear, activation=activation, columns=product.meta["val"].shape[-1])
        linear.meta["val"] = product.meta["val"]
        product.replace_all_uses_with(linear)


def _add_in_layer(linear: Any, residual: Any, place: Node) -> bool:
    """Have a layer add a residual. It moves to ``place``, where that has been computed."""
    if not (_is_free_linear(linear) and isinstance(residual, Node) and linear is not residual):
        return False
    if len(linear.users) != 1 or not _are_alike(linear, residual):
        return False
    place.prepend(linear)
    _change(linear, residual=residual)
    return True


def _split_add_and_norm(node: Node) -> None:
    """vLLM's ``fused_add_rms_norm`` gives the norm of a sum, and that sum."""
    given = _arguments(node)
    if any(it.target is not operator.getitem for it in node.users):
        return
    if _add_in_layer(total := given["x"], given["x_residual"], node):
        with node.graph.inserting_before(node):
            norm = node.graph.call_function(
                torch.ops.vllm_ir.rms_norm.default, (total, given["weight"], given["epsilon"], given["variance_size"])
            )
        norm.meta["val"] = node.meta["val"][0]
        for user in list(node.users):
            user.replace_all_uses_with((norm, total)[user.args[1]])  # type: ignore[index]
            node.graph.erase_node(user)
        node.graph.erase_node(node)


def _fuse_sum(node: Node) -> None:
    first, second, alpha = _arguments(node).values()
    for linear, residual in ((first, second), (second, first)):
        if alpha == 1 and _add_in_layer(linear, residual, node):
            node.replace_all_uses_with(linear)
            node.graph.erase_node(node)
            return


def _fuse_norm(node: Node) -> None:
    """Only into a layer that is the norm's one reader. Otherwise the norm would be computed twice."""
    given, readers = _arguments(node), list(node.users)
    if len(readers) != 1 or readers[0].target is not layer_linear:
        return
    layer, gain = _arguments(readers[0]), given["weight"]
    if gain is None or gain.meta["val"].dim() != 1 or given["variance_size"] is not None:
        return
    if [name for name, value in layer.items() if value is node] == ["x"] and layer["rms_norm"] is None:
        _change(readers[0], x=given["x"], rms_norm=gain, eps=given["epsilon"])
        node.graph.erase_node(node)


def _take_in_views(linear: Node) -> None:
    """vLLM flattens the tokens around each layer of transformers' code. Ours take any leading dimensions."""
    view, x = next(iter(linear.users)), _arguments(linear)["x"]
    if len(linear.users) != 1 or view.target not in _VIEWS or not _is_free_linear(linear):
        return
    (*leading, width), k = view.meta["val"].shape, x.meta["val"].shape[-1]
    if not statically_known_true(width == linear.meta["val"].shape[-1]) or not isinstance(k, int):
        return
    _, sizes = _arguments(view).values()
    with linear.graph.inserting_before(view):
        shaped = linear.graph.call_function(_aten.reshape.default, (x, [*sizes[:-1], k]))
    shaped.meta["val"] = x.meta["val"].reshape(*leading, k)
    view.prepend(linear)
    _change(linear, x=x.args[0] if x.target in _VIEWS and _are_alike(x.args[0], shaped) else shaped)
    linear.meta["val"] = view.meta["val"]
    view.replace_all_uses_with(linear)


class FusionPass(InductorPass):
    """``earlier`` is a pass of the user's that had the same place, and runs first."""

    def __init__(self, earlier: Any = None) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        graph.eliminate_dead_code()
        norms = torch.ops.vllm_ir
        steps = [
            (layer_linear, _take_in_views),
            (layer_linear, _fuse_activation),
            (norms.fused_add_rms_norm.default, _split_add_and_norm),
            (_aten.add.Tensor, _fuse_sum),
            (norms.rms_norm.default, _fuse_norm),
        ]
        for target, step in steps:
            for node in graph.find_nodes(op="call_function", target=target):
                step(node)
            graph.eliminate_dead_code()

    def uuid(self) -> str:
        """It is part of the key of vLLM's cache, so a graph from another version of the operators is never loaded."""
        with open(__file__) as this, open(_operator.__file__) as operators:
            sources = self.hash_source(this.read(), operators.read(), _core.__version__)
        return str(sources + ("" if self.earlier is None else self.earlier.uuid()))


def add_fusion_pass(compilation: Any) -> None:
    passes, key = compilation.inductor_compile_config, current_platform.pass_key
    if not isinstance(passes.get(key), FusionPass):
        passes[key] = FusionPass(passes.get(key))
