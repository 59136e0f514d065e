"""A label or a depth for each pixel, in image files that are read as raw values."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from selfsup.datasets.io.decode import as_stored, orientation_of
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

# JPEG would change the values.
MAP_SUFFIXES = ('.png', '.tif', '.tiff', '.bmp', '.pgm')


def read_values(file: Path) -> np.ndarray:
    """Return the H×W numbers in a file; for a palette, its indices, not its colours."""
    try:
        with Image.open(file) as image:
            # Pillow would rescale a PGM, and cut 16-bit colour down to 8 bits.
            altered = image.format == 'PPM' or image.mode in ('RGB', 'RGBA')
            values: Any = np.asarray(ImageOps.exif_transpose(image))
        if altered:
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
            values = cv2.imdecode(np.fromfile(file, np.uint8), flags)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f'{file} is empty, cut short, too large or not an image.'
        ) from error
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise UserError(
            f'{file} is in colour. Save one value for each pixel: grey or a palette.'
        )
    return values[..., 0]


def _read_palette(file: Path) -> np.ndarray | None:
    """Return the (256, 3) colours of a file's indices, if it has a palette."""
    with Image.open(file) as image:
        if image.mode != 'P':
            return None
        return np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)


class _Maps(Annotated):
    def __init__(self, root: Path, listing: Listing, options: DataOptions) -> None:
        super().__init__(root, listing.images, listing.split, options)
        self._files = Packed(listing.annotations)

    def file(self, index: int) -> Path:
        return self.root / self._files[index]

    def values(self, index: int) -> np.ndarray:
        values = read_values(file := self.file(index))
        if self.options.annotated_on == 'stored':
            return as_stored(values, orientation_of(file))
        return values

    def checked_values(self, index: int) -> np.ndarray:
        values, file = self.values(index), self.file(index)
        self.annotated_size(index, values.shape, file, orientation_of(file))
        return values


class ClassMaps(_Maps):
    """A split. With no `like`, the training split, it reads its classes itself."""

    class_values: ClassValues

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        like: 'ClassMaps | None',
    ) -> None:
        super().__init__(root, listing, options)
        files, ids = zip(*in_threads(self._survey, range(len(self))), strict=True)
        if like:
            self.class_values = like.class_values
        elif listing.annotations[0].endswith('_gtFine_labelIds.png'):
            self.class_values = ClassValues.of_cityscapes(root)
        else:
            self.class_values = ClassValues(files, options, root)
            self.remarks = self.class_values.remarks
        self.classes = self.class_values.classes
        tables = [
            (each.present, self.class_values.numbers_in(each, self.file(index)))
            for index, each in enumerate(files)
        ]
        self._tables = Packed(tables)
        self.note_annotations(zip(ids, tables, strict=True))

    def _survey(self, index: int) -> tuple[MapValues, int]:
        values = self.checked_values(index)
        return MapValues.of(values, _read_palette(self.file(index))), pixel_id(values)

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        present, numbers = self._tables[index]
        places = np.searchsorted(present, self.values(index))
        return dict(map=np.array(numbers, np.int16)[places])

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        truth = self.target(index, ())['map'][window]
        return pixels.class_counts(prediction['map'], truth, len(self.classes))

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        return pixels.iou_scores(np.sum([*records.values()], 0), self.classes)


class DepthMaps(_Maps):
    """Zero, an integer type's highest value, and non-finite values are void."""

    kind: np.dtype

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        like: 'DepthMaps | None',
    ) -> None:
        super().__init__(root, listing, options)
        if options.metres_per_unit is None:
            raise UserError(
                'Depth maps do not tell their unit. Set --cfg-options '
                'data.metres_per_unit: 0.001 for millimetres, 0.00390625 for KITTI, or '
                '1 for metres.'
            )
        check_positive('metres_per_unit', options.metres_per_unit)
        self.metres_per_unit = options.metres_per_unit
        kinds, ids = zip(*in_threads(self._survey, range(len(self))), strict=True)
        self.note_annotations(ids)
        self.kind = like.kind if like else kinds[0]
        for index, kind in enumerate(kinds):
            if kind != self.kind:
                raise UserError(
                    f'{self.file(index)} holds {kind} and other depth maps hold '
                    f'{self.kind}, so their units may differ. Save all alike.'
                )

    def _survey(self, index: int) -> tuple[np.dtype, int]:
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
