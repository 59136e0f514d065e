"""Decoded images, kept in memory that a node's ranks and workers share."""

import struct

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import read_samples
from selfsup.distributed.limits import free_address_space, memory_limit
from selfsup.distributed.node_memory import NodeMemory

_HEADER = struct.Struct('3q8s')  # height, width, channels, NumPy type
_PROBES = 16
_SPARE_BYTES = 64 * 10**6


def estimate_decoded_bytes(source: ImageSource) -> int:
    """Estimate the size of the whole decoded set from a few evenly spaced images."""
    sizes = [image.nbytes for image in read_samples(source, _PROBES, source.read)]
    return int(np.mean(sizes) * len(source))


def cache_budget(gigabytes: float) -> int:
    """Return the bytes to allow: at most a quarter of the job's memory."""
    return int(min(gigabytes * 1e9, memory_limit() / 4, free_address_space() / 4))


def cache_size(estimate: int, images: int, budget: int) -> int:
    """Return the bytes to map: room for an estimate that is low, but not all of it."""
    return min(budget, 4 * estimate + 64 * images + _SPARE_BYTES)


class DecodedCache(ImageSource):
    """Keeps each image as it is first read, until `budget` bytes are used.

    One whose scale depends on its crops is not kept, so that the cache changes no run.
    All ranks must construct it.
    """

    def __init__(self, source: ImageSource, budget: int) -> None:
        self._source = source
        self.classes, self.labels = source.classes, source.labels
        table_bytes = 8 * (len(source) + 1)
        self._memory = NodeMemory(max(table_bytes, budget))
        self._read_only = self._memory.buffer.toreadonly()
        # Each image's offset, or 0; then the number of bytes used after the table.
        self._table = self._memory.buffer[:table_bytes].cast('q')

    @property
    def used_bytes(self) -> int:
        return self._table.nbytes + self._table[-1]

    def path(self, index: int) -> str:
        return self._source.path(index)

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def read(self, index: int) -> np.ndarray:
        return self.read_reduced(index, None)

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        if offset := self._table[index]:
            return self._image_at(offset, self._read_only)
        asked = []

        def noted(*size: int) -> float:
            asked.append(size)
            return max_downscale(*size) if max_downscale else 1

        image = self._source.read_reduced(index, noted)
        if not (asked and max_downscale):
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
