"""The module for a layer's experts.

A module of transformers is not replaced, as its activation and its norms are its own methods. It gets a class that
derives from both ours and its own, and so keeps its attributes, its hooks and the names of its parameters.
"""

import functools
from typing import Any

import torch

from skinnygemm._errors import ArgumentTypeError
from skinnygemm.torch import _expert_kinds, _expert_operators, _expert_state, _offload, _stacks
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._expert_kinds import is_hooked
from skinnygemm.torch._hub_kernels import keeps_its_forward
from skinnygemm.torch._module import PackedModule
from skinnygemm.torch._tensor import PackedTensor, format_of


@functools.cache
def _derived(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {"__module__": __name__, "_bases": (ours, theirs)})


def restore_module(ours: type, theirs: type) -> Any:
    """Pickles name this function, so it stays as it is."""
    return object.__new__(_derived(ours, theirs))


class _MixedIn(torch.nn.Module):
    """A class that is mixed into one of transformers. The result has no name that a pickle could look up."""

    _bases: tuple[type, type]

    @classmethod
    def _mix_into(cls, module: torch.nn.Module) -> None:
        bases: tuple[type, type] = cls, type(module)
        module.__class__ = _derived(*bases)
        _offload.rebind(module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore_module, self._bases, self.__getstate__()  # type: ignore[no-untyped-call]


class Experts(PackedModule, _MixedIn):
    """The experts of one layer of a transformers model, on skinnygemm's kernels. ``patch`` and the loaders make these.

    It is also still an instance of its old class, and its stacks keep their names and shapes.
    """

    __module__ = "skinnygemm.torch"
    # The activation as the kernels name it. None if they lack it, and the module's own runs between two calls.
    activation: str | None
    _projections: tuple[str, str]
    _transposed: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError(
            "Experts: it cannot be made directly; patch a model that has experts, or use sg.experts"
        )

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
        *,
        router_indices: torch.Tensor | None = None,
        routing_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Take ``[tokens, H]`` to the same shape and type. The routing, in either spelling, is ``[tokens, top_k]``."""
        ids = router_indices if top_k_index is None else top_k_index
        weights = routing_weights if top_k_weights is None else top_k_weights
        if ids is None or weights is None:
            raise ArgumentTypeError("Experts: a call needs the ids of each token's experts, and their weights")
        return self._run(hidden_states, ids, weights, False)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, on_input: bool) -> torch.Tensor:
        first, second = self._projections
        curve = self._modules.get("act_fn")
        is_mixed = _stacks.members(self, first) or _stacks.members(self, second)
        is_edited = curve is not None and (is_hooked(curve) or not keeps_its_forward(curve))
        if self.activation is None or is_mixed or is_edited:
            return self._run_in_steps(x, ids, weights, on_input)
        return _expert_operators.experts(
            x,
            getattr(self, first),
            getattr(self, second),
            self._transposed,
            ids,
            weights,
            self._bias(first),
            self._bias(second),
            self.activation,
            on_input,
            self.batch_invariant,
            self.quantize_x,
        )

    def _bias(self, name: str) -> Any:
        return getattr(self, f"{name}_bias", None)

    def _run_in_steps(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, on_input: bool) -> torch.Tensor:
        """Each projection is a call for each of its formats. What lies between and behind them is PyTorch's."""
        first, second = self._projections
        # An id that names no expert, as one of another rank does, must index nothing and contribute nothing.
        safe_ids = ids.clamp(0, _stacks.shape(self, first)[0] - 1)
        rows = (x[..., None, :] * weights[..., None]).to(x.dtype) if on_input else x
        inner = self._project(first, rows, ids, safe_ids).to(x.dtype)
        inner = _expert_kinds.activate(self, inner.flatten(0, -2)).to(x.dtype).unflatten(0, ids.shape)
        terms = self._project(second, inner, ids, safe_ids)
        if getattr(self, "has_post_expert_norm", False):
            norm: Any = self._apply_post_expert_norm
            terms = norm(terms.to(x.dtype).flatten(0, -2), safe_ids.flatten()).unflatten(0, ids.shape).float()
        terms = terms if on_input else terms * weights[..., None]
        return torch.where((ids == safe_ids)[..., None], terms, 0).sum(-2).to(x.dtype)

    def _project(self, name: str, x: torch.Tensor, ids: torch.Tensor, safe_ids: torch.Tensor) -> torch.Tensor:
        """In f32. A stack gives zeros for the experts that it lacks, so the sum over the stacks is exact."""
        maps, bias = self._buffers.get(f"{name}_maps"), self._bias(name)
        total: Any = None
        for i, its_name in enumerate(_stacks.names(self, name)):
            expert_map = None if maps is None else maps[i]
            part = _expert_operators.grouped_linear(
                x,
                getattr(self, its_name),
                self._transposed,
                ids,
                expert_map,
                self.batch_invariant,
                torch.float32,
                self.quantize_x,
            )
            total = part if total is None else total + part
        result: torch.Tensor = total if bias is None else total + bias[safe_ids]
        return result

    def _prepare(self) -> None:
        """Bring what a call needs in line with the stacks, after those have changed."""
        hook = _offload.offloader(self)
        for name in self._projections:
            stack, members = self._parameters.get(name), _stacks.members(self, name)
            if stack is None:
                continue
            # The kernels are fastest along K.
            if self._transposed and not isinstance(stack, PackedTensor) and stack.stride(1) != 1:
                stack.data = stack.data.mT.contiguous().mT
            if not members:
                self._buffers.pop(f"{name}_maps", None)
                continue
            # For each stack, the place in it of each expert, or -1.
            maps = torch.full((len(members), sum(map(len, members))), -1, dtype=torch.int32, device=CPU)
            for row, experts in zip(maps, members, strict=True):
                row[list(experts)] = torch.arange(len(experts), dtype=torch.int32, device=CPU)
            device, old = stack.device if hook is None else hook.execution_device, self._buffers.get(f"{name}_maps")
            # A captured graph reads the old one.
            if old is None or old.is_meta or not torch.equal(old.to(CPU), maps):
                self.register_buffer(f"{name}_maps", maps.to(device), persistent=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._projections:
            _expert_state.save(self, name, destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        for name in self._projections:
            _expert_state.prepare_to_load(self, name, state_dict, prefix, *more)
        super()._load_from_state_dict(state_dict, prefix, *more)
        self._prepare()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _expert_kinds.GATE_ATTRIBUTES:
            self.activation = _expert_kinds.fused_activation(self)
        elif name == "_hf_hook":
            for projection in self._projections:
                _expert_state.adopt(self, projection)

    def _formats(self) -> str:
        stacks = [getattr(self, it) for it in _stacks.all_names(self)]
        return " and ".join(dict.fromkeys(str(format_of(it)) for it in stacks))

    def extra_repr(self) -> str:
        return f"experts={_stacks.shape(self, 'down_proj')[0]}, format={self._formats()}, activation={self.activation}"


class Llama4Experts(Experts):
    """The router's weights multiply the input of these."""

    def forward(  # type: ignore[override]
        self, hidden_states: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Without a routing it is called as transformers calls it: with an equal run of rows for each expert."""
        if ids is not None and weights is not None:
            return self._run(hidden_states, ids, weights, True)
        count = _stacks.shape(self, "down_proj")[0]
        runs = hidden_states.reshape(count, -1, hidden_states.shape[-1])
        ids = torch.arange(count, device=runs.device)[:, None].expand(runs.shape[:2]).reshape(-1, 1)
        return self._run(runs.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32), False)


class Llama4Block(_MixedIn):
    """Gives each token only to the experts that the router chose, where transformers gives it to all of them."""

    experts: Any
    router: Any
    shared_expert: Any

    def forward(self, hidden_states: torch.Tensor) -> Any:
        # A hook on the experts expects transformers' call, and one on the router may choose more experts than top_k.
        is_as_built = isinstance(self.experts, Llama4Experts) and type(self.router).__name__ == "Llama4Router"
        if not is_as_built or is_hooked(self.experts) or is_hooked(self.router):
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k, dim=1)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def take_over(module: Any, parent: torch.nn.Module | None) -> None:
    """Make a module that ``_choice`` has chosen an ``Experts``, with the stacks that it has now."""
    if not isinstance(module, Experts):
        (Llama4Experts if _expert_kinds.is_llama4(module) else Experts)._mix_into(module)
    module._projections, module._transposed = _expert_kinds.projections(module), _expert_kinds.is_transposed(module)
    module.activation = _expert_kinds.fused_activation(module)
    setattr(module, _stacks.MEMBERS, getattr(module, _stacks.MEMBERS, {}))
    module._prepare()
    if parent is not None and _expert_kinds.is_llama4_block(parent) and _offload.has_own_forward(parent):
        Llama4Block._mix_into(parent)
