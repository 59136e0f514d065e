"""A label or a depth for each pixel, in image files that are read as raw values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from selfsup.downstream.data.base import (
    VOID,
    Annotated,
    DataOptions,
    Packed,
    Target,
    in_threads,
)
from selfsup.downstream.data.layouts import Listing, read_lines
from selfsup.errors import UserError, check_positive
from selfsup.evaluation import pixels

# JPEG would change the values.
MAP_SUFFIXES = ('.png', '.tif', '.tiff', '.bmp', '.pgm')
_MAX_CLASSES = 4096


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


class _Maps(Annotated):
    def __init__(self, root: Path, listing: Listing) -> None:
        super().__init__(root, listing.images, listing.split)
        self._files = Packed(listing.annotations)

    def file(self, index: int) -> Path:
        return self.root / self._files[index]

    def checked_values(self, index: int) -> np.ndarray:
        values = read_values(self.file(index))
        self.check_size(index, values.shape, self.file(index))
        return values


class ClassMaps(_Maps):
    """A split. With no `like`, the training split, it reads its classes itself.

    Attributes:
        numbers: The class, or VOID, that each value in the files stands for.
    """

    numbers: dict[int, int]

    def __init__(
        self,
        root: Path,
        listing: Listing,
        options: DataOptions,
        like: 'ClassMaps | None',
    ) -> None:
        super().__init__(root, listing)
        held = in_threads(
            lambda i: np.unique(self.checked_values(i)).tolist(), range(len(self))
        )
        if like:
            self.classes, self.numbers = like.classes, like.numbers
        elif listing.annotations[0].endswith('_gtFine_labelIds.png'):
            self._number_as_cityscapes()
        else:
            self._number(sorted(set().union(*held)), options)
        for index, values in enumerate(held):
            if strays := [value for value in values if value not in self.numbers]:
                raise UserError(
                    f'{self.file(index)} has the label {strays[0]}, which is none of '
                    f'the {len(self.classes)} classes. Mend it, or set data.void or '
                    'data.classes.'
                )
        self._values, self._numbers = np.array(sorted(self.numbers.items())).T

    def _number_as_cityscapes(self) -> None:
        from torchvision.datasets import Cityscapes

        kinds = [kind for kind in Cityscapes.classes if not kind.ignore_in_eval]
        self.classes = [kind.name for kind in kinds]
        self.numbers = dict.fromkeys(range(34), VOID) | {
            k.id: k.train_id for k in kinds
        }

    def _number(self, present: list[int], options: DataOptions) -> None:
        void = [] if options.void is None else np.atleast_1d(options.void).tolist()
        names: int | Sequence[str] | None = options.classes
        if names is None and (self.root / 'classes.txt').is_file():
            names = read_lines(self.root / 'classes.txt')
        if names is None or isinstance(names, int):
            named = {
                value: str(value) for value in (range(names) if names else present)
            }
        else:
            named = dict(enumerate(names))
        named = {value: name for value, name in named.items() if value not in void}
        if not 2 <= len(named) <= _MAX_CLASSES:
            raise UserError(
                f'The maps of {self.split} in {self.root} have {len(named)} class(es), '
                f'beside the void {void}. If that is a class, set data.void=None.'
            )
        self.classes = list(named.values())
        self.numbers = dict.fromkeys(void, VOID) | {v: n for n, v in enumerate(named)}

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        places = self._values.searchsorted(read_values(self.file(index)))
        return dict(map=self._numbers.astype(np.int16)[places])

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
        metres_per_unit: float | None,
        like: 'DepthMaps | None',
    ) -> None:
        super().__init__(root, listing)
        kinds = in_threads(lambda i: self.checked_values(i).dtype, range(len(self)))
        self.kind = like.kind if like else kinds[0]
        for index, kind in enumerate(kinds):
            if kind != self.kind:
                raise UserError(
                    f'{self.file(index)} holds {kind} and other depth maps hold '
                    f'{self.kind}, so their units may differ. Save all alike.'
                )
        if metres_per_unit is None and self.kind not in (np.uint16, np.int32):
            raise UserError(
                f'{self.file(0)} holds {self.kind}, which does not tell its unit. Set '
                'data.metres_per_unit: 1 if it holds metres.'
            )
        self.metres_per_unit = 0.001 if metres_per_unit is None else metres_per_unit
        check_positive('metres_per_unit', self.metres_per_unit)

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        values = read_values(self.file(index))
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
