"""A flat, nested or class-per-folder tree of images."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.decode import IMAGE_SUFFIXES, read_image, shrink
from selfsup.errors import UserError, check_count
from selfsup.registry import DATASETS


@DATASETS.register_module()
class ImageFolder(ImageSource):
    """Every image below `root`, in sorted order. `root` may also be one image.

    If all images lie in subfolders, and there are several, these are the classes.

    Args:
        short_side: Shrink larger images to this as they are read, so that a recipe
            with small views is fast on photographs too.
    """

    def __init__(self, root: str | Path, short_side: int | None = None) -> None:
        if short_side is not None:
            check_count('short_side', short_side)
        self.short_side = short_side
        root = Path(root).expanduser()
        if not root.exists():
            raise UserError(f'{root} does not exist. Pass a folder of images.')
        self.root = root if root.is_dir() else root.parent
        self._prefix = str(self.root / 'x')[:-1]  # Joining Paths is slow.
        names = sorted(_walk(root)) if root.is_dir() else [root.name]
        if not names:
            raise UserError(
                f'There are no images ({" ".join(IMAGE_SUFFIXES)}) below {root}.'
            )
        # One array, not a list: reference counts would copy a list into each worker.
        encoded = [os.fsencode(name) + b'\0' for name in names]
        self._names = np.frombuffer(b''.join(encoded), np.uint8)
        self._starts = np.cumsum([0, *map(len, encoded)])

        folders = [name[: name.find('/') + 1] for name in names]
        distinct = set(folders)
        labelled = len(distinct) > 1 and '' not in distinct
        self.classes = sorted(folder[:-1] for folder in distinct) if labelled else []
        numbers = {f'{name}/': number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(folder, -1) for folder in folders])

    def path(self, index: int) -> str:
        name = self._names[self._starts[index] : self._starts[index + 1] - 1]
        return self._prefix + os.fsdecode(name.tobytes())

    def read(self, index: int) -> np.ndarray:
        image = read_image(self.path(index))
        return shrink(image, self.short_side) if self.short_side else image

    def fingerprint(self) -> str:
        return hashlib.sha256(self._names.data).hexdigest()[:16]


def _walk(
    folder: Path, prefix: str = '', ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield images' relative paths. Links are followed, but never in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith('.'):
                continue
            if entry.is_dir():
                below = f'{prefix}{entry.name}/'
                yield from _walk(Path(entry.path), below, ancestors | {real})
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield prefix + entry.name
