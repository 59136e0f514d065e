"""Boxes and polygons in YOLO's text files, with or without a `data.yaml`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from selfsup.datasets import ImageFolder
from selfsup.datasets.io.decode import decoded_size
from selfsup.errors import Unreadable, UserError, one_line
from selfsup.evaluation.transfer.data.any_layout import by_name, is_image
from selfsup.evaluation.transfer.data.base import Annotated, DataOptions
from selfsup.evaluation.transfer.data.coco import COCOInstances
from selfsup.evaluation.transfer.data.layouts import (
    Listing,
    listing_of,
    read_lines,
    split_names,
)

_NAME_FILES = ('classes.txt', 'obj.names', 'classes.names', '_darknet.labels')
_TOLERANCE = 0.01  # Rounding puts some coordinates a little outside 0 to 1.
_MAX_CLASSES = 10_000


def open_yolo(
    root: Path, role: str, options: DataOptions, train: Any, masks: bool
) -> 'YOLOLabels | None':
    """Open the 'train' or 'test' split of a YOLO folder, or return None."""
    file, settings = _read_settings(root)
    if 'train' in settings:
        listing = _declared_split(root, file, settings, role, options)
    else:
        listing = by_name(root, role, options, ['.txt'], 'empty')
    if listing is None:
        return None
    names = _class_names(root, settings.get('names', options.classes))
    return YOLOLabels(
        root, listing, options, train, masks, names, 'kpt_shape' in settings
    )


def _read_settings(root: Path) -> tuple[Path, dict[str, Any]]:
    """Return the YAML file that has `names`, and its contents, which may be empty."""
    found = {}
    for file in sorted(root.iterdir()):
        if file.suffix.lower() in ('.yaml', '.yml') and file.name[0] != '.':
            try:
                # Read every value as text: YAML would turn the class `no` into False.
                settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise UserError(
                    f'{file} is not valid YAML: {one_line(error)}'
                ) from error
            if isinstance(settings, dict) and settings.keys() & {'names', 'nc'}:
                found[file] = settings
    if len(found) > 1:
        names = ' and '.join(file.name for file in found)
        raise UserError(f'{names} in {root} each describe a dataset. Keep one of them.')
    return next(iter(found.items()), (root, {}))


def _class_names(root: Path, names: Any) -> dict[int, str] | None:
    """Return the declared name of each class number, if there are any."""
    if isinstance(names, dict):
        if not all(map(str.isdecimal, names)):
            raise UserError(f'The keys of `names` in {root} must be class numbers.')
        return {int(number): name for number, name in names.items()}
    if isinstance(names, int):
        names = map(str, range(names))
    elif not isinstance(names, list | tuple):
        files = (
            f
            for n in range(4)
            for name in _NAME_FILES
            for f in sorted(root.glob('*/' * n + name))
        )
        names = (file := next(files, None)) and read_lines(file)
    return dict(enumerate(names)) if names else None


def _declared_split(
    root: Path, file: Path, settings: dict[str, Any], role: str, options: DataOptions
) -> Listing | None:
    for split in split_names(role, options):
        entry = settings.get(split)
        # Small sets often name their training images as `val` too.
        is_train = (
            role == 'test' and entry == settings['train'] and not options.test_split
        )
        if not entry or entry in ('null', '~') or is_train:
            continue
        entries = entry if isinstance(entry, list) else [entry]
        images = [x for each in entries for x in _images(root, file, settings, each)]
        pairs = {os.path.relpath(x, root): _label_file(root, x) for x in images}
        if role == 'train' or any(pairs.values()):  # Test sets may have no labels.
            return listing_of(root, split, pairs, options, 'empty')
    return None


def _locate(root: Path, written: str, file: Path, base: str = '') -> Path:
    """Return the place below `root` that has the longest end of a written path.

    The path is often another machine's. It is used as it is only if none is found.
    """
    path = PurePosixPath(base.replace('\\', '/'), written.replace('\\', '/'))
    parts = [part for part in path.parts if part not in ('/', '..')]
    # One name alone, such as `images`, could be another split's.
    shortest = (
        2
        if len(parts) > 1 and parts[-1].lower() == 'images' and root.name != parts[-2]
        else 1
    )
    ends = (root.joinpath(*parts[n:]) for n in range(len(parts) - shortest + 1))
    if found := next((x for x in (*ends, root / path) if x.exists()), None):
        return found
    raise UserError(f'{file} names {written}, but no end of that path is in {root}.')


def _images(
    root: Path, file: Path, settings: dict[str, Any], entry: str
) -> Iterator[Path]:
    place = _locate(root, entry, file, settings.get('path', ''))
    if place.is_dir():
        folder = ImageFolder(place)
        yield from (Path(folder.path(index)) for index in range(len(folder)))
        return
    for line in read_lines(place):
        if not is_image(PurePosixPath(line)):
            raise UserError(f'{place} lists {line!r}, which is not an image.')
        yield _locate(root, line, place)


def _label_file(root: Path, image: Path) -> str:
    """Return an image's file in the matching `labels` folder or next to it, or ''."""
    parts = list(image.with_suffix('.txt').parts)
    files = [Path(*parts)]
    if places := [
        n for n, part in enumerate(parts) if part.lower() in ('images', 'jpegimages')
    ]:
        before, after = parts[: places[-1]], parts[places[-1] + 1 :]
        files[:0] = (Path(*before, x, *after) for x in ('labels', 'Labels', 'LABELS'))
    files += [file.with_suffix('.TXT') for file in files]
    return next((os.path.relpath(file, root) for file in files if file.is_file()), '')


