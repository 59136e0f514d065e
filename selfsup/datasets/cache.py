"""Decoded images, kept in memory that a node's ranks and workers share."""

import os
import struct

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.node import NodeMemory

_HEADER = struct.Struct('3q8s')  # height, width, channels, NumPy type
_PROBES = 16


def estimate_decoded_bytes(source: ImageSource) -> int:
    """Estimate the size of the whole decoded set from a few evenly spaced images."""
    probes = np.linspace(0, len(source) - 1, min(_PROBES, len(source)), dtype=int)
    return int(np.mean([source.read(index).nbytes for index in probes]) * len(source))


def cache_budget(gigabytes: float) -> int:
    """Return the bytes to allow: at most a quarter of the machine's memory."""
    memory = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')
    return int(min(gigabytes * 1e9, memory / 4))


class DecodedCache:
    """Keeps each image as it is first read, until `budget` bytes are used.

    All ranks must construct it.
    """

    def __init__(self, source: ImageSource, budget: int) -> None:
        self._source = source
        table_bytes = 8 * (len(source) + 1)
        self._memory = NodeMemory(max(table_bytes, budget))
        self._read_only = self._memory.buffer.toreadonly()
        # Each image's offset, or 0; then the number of bytes used after the table.
        self._table = self._memory.buffer[:table_bytes].cast('q')

    @property
    def used_bytes(self) -> int:
        return self._table.nbytes + self._table[-1]

    def read(self, index: int) -> np.ndarray:
        if offset := self._table[index]:
            return self._image_at(offset, self._read_only)
        image = self._source.read(index)
        self._keep(index, image)
        return image

    def _keep(self, index: int, image: np.ndarray) -> None:
        size = _HEADER.size + -(-image.nbytes // 8) * 8
        with self._memory.locked():
            offset = self.used_bytes
            if offset + size > len(self._read_only):
                return
            self._table[-1] += size
        buffer = self._memory.buffer
        _HEADER.pack_into(buffer, offset, *image.shape, image.dtype.str.encode())
        self._image_at(offset, buffer)[...] = image
        # Readers take no lock; this one orders the pixels before their offset.
        with self._memory.locked():
            self._table[index] = offset

    @staticmethod
    def _image_at(offset: int, buffer: memoryview) -> np.ndarray:
        *shape, dtype = _HEADER.unpack_from(buffer, offset)
        return np.ndarray(shape, dtype.rstrip(b'\0'), buffer, offset + _HEADER.size)
