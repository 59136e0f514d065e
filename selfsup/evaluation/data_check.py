"""Find what is wrong with a dataset, with no config and no weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.datasets.declared_splits import open_declared_splits
from selfsup.datasets.screening import Screened, read_ids
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.skip_unreadable import check_listing
from selfsup.datasets.splits import random_subset
from selfsup.errors import InvalidPixels, construct
from selfsup.evaluation.near_copies import MAX_IMAGES, crossing_copies
from selfsup.evaluation.transfer.data.any_layout import UNSPLIT
from selfsup.evaluation.transfer.data.base import Annotated, CheckingOptions
from selfsup.evaluation.transfer.data.opening import NoAnnotations, open_splits

_BLANK = 'is blank: all its pixels have the same value.'
_MAX_LISTED, _MAX_CLASSES_LISTED = 20, 200


@dataclass
class SplitCheck:
    """The findings for one split.

    Attributes:
        counts: The number of images of each class, or of objects if it has boxes.
        unreadable, blank: A message for each such image.
        doubly_labelled: The paths of equal images that have different labels.
        repeats: The paths of images that equal an earlier one.
    """

    where: str
    images: int
    counts: dict[str, int]
    unreadable: list[str]
    blank: list[str]
    doubly_labelled: list[str]
    repeats: list[str]


@dataclass
class DataCheck:
    """The findings for a dataset.

    Attributes:
        kind: 'images', or the annotation type.
        splits: The findings for 'train', and for 'val' if there is one.
        crossing: The paths of each validation image and its near-copy in training.
    """

    kind: str
    splits: dict[str, SplitCheck] = field(default_factory=dict)
    bad_annotations: list[str] = field(default_factory=list)
    crossing: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def problems(self) -> Iterator[tuple[str, list[str]]]:
        """Yield a title and the messages for each kind of problem that was found."""
        found = [('bad annotation(s)', self.bad_annotations)]
        for name, split in self.splits.items():
            found += [
                (f'unreadable image(s) in {name}', split.unreadable),
                (f'blank image(s) in {name}', split.blank),
                (
                    f'image(s) in {name} that also have another label',
                    split.doubly_labelled,
                ),
            ]
        train, val = self.splits['train'], self.splits.get('val')
        unseen = [
            c
            for c, n in (val.counts if val else {}).items()
            if n and not train.counts.get(c)
        ]
        found.append(('class(es) in val that train lacks', unseen))
        pairs = [f'{val} and {train}' for val, train in self.crossing]
        found.append(('image(s) in val with a copy or near-copy in train', pairs))
        return ((f'{len(items):,} {title}', items) for title, items in found if items)

    def lines(self) -> Iterator[str]:
        """Yield the findings as console lines."""
        for name, split in self.splits.items():
            repeats = (
                f', of which {len(split.repeats):,} repeat another'
                if split.repeats
                else ''
            )
            yield f'{name}: {split.images:,} images in {split.where}{repeats}'
        names = list(
            dict.fromkeys(c for each in self.splits.values() for c in each.counts)
        )
        if names:
            title = 'objects of' if self.kind == 'boxes' else 'images with'
            width = max(map(len, [title, *names])) + len(' class')
            yield f'  {title + " class":<{width}}' + ''.join(
                f'{n:>10}' for n in self.splits
            )
        for name in names[:_MAX_CLASSES_LISTED]:
            counts = (each.counts.get(name, 0) for each in self.splits.values())
            yield f'  {name:<{width}}' + ''.join(f'{count:>10,}' for count in counts)
        if len(names) > _MAX_CLASSES_LISTED:
            yield f'  and {len(names) - _MAX_CLASSES_LISTED:,} more classes'
        yield from self.notes
        for title, items in (problems := list(self.problems())):
            yield f'Problem: {title}'
            yield from (f'  {item}' for item in items[:_MAX_LISTED])
            if len(items) > _MAX_LISTED:
                yield f'  and {len(items) - _MAX_LISTED:,} more'
        if not problems:
            yield 'No problem was found.'


def check_data(
    data: Any, val_data: Any, data_options: dict[str, Any], workers: int
) -> DataCheck:
    """Read every image and annotation of both splits. Call it on all ranks.

    Args:
        data_options: The `data` section of a transfer config.
    """
    options = construct(CheckingOptions, data_options, 'data')
    kind, sets = _open_annotated(data, val_data, options) or (
        'images',
        _open_plain(data, val_data),
    )
    result = DataCheck(kind, bad_annotations=sorted(options.problems))
    for name, (images, where) in sets.items():
        result.splits[name] = _check_split(images, str(where), workers)
        result.notes += [*getattr(images, 'remarks', ()), *check_listing(images, 1)]
        if not images.classes:
            result.notes.append(
                f'{where} has no labels. {images.unlabelled_because}'.strip()
            )
    if 'val' in sets:
        train, val = (
            random_subset(images, MAX_IMAGES // 2) for images, _ in sets.values()
        )
        result.crossing = crossing_copies(train, val, workers)
    elif sets['train'][0].classes:
        result.notes.append(
            'There is no validation split. Commands that need one make it.'
        )
    return result


def _open_annotated(
    data: Any, val_data: Any, options: CheckingOptions
) -> tuple[str, dict] | None:
    """Return the annotation type and the splits, if the folder has annotation files."""
    if not (
        isinstance(data, str | Path) and (root := Path(data).expanduser()).is_dir()
    ):
        return None
    val_root = Path(val_data).expanduser() if val_data else None
    kinds = ['depth'] if options.metres_per_unit else ['boxes', 'classes']
    for kind in kinds:
        try:
            train, val = open_splits(kind, root, val_root, options)
        except NoAnnotations:
            continue
        sets = dict(train=(train, _describe(train, root)))
        return kind, sets | (
            dict(val=(val, _describe(val, val_root or root))) if val else {}
        )
    return None


def _describe(images: Annotated, root: Path) -> str:
    return (
        str(root) if images.split == UNSPLIT else f'the {images.split} split of {root}'
    )


def _open_plain(data: Any, val_data: Any) -> dict[str, Any]:
    train, val = open_declared_splits(data)
    if val_data:
        return dict(train=train, val=(open_dataset(val_data), val_data))
    return dict(train=train, val=val) if val else dict(train=train)


def _refuse_blank(image: np.ndarray) -> None:
    if (image[0] == image[0, 0]).all() and (image == image[0]).all():
        raise InvalidPixels(_BLANK)


def _check_split(images: ImageSource, where: str, workers: int) -> SplitCheck:
    ids, errors = read_ids(images, _refuse_blank, workers)
    screened = Screened(images, ids, errors)
    conflicts = screened.conflicts
    if isinstance(images, Annotated):
        found = [images.classes_in(index) for index in range(len(images))]
        counts = np.bincount(np.concatenate(found), minlength=len(images.classes))
        firsts = screened.indices[screened.places]
        differs = [
            n for n in screened.repeats if sorted(found[n]) != sorted(found[firsts[n]])
        ]
        conflicts = np.union1d(differs, firsts[differs]).astype(int)
    elif images.labels.ndim == 2:
        counts = (images.labels == 1).sum(0)
    else:
        counts = np.bincount(
            images.labels[images.labels >= 0], minlength=len(images.classes)
        )
    by_class = dict(zip(images.classes, counts.tolist(), strict=True))
    return SplitCheck(
        where,
        len(images),
        by_class | dict.fromkeys(images.empty_classes, 0),
        unreadable=[text for text in errors.values() if not text.endswith(_BLANK)],
        blank=[images.path(n) for n, text in errors.items() if text.endswith(_BLANK)],
        doubly_labelled=screened.paths(
            conflicts[ids[conflicts].argsort(kind='stable')]
        ),
        repeats=screened.paths(screened.repeats),
    )
