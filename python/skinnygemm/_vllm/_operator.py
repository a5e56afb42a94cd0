"""The operator of a packed layer in vLLM.

vLLM keeps compiled graphs under a key that knows nothing of a weight's values, on which its packing depends. So the
graph has only the buffer, and the packing is read from that buffer's storage when the call runs.
"""

import torch

from skinnygemm import _core
from skinnygemm._errors import ArgumentError
from skinnygemm.torch._contents import store


def packed_buffer(weight: _core.Weight, device: torch.device) -> torch.Tensor:
    buffer, packing = store(weight.to(_core.Staged(device)), device)
    vars(buffer.untyped_storage())["skinnygemm_packing"] = packing
    return buffer


@torch.library.custom_op("skinnygemm::linear_by_buffer", mutates_args=())
def linear_by_buffer(
    x: torch.Tensor, buffer: torch.Tensor, rows: int, bias: torch.Tensor | None, batch_invariant: bool
) -> torch.Tensor:
    packing = vars(buffer.untyped_storage()).get("skinnygemm_packing")
    if packing is None:
        raise ArgumentError("skinnygemm: the buffer of a packed layer was copied or moved; start a new engine")
    return _core.linear(x, packing.over(buffer), bias, batch_invariant=batch_invariant)


@linear_by_buffer.register_fake
def _result(x: torch.Tensor, buffer: torch.Tensor, rows: int, bias: torch.Tensor | None, _: bool) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))
