"""Detect the layout of a data folder, and open its training and test splits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from selfsup.errors import UserError
from selfsup.evaluation.transfer.data import layouts
from selfsup.evaluation.transfer.data.base import Annotated, DataOptions
from selfsup.evaluation.transfer.data.coco import COCOInstances, find_file
from selfsup.evaluation.transfer.data.maps import MAP_SUFFIXES, ClassMaps, DepthMaps
from selfsup.evaluation.transfer.data.voc import VOCBoxes

_PAIRED = 'images/train with annotations/train'
_LAYOUTS = {
    'boxes': f'Pascal VOC, COCO, or {_PAIRED} of VOC XML files',
    'instances': 'COCO',
    'classes': f'Pascal VOC, Cityscapes, or {_PAIRED}',
    'depth': _PAIRED,
}


def open_splits(
    kind: str, data: Path, val_data: Path | None, options: DataOptions
) -> tuple[Annotated, Annotated]:
    """Return the training and test splits, with all annotations validated.

    Args:
        kind: The annotation type: 'boxes', 'instances', 'classes' or 'depth'.
        data: The folder with the training split, and by default the test split.
        val_data: Another folder to score. If it has no validation or test split, its
            training split is scored.
    """
    for folder in filter(None, (data, val_data)):
        if not folder.is_dir():
            raise UserError(f'{folder} is not a folder.')
    if (train := _open(kind, data, 'train', options, None)) is None:
        raise UserError(
            f'{data} has no training split in a layout that this task reads: '
            f'{_LAYOUTS[kind]}.'
        )
    test = _open(kind, val_data or data, 'test', options, train)
    if test is None and val_data and not options.test_split:
        (train_split,) = layouts.split_names('train', options)
        fallback = replace(options, test_split=train_split)
        test = _open(kind, val_data, 'test', fallback, train)
    if test is None:
        raise UserError(
            f'{val_data or data} has no split to score, such as val. Pass one with '
            '--val-data; to score the training images, pass the same folder.'
        )
    return train, test


def are_same_files(train: Annotated, test: Annotated) -> bool:
    """Return whether both are the same split of the same folder and files."""
    same_root = train.root.resolve() == test.root.resolve()
    return same_root and (train.split, train.fingerprint()) == (
        test.split,
        test.fingerprint(),
    )


def _open(
    kind: str, root: Path, role: str, options: DataOptions, train: Any
) -> Annotated | None:
    """Open the 'train' or 'test' split in the first matching layout, if any."""
    if kind == 'depth':
        listing = layouts.paired(root, role, options, MAP_SUFFIXES)
        return listing and DepthMaps(root, listing, options, train)
    if kind == 'classes':
        listing = (
            layouts.paired(root, role, options, MAP_SUFFIXES)
            or layouts.cityscapes(root, role, options)
            or layouts.voc(root, role, options, boxes=False)
        )
        return listing and ClassMaps(root, listing, options, train)
    classes = train and train.classes
    if kind == 'boxes' and (
        listing := layouts.voc(root, role, options, boxes=True)
        or layouts.paired(root, role, options, ['.xml'])
    ):
        return VOCBoxes(root, listing, classes, options)
    if not (file := find_file(root, layouts.split_names(role, options))):
        return None
    return COCOInstances(root, file, options, train, masks=kind == 'instances')
