"""Base class for datasets that read images in place from a few large files."""

import os
from abc import abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from selfsup.datasets.io.byte_ranges import RangeReader
from selfsup.datasets.sources.archive_paths import find_archives, role_of_archive
from selfsup.datasets.sources.class_names import normalize_name, sorted_classes
from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError

Root = str | Path | Sequence[str | Path]


class PackedImages(ImageFiles):
    """Images in archives. An image's path is that of its archive, then its own name.

    Args:
        root: Anything that `find_archives` takes, or a list of archives.
        short_side: Downscale larger images to this short side when reading them.

    Attributes:
        files: The archives.
        inner: The folder in the archives to read, or '' for all of them.
        splits: If the images belong to several splits, the `root` of each by role.
    """

    def __init__(self, root: Root, short_side: int | None = None) -> None:
        if isinstance(root, str | Path):
            self.files, self.inner = find_archives(Path(root).expanduser())
        else:
            self.files, self.inner = [Path(file).expanduser() for file in root], ''
        if not self.files:
            raise UserError(f'There are no tar, zip or parquet files at {root}.')
        folder = Path(os.path.commonpath([file.parent for file in self.files]))
        self.reader = RangeReader(self.files)
        self.skipped_files: Counter[str] = Counter()
        self.splits: dict[str, Root] = {}
        self.classes = []
        places = array('q')
        super().__init__(folder, self._names(folder, places), short_side)
        if not self.names:
            raise UserError(f'There are no images in {root}.')
        self.places = np.array(places).reshape(len(self.names), -1)
        self.labels = np.full(len(self.names), -1)
        roles = [role_of_archive(file, folder) for file in self.files]
        if len(names := sorted(set(filter(None, roles)))) > 1:
            pairs = list(zip(self.files, roles, strict=True))
            self.splits = {n: [f for f, role in pairs if role == n] for n in names}
            self.unlabelled_because = (
                f'It has several splits: {", ".join(names)}. Pass the files of one, as '
                f"in '{folder}/*{names[0]}*{self.files[0].suffix}'."
            )

    def _names(self, folder: Path, places: array) -> Iterator[str]:
        for number, file in enumerate(self.files):
            prefix = f'{file.relative_to(folder)}/'
            for name, place in self.scan(number):
                places.extend((number, *place))
                yield prefix + name

    @abstractmethod
    def scan(self, number: int) -> Iterator[tuple[str, Sequence[int]]]:
        """Yield each image of a file: its name, and its offset, size and other numbers.

        They become its row of `places`, after `number`.
        """

    def stored_bytes(self, index: int) -> int:
        return int(self.places[index, 2])

    def set_classes(self, names: Sequence[str], ids: Sequence[int]) -> None:
        """Label image n with `names[ids[n]]`."""
        names = list(map(normalize_name, names))
        self.classes = sorted_classes(names)
        indices = {name: index for index, name in enumerate(self.classes)}
        self.labels = np.array([indices[name] for name in names])[np.asarray(ids)]
