"""A flat, nested or class-per-folder tree of images."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.datasets.decode import IMAGE_SUFFIXES
from selfsup.datasets.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS


@DATASETS.register_module()
class ImageFolder(ImageFiles):
    """Every image below `root`, in sorted order. `root` may also be one image.

    If all images lie in subfolders, and there are several, these are the classes.

    Args:
        short_side: Shrink larger images to this as they are read, so that a recipe
            with small views is fast on photographs too.
    """

    def __init__(self, root: str | Path, short_side: int | None = None) -> None:
        root = Path(root).expanduser()
        if not root.exists():
            raise UserError(f'{root} does not exist. Pass a folder of images.')
        names = sorted(_walk(root)) if root.is_dir() else [root.name]
        if not names:
            raise UserError(
                f'There are no images ({" ".join(IMAGE_SUFFIXES)}) below {root}.'
            )
        super().__init__(root if root.is_dir() else root.parent, names, short_side)

        folders = [name[: name.find('/') + 1] for name in names]
        distinct = set(folders)
        labelled = len(distinct) > 1 and '' not in distinct
        self.classes = sorted(folder[:-1] for folder in distinct) if labelled else []
        numbers = {f'{name}/': number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(folder, -1) for folder in folders])
        if labelled:
            beside = {
                e.name for e in os.scandir(root) if e.is_dir() and _counts(e.name)
            }
            self.empty_classes = sorted(beside - set(self.classes))


def _counts(name: str) -> bool:
    return not name.startswith('.') and name != '__MACOSX'


def _walk(
    folder: Path, prefix: str = '', ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield images' relative paths. Links are followed, but never in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _counts(entry.name):
                continue
            if entry.is_dir():
                below = f'{prefix}{entry.name}/'
                yield from _walk(Path(entry.path), below, ancestors | {real})
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield prefix + entry.name
