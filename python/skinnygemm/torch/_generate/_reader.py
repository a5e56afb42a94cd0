"""Reads a ``Decoder`` from a transformers model, or says why its own code must run.

This happens at every call, so whatever has been changed since the last one is either followed or refused.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_flash_attention_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from skinnygemm import _core
from skinnygemm.torch import _blocks, _expert_operators, _fusions, _joint, _stacks
from skinnygemm.torch._experts import Experts
from skinnygemm.torch._generate import _provenance
from skinnygemm.torch._generate._architectures import architecture_of, body_of
from skinnygemm.torch._generate._decoder import Attention, Decoder, Matrix, Mixture, Mlp, Norm, Rope
from skinnygemm.torch._generate._provenance import NotServedError
from skinnygemm.torch._linear import Linear
from skinnygemm.torch._module import PackedModule
from skinnygemm.torch._tensor import FLOATS, PackedTensor

# Where FlashAttention is not installed, transformers takes a kernel from the Hub, and that kernel's name.
_FLASH_FROM_THE_HUB = getattr(modeling_flash_attention_utils, "FLASH_ATTN_KERNEL_FALLBACK", {}).values()
# These compute the same.
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{it}" for it in (2, 3, 4)), *_FLASH_FROM_THE_HUB)
# The methods that transformers' loop would call, beside `forward`.
_OF_THE_LOOP = (
    "prepare_inputs_for_generation",
    "_prefill",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)
# The functions in an architecture's file that its modules call.
_HELPERS = (
    *("apply_rotary_pos_emb", "_apply_rotary_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


class _Reader:
    def __init__(self, model: Any) -> None:
        self.model, self.architecture = model, architecture_of(model)
        self.body = body_of(model)
        self.config = self.body.config
        self.classes: set[type] = set()
        self.gains: list[Tensor] = []

    def refusal(self, module: Any, what: str) -> NotServedError:
        name = next((name for name, it in self.model.named_modules() if it is module), None)
        return NotServedError(f"{repr(name) if name else 'the model'} {what}")

    def untouched(self, module: Any) -> Any:
        if edit := _provenance.edit_of(module):
            raise self.refusal(module, edit)
        if type(module) not in self.classes:
            _provenance.check_functions(type(module), ("forward", "__call__", "_norm"))
            self.classes.add(type(module))
        return module

    def foreign(self, module: Any) -> NotServedError:
        is_adapter = hasattr(module, "base_layer") or hasattr(module, "modules_to_save")
        return self.refusal(module, "has an adapter" if is_adapter else f"is a {type(module).__name__}")

    def own(self, module: Any, *roles: str) -> Any:
        """A module that must have one of the architecture's own classes, such as its "MLP"."""
        kind = type(module)
        if (
            kind.__module__ != type(self.model).__module__
            or kind.__name__.removeprefix(self.architecture.prefix) not in roles
        ):
            raise self.foreign(module)
        return self.untouched(module)

    def child(self, parent: Any, name: str, *roles: str) -> Any:
        module = parent._modules.get(name)
        if module is None:
            raise self.refusal(parent, f"has no module {name}")
        return self.own(module, *roles) if roles else module

    def plain(self, module: Any, name: str, any_float: bool = False) -> Any:
        """A parameter or buffer, or None. The result keeps its memory, whatever then happens to the module."""
        tensor = module._parameters[name] if name in module._parameters else getattr(module, name, None)
        if tensor is None:
            return None
        if type(tensor) not in (torch.nn.Parameter, Tensor):
            raise self.refusal(module, f"has a {type(tensor).__name__} as its {name}")
        if tensor.device != self.device or (tensor.dtype not in FLOATS if any_float else tensor.dtype != self.dtype):
            raise self.refusal(
                module, f"has {tensor.dtype} on {tensor.device}, and the embedding {self.dtype} on {self.device}"
            )
        return tensor.detach()

    def norm(self, parent: Any, name: str, size: int) -> Norm:
        module = self.child(parent, name, "RMSNorm")
        # In the other architectures, a wider gain would widen every activation behind it.
        gain = self.plain(module, "weight", any_float=self.architecture.is_gemma or self.architecture.has_sinks)
        if gain.shape != (size,) or not gain.is_contiguous():
            raise self.refusal(module, f"has a weight of shape {list(gain.shape)} and strides {gain.stride()}")
        self.gains.append(gain)
        return Norm(len(self.gains) - 1, module.eps if self.architecture.is_gemma else module.variance_epsilon)

    def matrix(self, module: Any, name: str, bias: Any, transposed: bool = False) -> Matrix:
        weight = module._parameters.get(name)
        options = (module.quantize_x, module.batch_invariant) if isinstance(module, PackedModule) else (None, False)
        if type(weight) is not PackedTensor:
            values = self.plain(module, name)
            return Matrix(values.mT if transposed else values, bias, *options, None)
        if not weight._is_all(transposed) or weight.device != self.device:
            raise self.refusal(module, f"has a view on {weight.device} as its {name}")
        operand = _expert_operators.operand(weight, "", transposed)
        if isinstance(operand, Tensor):
            return Matrix(operand.detach(), bias, *options, None)
        unnoted = _core.adjoined([operand])
        assert unnoted is not None
        return Matrix(unnoted, bias, *options, weight._contents.memory)

    def linear(self, parent: Any, name: str) -> Matrix:
        module = self.child(parent, name)
        if type(module) not in (Linear, torch.nn.Linear) or vars(module).get("transposed"):
            raise self.foreign(module)
        return self.matrix(self.untouched(module), "weight", self.plain(module, "bias", any_float=True))

    def joined(self, parent: Any, names: tuple[str, ...]) -> tuple[Matrix, ...]:
        parts = tuple([self.linear(parent, name) for name in names])
        weights, biases, quantizers, invariances, memories = zip(*parts, strict=True)
        if len(set(quantizers)) > 1 or len(set(invariances)) > 1 or len({it is None for it in biases}) > 1:
            return parts
        weight = _joint.as_one(weights) if None in memories else _core.adjoined(list(weights))
        bias = None if biases[0] is None else _joint.as_one(biases)
        if weight is None or (bias is None and biases[0] is not None):
            return parts
        return (Matrix(weight, bias, quantizers[0], invariances[0], memories),)

    def without_chance(self, module: Any, attribute: str) -> None:
        if module.training and getattr(module, attribute, 0):
            raise self.refusal(module, "draws random numbers in training mode; call model.eval()")

    def window(self, layer_type: str | None) -> int | None:
        rule = self.architecture.windows
        if rule == "listed" and layer_type not in ("full_attention", "sliding_attention"):
            raise NotServedError(f"the config has the layer type {layer_type!r}")
        slides = rule == "all" or (rule == "listed" and layer_type == "sliding_attention")
        return self.config.sliding_window if slides else None

    def attention(self, layer: Any, index: int) -> Attention:
        module, it = self.child(layer, "self_attn", "Attention"), self.architecture
        layer_type = self.config.layer_types[index] if it.windows == "listed" else None
        window, size = self.window(layer_type), module.head_dim
        self.without_chance(module, "attention_dropout")
        if module.layer_idx != index or not module.is_causal or vars(module).get("sliding_window", window) != window:
            raise self.refusal(module, "differs from the config in its number, its window or its mask")
        qkv, out = self.joined(module, ("qkv_proj",) if it.is_phi else _blocks.QKV), self.linear(module, "o_proj")
        heads = out.weight.shape[1] // size
        kv_heads = heads // module.num_key_value_groups
        rows = [it.out_features for it in map(module._modules.get, _blocks.QKV) if it is not None]
        fits = sum(it.weight.shape[0] for it in qkv) == (heads + 2 * kv_heads) * size and rows[1:2] == rows[2:]
        if not fits or size % 2 or size > _core.MOST_HEAD_SIZE:
            raise self.refusal(module, f"has projections that do not suit heads of {size}")
        norms = (self.norm(module, "q_norm", size), self.norm(module, "k_norm", size)) if it.has_head_norms else None
        if norms and (norms[0].eps, self.gains[-2].dtype) != (norms[1].eps, self.gains[-1].dtype):
            raise self.refusal(module, "has norms of q and k that differ in eps or type")
        frequencies = self.rotary._buffers[f"{layer_type}_inv_freq" if it.is_gemma else "inv_freq"]
        return Attention(
            self.norm(layer, "input_layernorm", self.width),
            qkv,
            norms,
            Rope((str(layer_type),) if it.is_gemma else (), frequencies.shape[0]),
            heads,
            kv_heads,
            size,
            module.scaling,
            window,
            self.plain(module, "sinks", any_float=True) if it.has_sinks else None,
            out,
            self.norm(layer, "post_attention_layernorm", self.width) if it.is_gemma else None,
        )

    def mixture(self, block: Any, norm: Norm) -> Mixture:
        router, experts = self.child(block, str(self.architecture.router), "TopKRouter"), self.child(block, "experts")
        self.without_chance(block, "jitter_noise")
        if not isinstance(experts, Experts):
            raise self.refusal(experts, "is not patched")
        for part in self.untouched(experts).children():
            self.untouched(part)
        if experts.activation is None or len(_stacks.all_names(experts)) != 2:
            raise self.refusal(experts, "has several formats, or an activation that the kernels lack")
        gate_up, down = (
            self.matrix(experts, name, self.plain(experts, f"{name}_bias", any_float=True), experts._transposed)
            for name in experts._projections
        )
        logits = self.matrix(router, "weight", self.plain(router, "bias") if self.architecture.has_sinks else None)
        logits = logits._replace(batch_invariant=experts.batch_invariant)
        if logits.weight.shape[0] > _core.MOST_ROUTED_EXPERTS:
            raise self.refusal(router, f"has more than {_core.MOST_ROUTED_EXPERTS} experts")
        renormalizes = bool(getattr(router, "norm_topk_prob", True))
        return Mixture(norm, logits, router.top_k, renormalizes, gate_up, experts.activation, down)

    def mlp(self, layer: Any) -> Mlp | Mixture:
        module, it = self.child(layer, "mlp", "MLP", "SparseMoeBlock"), self.architecture
        norm = self.norm(layer, "pre_feedforward_layernorm" if it.is_gemma else "post_attention_layernorm", self.width)
        if it.router in module._modules:
            return self.mixture(module, norm)
        function = self.untouched(self.child(module, "activation_fn" if it.is_phi else "act_fn"))
        gate = _fusions.gate_of(function)
        if gate is None:
            raise self.foreign(function)
        for name in ("resid_attn_dropout", "resid_mlp_dropout") if it.is_phi else ():
            if type(dropout := self.child(layer, name)) not in (torch.nn.Dropout, torch.nn.Identity):
                raise self.foreign(dropout)
            self.without_chance(self.untouched(dropout), "p")
        gate_up = self.joined(module, ("gate_up_proj",) if it.is_phi else _blocks.GATE_UP)
        norm_after = self.norm(layer, "post_feedforward_layernorm", self.width) if it.is_gemma else None
        return Mlp(norm, gate_up, gate, self.linear(module, "down_proj"), norm_after)

    def check_model(self) -> None:
        model, config = self.untouched(self.model), self.config
        _provenance.check_functions(type(model), _OF_THE_LOOP)
        _provenance.check_functions(sys.modules[type(model).__module__], _HELPERS)
        for name in vars(model).keys() & _OF_THE_LOOP:
            # PEFT puts the original back in this way.
            if getattr(model, name) != getattr(type(model), name).__get__(model):
                raise NotServedError(f"the model's {name} has been replaced")
        for module in (model.model, self.body):
            self.own(module, "Model", "TextModel")
        attention = config._attn_implementation
        if attention not in _ATTENTIONS or not _provenance.is_original(ALL_ATTENTION_FUNCTIONS.get(attention)):
            raise NotServedError(f"its attention is {attention!r}, or another function under that name")
        if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
            raise NotServedError("its attention is not causal")

    def decoder(self) -> Decoder:
        self.check_model()
        embedding = self.child(self.body, "embed_tokens")
        if self.architecture.is_gemma:
            self.own(embedding, "TextScaledWordEmbedding")
        elif type(embedding) is not torch.nn.Embedding:
            raise self.foreign(embedding)
        table = self.untouched(embedding).weight
        self.device, self.dtype, self.width = table.device, table.dtype, table.shape[1]
        if self.device.type not in ("cpu", "cuda") or self.dtype not in FLOATS or self.width % 8:
            raise self.refusal(embedding, f"has rows of {self.width} {self.dtype} on {self.device}")
        if embedding.max_norm is not None:
            raise self.refusal(embedding, "has a max_norm")
        self.rotary = self.child(self.body, "rotary_emb", "RotaryEmbedding")
        layers = [self.own(it, "DecoderLayer") for it in self.body.layers]
        if not 0 < len(layers) == self.config.num_hidden_layers:
            raise NotServedError(f"it has {len(layers)} layers, and its config {self.config.num_hidden_layers}")
        # The class for text and images passes over the cap.
        is_capped = self.architecture.is_gemma and self.body is self.model.model
        return Decoder(
            self.plain(embedding, "weight"),
            self.plain(embedding, "embed_scale", any_float=True) if self.architecture.is_gemma else None,
            self.rotary,
            tuple([self.attention(it, i) for i, it in enumerate(layers)]),
            tuple([self.mlp(it) for it in layers]),
            self.norm(self.body, "norm", self.width),
            self.linear(self.model, "lm_head"),
            self.config.final_logit_softcapping if is_capped else None,
            tuple(self.gains),
            float(self.architecture.is_gemma),
        )


def read(model: Any) -> Decoder:
    try:
        return _Reader(model).decoder()
    except (AttributeError, KeyError, IndexError) as error:
        raise NotServedError(f"its modules are not as its architecture builds them: {error!r}") from error
