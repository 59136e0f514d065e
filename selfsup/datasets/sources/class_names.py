"""Telling whether some names, of folders or in a column, are classes."""

import re
import unicodedata
from collections.abc import Collection

from selfsup.datasets.io.decode import PICTURE_SUFFIXES

IMAGE_FOLDERS = frozenset(
    ['image', 'images', 'img', 'imgs', 'jpegimages', 'leftimg8bit']
)
_SPLIT_WORD = r'(train(ing)?|val(id(ation)?)?|test(ing)?)[_-]?(set|\d*)'
_SPLIT = re.compile(_SPLIT_WORD, re.IGNORECASE)
_WITH_SPLIT = re.compile(rf'(.*[ _-])?{_SPLIT_WORD}([ _-].*)?', re.IGNORECASE)
# None, several numbers, a number with more fields, or a file. mmpretrain writes −1 for
# none, and spreadsheets #N/A and the like.
_NO_LABEL = re.compile(
    r'|-1|NA|N/A|<NA>|[Nn]a[Nn]|NULL|null|#[A-Z/0]+[!?]|#N/A'
    r'|\d+[ ,;|]+(?:[\d ,;|]+|train|val|test)|.*[\t|].*'
    rf'|.*(?:{"|".join(map(re.escape, PICTURE_SUFFIXES))})'
)


def normalize_name(name: str) -> str:
    """Return one spelling for accents, which macOS stores in another form."""
    return unicodedata.normalize('NFC', name)


def splits_among(names: Collection[str]) -> list[str]:
    """Return the names of splits, if there are several. One `train` may be a class."""
    if all(map(_WITH_SPLIT.fullmatch, names)):  # as in train_images and test_images
        splits = list(names)
    else:
        splits = [name for name in names if _SPLIT.fullmatch(name)]
    return splits if len(splits) > 1 else []


def first_non_class(labels: Collection[str]) -> str | None:
    """Return a label of a list that stands for no class, or for several."""
    known = set(labels)
    for label in labels:
        parts = [part.strip() for part in re.split('[,;]', label)]
        if _NO_LABEL.fullmatch(label) or (len(parts) > 1 and known.issuperset(parts)):
            return label
    return None
