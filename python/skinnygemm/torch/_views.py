"""Plain parameters as views of one buffer, and those views as tensors that safetensors takes."""

import weakref

import torch
from torch.utils import dlpack

_NOTE = "skinnygemm_array"


def one_below_the_other(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Copies of the tensors, as views of one."""
    whole = torch.cat(tensors)
    if whole.is_cpu:
        # `share_memory_` frees the memory of a storage. That of an array stays for as long as `alone` has lent it.
        array = whole.view(-1).view(torch.uint8).numpy()
        whole = torch.from_numpy(array).view(whole.dtype).view(whole.shape)
        vars(whole.untyped_storage())[_NOTE] = weakref.ref(array)
    return whole.split_with_sizes([len(it) for it in tensors])


def alone(part: torch.Tensor) -> torch.Tensor:
    """The memory of such a view as a storage of its own. safetensors refuses a model with parts of a larger one."""
    storage = part.untyped_storage()
    if storage.nbytes() == part.nbytes or not part.is_contiguous():
        return part
    if part.is_cuda:
        return dlpack.from_dlpack(torch._C._to_dlpack(part))
    array = vars(storage).get(_NOTE, lambda: None)()
    if array is None or array.ctypes.data != storage.data_ptr():
        return part
    own = array[part.data_ptr() - storage.data_ptr() :][: part.nbytes]
    return torch.from_numpy(own).view(part.dtype).view(part.shape)
