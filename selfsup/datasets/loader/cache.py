"""A cache of decoded images, in memory shared by all ranks and workers of a node."""

import math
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
    """Estimate the size of the decoded dataset from a few evenly spaced images."""
    sizes = [image.nbytes for image in read_samples(source, _PROBES, source.read)]
    return int(np.mean(sizes) * len(source))


def cache_budget(gigabytes: float) -> int:
    """Return the cache budget in bytes.

    It is `gigabytes`, limited to a quarter of the job's memory and a quarter of the
    free address space.
    """
    return int(min(gigabytes * 1e9, memory_limit() / 4, free_address_space() / 4))


def cache_size(estimate: int, images: int, budget: int) -> int:
    """Return the number of bytes to map for the cache.

    It leaves headroom in case `estimate` is too low, without always mapping the full
    `budget`.
    """
    return min(budget, 4 * estimate + 64 * images + _SPARE_BYTES)


class DecodedCache(ImageSource):
    """Caches each image when it is first read, until `budget` bytes are used.

    An image whose decoding scale depends on its random crops is not cached, so the
    cache never changes the results of a run. It must be constructed on all ranks.
    """

    def __init__(self, source: ImageSource, budget: int) -> None:
        self._source = source
        self.classes, self.labels = source.classes, source.labels
        table_bytes = 8 * (len(source) + 1)
        self._memory = NodeMemory(max(table_bytes, budget))
        self._read_only = self._memory.buffer.toreadonly()
        # Each image's offset (0 if not cached), then the bytes used after the table.
        self._table = self._memory.buffer[:table_bytes].cast('q')

    @property
    def used_bytes(self) -> int:
        """The number of bytes in use, including the offset table."""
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
        scale_queries = []

        def record_query(*size: int) -> float:
            scale_queries.append(size)
            return max_downscale(*size) if max_downscale else 1

        image = self._source.read_reduced(index, record_query)
        if not (scale_queries and max_downscale):
            self._store(index, image)
        return image

    def _store(self, index: int, image: np.ndarray) -> None:
        size = _HEADER.size + math.ceil(image.nbytes / 8) * 8
        with self._memory.locked():
            offset = self.used_bytes
            if offset + size > len(self._read_only):
                return
            self._table[-1] += size
        buffer = self._memory.buffer
        _HEADER.pack_into(buffer, offset, *image.shape, image.dtype.str.encode())
        self._image_at(offset, buffer)[...] = image
        # Readers do not lock. This lock makes the pixels visible before their offset.
        with self._memory.locked():
            self._table[index] = offset

    @staticmethod
    def _image_at(offset: int, buffer: memoryview) -> np.ndarray:
        *shape, dtype = _HEADER.unpack_from(buffer, offset)
        return np.ndarray(shape, dtype.rstrip(b'\0'), buffer, offset + _HEADER.size)
