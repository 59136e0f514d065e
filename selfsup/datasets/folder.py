"""A flat, nested or class-per-folder tree of images."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selfsup.datasets.decode import IMAGE_SUFFIXES, looks_like_image
from selfsup.datasets.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS

# What lies beside images by the million, and is not worth opening to find out.
_NO_IMAGES = ('.txt', '.json', '.xml', '.csv', '.cls', '.md', '.db', '.ini', '.xmp')
# What systems keep thumbnails and deleted files in, and we our runs.
_SYSTEM_FOLDERS = ('__MACOSX', '@eaDir', '$RECYCLE.BIN', 'lost+found', 'work_dirs')
_SPLIT = re.compile(r'(train(ing)?|val(id(ation)?)?|test(ing)?)[_-]?(set|\d*)', re.I)


@DATASETS.register_module()
class ImageFolder(ImageFiles):
    """Every image below `root`, in sorted order. `root` may also be one image.

    If all images lie in subfolders, and there are several, these are the classes,
    unless they are splits such as train and val.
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
        self.passed_over = dict(walk.passed_over.most_common())
        if not self.names:
            others = ', '.join(list(self.passed_over)[:5])
            raise UserError(
                f'There are no images ({" ".join(IMAGE_SUFFIXES)}) below {root}'
                + (f', only {others} files.' if others else '.')
            )
        filled = {name: count for name, count in walk.counts.items() if count}
        if len(splits := [name for name in filled if _SPLIT.fullmatch(name)]) > 1:
            self.unlabelled_because = (
                f'Its folders {", ".join(splits)} are splits, not classes. Pass one of '
                f'them, such as {root / splits[-1]}.'
            )
        if len(filled) < 2 or '' in filled or self.unlabelled_because:
            self.classes, self.labels = [], np.full(len(self.names), -1)
            return
        self.classes = sorted(filled)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.repeat([numbers[name] for name in filled], [*filled.values()])
        self.empty_classes = sorted(walk.counts.keys() - filled.keys())


def _is_hidden(name: str) -> bool:
    return name.startswith('.') or name in _SYSTEM_FOLDERS


class _Walk:
    """Lists a tree. Links are followed, but each folder is listed once.

    Attributes:
        counts: The images in each top folder, in the order met. '' is the root itself.
        passed_over: The other files, by suffix.
    """

    def __init__(self, root: Path) -> None:
        self.counts: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()
        self._root = root.resolve()
        self._trees = {self._root}  # and the targets of the links that were followed

    def below(self, folder: str, prefix: str) -> Iterator[str]:
        """Yield images' relative paths in sorted order, holding one folder's names."""
        with os.scandir(folder) as entries:
            names = sorted(filter(None, map(self._name, entries)))
        top = prefix.partition('/')[0]
        if top:
            self.counts[top] += 0
        for name in names:
            if name[-1] != '/':
                self.counts[top] += 1
                yield prefix + name
            elif self._is_new(Path(folder, name)):
                yield from self.below(f'{folder}/{name[:-1]}', prefix + name)

    def _name(self, entry: os.DirEntry) -> str | None:
        """Return an image's name, or a folder's with a slash."""
        name, lower = entry.name, entry.name.lower()
        if _is_hidden(name):
            return None
        # Path's tests, since the entry's own raise for a link to itself.
        kind = Path(entry) if entry.is_symlink() else entry
        if kind.is_dir():
            return name + '/'
        if not kind.is_file():  # A broken link is named when read; a pipe would hang.
            broken = lower.endswith(IMAGE_SUFFIXES) and not Path(entry).exists()
            return name if broken else None
        if lower.endswith(IMAGE_SUFFIXES):
            return name
        if not lower.endswith(_NO_IMAGES) and looks_like_image(entry.path):
            return name
        self.passed_over[Path(lower).suffix or 'suffixless'] += 1
        return None

    def _is_new(self, folder: Path) -> bool:
        if (folder / '.lock').exists() and any(folder.glob('*/config.py')):
            return False  # a run's work dir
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
