"""What training and evaluation need of a set of images."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from selfsup.datasets.decode import Leeway
from selfsup.errors import Unreadable


class ImageSource(ABC):
    """Images by index.

    Keep per-image data in NumPy arrays: a node's processes then share one copy.

    Attributes:
        classes: The class names, or none if the set has no labels.
        labels: (N,) places in `classes`, or -1. Where an image may show several
            classes, (N, C): 1 for present, 0 for absent, -1 for not to be counted.
        empty_classes: Folders that stand beside the classes and hold no image.
        passed_over: The number of files that were not taken for images, by suffix.
        unlabelled_because: Why a set that seems to have labels has none.
    """

    classes: list[str]
    labels: np.ndarray
    empty_classes: Sequence[str] = ()
    passed_over: Mapping[str, int] = {}
    unlabelled_because = ''

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> np.ndarray:
        """Return the H×W×C image, in RGB order, or raise `Unreadable`."""

    @abstractmethod
    def path(self, index: int) -> str:
        """Name the image so that the user can find it."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the images and their order, wherever they are mounted."""

    def read_reduced(self, index: int, leeway: Leeway | None) -> np.ndarray:
        """Return the image, perhaps smaller by up to what `leeway` answers."""
        return self.read(index)

    def original(self, index: int) -> np.ndarray:
        """Return the image as it is stored, before any shrinking."""
        return self.read(index)

    def stored_bytes(self, index: int) -> int:
        """Return the size of the image's file, or 0 if it has none."""
        return 0

    def some_images(self, count: int) -> list[str]:
        """Return hashes of evenly spaced images; '' for one that cannot be read."""
        hashes = [''] * count
        for place, index in enumerate(np.linspace(0, len(self) - 1, count, dtype=int)):
            with suppress(Unreadable, OSError):
                hashes[place] = hashlib.sha256(
                    self.original(index).tobytes()
                ).hexdigest()[:8]
        return hashes

    def identity(self) -> str:
        """Tell this set from one with equal names: two splits may both count from 0."""
        parts = ' '.join([self.fingerprint(), *self.some_images(4)])
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
