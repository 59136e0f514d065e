"""A dataset from a folder of images: flat, nested, or with one subfolder per class."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.datasets.io.decode import (
    ALL_IMAGE_SUFFIXES,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    looks_like_image,
)
from selfsup.datasets.io.optional_formats import (
    OPTIONAL_SUFFIXES,
    extra_for,
    is_installed,
)
from selfsup.datasets.sources.class_names import IMAGE_FOLDERS, why_not_classes
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.skip_unreadable import advice_on_extras
from selfsup.errors import UserError
from selfsup.fileio import is_work_dir
from selfsup.registry import DATASETS

# Sidecar files can number millions, so they are skipped without being opened.
_NON_IMAGE_SUFFIXES = (
    '.txt',
    '.json',
    '.xml',
    '.csv',
    '.cls',
    '.md',
    '.db',
    '.ini',
    '.xmp',
)
# Folders for system thumbnails and deleted files, and for selfsup's own runs.
_SYSTEM_FOLDERS = ('__MACOSX', '@eaDir', '$RECYCLE.BIN', 'lost+found', 'work_dirs')
_HIDDEN = re.compile(r'\.(?!\d)')  # A name such as `.22 LR` is not hidden.
# Folders and files with these names are annotations if they are next to an image folder
# or next to the matching image.
MASK_FOLDER = re.compile(
    r'(masks?|annotations?|labels?|gt(fine|coarse)?|ground[ _-]?truths?|trimaps?'
    r'|segmentations?(class|object)?(aug)?)/',
    re.IGNORECASE,
)
MASK_FILE = re.compile(r'[_-](mask|gt|label|seg)(_\d+)?\.\w+$', re.IGNORECASE)


@DATASETS.register_module()
class ImageFolder(ImageFiles):
    """All images under `root`, in sorted order.

    If every image is in a subfolder and there are at least two subfolders, the
    subfolders are the classes. The dataset has no labels if the subfolders are splits,
    such as train and val, or if one of them is named images.

    Args:
        root: A folder, or a single image file.
        short_side: Downscale larger images to this short side when reading them.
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
        self.unsupported_images = walk.unsupported_images
        if not self.names:
            others = ', '.join(list(self.skipped_files)[:5])
            raise UserError(
                f'There are no images ({" ".join(IMAGE_SUFFIXES)}) under {root}'
                + (f', only {others} files.' if others else '.')
                + advice_on_extras(self.skipped_files)
            )
        non_empty = {name: count for name, count in walk.counts.items() if count}
        self.unlabelled_because = why_not_classes(non_empty, root)
        if len(non_empty) < 2 or '' in non_empty or self.unlabelled_because:
            self.classes, self.labels = [], np.full(len(self.names), -1)
            return
        self.classes = sorted(non_empty)
        indices = {name: index for index, name in enumerate(self.classes)}
        self.labels = np.repeat(
            [indices[name] for name in non_empty], [*non_empty.values()]
        )
        self.empty_classes = sorted(walk.counts.keys() - non_empty.keys())


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is hidden, or belongs to the system."""
    return bool(_HIDDEN.match(name)) or name in _SYSTEM_FOLDERS


class _Walk:
    """Lists the images in a directory tree.

    Symlinks are followed, but each folder is listed only once.

    Attributes:
        counts: The number of images in each top-level folder, in listing order. The key
            '' is the root itself.
        skipped_files: The number of skipped files by suffix, and of skipped folders.
        unsupported_images: The number of images in an unsupported format that have no
            supported copy next to them.
    """

    def __init__(self, root: Path) -> None:
        self.counts: Counter[str] = Counter()
        self.skipped_files: Counter[str] = Counter()
        self.unsupported_images = 0
        self._root = root.resolve()
        self._trees = {self._root}  # The targets of followed symlinks are added.

    def below(self, folder: str, prefix: str) -> Iterator[str]:
        """Yield the relative paths of the images under `folder`, in sorted order.

        The tree is listed one folder at a time, to limit memory use.
        """
        with os.scandir(folder) as entries:
            names = sorted(filter(None, map(self._name, entries)))
        top = prefix.partition('/')[0]
        if top:
            self.counts[top] += 0
        for name in self._without_masks(self._without_unsupported(names)):
            if name[-1] != '/':
                self.counts[top] += 1
                yield prefix + name
            elif self._should_enter(Path(folder, name)):
                yield from self.below(f'{folder}/{name[:-1]}', prefix + name)

    def _name(self, entry: os.DirEntry) -> str | None:
        """Return the name of an image or folder, or None to skip the entry.

        A folder's name ends in a slash. That of an image in an optional or unsupported
        format ends in a null character.
        """
        name, lower = entry.name, entry.name.lower()
        # Use Path for symlinks: DirEntry's methods raise on a link to itself.
        target = Path(entry) if entry.is_symlink() else entry
        if is_hidden(name):
            if name[0] == '.' and target.is_dir() and _contains_images(entry.path):
                self.skipped_files[f'{name}/'] += 1
            return None
        if target.is_dir():
            return name + '/'
        if not target.is_file():
            # Keep a broken link so that reading reports it. A pipe would hang.
            broken = lower.endswith(IMAGE_SUFFIXES) and not Path(entry).exists()
            return name if broken else None
        if lower.endswith(IMAGE_SUFFIXES):
            return name
        if lower.endswith(OPTIONAL_SUFFIXES):
            return f'{name}\0'
        if not lower.endswith(_NON_IMAGE_SUFFIXES) and looks_like_image(entry.path):
            return name
        if lower.endswith(UNSUPPORTED_SUFFIXES):
            return f'{name}\0'
        self.skipped_files[Path(lower).suffix or 'suffixless'] += 1
        return None

    def _without_unsupported(self, names: list[str]) -> list[str]:
        """Keep the images that `_name` has marked if they can be read and are new."""
        if not (marked := [name[:-1] for name in names if name[-1] == '\0']):
            return names
        names = [name for name in names if name[-1] != '\0']
        stems = set(map(_stem, names))  # Cameras save raw files next to JPEGs.
        for name in marked:
            is_new, extra = _stem(name) not in stems, extra_for(name)
            if is_new and extra and is_installed(extra):
                names.append(name)
            else:
                self.skipped_files[Path(name).suffix.lower()] += 1
                self.unsupported_images += is_new
        return sorted(names)

    def _without_masks(self, names: list[str]) -> list[str]:
        """Remove and count the annotation folders and mask files."""
        masks: dict[str, str] = {}
        folders = [name for name in names if name[-1] == '/']
        if any(name[:-1].lower() in IMAGE_FOLDERS for name in folders):
            masks = {name: name for name in filter(MASK_FOLDER.fullmatch, folders)}
        if matches := list(filter(None, map(MASK_FILE.search, names))):
            stems = set(map(_stem, names))
            paired = (each for each in matches if each.string[: each.start()] in stems)
            masks |= {each.string: f'*_{each[1]}.*' for each in paired}
        self.skipped_files.update(masks.values())
        return [name for name in names if name not in masks] if masks else names

    def _should_enter(self, folder: Path) -> bool:
        """Return whether to enter `folder`. Work dirs and repeats are skipped."""
        if is_work_dir(folder):
            return False
        real = folder.resolve()
        if not folder.is_symlink():
            return real not in self._trees
        if self._root.is_relative_to(real):  # It would include the other splits.
            return False
        for ancestor in (real, *real.parents):
            if ancestor in self._trees:
                return False
            if is_hidden(ancestor.name):
                break
        self._trees.add(real)
        return True


def _stem(name: str) -> str:
    return name.rpartition('.')[0]


def _contains_images(folder: str) -> bool:
    if not os.access(folder, os.R_OK):
        return False
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(ALL_IMAGE_SUFFIXES) for entry in entries)
