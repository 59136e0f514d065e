"""Several datasets as one."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.class_names import normalize_name, sorted_classes
from selfsup.errors import UserError, check_positive


class ConcatDataset(ImageSource):
    """The images of `datasets`, one after the other. Classes are merged by name.

    Args:
        weights: Training draws from each dataset in proportion to these numbers. By
            default every image is drawn equally often.

    Attributes:
        starts: The index of each dataset's first image, followed by the total.
    """

    def __init__(
        self, datasets: Sequence[ImageSource], weights: Sequence[float] | None = None
    ) -> None:
        if not datasets:
            raise UserError('The list of datasets is empty.')
        if weights is not None:
            if not isinstance(weights, Sequence) or len(weights) != len(datasets):
                raise UserError(
                    f'There are {len(datasets)} datasets, so weights must be that many '
                    f'numbers, not {weights!r}.'
                )
            for weight in weights:
                check_positive('A weight', weight)
        self.datasets, self.weights = datasets, weights
        self.starts = np.cumsum([0, *map(len, datasets)])
        self.skipped_files = sum(
            (Counter(d.skipped_files) for d in datasets), Counter()
        )
        self.unsupported_images = sum(each.unsupported_images for each in datasets)
        self.classes, self.labels = [], np.full(self.starts[-1], -1)
        if unlabelled := [each for each in datasets if not each.classes]:
            self.unlabelled_because = (
                f'Its source with {unlabelled[0].path(0)} has none. '
                f'{unlabelled[0].unlabelled_because}'
            ).strip()
        else:
            self._merge_labels()

    def _merge_labels(self) -> None:
        names = [list(map(normalize_name, each.classes)) for each in self.datasets]
        self.classes = sorted_classes(name for each in names for name in each)
        indices = {name: index for index, name in enumerate(self.classes)}
        if multi_label := any(each.labels.ndim == 2 for each in self.datasets):
            # A source says nothing about the classes that it does not have.
            self.labels = np.full((len(self), len(self.classes)), -1, np.int8)
        for dataset, own, start in zip(self.datasets, names, self.starts, strict=False):
            merged = np.array([indices[name] for name in own])
            rows = self.labels[start : start + len(dataset)]
            if multi_label:
                rows[:, merged] = dataset.label_matrix()
            else:
                rows[:] = merged[dataset.labels]
        empty = {name for each in self.datasets for name in each.empty_classes}
        self.empty_classes = sorted(empty - set(self.classes))

    def _locate(self, index: int) -> tuple[ImageSource, int]:
        number = int(self.starts.searchsorted(index, 'right')) - 1
        return self.datasets[number], int(index - self.starts[number])

    def expect_channels(self, count: int) -> None:
        for dataset in self.datasets:
            dataset.expect_channels(count)

    def read(self, index: int) -> np.ndarray:
        dataset, index = self._locate(index)
        return dataset.read(index)

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        dataset, index = self._locate(index)
        return dataset.read_reduced(index, max_downscale)

    def original(self, index: int) -> np.ndarray:
        dataset, index = self._locate(index)
        return dataset.original(index)

    def stored_bytes(self, index: int) -> int:
        dataset, index = self._locate(index)
        return dataset.stored_bytes(index)

    def path(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.path(index)

    def fingerprint(self) -> str:
        parts = ' '.join(each.fingerprint() for each in self.datasets)
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
