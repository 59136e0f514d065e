"""What training and evaluation need of a set of images."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.errors import Unreadable


class ImageSource(ABC):
    """Images by index.

    Keep per-image data in NumPy arrays: a node's processes then share one copy.

    Attributes:
        classes: The class names, or none if the set has no labels.
        labels: (N,) places in `classes`, or -1. Where an image may show several
            classes, (N, C): 1 for present, 0 for absent, -1 for not to be counted.
        empty_classes: Folders that stand beside the classes and hold no image.
        skipped_files: The number of files that were not taken for images, by suffix,
            and of skipped folders, by name with a slash.
        unread_pictures: How many of those files are pictures that the set lacks.
        pixel_ids: (N,) hashes of the images, if they have been read.
        unlabelled_because: Why a set that seems to have labels has none.
    """

    classes: list[str]
    labels: np.ndarray
    empty_classes: Sequence[str] = ()
    skipped_files: Mapping[str, int] = {}
    unread_pictures = 0
    unlabelled_because = ''
    pixel_ids: np.ndarray | None = None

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

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        """Return the image, perhaps smaller by up to what `max_downscale` answers."""
        return self.read(index)

    def original(self, index: int) -> np.ndarray:
        """Return the image as it is stored, before any shrinking."""
        return self.read(index)

    def expect_channels(self, count: int) -> None:  # noqa: B027 (it is optional)
        """Learn the encoder's channels, which decide whether alpha is a band."""

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices in a random order."""
        return rng.permutation(len(self))

    def labels_fingerprint(self) -> str | None:
        """Identify what is to be learned of the images, if they have labels."""
        if not self.classes:
            return None
        digest = hashlib.sha256(ascii(self.classes).encode())
        digest.update(self.labels.astype('<i4').tobytes())
        return digest.hexdigest()[:16]

    def pixels_fingerprint(self) -> str | None:
        """Identify all pixels, if they have been read."""
        if self.pixel_ids is None:
            return None
        return hashlib.sha256(self.pixel_ids.astype('<u8').tobytes()).hexdigest()[:16]

    def stored_bytes(self, index: int) -> int:
        """Return the size of the image's file, or 0 if it has none."""
        return 0

    def evenly_spaced(self, count: int) -> list[int]:
        return np.linspace(0, len(self) - 1, count, dtype=int).tolist()

    def some_images(self, count: int) -> list[str]:
        """Return hashes of evenly spaced images; '' for one that cannot be read."""
        hashes = [''] * count
        for place, index in enumerate(self.evenly_spaced(count)):
            with suppress(Unreadable, OSError):
                hashes[place] = hashlib.sha256(
                    self.original(index).tobytes()
                ).hexdigest()[:8]
        return hashes

    def identity(self) -> str:
        """Tell this set from one with equal names: two splits may both count from 0."""
        parts = ' '.join([self.fingerprint(), *self.some_images(4)])
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
