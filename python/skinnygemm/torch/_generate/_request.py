"""One call of ``generate``, as transformers hands it to its loop. What is not on a list here is not served."""

import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils import _python_dispatch
from transformers.generation import logits_process
from transformers.generation.stopping_criteria import MaxLengthCriteria

from skinnygemm.torch._generate._architectures import architecture_of, body_of
from skinnygemm.torch._generate._decoder import Decoder
from skinnygemm.torch._generate._provenance import NotServedError
from skinnygemm.torch._joint import has_global_hooks

_SETTINGS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "disable_compile", "transformers_version"),
    # These act only through a beam search, another mode of generation, or a logits processor that is not listed.
    *("early_stopping", "length_penalty", "penalty_alpha", "guidance_scale"),
}
# The logits processors that those settings make. Warpers do not look at the text.
WARPERS = (
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.MinPLogitsWarper,
)
_PROCESSORS = (
    *WARPERS,
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.NoRepeatNGramLogitsProcessor,
    logits_process.NoBadWordsLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
    logits_process.SuppressTokensAtBeginLogitsProcessor,
)
# Positions have 32 bits. A limit may be a float, or stand for infinity.
_MOST_COLUMNS = 2**31 - 1
# Newer versions of transformers have the first.
_CACHE_NAMES = ("cache", "past_key_values")


class Request(NamedTuple):
    prompts: Tensor
    # Without the padding.
    lengths: list[int]
    # The columns of the result, unless every sequence ends sooner.
    most_columns: int
    # Once the text is longer than this, it is a prompt again, with other angles.
    restart: int | None
    processors: list[Any]
    criteria: list[Any]
    settings: Any
    streamer: Any
    # An empty cache of transformers, and what its outputs call that.
    cache: Any
    cache_name: str
    # Whether the caller may get to see it.
    fills_cache: bool


def check_context() -> None:
    """Whatever watches PyTorch's modules or operators would miss our calls."""
    if has_global_hooks():
        raise NotServedError("there is a hook on all modules")
    if torch.compiler.is_compiling() or _python_dispatch._is_in_torch_dispatch_mode:
        raise NotServedError("PyTorch's operators are being traced")


def _check_settings(settings: Any, processors: Any) -> None:
    defaults = settings._get_default_generation_params() | {"cache_implementation": "dynamic"}
    for name, value in vars(settings).items():
        is_unset = value is None or value is False or (name in defaults and value == defaults[name])
        if not (is_unset or name in _SETTINGS or name.startswith("_")):
            raise NotServedError(f"the call has the setting {name}")
    for processor in processors:
        if type(processor) not in _PROCESSORS:
            raise NotServedError(f"the call has the logits processor {type(processor).__name__}")


def _lengths(prompts: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[int]:
    if prompts.ndim != 2 or prompts.numel() == 0 or (mask is not None and mask.shape != prompts.shape):
        raise NotServedError("the call has no tokens, or a mask of another shape")
    batch, width = prompts.shape
    mask = torch.ones(batch, width, device="cpu") if mask is None else mask.cpu()
    lengths = mask.count_nonzero(1)
    usual = torch.arange(-width, 0, device="cpu") + lengths[:, None]
    if not (lengths.all() and (mask == (usual >= 0)).all()):
        raise NotServedError("the call's mask is not padding on the left")
    fits = positions is None or positions.shape in (prompts.shape, (1, width))
    if not fits or (positions is not None and not ((positions.cpu() == usual) | (usual < 0)).all()):
        raise NotServedError("the call has position_ids of its own")
    return lengths.tolist()


def _check_inputs(model: Any, prompts: Tensor, inputs: dict[str, Any]) -> None:
    if not inputs.get("use_cache"):
        raise NotServedError("the call has the setting use_cache")
    for name, value in inputs.items():
        # transformers has already made the criterion for stop strings from the tokenizer.
        is_usual = name in ("attention_mask", "position_ids", "cache_position", "use_cache", "tokenizer", *_CACHE_NAMES)
        is_text = name == "token_type_ids" and value is not None and not value.any()
        is_empty = value is None or value is False or (isinstance(value, dict) and not value)
        if not (is_usual or is_text or is_empty or (name == "logits_to_keep" and isinstance(value, int))):
            raise NotServedError(f"the call has the input {name}")
    if body_of(model) is not model.model and (prompts == model.config.image_token_id).any():
        raise NotServedError("the prompt has an image's token")


def _check_cache(cache: Any, decoder: Decoder) -> None:
    if (
        type(cache) is not transformers.DynamicCache
        or getattr(cache, "_is_user_defined", False)
        or cache.get_seq_length()
    ):
        raise NotServedError("the call has a cache of its own")
    windows = [getattr(it, "sliding_window", None) for it in cache.layers]
    if windows != [it.window for it in decoder.attentions]:
        raise NotServedError("transformers gives its cache other windows than its layers")


def _restart(model: Any, longest: int, width: int, most_columns: int) -> int | None:
    """Some rotary embeddings change once the text is past a limit. Phi-3 then starts again from its first token."""
    rotary, config = body_of(model).rotary_emb, body_of(model).config
    kinds = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else [rotary.rope_type]
    if any("dynamic" in it for it in kinds) and most_columns > rotary.original_max_seq_len:
        raise NotServedError(f"its rotary embedding changes after {rotary.original_max_seq_len} tokens")
    if "longrope" not in kinds:
        return None
    limit = config.rope_parameters["original_max_position_embeddings"]
    if not longest <= limit < most_columns:
        return None
    if architecture_of(model).is_phi and longest == width and limit == config.original_max_position_embeddings:
        return int(limit)
    raise NotServedError(f"its rotary embedding changes after {limit} tokens, which the call may reach")


def _marks_users_caches(model: Any) -> bool:
    return "_is_user_defined" in type(model)._prepare_cache_for_generation.__code__.co_names


def read(
    model: Any,
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Request:
    """From ``input_ids`` on, the parameters are those of transformers' loop."""
    device, dtype = decoder.embedding.device, decoder.embedding.dtype
    if synced_gpus:
        raise NotServedError("the call has the setting synced_gpus")
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise NotServedError(f"autocast is on, and asks for another type than {dtype}")
    _check_settings(generation_config, logits_processor)
    _check_inputs(model, input_ids, inputs)
    cache_name = next((it for it in _CACHE_NAMES if it in inputs), "")
    _check_cache(inputs.get(cache_name), decoder)
    lengths = _lengths(input_ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    limits = [it.max_length for it in stopping_criteria if type(it) is MaxLengthCriteria]
    if not limits:
        raise NotServedError("the call has no greatest length")
    most_columns = max(math.ceil(min(*limits, _MOST_COLUMNS)), input_ids.shape[1] + 1)
    return Request(
        input_ids,
        lengths,
        most_columns,
        _restart(model, max(lengths), input_ids.shape[1], most_columns),
        list(logits_processor),
        list(stopping_criteria),
        generation_config,
        streamer,
        inputs[cache_name],
        cache_name,
        bool(generation_config.return_dict_in_generate) or not _marks_users_caches(model),
    )
