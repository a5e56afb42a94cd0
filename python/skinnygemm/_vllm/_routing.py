"""Chooses the method of each layer of a model, and says what went where."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from skinnygemm._errors import ArgumentError
from skinnygemm._vllm import NAME, logger
from skinnygemm._vllm._dialects import Dialect
from skinnygemm._vllm._methods import SkinnygemmDenseMethod, SkinnygemmTableMethod
from skinnygemm._vllm._options import read_options
from skinnygemm._vllm._packing import SkinnygemmPackedMethod
from skinnygemm.torch._choice import matches

_IN_PLACE = ("dummy", "ipc_cache", "runai_streamer_sharded", "sharded_state")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "nothing"


class Router:
    """``own_method`` gives the method that vLLM has for a layer."""

    def __init__(self, dialect: Dialect | None, own_method: Callable[..., Any]) -> None:
        config = get_current_vllm_config()
        self.dialect, self.own_method, self.options = dialect, own_method, read_options(config.additional_config)
        format, offload = self.options.format, config.offload_config
        if dialect is not None and format is not None:
            raise ArgumentError(f"{NAME}: the format is {format}, but the checkpoint is {dialect.name} already")
        if (dialect or format) and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size):
            raise ArgumentError(f"{NAME}: packed weights cannot be offloaded; leave out the options that offload")
        if (dialect or format) and (loader := config.load_config.load_format) in _IN_PLACE:
            raise ArgumentError(f"{NAME}: --load-format {loader} fills tensors in place, and packed weights have none")
        # A stage of a pipeline has only some of the layers.
        self.unmatched = set(self.options.skip if config.parallel_config.pipeline_parallel_size == 1 else ())
        self.has_experts = self.has_announced = False
        self.ours: list[tuple[str, Any]] = []
        self.theirs: Counter[str] = Counter()

    def _linear(self, layer: Any, prefix: str) -> Any:
        skips = {pattern for pattern in self.options.skip if matches(prefix, pattern)}
        self.unmatched -= skips
        # vLLM zeroes the padding of a merged layer in its tensor.
        stays = any([skips, isinstance(layer, ParallelLMHead), getattr(layer, "padding_size", 0)])
        if source := self.dialect or (None if stays else self.options.format):
            return SkinnygemmPackedMethod(self.announce, source)
        return self._table(layer) if isinstance(layer, ParallelLMHead) else SkinnygemmDenseMethod(self.announce)

    def _table(self, layer: Any) -> Any:
        # On a CPU, vLLM would put a hook here that packs a copy for its own kernels.
        if not hasattr(layer, "process_weights_after_loading"):
            layer.process_weights_after_loading = self.announce
        return SkinnygemmTableMethod(self.announce)

    def method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase | ParallelLMHead) and not isinstance(layer, GateLinear):
            method = self._linear(layer, prefix)
            self.ours.append(("output head" if isinstance(layer, ParallelLMHead) else "linear", method))
            return method
        is_routed = isinstance(layer, RoutedExperts | GateLinear)
        has_cache_scales = self.dialect is not None and bool(self.dialect.settings.get("kv_cache_scheme"))
        method = self.own_method(layer, prefix, is_needed=is_routed or has_cache_scales)
        self.has_experts |= isinstance(layer, RoutedExperts)
        if method is None and isinstance(layer, VocabParallelEmbedding):
            return self._table(layer)
        if method is None and isinstance(layer, GateLinear):
            method = UnquantizedLinearMethod()
        if method is not None or is_routed:
            self.theirs[f"{type(layer).__name__} ({'unquantized' if method is None else type(method).__name__})"] += 1
        return method

    def announce(self) -> None:
        """The first call comes when every tensor has arrived."""
        if self.has_announced:
            return
        for pattern in sorted(self.unmatched):
            raise ArgumentError(f"{NAME}: skip has {pattern!r}, which matches none of vLLM's names of linear layers")
        packed = self.dialect.name if self.dialect else f"quantized to {self.options.format}"
        ours = Counter(f"{kind} ({packed if method.is_packed else 'dense'})" for kind, method in self.ours)
        invariant = ", batch-invariant" if any(method.batch_invariant for _, method in self.ours) else ""
        logger.info("%s runs %s%s; vLLM keeps %s", NAME, _listed(ours), invariant, _listed(self.theirs))
        self.has_announced = True
        self.ours.clear()