class YOLOLabels(COCOInstances):
    """A split with one YOLO text file for each image. It is scored like COCO.

    Args:
        train: The training split, whose classes are reused. None if this is it.
        masks: Whether to read polygons as instance masks.
        names: The name of each class number. By default the numbers are the names.
        has_keypoints: Whether the values after a box are keypoints, which are ignored.
    """

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        train: Any,
        masks: bool,
        names: dict[int, str] | None,
        has_keypoints: bool,
    ) -> None:
        Annotated.__init__(self, root, listing.images, listing.split, options)
        self.masks, self._has_keypoints = masks, has_keypoints
        self.remarks += listing.remarks
        self._sizes = np.ones((len(self), 2), int)
        files = [root / name if name else None for name in listing.annotations]
        objects = self.read_each(lambda n: self._parse(n, files[n], names), [])
        numbers = sorted({each['category_id'] for image in objects for each in image})
        names = names or {number: str(number) for number in numbers}
        self.classes = (
            train.classes
            if train
            else list(dict.fromkeys(names[n] for n in sorted(names)))
        )
        if not numbers and not train:
            raise UserError(
                f'No annotation of {listing.split} in {root} has an object.'
            )
        indices = {name: index for index, name in enumerate(self.classes)}
        if unknown := [names[n] for n in numbers if names[n] not in indices]:
            raise UserError(
                f'{listing.split} in {root} has objects of class {unknown[0]!r}, which '
                'is not a class of the training split.'
            )
        for each in (each for image in objects for each in image):
            each['category_id'] = indices[names[each['category_id']]]
        self.set_objects(objects, train)

    def _parse(
        self, index: int, file: Path | None, names: dict[int, str] | None
    ) -> list[dict[str, Any]]:
        """Validate a label file, and return its objects in pixels, as COCO has them."""
        lines = (
            dict.fromkeys(read_lines(file)) if file else {}
        )  # Repeats are one object.
        if lines:
            self._sizes[index] = self.annotated_size(index, None, file) or (1, 1)
        else:  # Its orientation does not matter.
            with suppress(Unreadable):
                self._sizes[index] = decoded_size(self.path(index))
        objects = []
        for line in lines:
            try:
                objects.append(self._object(line, self._sizes[index], names))
            except ValueError as reason:
                raise UserError(
                    f'{file} has the line {line[:60]!r}: {reason}.'
                ) from reason
        return objects

    def _object(
        self, line: str, size: np.ndarray, names: dict[int, str] | None
    ) -> dict[str, Any]:
        number, *values = map(float, line.split())
        if number not in (names or range(_MAX_CLASSES)):
            raise ValueError(f'{number:g} is not one of the class numbers')
        values = values[:4] if self._has_keypoints else values
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                'a class must be followed by a box, or by three or more points'
            )
        points = np.reshape(values, (-1, 2))
        if not (np.abs(points - 0.5) <= 0.5 + _TOLERANCE).all():
            raise ValueError(
                'coordinates must be fractions of the image size, from 0 to 1'
            )
        if is_box := len(points) == 2:
            if self.masks:
                raise ValueError(
                    'it is a box. To use only boxes, set model.masks=False'
                )
            points = points[0] + np.outer([-0.5, 0.5], points[1].clip(0))
        points = points.clip(0, 1) * size[::-1]
        (x, y), (width, height) = points.min(0).tolist(), np.ptp(points, 0).tolist()
        return dict(
            bbox=[x, y, width, height],
            category_id=int(number),
            iscrowd=0,
            area=width * height if is_box else _polygon_area(points),
            segmentation=[points.ravel().tolist()] if self.masks else None,
        )


def _polygon_area(points: np.ndarray) -> float:
    x, y = points.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2
