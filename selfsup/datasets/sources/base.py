"""The dataset interface that training and evaluation use."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.errors import Unreadable


class ImageSource(ABC):
    """Base class for datasets that return an image for each index.

    Store per-image data in NumPy arrays, so that all processes on a node share one
    copy.

    Attributes:
        classes: The class names. Empty if the dataset has no labels.
        labels: (N,) indices into `classes`, or -1 for no label. For multi-label data,
            (N, C) with 1 for present, 0 for absent and -1 for ignored.
        empty_classes: Folders next to the class folders that contain no images.
        skipped_files: The number of skipped non-image files by suffix, and of skipped
            folders by name with a trailing slash.
        unsupported_images: How many skipped files are images in an unsupported format,
            and are therefore missing from the dataset.
        pixel_ids: (N,) hashes of the images, if they have been read.
        unlabelled_because: Why a dataset that appears to have labels has none.
    """

    classes: list[str]
    labels: np.ndarray
    empty_classes: Sequence[str] = ()
    skipped_files: Mapping[str, int] = {}
    unsupported_images = 0
    unlabelled_because = ''
    pixel_ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> np.ndarray:
        """Return the H×W×C image, in RGB order, or raise `Unreadable`."""

    @abstractmethod
    def path(self, index: int) -> str:
        """Return a path or name by which the user can find the image."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return an id of the images and their order, independent of mount point."""

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        """Return the image, optionally downscaled for faster decoding.

        Args:
            max_downscale: Given the height and width, returns the largest allowed
                downscale factor.
        """
        return self.read(index)

    def original(self, index: int) -> np.ndarray:
        """Return the image at its stored size, without any downscaling."""
        return self.read(index)

    def expect_channels(self, count: int) -> None:  # noqa: B027 (it is optional)
        """Set the encoder's channel count, which decides whether alpha is kept."""

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices in a random order."""
        return rng.permutation(len(self))

    def label_text(self, index: int) -> str:
        """Return the name of an image's class, or of its classes separated by |."""
        label = self.labels[index]
        present = np.flatnonzero(label == 1) if label.ndim else [label]
        return '|'.join(self.classes[each] for each in present if each >= 0)

    def label_matrix(self) -> np.ndarray:
        """Return the labels in the (N, C) form of multi-label data."""
        if self.labels.ndim == 2:
            return self.labels
        return (self.labels[:, None] == np.arange(len(self.classes))).astype(np.int8)

    def labels_fingerprint(self) -> str | None:
        """Return a hash of the classes and labels, or None if there are none."""
        if not self.classes:
            return None
        digest = hashlib.sha256(ascii(self.classes).encode())
        digest.update(self.labels.astype('<i4').tobytes())
        return digest.hexdigest()[:16]

    def pixels_fingerprint(self) -> str | None:
        """Return a hash of all pixels, or None if the images have not been read."""
        if self.pixel_ids is None:
            return None
        return hashlib.sha256(self.pixel_ids.astype('<u8').tobytes()).hexdigest()[:16]

    def stored_bytes(self, index: int) -> int:
        """Return the size of the image's file in bytes, or 0 if it has no file."""
        return 0

    def evenly_spaced(self, count: int) -> list[int]:
        """Return `count` evenly spaced indices, from the first to the last image."""
        return np.linspace(0, len(self) - 1, count, dtype=int).tolist()

    def some_images(self, count: int) -> list[str]:
        """Return hashes of `count` evenly spaced images, with '' if unreadable."""
        hashes = [''] * count
        for position, index in enumerate(self.evenly_spaced(count)):
            with suppress(Unreadable, OSError):
                hashes[position] = hashlib.sha256(
                    self.original(index).tobytes()
                ).hexdigest()[:8]
        return hashes

    def identity(self) -> str:
        """Return a hash of the fingerprint and the pixels of a few images.

        This distinguishes datasets with the same file names, such as two splits that
        both number their files from 0.
        """
        parts = ' '.join([self.fingerprint(), *self.some_images(4)])
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
