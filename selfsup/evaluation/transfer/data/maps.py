"""Per-pixel class and depth annotations, read as raw values from image files."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from selfsup.datasets.io.decode import orientation_of, undo_orientation
from selfsup.datasets.screening import pixel_id
from selfsup.errors import UserError, check_positive
from selfsup.evaluation.transfer.data.base import (
    VOID,
    Annotated,
    DataOptions,
    Packed,
    Target,
    in_threads,
)
from selfsup.evaluation.transfer.data.class_values import ClassValues, MapValues
from selfsup.evaluation.transfer.data.layouts import Listing
from selfsup.metrics import pixels

# Lossless formats only: JPEG compression would change the values.
MAP_SUFFIXES = ('.png', '.tif', '.tiff', '.bmp', '.pgm')


def read_values(file: Path) -> np.ndarray:
    """Return a file's raw (H, W) values. For a palette image, these are the indices."""
    try:
        with Image.open(file) as image:
            # Pillow would rescale a PGM, and reduce 16-bit colour to 8 bits.
            altered = image.format == 'PPM' or image.mode in ('RGB', 'RGBA')
            values: Any = np.asarray(ImageOps.exif_transpose(image))
        if altered:
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
            values = cv2.imdecode(np.fromfile(file, np.uint8), flags)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f'{file} is empty, truncated, too large or not an image.'
        ) from error
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise UserError(
            f'{file} is in colour. Save it with one value per pixel, as a greyscale or '
            'palette image.'
        )
    return values[..., 0]


def _read_palette(file: Path) -> np.ndarray | None:
    """Return a file's (256, 3) RGB palette, or None if it has none."""
    with Image.open(file) as image:
        if image.mode != 'P':
            return None
        return np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)


class _Maps(Annotated):
    """Base class of splits with one annotation image for each image."""

    def __init__(self, root: Path, listing: Listing, options: DataOptions) -> None:
        super().__init__(root, listing.images, listing.split, options)
        self.remarks += listing.remarks
        if '' in listing.annotations:
            raise UserError(
                f'{self.path(listing.annotations.index(""))} has no map, and a map '
                'cannot be empty. Set data.unannotated=skip.'
            )
        self._files = Packed(listing.annotations)

    def file(self, index: int) -> Path:
        """Return the path of an image's annotation file."""
        return self.root / self._files[index]

    def values(self, index: int) -> np.ndarray:
        """Return the raw (H, W) values, oriented like the decoded image."""
        values = read_values(file := self.file(index))
        if self.options.annotated_on == 'stored':
            return undo_orientation(values, orientation_of(file))
        return values

    def checked_values(self, index: int) -> np.ndarray:
        """Return `values`, after checking that their size matches the image."""
        values, file = self.values(index), self.file(index)
        self.annotated_size(index, values.shape, file, orientation_of(file))
        return values


class ClassMaps(_Maps):
    """A semantic segmentation split.

    Args:
        train: The training split, whose classes are reused. None if this is the
            training split, which infers the classes from its own maps.
    """

    class_values: ClassValues
    metric = 'mIoU'

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        train: 'ClassMaps | None',
    ) -> None:
        super().__init__(root, listing, options)
        files, ids = zip(
            *self.read_each(self._scan, (MapValues([], [], {}), 0)), strict=True
        )
        if train:
            self.class_values = train.class_values
        elif listing.annotations[0].endswith('_gtFine_labelIds.png'):
            self.class_values = ClassValues.of_cityscapes(root)
        else:
            self.class_values = ClassValues(files, options, root)
            self.remarks += self.class_values.remarks
        self.classes = self.class_values.classes

        def table(index: int) -> tuple[list[int], list[int]]:
            numbers = self.class_values.numbers_in(files[index], self.file(index))
            return files[index].present, numbers

        tables = self.read_each(table, ([], []))
        self._tables = Packed(tables)
        self.note_annotations(zip(ids, tables, strict=True))

    def _scan(self, index: int) -> tuple[MapValues, int]:
        values = self.checked_values(index)
        return MapValues.of(values, _read_palette(self.file(index))), pixel_id(values)

    def classes_in(self, index: int) -> np.ndarray:
        return np.setdiff1d(self._tables[index][1], [VOID]).astype(int)

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        present, class_indices = self._tables[index]
        positions = np.searchsorted(present, self.values(index))
        return dict(map=np.array(class_indices, np.int16)[positions])

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        truth = self.target(index, ())['map'][window]
        return pixels.class_counts(prediction['map'], truth, len(self.classes))

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        return pixels.iou_scores(np.sum([*records.values()], 0), self.classes)


class DepthMaps(_Maps):
    """A depth estimation split. Targets are in metres.

    Zero, the maximum of an integer dtype, and non-finite values are void.

    Args:
        train: The training split, whose dtype the maps must have. None if this is the
            training split.

    Attributes:
        dtype: The dtype that all depth files share.
    """

    dtype: np.dtype
    metric = 'delta1'

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        train: 'DepthMaps | None',
    ) -> None:
        super().__init__(root, listing, options)
        if options.metres_per_unit is None:
            raise UserError(
                'Depth maps do not store their unit. Set --cfg-options '
                'data.metres_per_unit: 0.001 for millimetres, 0.00390625 for KITTI, or '
                '1 for metres.'
            )
        check_positive('metres_per_unit', options.metres_per_unit)
        self.metres_per_unit = options.metres_per_unit
        dtypes, ids = zip(*in_threads(self._scan, range(len(self))), strict=True)
        self.note_annotations(ids)
        self.dtype = train.dtype if train else dtypes[0]
        for index, dtype in enumerate(dtypes):
            if dtype != self.dtype:
                raise UserError(
                    f'{self.file(index)} is {dtype} but other depth maps are '
                    f'{self.dtype}, so their units may differ. Save all of them with '
                    'the same dtype and unit.'
                )

    def _scan(self, index: int) -> tuple[np.dtype, int]:
        values = self.checked_values(index)
        return values.dtype, pixel_id(values)

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        values = self.values(index)
        highest = np.inf if values.dtype.kind == 'f' else np.iinfo(values.dtype).max
        metres = values.astype(np.float32) * np.float32(self.metres_per_unit)
        return dict(map=np.where((values > 0) & (values < highest), metres, VOID))

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        return pixels.depth_sums(
            prediction['map'], self.target(index, ())['map'][window]
        )

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        return pixels.depth_scores(np.sum([*records.values()], 0))
