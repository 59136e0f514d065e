"""A list of image files below one folder."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.decode import read_image, shrink
from selfsup.errors import check_count


class ImageFiles(ImageSource):
    """The files `names`, relative to `root`. A subclass sets the labels."""

    def __init__(
        self, root: Path, names: Iterable[str], short_side: int | None = None
    ) -> None:
        if short_side is not None:
            check_count('short_side', short_side)
        self.root, self.short_side = root, short_side
        self._prefix = str(root / 'x')[:-1]  # Joining Paths is slow.
        # One array, not a list: reference counts would copy a list into each worker.
        encoded = [os.fsencode(name) + b'\0' for name in names]
        self._names = np.frombuffer(b''.join(encoded), np.uint8)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def path(self, index: int) -> str:
        name = self._names[self._starts[index] : self._starts[index + 1] - 1]
        return self._prefix + os.fsdecode(name.tobytes())

    def stored_bytes(self, index: int) -> int:
        return os.stat(self.path(index)).st_size  # noqa: PTH116 (a Path costs time)

    def original(self, index: int) -> np.ndarray:
        return read_image(self.path(index))

    def read(self, index: int) -> np.ndarray:
        image = self.original(index)
        return shrink(image, self.short_side) if self.short_side else image

    def fingerprint(self) -> str:
        return hashlib.sha256(self._names.data).hexdigest()[:16]
