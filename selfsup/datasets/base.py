"""What training and evaluation need of a set of images."""

from abc import ABC, abstractmethod

import numpy as np


class ImageSource(ABC):
    """Images by index.

    Keep per-image data in NumPy arrays: a node's processes then share one copy.

    Attributes:
        classes: The class names, or none if the set has no labels.
        labels: (N,) places in `classes`, or -1.
    """

    classes: list[str]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> np.ndarray:
        """Return the H×W×C image, in RGB order."""

    @abstractmethod
    def path(self, index: int) -> str:
        """Name the image so that the user can find it."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the images and their order, wherever they are mounted."""
