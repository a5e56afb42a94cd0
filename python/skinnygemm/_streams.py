"""Keeps a weight's memory valid for the CUDA streams and graphs that read it.

PyTorch's allocator reuses a tensor's memory as soon as the stream that allocated it is done with it, unless it is told
of other streams. What we learn about a buffer is kept on its storage, which all views of it share.
"""

from typing import Any

import torch


def wait_for(buffer: torch.Tensor) -> None:
    """Wait until the current stream is done with the buffer of a weight.

    A kernel starts to read its weight while the one before it still runs, so the order of a stream is not enough. In a
    graph it is: there a copy is no kernel, and has finished before the next node starts.
    """
    if buffer.is_cuda and not torch.cuda.is_current_stream_capturing():
        # So that a call on the default stream, the usual one, need not say anything.
        buffer.record_stream(torch.cuda.default_stream(buffer.device))
        torch.cuda.current_stream(buffer.device).synchronize()


def note_use(buffer: torch.Tensor, stream: int, x: torch.Tensor) -> None:
    """A call on ``x`` is about to be queued on the current stream, whose handle is ``stream``."""
    notes: dict[str, Any] = vars(buffer.untyped_storage())
    if stream not in notes.setdefault("skinnygemm_streams", set()):
        buffer.record_stream(torch.cuda.current_stream(buffer.device))
        notes["skinnygemm_streams"].add(stream)
    if torch.cuda.is_current_stream_capturing():
        note_capture(buffer, x.dtype)


def note_capture(buffer: torch.Tensor, dtype: torch.dtype) -> None:
    vars(buffer.untyped_storage()).setdefault("skinnygemm_captures", set()).add(dtype)


def captured_types(buffer: torch.Tensor) -> set[torch.dtype]:
    """The types of x in the captured calls that read the buffer. Those graphs may still be replayed."""
    return set(vars(buffer.untyped_storage()).get("skinnygemm_captures", ()))
