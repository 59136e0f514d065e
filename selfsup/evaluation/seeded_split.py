"""Split a dataset that has no validation set: stratified, and with copies together."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.errors import UserError
from selfsup.evaluation.near_copies import MAX_IMAGES, find_near_copies, read_thumbnails
from selfsup.fileio import make_work_dir, write_csv

VAL_FRACTION = 0.2
_SEED = 0  # Not --seed: the runs that are compared must be scored on the same images.


def copy_groups(images: ImageSource, workers: int) -> np.ndarray:
    """Return (N,) numbers that copies and near-copies share. Call it on all ranks."""
    if len(images) > MAX_IMAGES:
        raise UserError(
            f'A split is made for at most {MAX_IMAGES:,} images, but there are '
            f'{len(images):,}. Pass --val-data, and set no holdout.'
        )
    return on_rank0_with_all_cores(
        lambda: find_near_copies(read_thumbnails(images, workers)).groups()
    )


def rarest_classes(classes: Sequence[Any]) -> np.ndarray:
    """Given each image's class indices, return its rarest class, or else -1."""
    counts = np.bincount(
        np.concatenate([np.unique(each) for each in classes]).astype(int)
    )
    return np.array([min(each, key=counts.__getitem__, default=-1) for each in classes])


def strata_of(images: ImageSource) -> np.ndarray:
    """Return the (N,) class by which to stratify each image."""
    if images.labels.ndim == 1:
        return images.labels
    return rarest_classes([np.flatnonzero(row == 1) for row in images.labels])


def choose_held_out(
    strata: np.ndarray, groups: np.ndarray, fraction: float
) -> np.ndarray:
    """Return an (N,) bool mask of about `fraction` of each stratum, in whole groups.

    Every stratum keeps an image that is not chosen, and gives one if it can.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, strata, left = np.unique(strata, return_inverse=True, return_counts=True)
    wanted = np.maximum(1, np.round(fraction * left))
    members = np.split(groups.argsort(kind='stable'), sizes.cumsum()[:-1])
    chosen = np.zeros(len(groups), bool)
    for group in np.random.default_rng(_SEED).permutation(len(sizes)):
        own, counts = np.unique(strata[members[group]], return_counts=True)
        if ((counts < 2 * wanted[own]) & (counts < left[own])).all():
            chosen[members[group]] = True
            wanted[own] -= counts
            left[own] -= counts
    return chosen


def announce_split(
    train: ImageSource, val: ImageSource, where: object, work_dir: Path | None
) -> str:
    """Save a split that was made for `where`, and return a note that says so.

    Call it on all ranks.
    """
    if not len(val):
        raise UserError(
            f'{where} has no validation split, and too few distinct images to make '
            'one. Pass --val-data.'
        )
    digest = hashlib.sha256(f'{train.identity()} {val.identity()}'.encode()).hexdigest()
    path = (work_dir or Path('work_dirs')) / f'split_{digest[:8]}.csv'

    def save() -> None:
        make_work_dir(path.parent)
        rows = [*_rows(train, 'train'), *_rows(val, 'val')]
        write_csv(path, ['path', 'label', 'split'], rows)

    on_rank0_with_all_cores(save)
    return (
        f'{where} has no labelled validation split, so {len(val):,} of its '
        f'{len(train) + len(val):,} images are scored and not trained on: the same '
        f'fraction of each class, with near-copies on one side. The split is in {path}'
    )


def _rows(images: ImageSource, split: str) -> Iterator[list[str]]:
    for index in range(len(images)):
        yield [
            str(Path(images.path(index)).absolute()),
            images.label_text(index),
            split,
        ]
