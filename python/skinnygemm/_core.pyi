import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, final

import numpy as np
import numpy.typing as npt

# A NumPy array or a torch tensor. Naming torch here would make type checkers require it.
_Array = TypeVar("_Array")

__version__: str

@final
class Format:
    def __new__(cls, text: str | Format) -> Format: ...
    @property
    def element(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def scaling(self) -> str | None: ...
    @property
    def group_size(self) -> int | None: ...
    @property
    def asymmetric(self) -> bool: ...
    @property
    def scale_dtype(self) -> str | None: ...
    @property
    def offset_dtype(self) -> str | None: ...
    @property
    def zero_dtype(self) -> str | None: ...
    @property
    def super_group_size(self) -> int | None: ...
    @property
    def global_scale(self) -> bool: ...
    @property
    def act_order(self) -> bool: ...

@final
class Weight:
    @staticmethod
    def from_codes(
        codes: Any,
        format: str | Format,
        scales: Any,
        *,
        zeros: Any = None,
        offsets: Any = None,
        group_index: Any = None,
        global_scale: Any = None,
        super_scales: Any = None,
        super_offsets: Any = None,
    ) -> Weight: ...
    @staticmethod
    def concat(weights: Iterable[Any]) -> Weight: ...
    @staticmethod
    def stack(weights: Iterable[Any]) -> Weight: ...
    @staticmethod
    def from_bytes(data: Any, device: Any = None) -> Weight: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> Format: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def to(self, device: Any) -> Weight: ...
    def nbytes_on(self, device: Any) -> int: ...
    def pack_into(self, memory: Any) -> Weight: ...
    def dequantize(self) -> npt.NDArray[np.float32]: ...
    def narrow(self, dim: int, start: int, length: int) -> Weight: ...
    def to_bytes(self) -> bytes: ...
    def __getitem__(self, index: int, /) -> Weight: ...

@final
class Swiglu:
    def __new__(
        cls, alpha: float = 1.0, beta: float = 0.0, limit: float | None = None, interleaved: bool = False
    ) -> Swiglu: ...
    @property
    def alpha(self) -> float: ...
    @property
    def beta(self) -> float: ...
    @property
    def limit(self) -> float | None: ...
    @property
    def interleaved(self) -> bool: ...

@final
class Staged:
    def __new__(cls, device: Any) -> Staged: ...

@final
class Packing:
    def __new__(cls, text: str) -> Packing: ...
    @staticmethod
    def of(weight: Weight) -> Packing: ...
    @staticmethod
    def stacked(parts: list[Packing]) -> list[Packing] | None: ...
    @property
    def format(self) -> Format: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def buffer_bytes(self) -> int: ...
    def over(self, memory: Any) -> Weight: ...
    def alone(self) -> Packing: ...
    def planes(self) -> list[tuple[int, int]]: ...
    def columns(self) -> tuple[int, int]: ...
    def suits(self, device: Any) -> bool: ...
    def overwritten_by(self, other: Packing) -> Packing | None: ...
    def for_input(self, dtype: Any) -> Packing: ...
    def serves_plans_for(self, earlier: Packing, dtype: Any) -> bool: ...

@final
class Checkpoint:
    def __new__(cls, model: str | os.PathLike[str]) -> Checkpoint: ...
    @staticmethod
    def from_tensors(tensors: list[tuple[str, Any]], files: list[tuple[str, str]]) -> Checkpoint: ...
    def warnings(self, all: bool) -> list[str]: ...
    def layers(self) -> list[tuple[str, tuple[int, int], bool]]: ...
    def weight(self, name: str, device: Any, part: list[int] | None) -> tuple[Weight, str | None]: ...
    def bias(self, name: str) -> npt.NDArray[Any] | None: ...
    def visit_plain_tensors(self, visit: Callable[[str, npt.NDArray[Any]], None]) -> None: ...
    def is_safetensors(self) -> bool: ...
    def file(self, name: str) -> Path | None: ...

@final
class Plan:
    @property
    def target(self) -> str: ...
    @property
    def kernel(self) -> str: ...
    @property
    def config(self) -> dict[str, int]: ...
    @property
    def source(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def emulated(self) -> bool: ...
    @property
    def copies(self) -> list[str]: ...
    @property
    def rejected(self) -> dict[str, str]: ...
    @property
    def candidates(self) -> list[str]: ...
    @property
    def tuning(self) -> list[str]: ...
    @property
    def down(self) -> Plan | None: ...

def experts(
    x: _Array,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    activation: str | Swiglu = "swiglu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    expert_map: Any = None,
    weights_on_input: bool = False,
    residual: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    quantize_x: str | Format | None = None,
    batch_invariant: bool = False,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def grouped_linear(
    x: _Array,
    stack: Any,
    ids: Any,
    bias: Any = None,
    *,
    activation: str | Swiglu | None = None,
    expert_map: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    quantize_x: str | Format | None = None,
    batch_invariant: bool = False,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def linear(
    x: _Array,
    weight: Any,
    bias: Any = None,
    *,
    out_dtype: Any = None,
    x_scale: Any = None,
    weight_scale: Any = None,
    out_scale: Any = None,
    x_group_size: int | None = None,
    activation: str | Swiglu | None = None,
    residual: Any = None,
    batch_invariant: bool = False,
    quantize_x: str | Format | None = None,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def joined_linear(
    x: _Array, weights: list[Any], biases: list[Any], activation: str | None, batch_invariant: bool
) -> _Array | None: ...
def cast(
    x: _Array,
    dtype: Any,
    *,
    saturate: bool = True,
    x_dtype: Any = None,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def quantize_linear(
    x: _Array,
    scale: Any,
    zero_point: Any = None,
    *,
    dtype: Any,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def dequantize_linear(
    x: _Array,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    out_dtype: Any = None,
    x_dtype: Any = None,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def fake_quantize(
    x: _Array,
    scale: Any,
    zero_point: Any = None,
    *,
    dtype: Any,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    out_dtype: Any = None,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...
def dynamic_quantize(
    x: _Array,
    format: str | Format,
    *,
    out: tuple[_Array, _Array] | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> tuple[_Array, _Array]: ...
def reduce_sum(
    x: _Array,
    axes: int | Iterable[int] | None = None,
    *,
    keepdims: bool = False,
    out_dtype: Any = None,
    out: _Array | None = None,
    strict: bool = False,
    kernel: str | None = None,
) -> _Array: ...

reduce_mean = reduce_sum
reduce_max = reduce_sum
reduce_min = reduce_sum
reduce_absmax = reduce_sum

def explain(
    operation: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any], target: str | None
) -> Plan: ...
def quantize(array: Any, format: str | Format) -> Weight: ...
def quantize_for(array: Any, format: Format, place: Staged) -> Weight: ...
def from_gguf(blocks: Any, kind: str) -> Weight: ...
def from_matmul_nbits(
    b: Any,
    scales: Any,
    zero_points: Any = None,
    g_idx: Any = None,
    *,
    n: int,
    k: int,
    block_size: int,
    bits: int | None = None,
) -> Weight: ...
def copy_into(weight: Weight, memory: Any) -> None: ...
def ask_for_huge_pages(memory: Any) -> None: ...
def save_weight(weight: Weight) -> npt.NDArray[np.uint8]: ...
def restore_weight(data: bytes, device: str) -> Weight: ...
def load_tuning(*paths: str | os.PathLike[str]) -> int: ...
def devices() -> list[str]: ...
def command(arguments: list[str]) -> int: ...
def duplicate(weight: Weight) -> Weight: ...
def is_gated(activation: str | Swiglu) -> bool: ...
def read_only(weight: Weight, nbytes: int, overlapped: bool) -> None: ...
