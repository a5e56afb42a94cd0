"""The options that people know from transformers' ``from_pretrained``, as ours takes them."""

import glob
import os
import re
from typing import Any

import torch

from skinnygemm._errors import ArgumentError, ArgumentTypeError, CheckpointError
from skinnygemm.torch import _offload
from skinnygemm.torch._contents import CPU
from skinnygemm.torch._tensor import FLOATS, torch_device

_FOR_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_FOR_THE_MODEL = ("attn_implementation", "experts_implementation", "generation_config", "use_kernels")
_FOR_PLACING = ("max_memory", "offload_folder", "offload_buffers")
# Whatever these say, code that comes with a model is never run, and no pickle is read.
_WITHOUT_EFFECT = ("trust_remote_code", "low_cpu_mem_usage", "use_safetensors", "weights_only")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def _dtype(given: Any) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in FLOATS:
        raise ArgumentTypeError(
            f"from_pretrained: dtype is {given!r}; it must be torch.float32, float16 or bfloat16, or 'auto'"
        )
    return dtype  # type: ignore[no-any-return]


class Options:
    """The model is built on ``home``, with its weights packed for ``runs_on``."""

    def __init__(self, device: Any, dtype: Any, options: dict[str, Any]) -> None:
        older_dtype, self.device_map = options.pop("torch_dtype", None), options.pop("device_map", None)
        self.dtype, self.subfolder = _dtype(older_dtype if dtype is None else dtype), options.pop("subfolder", "")
        self.hub, self.model, self.placing = (_take(options, it) for it in (_FOR_THE_HUB, _FOR_THE_MODEL, _FOR_PLACING))
        # On a GPU, transformers would download code from the Hub and run it, even for a local file.
        self.model.setdefault("use_kernels", False)
        _take(options, _WITHOUT_EFFECT)
        self.quantization_config = options.pop("quantization_config", None)
        self.gguf_file = options.pop("gguf_file", None)
        self.of_the_config = options
        if device is not None and self.device_map is not None:
            raise ArgumentError("from_pretrained: it takes device or device_map, not both")

        if isinstance(self.device_map, dict):
            self.home, self.runs_on = CPU, torch_device(_offload.main_device(self.device_map))
        elif self.device_map in _STRATEGIES:
            self.home, self.runs_on = CPU, torch_device("cuda") if torch.cuda.is_available() else CPU
        else:
            given, self.device_map = next(it for it in (device, self.device_map, CPU) if it is not None), None
            self.home = self.runs_on = torch_device(f"cuda:{given}" if isinstance(given, int) else given)

    def fetch(self, model: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """What ``load`` is to open."""
        if self.gguf_file is not None:
            return self._fetch_gguf(os.fspath(model), self.gguf_file)
        if os.fspath(model).lower().endswith(".gguf") and ":" in os.fspath(model) and not os.path.exists(model):
            return self._fetch_gguf(*os.fspath(model).split(":", 1))
        if (self.hub or self.subfolder) and not os.path.exists(model):
            wanted = [os.path.join(self.subfolder, it) for it in ("*.json", "*.safetensors")]
            # Other runtimes' copies of the same weights.
            unwanted = [os.path.join(self.subfolder, it) for it in ("consolidated*", "*/*")]
            model = self._download(os.fspath(model), wanted, unwanted)
        return os.path.join(model, self.subfolder) if self.subfolder else model

    def _download(self, model: str, wanted: list[str], unwanted: list[str]) -> str:
        from huggingface_hub import snapshot_download

        try:
            return str(snapshot_download(model, allow_patterns=wanted, ignore_patterns=unwanted, **self.hub))
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{model!r}: {error}") from error

    def _fetch_gguf(self, model: str, file: Any) -> str:
        if not isinstance(file, str | os.PathLike):
            raise ArgumentTypeError(f"from_pretrained: gguf_file is of type {type(file).__name__}; it must be a path")
        file = os.path.join(self.subfolder, file)
        if os.path.isfile(model) and os.path.basename(model) == os.path.basename(file):
            return model
        if os.path.exists(model) or os.path.isabs(file) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
            return os.path.abspath(os.path.join(model, file))
        if not self.hub:
            return f"{model}:{file}"
        shards = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", glob.escape(file))
        return os.path.join(self._download(model, [shards], []), file)

    def apply_to(self, config: Any) -> dict[str, Any]:
        """Set what belongs to the config, and return what belongs to transformers' loader."""
        for name, value in self.of_the_config.items():
            if not hasattr(config, name):
                raise ArgumentTypeError(
                    f"from_pretrained: {name!r} is neither an option nor in a {type(config).__name__}"
                )
            setattr(config, name, value)
        return dict(self.model)

    def dispatch(self, model: Any) -> None:
        """Move a model from the host to where ``device_map`` puts its parts."""
        if self.device_map is None:
            return
        from transformers.integrations import accelerate

        wanted = accelerate.check_and_set_device_map(self.device_map)
        places = accelerate._get_device_map(model, wanted, self.placing.get("max_memory"), None)
        folder, buffers = self.placing.get("offload_folder"), self.placing.get("offload_buffers", False)
        accelerate.accelerate_dispatch(model, None, places, folder, None, buffers)  # type: ignore[no-untyped-call]
