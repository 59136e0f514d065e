"""Detect the layout of a data folder, and open its training and test splits."""

from pathlib import Path
from typing import Any

from selfsup.errors import UserError
from selfsup.evaluation.transfer.data import layouts
from selfsup.evaluation.transfer.data.any_layout import by_name
from selfsup.evaluation.transfer.data.base import Annotated, DataOptions
from selfsup.evaluation.transfer.data.coco import (
    COCOInstances,
    find_file,
    find_unsplit_file,
)
from selfsup.evaluation.transfer.data.maps import MAP_SUFFIXES, ClassMaps, DepthMaps
from selfsup.evaluation.transfer.data.voc import VOCBoxes
from selfsup.evaluation.transfer.data.yolo import open_yolo

_LAYOUTS = {
    'boxes': 'Pascal VOC XML files, a COCO file, or YOLO text files',
    'instances': 'a COCO file, or YOLO polygons',
    'classes': 'images with maps of the same name in a folder such as annotations or '
    'masks',
    'depth': 'images with maps of the same name in a folder such as annotations or '
    'depth',
}


class NoAnnotations(UserError):
    """A folder has no annotations of the type that was asked for."""


def open_splits(
    kind: str, data: Path, val_data: Path | None, options: DataOptions
) -> tuple[Annotated, Annotated | None]:
    """Return the training split and any test split, with all annotations validated.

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
        raise NoAnnotations(
            f'{data} has no training split in a layout that this task reads: '
            f'{_LAYOUTS[kind]}.'
        )
    test = _open(kind, val_data or data, 'test', options, train)
    if test is None and val_data and not options.test_split:
        test = _open(kind, val_data, 'train', options, train)
    if test is None and (val_data or options.test_split):
        raise UserError(
            f'{val_data or data} has no split to score, such as '
            f'{options.test_split or "val"}.'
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
    if kind in ('classes', 'depth'):
        listing = (
            layouts.paired(root, role, options, MAP_SUFFIXES)
            or layouts.cityscapes(root, role, options)
            or layouts.voc(root, role, options, boxes=False)
            or by_name(root, role, options, MAP_SUFFIXES)
        )
        maps: Any = ClassMaps if kind == 'classes' else DepthMaps
        return listing and maps(root, listing, options, train)
    classes, masks = train and train.classes, kind == 'instances'
    if not masks and (
        listing := layouts.voc(root, role, options, boxes=True)
        or layouts.paired(root, role, options, ['.xml'])
    ):
        return VOCBoxes(root, listing, classes, options)
    if file := find_file(root, layouts.split_names(role, options)):
        return COCOInstances(root, file, options, train, masks)
    if not masks and (listing := by_name(root, role, options, ['.xml'])):
        return VOCBoxes(root, listing, classes, options)
    if yolo := open_yolo(root, role, options, train, masks):
        return yolo
    if (
        role == 'train'
        and not options.train_split
        and (file := find_unsplit_file(root))
    ):
        return COCOInstances(root, file, options, train, masks)
    return None
