"""Several labels for an image: tags in one column, or a 0/1 column for each class."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from selfsup.datasets.sources.class_names import (
    first_non_class,
    normalize_name,
    sorted_classes,
)

_FLAGS = {0.0: 0, 'false': 0, 1.0: 1, 'true': 1}


def tags_to_labels(
    tags: Sequence[Collection[str]], ids: Sequence[int]
) -> tuple[list[str], np.ndarray]:
    """Return the classes and (N, C) labels, where image n has `tags[ids[n]]`."""
    classes = sorted_classes(normalize_name(tag) for each in tags for tag in each)
    indices = {name: index for index, name in enumerate(classes)}
    table = np.zeros((len(tags), len(classes)), np.int8)
    for row, each in zip(table, tags, strict=True):
        row[[indices[normalize_name(tag)] for tag in each]] = 1
    return classes, table[np.asarray(ids)]


def split_tags(cells: Sequence[str], header: str) -> list[list[str]] | None:
    """Split each distinct cell of a label column into tags, if it holds tags.

    In a column named `tags` they are separated by |, ; or a comma, or else by spaces.
    Elsewhere only | separates them, because a class name may contain the others.
    """
    signs = '|;,' if header == 'tags' else '|'
    if any(sign in cell for cell in cells for sign in signs):
        pattern = f'[{signs}]'
    elif header == 'tags':
        pattern = r'\s+'
    else:
        return None
    # pandas writes a list as ['a', 'b'].
    parts = (re.split(pattern, cell) for cell in cells)
    tags = [[t for part in each if (t := part.strip(' []\'"'))] for each in parts]
    distinct = {tag for each in tags for tag in each}
    return None if first_non_class(distinct) is not None else tags


def flags_of(cells: Sequence[str]) -> list[int] | None:
    """Return a row's cells as 0 or 1, or None if any of them is something else."""
    flags = [_flag(cell.strip().lower()) for cell in cells]
    return None if -1 in flags else flags


@lru_cache(64)
def _flag(cell: str) -> int:
    with suppress(KeyError, ValueError):
        return _FLAGS[cell if cell.isalpha() else float(cell)]
    return -1
