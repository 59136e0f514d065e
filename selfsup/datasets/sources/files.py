"""Base class for datasets that are a list of image files."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from selfsup.datasets.io.decode import (
    MaxDownscale,
    decode,
    has_alpha_band,
    read_bytes,
    shrink,
)
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.names import Names
from selfsup.errors import check_count


class ImageFiles(ImageSource):
    """A dataset of image files. Subclasses set `classes` and `labels`.

    Args:
        root: The folder that relative names start from.
        names: The file paths, absolute or relative to `root`.
        short_side: Downscale larger images to this short side when reading them. This
            keeps a recipe with small views fast on large photographs.
    """

    _keeps_alpha = False

    def __init__(
        self, root: Path, names: Iterable[str], short_side: int | None = None
    ) -> None:
        if short_side is not None:
            check_count('short_side', short_side)
        self.root, self.short_side = root, short_side
        self._prefix = str(root / 'x')[:-1]  # Joining Paths is slow.
        self.names = Names(names)

    def path(self, index: int) -> str:
        name = self.names[index]
        return name if name.startswith('/') else self._prefix + name

    def stored_bytes(self, index: int) -> int:
        try:
            return os.stat(self.path(index)).st_size  # noqa: PTH116 (Path is slower)
        except OSError:
            return 0

    def encoded(self, index: int, path: str) -> bytes:
        """Return the encoded bytes of image `index`, whose path is `path`."""
        return read_bytes(path)

    def decoded(self, index: int, max_downscale: MaxDownscale | None) -> np.ndarray:
        """Decode image `index` to H×W×C, without applying `short_side`."""
        path = self.path(index)
        return decode(self.encoded(index, path), path, max_downscale, self._keeps_alpha)

    def expect_channels(self, count: int) -> None:
        self._keeps_alpha = has_alpha_band(count)

    def original(self, index: int) -> np.ndarray:
        return self.decoded(index, None)

    def read(self, index: int) -> np.ndarray:
        return self.read_reduced(index, None)

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        if not (side := self.short_side):
            return self.decoded(index, max_downscale)
        return shrink(self.decoded(index, lambda *size: min(size) / side), side)

    def fingerprint(self) -> str:
        return self.names.fingerprint
