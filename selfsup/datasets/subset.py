"""A seeded sample of a set of images."""

import numpy as np

from selfsup.datasets.base import ImageSource


class Subset(ImageSource):
    """At most `size` images of `source`, drawn at random and kept in its order."""

    def __init__(self, source: ImageSource, size: int, seed: int = 0) -> None:
        order = np.random.default_rng(seed).permutation(len(source))
        self.indices = np.sort(order[:size])
        self.source = source
        self.classes = source.classes
        self.labels = source.labels[self.indices]
        self._name = f'{len(self.indices)}-{seed}'

    def read(self, index: int) -> np.ndarray:
        return self.source.read(self.indices[index])

    def path(self, index: int) -> str:
        return self.source.path(self.indices[index])

    def fingerprint(self) -> str:
        return f'{self.source.fingerprint()}-{self._name}'
