"""Gives back the memory of a safetensors file's tensors once they have been quantized.

transformers maps the files until the whole model is loaded. Every page that was read counts as the process's memory for
that long, so the dense model would seem to be there after all.
"""

import ctypes
import json
import mmap
import os
from pathlib import Path


def _mappings() -> set[tuple[str, int, int]]:
    """The file, the address and the size of each mapping that starts where its file does."""
    maps = Path("/proc/self/maps")
    rows = [line.split(maxsplit=5) for line in os.fsdecode(maps.read_bytes()).splitlines()] if maps.exists() else []
    spans = [(row[5], row[0].split("-")) for row in rows if row[5:] and int(row[2], 16) == 0]
    return {(file, int(start, 16), int(end, 16) - int(start, 16)) for file, (start, end) in spans}


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and the packed weights that settle between them prevent their reuse."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def byte_ranges(file: str) -> dict[str, range]:
    """Where each tensor lies in a safetensors file."""
    with open(file, "rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {key: range(*(8 + size + end for end in entry["data_offsets"])) for key, entry in header.items()}


class Pages:
    """Make it before the files are mapped. Older mappings belong to other models, which may have written to them."""

    def __init__(self) -> None:
        self.older = _mappings()
        self.addresses: dict[str, list[int]] = {}

    def release(self, file: str, span: range) -> None:
        """The next read of these bytes, if there is one, fetches them from the file again."""
        if file not in self.addresses:
            path, whole = os.path.realpath(file), os.path.getsize(file)
            self.addresses[file] = [at for name, at, size in _mappings() - self.older if name == path and size >= whole]
        first, end = -(-span.start // mmap.PAGESIZE) * mmap.PAGESIZE, span.stop // mmap.PAGESIZE * mmap.PAGESIZE
        for address in self.addresses[file] if first < end else ():
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(address + first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED
            )
