"""The safetensors files that transformers is loading, for what our quantizer must read from them itself."""

import re
from collections.abc import Iterable
from itertools import count, takewhile

import torch
from safetensors import safe_open

from skinnygemm import _core
from skinnygemm._errors import CheckpointError, Error
from skinnygemm.torch import _pages
from skinnygemm.torch._tensor import SAVED_KEY, saved_weight


class Folder:
    def __init__(self, files: Iterable[str]) -> None:
        self.places: dict[str, tuple[str, range]] = {}
        for file in (it for it in map(str, files) if it.endswith(".safetensors")):
            # It checks the header, with errors that people know from every other model.
            with safe_open(file, "pt"):
                self.places |= {key: (file, span) for key, span in _pages.byte_ranges(file).items()}
        self.pages = _pages.Pages()

    def saved_layers(self) -> list[str]:
        return [key.removesuffix(f".{SAVED_KEY}") for key in self.places if key.endswith(f".{SAVED_KEY}")]

    def layers_of(self, key: str) -> list[str]:
        """The saved layers that a placeholder stands for: one, or each expert of a stack."""
        names = [key.removesuffix(".weight")] if key.endswith(".weight") else (f"{key}.{i}" for i in count())
        return list(takewhile(lambda name: f"{name}.{SAVED_KEY}" in self.places, names))

    def saved_bytes(self, key: str) -> int:
        return sum(len(self.places[f"{name}.{SAVED_KEY}"][1]) for name in self.layers_of(key))

    def tensor(self, key: str) -> torch.Tensor:
        with safe_open(self.places[key][0], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(key)
        return tensor

    def weight(self, layer: str, runs_on: torch.device) -> _core.Weight:
        """It is on the host, packed for ``runs_on``."""
        key = f"{layer}.{SAVED_KEY}"
        try:
            return saved_weight(self.tensor(key), runs_on)
        except Error as error:
            raise CheckpointError(f"{self.places[key][0]!r}: {key!r}: {error}") from None

    def bias(self, layer: str) -> torch.Tensor | None:
        return self.tensor(f"{layer}.bias").clone() if f"{layer}.bias" in self.places else None

    def release(self, key: str) -> None:
        """Say that the loader will not need a tensor again."""
        if key in self.places:
            self.pages.release(*self.places[key])

    def release_experts(self, module: str) -> None:
        """The same for single experts that the loader has joined. Their module may have another name in the files."""
        numbers = re.findall(r"\.\d+\.", module)
        for key in self.places:
            block, found, _ = key.partition(".experts.")
            if found and re.findall(r"\.\d+\.", block + found) == numbers:
                self.release(key)
        _pages.trim_heap()
