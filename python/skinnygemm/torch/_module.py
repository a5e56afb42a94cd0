"""What every module with packed parameters needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _python_dispatch

from skinnygemm.torch._tensor import PackedTensor, around


def needs_operator(weight: torch.Tensor) -> bool:
    """Whether a call must go through PyTorch's dispatcher, which takes several times as long as a direct one."""
    is_watched = is_compiling() or _python_dispatch._is_in_torch_dispatch_mode or weight.is_meta
    # The operator would drop a tangent, which a direct call refuses.
    return is_watched and forward_ad._current_level < 0


class PackedModule(torch.nn.Module):
    """A module whose packed parameters stay the same objects through ``to`` and its like."""

    batch_invariant = False
    # The format that the input is quantized to, as by ``linear``.
    quantize_x: str | None = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        packed: dict[str, Any] = {name: it for name, it in self._parameters.items() if isinstance(it, PackedTensor)}
        # PyTorch would swap each tensor for the new one, which it refuses once the compiler has seen it.
        with torch.no_grad():
            results = {name: fn(it) for name, it in packed.items()}
        self._parameters.update(dict.fromkeys(packed))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(packed)
        for name, new in results.items():
            old = packed[name]
            if new.is_meta != old.is_meta:
                new = new if isinstance(new, PackedTensor) else around(new, old._contents.layer)
                setattr(self, name, torch.nn.Parameter(new, old.requires_grad))
            elif new is not old:
                old.data = new
        return self
