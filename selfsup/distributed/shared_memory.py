"""Passing arrays to other processes through in-memory files.

The files are anonymous, so even a killed run leaves none behind. They do not count
against /dev/shm, which is 64 MB in a default Docker container.
"""

import ctypes
import io
import math
import mmap
import os
import pickle
from itertools import accumulate
from typing import Any, NamedTuple

import torch

_ALIGNMENT = 64


class PickledValue(NamedTuple):
    """A pickled value without its arrays, and the arrays' sizes in bytes."""

    pickled: bytes
    sizes: list[int]

    def offsets(self) -> list[int]:
        """Return the aligned byte offset of each array, followed by the total size."""
        padded = (math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in self.sizes)
        return [0, *accumulate(padded)]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:  # torch would copy it into the pickle.
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def memory_file() -> int:
    """Create an anonymous in-memory file, and return its file descriptor.

    It calls libc directly, since conda's Python is built without `os.memfd_create`.
    """
    close_on_exec = 1
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b'selfsup', close_on_exec)
    if file < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return file


def write_arrays(value: Any, file: int | None) -> PickledValue:
    """Pickle `value`, and write its arrays and tensors to the descriptor `file`.

    If `file` is None, they are stored in the pickle instead.
    """
    arrays: list[pickle.PickleBuffer] = []
    collect = None if file is None else arrays.append
    _Pickler(pickled := io.BytesIO(), 5, buffer_callback=collect).dump(value)
    outline = PickledValue(pickled.getvalue(), [array.raw().nbytes for array in arrays])
    if file is not None:
        offsets = outline.offsets()
        os.ftruncate(file, offsets[-1] + 1)  # An empty file cannot be mapped.
        with os.fdopen(file, 'wb', closefd=False) as writer:
            for offset, array in zip(offsets, arrays, strict=False):
                writer.seek(offset)
                writer.write(array.raw())
    return outline


def read_arrays(outline: PickledValue, memory: mmap.mmap) -> Any:
    """Rebuild a value from `write_arrays`, given its file mapped as `memory`.

    The arrays are views of `memory`, and keep it mapped.
    """
    spans = zip(outline.offsets(), outline.sizes, strict=False)
    views = [memoryview(memory)[start : start + size] for start, size in spans]
    return pickle.loads(outline.pickled, buffers=views)
