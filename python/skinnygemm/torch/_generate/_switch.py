"""Puts our loop in the place of transformers', for the models that have a ``FastGenerate``.

transformers prepares each call as always, and then looks its loop up on the class. So that is what is wrapped. A method
on the model itself would make a cycle of references, and the model would outlive its last use.
"""

import functools
import logging
import weakref
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from skinnygemm.torch import _joint
from skinnygemm.torch._generate import _architectures, _loop, _reader, _rehearsal, _request
from skinnygemm.torch._generate._decoder import Decoder
from skinnygemm.torch._generate._provenance import NotServedError
from skinnygemm.torch._generate._sequences import Sequences
from skinnygemm.torch._generate._workspace import Workspaces
from skinnygemm.torch._report import GeneratePath

logger = logging.getLogger("skinnygemm")
_ATTRIBUTE = "_skinnygemm_generate"


class FastGenerate:
    """Pickles name this class, so it stays where it is. ``body`` is None for an architecture that is not served."""

    def __init__(self, body: Any) -> None:
        self.body, self.workspaces = None if body is None else weakref.ref(body), Workspaces()
        # Why the last call took transformers' loop, if it did.
        self.last_refusal: str | None = None

    def joints(self) -> list[list[Any]]:
        body = self.body and self.body()
        return [] if body is None else _architectures.joints(body)

    # A copy of a parameter has memory of its own. The body is restored first, as it comes first in the model.
    def __reduce__(self) -> Any:
        return FastGenerate, (self.body and self.body(),), [it for it in self.joints() if _joint.are_joined(it)]

    def __setstate__(self, joined: list[list[Any]]) -> None:
        for layers in joined:
            _joint.join_again(layers)


def _state(model: Any) -> FastGenerate | None:
    state: FastGenerate | None = vars(model).get(_ATTRIBUTE)
    return state


def is_on(model: Any) -> bool:
    return any(_state(it) is not None for it in model.modules())


def _decoder(model: Any) -> Decoder:
    _request.check_context()
    decoder = _reader.read(model)
    _rehearsal.check(model)
    return decoder


def _generators(model: torch.nn.Module) -> list[Any]:
    """The model, or else those within a wrapper such as PEFT's."""
    if isinstance(model, GenerationMixin) and isinstance(model, PreTrainedModel):
        return [model]
    return [it for child in model.children() for it in _generators(child)]


def _after_loading(model: Any, _: Any) -> None:
    """Pickles name this function, so it stays as it is."""
    state = _state(model)
    for layers in [] if state is None else state.joints():
        _joint.join_after_loading(layers)


def turn(wrapper: torch.nn.Module, on: bool) -> None:
    for model in _generators(wrapper):
        # None stays as a note that it was turned off, which a saved model keeps.
        vars(model)[_ATTRIBUTE] = None
        if not on:
            continue
        try:
            _architectures.architecture_of(model)
            state = FastGenerate(model.model)
        except NotServedError:
            state = FastGenerate(None)
        vars(model)[_ATTRIBUTE] = state
        for layers in state.joints():
            _joint.join_again(layers)
        if state.body is not None and _after_loading not in model._load_state_dict_post_hooks.values():
            model.register_load_state_dict_post_hook(_after_loading)


def path_of(wrapper: torch.nn.Module) -> GeneratePath | None:
    for model in _generators(wrapper):
        if (state := _state(model)) is None:
            return GeneratePath(False, "fast_generate is off, or the model is not patched")
        try:
            is_on_gpu = _decoder(model).embedding.is_cuda
        except NotServedError as refusal:
            return GeneratePath(False, str(refusal), state.last_refusal)
        reason = "its layers are fused, and run from a CUDA graph" if is_on_gpu else "its layers are fused"
        return GeneratePath(True, reason, state.last_refusal)
    return None


_their_loop, _their_apply = GenerationMixin._sample, PreTrainedModel._apply


@functools.wraps(_their_loop)
def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
    if (state := _state(self)) is None:
        return _their_loop(self, *args, **kwargs)
    try:
        decoder = _decoder(self)
        request, state.last_refusal = _request.read(self, decoder, *args, **kwargs), None
    except NotServedError as refusal:
        request, state.last_refusal = None, str(refusal)
        logger.info("generate takes transformers' loop: %s", refusal)
    if request is None:
        return _their_loop(self, *args, **kwargs)
    steps = request.most_columns - request.prompts.shape[1] - 1
    with Sequences(decoder, state.workspaces, request.lengths, steps, request.restart) as sequences:
        return _loop.run(request, sequences)


def _places(layers: list[Any]) -> list[Any]:
    return [(it.device, it.dtype) for layer in layers for it in layer.parameters()]


@functools.wraps(_their_apply)
def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
    """``to`` and its like move each weight to new memory of its own."""
    if (state := _state(self)) is None:
        return _their_apply(self, *args, **kwargs)  # type: ignore[no-untyped-call]
    state.workspaces.clear()
    before = [(layers, _places(layers)) for layers in state.joints()]
    result = _their_apply(self, *args, **kwargs)  # type: ignore[no-untyped-call]
    for layers, places in before:
        if _places(layers) != places and not _joint.waits_for_a_gpu(layers):
            _joint.join_again(layers)
    return result


GenerationMixin._sample, PreTrainedModel._apply = _sample, _apply  # type: ignore[method-assign]
