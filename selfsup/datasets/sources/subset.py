"""A subset of a dataset."""

import hashlib
from collections.abc import Collection

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.sources.base import ImageSource


class Subset(ImageSource):
    """The images of `source` at `indices`."""

    def __init__(self, source: ImageSource, indices: np.ndarray) -> None:
        self.source, self.indices = source, np.asarray(indices, np.int64)
        self.classes = source.classes
        self.unlabelled_because = source.unlabelled_because
        self.labels = source.labels[self.indices]
        if source.pixel_ids is not None:
            self.pixel_ids = source.pixel_ids[self.indices]

    def expect_channels(self, count: int) -> None:
        self.source.expect_channels(count)

    def read(self, index: int) -> np.ndarray:
        return self.source.read(self.indices[index])

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        return self.source.read_reduced(self.indices[index], max_downscale)

    def original(self, index: int) -> np.ndarray:
        return self.source.original(self.indices[index])

    def stored_bytes(self, index: int) -> int:
        return self.source.stored_bytes(self.indices[index])

    def path(self, index: int) -> str:
        return self.source.path(self.indices[index])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.indices.tobytes()).hexdigest()[:8]
        return f'{self.source.fingerprint()}-{digest}'


def without(images: ImageSource, indices: Collection[int]) -> ImageSource:
    """Return `images` without the images at `indices`."""
    if not indices:
        return images
    return Subset(images, np.delete(np.arange(len(images)), list(indices)))
