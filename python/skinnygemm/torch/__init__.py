"""PyTorch modules that run on skinnygemm's kernels, and the ways to get them into a model.

Importing this registers our quantizer with transformers, if that is installed.
"""

from typing import TYPE_CHECKING, Any

from skinnygemm.torch import _config, _dispatch  # noqa: F401
from skinnygemm.torch._linear import Linear
from skinnygemm.torch._parallel import ColumnParallel, RowParallel
from skinnygemm.torch._patch import patch
from skinnygemm.torch._pretrained import from_pretrained
from skinnygemm.torch._report import PatchReport
from skinnygemm.torch._tensor import PackedTensor

# Pickles of version 1 look for these two here.
from skinnygemm.torch._v1 import PackedWeight, Share  # noqa: F401

__all__ = ["ColumnParallel", "Linear", "PackedTensor", "PatchReport", "RowParallel", "from_pretrained", "patch"]

if TYPE_CHECKING or _config.has_transformers():
    from skinnygemm.torch import _saving  # noqa: F401
    from skinnygemm.torch._quantizer import SkinnygemmConfig

    __all__ += ["SkinnygemmConfig"]
else:

    def __getattr__(name: str) -> Any:
        if name == "SkinnygemmConfig":
            _config.require_transformers(name)
        raise AttributeError(f"module 'skinnygemm.torch' has no attribute {name!r}")
