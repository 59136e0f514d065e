"""A flat, nested or class-per-folder tree of images."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.datasets.io.decode import (
    IMAGE_SUFFIXES,
    PICTURE_SUFFIXES,
    UNREAD_SUFFIXES,
    looks_like_image,
)
from selfsup.datasets.sources.class_names import IMAGE_FOLDERS, splits_among
from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError
from selfsup.fileio import is_work_dir
from selfsup.registry import DATASETS

# What lies beside images by the million, and is not worth opening to find out.
_NO_IMAGES = ('.txt', '.json', '.xml', '.csv', '.cls', '.md', '.db', '.ini', '.xmp')
# What systems keep thumbnails and deleted files in, and we our runs.
_SYSTEM_FOLDERS = ('__MACOSX', '@eaDir', '$RECYCLE.BIN', 'lost+found', 'work_dirs')
_HIDDEN = re.compile(r'\.(?!\d)')  # `.22 LR` is a name.
# These hold annotations if they lie beside a folder of images, or beside their image.
_MASK_FOLDER = re.compile(
    r'(masks?|annotations?|labels?|gt(fine|coarse)?|ground[ _-]?truths?|trimaps?'
    r'|segmentations?(class|object)?(aug)?)/',
    re.IGNORECASE,
)
_MASK_FILE = re.compile(r'[_-](mask|gt|label|seg)(_\d+)?\.\w+$', re.IGNORECASE)


@DATASETS.register_module()
class ImageFolder(ImageFiles):
    """Every image below `root`, in sorted order. `root` may also be one image.

    If all images lie in subfolders, and there are several, these are the classes,
    unless they are splits such as train and val, or one is named images.
    """

    def __init__(self, root: str | Path, short_side: int | None = None) -> None:
        root = Path(root).expanduser()
        if not root.exists():
            raise UserError(f'{root} does not exist. Pass a folder of images.')
        if not root.is_dir():
            super().__init__(root.parent, [root.name], short_side)
            self.classes, self.labels = [], np.array([-1])
            return
        walk = _Walk(root)
        super().__init__(root, walk.below(str(root), ''), short_side)
        self.skipped_files = dict(walk.skipped_files.most_common())
        self.unread_pictures = walk.unread_pictures
        if not self.names:
            others = ', '.join(list(self.skipped_files)[:5])
            raise UserError(
                f'There are no images ({" ".join(IMAGE_SUFFIXES)}) below {root}'
                + (f', only {others} files.' if others else '.')
            )
        filled = {name: count for name, count in walk.counts.items() if count}
        if splits := splits_among(filled):
            self.unlabelled_because = (
                f'Its folders {", ".join(splits)} are splits, not classes. Pass one of '
                f'them, such as {root / splits[-1]}.'
            )
        elif own := [name for name in filled if name.lower() in IMAGE_FOLDERS]:
            self.unlabelled_because = (
                f'Its folder {own[0]} is no class. If the classes lie in it, pass '
                f'{root / own[0]}.'
            )
        if len(filled) < 2 or '' in filled or self.unlabelled_because:
            self.classes, self.labels = [], np.full(len(self.names), -1)
            return
        self.classes = sorted(filled)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.repeat([numbers[name] for name in filled], [*filled.values()])
        self.empty_classes = sorted(walk.counts.keys() - filled.keys())


def _is_hidden(name: str) -> bool:
    return bool(_HIDDEN.match(name)) or name in _SYSTEM_FOLDERS


class _Walk:
    """Lists a tree. Links are followed, but each folder is listed once.

    Attributes:
        counts: The images in each top folder, in the order met. '' is the root itself.
        skipped_files: The other files by suffix, and the folders that were not entered.
        unread_pictures: The pictures of types that we cannot read, with no copy that
            we can beside them.
    """

    def __init__(self, root: Path) -> None:
        self.counts: Counter[str] = Counter()
        self.skipped_files: Counter[str] = Counter()
        self.unread_pictures = 0
        self._root = root.resolve()
        self._trees = {self._root}  # and the targets of the links that were followed

    def below(self, folder: str, prefix: str) -> Iterator[str]:
        """Yield images' relative paths in sorted order, holding one folder's names."""
        with os.scandir(folder) as entries:
            names = sorted(filter(None, map(self._name, entries)))
        top = prefix.partition('/')[0]
        if top:
            self.counts[top] += 0
        for name in self._without_masks(self._readable(names)):
            if name[-1] != '/':
                self.counts[top] += 1
                yield prefix + name
            elif self._is_new(Path(folder, name)):
                yield from self.below(f'{folder}/{name[:-1]}', prefix + name)

    def _name(self, entry: os.DirEntry) -> str | None:
        """Return a picture's name, or a folder's with a slash."""
        name, lower = entry.name, entry.name.lower()
        # Path's tests, since the entry's own raise for a link to itself.
        kind = Path(entry) if entry.is_symlink() else entry
        if _is_hidden(name):
            if name[0] == '.' and kind.is_dir() and _holds_images(entry.path):
                self.skipped_files[f'{name}/'] += 1
            return None
        if kind.is_dir():
            return name + '/'
        if not kind.is_file():  # A broken link is named when read; a pipe would hang.
            broken = lower.endswith(IMAGE_SUFFIXES) and not Path(entry).exists()
            return name if broken else None
        if lower.endswith(IMAGE_SUFFIXES):
            return name
        if not lower.endswith(_NO_IMAGES) and looks_like_image(entry.path):
            return name
        self.skipped_files[Path(lower).suffix or 'suffixless'] += 1
        return f'{name}\0' if lower.endswith(UNREAD_SUFFIXES) else None

    def _readable(self, names: list[str]) -> list[str]:
        """Count the unread pictures, which `_name` has marked with a null."""
        if unread := [name for name in names if name[-1] == '\0']:
            names = [name for name in names if name[-1] != '\0']
            stems = set(map(_stem, names))  # Cameras save raw files beside JPEGs.
            self.unread_pictures += sum(_stem(name) not in stems for name in unread)
        return names

    def _without_masks(self, names: list[str]) -> list[str]:
        masks: dict[str, str] = {}
        folders = [name for name in names if name[-1] == '/']
        if any(name[:-1].lower() in IMAGE_FOLDERS for name in folders):
            masks = {name: name for name in filter(_MASK_FOLDER.fullmatch, folders)}
        if found := list(filter(None, map(_MASK_FILE.search, names))):
            stems = set(map(_stem, names))
            beside = (each for each in found if each.string[: each.start()] in stems)
            masks |= {each.string: f'*_{each[1]}.*' for each in beside}
        self.skipped_files.update(masks.values())
        return [name for name in names if name not in masks] if masks else names

    def _is_new(self, folder: Path) -> bool:
        if is_work_dir(folder):
            return False
        real = folder.resolve()
        if not folder.is_symlink():
            return real not in self._trees
        if self._root.is_relative_to(real):  # It would bring the other splits in.
            return False
        for above in (real, *real.parents):
            if above in self._trees:
                return False
            if _is_hidden(above.name):
                break
        self._trees.add(real)
        return True


def _stem(name: str) -> str:
    return name.rpartition('.')[0]


def _holds_images(folder: str) -> bool:
    if not os.access(folder, os.R_OK):
        return False
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(PICTURE_SUFFIXES) for entry in entries)
