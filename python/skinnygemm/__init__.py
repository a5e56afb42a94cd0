"""The linear layer of LLM inference, ``y = x · Wᵀ``, on NVIDIA GPUs and CPUs.

Arrays are NumPy or PyTorch, and are read in place. Importing this package does not import torch.
"""

from skinnygemm._core import Format, Plan, Weight, __version__, devices, linear, quantize
from skinnygemm._errors import ArgumentError, ArgumentTypeError, DeviceError, Error, OutOfMemoryError
from skinnygemm._explain import explain

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "DeviceError",
    "Error",
    "Format",
    "OutOfMemoryError",
    "Plan",
    "Weight",
    "__version__",
    "devices",
    "explain",
    "linear",
    "quantize",
]
