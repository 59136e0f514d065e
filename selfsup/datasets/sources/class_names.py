"""Decide whether folder names or the values in a column are class names."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from selfsup.datasets.io.decode import ALL_IMAGE_SUFFIXES

IMAGE_FOLDERS = frozenset(
    ['image', 'images', 'img', 'imgs', 'jpegimages', 'leftimg8bit']
)
# The names of splits, with the usual one first.
TRAIN_NAMES = ('train', 'training')
VAL_NAMES = ('val', 'valid', 'validation')
TEST_NAMES = ('test', 'testing')
_SPLIT_WORD = rf'({"|".join(TRAIN_NAMES + VAL_NAMES + TEST_NAMES)})[_-]?(set|\d*)'
_SPLIT = re.compile(_SPLIT_WORD, re.IGNORECASE)
_WITH_SPLIT = re.compile(rf'(.*[ _-])?{_SPLIT_WORD}([ _-].*)?', re.IGNORECASE)
# Matches a missing label, several numbers, a number with extra fields, or a file name.
# For a missing label, mmpretrain writes −1 and spreadsheets write #N/A or similar.
_NO_LABEL = re.compile(
    r'|-1|NA|N/A|<NA>|[Nn]a[Nn]|NULL|null|#[A-Z/0]+[!?]|#N/A'
    r'|\d+[ ,;|]+(?:[\d ,;|]+|train|val|test)|.*[\t|].*'
    rf'|.*(?:{"|".join(map(re.escape, ALL_IMAGE_SUFFIXES))})'
)


def normalize_name(name: str) -> str:
    """Normalise Unicode to NFC, because macOS stores accents in another form."""
    return unicodedata.normalize('NFC', name)


def splits_among(names: Collection[str]) -> list[str]:
    """Return the names that look like dataset splits, if there are at least two.

    A single such name is not enough, because `train` can be a class.
    """
    if all(map(_WITH_SPLIT.fullmatch, names)):  # as in train_images and test_images
        splits = list(names)
    else:
        splits = [name for name in names if _SPLIT.fullmatch(name)]
    return splits if len(splits) > 1 else []


def split_role(name: str) -> str | None:
    """Return 'train', 'val' or 'test' if `name` is that of a split, as in Val2017."""
    match = _WITH_SPLIT.fullmatch(name)
    roles = dict(train=TRAIN_NAMES, val=VAL_NAMES, test=TEST_NAMES)
    return next((r for r in roles if match and match[2].lower() in roles[r]), None)


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Return the distinct names in order, which is numeric if all are numbers."""
    distinct = set(names)
    numeric = all(name.isdecimal() for name in distinct)
    return sorted(distinct, key=lambda name: (numeric and int(name), name))


def why_not_classes(folders: Collection[str], root: object) -> str:
    """Return why the subfolders of `root` are not classes, or '' if they may be."""
    if splits := splits_among(folders):
        return (
            f'Its folders {", ".join(splits)} are splits, not classes. Pass one of '
            f'them, such as {root}/{splits[-1]}.'
        )
    if image_dirs := [name for name in folders if name.lower() in IMAGE_FOLDERS]:
        return (
            f'Its folder {image_dirs[0]} is not a class. If the class folders are '
            f'inside it, pass {root}/{image_dirs[0]}.'
        )
    return ''


def first_non_class(labels: Collection[str]) -> str | None:
    """Return the first label that is missing or is not a single class, if any."""
    known = set(labels)
    for label in labels:
        parts = [part.strip() for part in re.split('[,;]', label)]
        if _NO_LABEL.fullmatch(label) or (len(parts) > 1 and known.issuperset(parts)):
            return label
    return None
