"""What the three kinds of annotated images share."""

import hashlib
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from selfsup.datasets.io.decode import (
    MaxDownscale,
    as_stored,
    orientation_of,
    shown_size,
)
from selfsup.datasets.sources.files import ImageFiles
from selfsup.distributed.limits import usable_cores
from selfsup.errors import Unreadable, UserError, check_choice

T = TypeVar('T')
# `boxes` (N, 4) as x0, y0, x1, y1, with `labels` from 0 and perhaps N `masks` (H, W);
# or a `map` (H, W) of class numbers or metres, which is VOID where it does not count.
Target = dict[str, Any]
Size = tuple[int, ...]  # height and width
VOID = -1


@dataclass(frozen=True)
class DataOptions:
    """A transfer config's `data`.

    Attributes:
        train_split: The name of the split to learn from, if not the usual one.
        test_split: The same for the split to score.
        years: In a VOCdevkit, those to learn from; by default all. The first is scored.
        eleven_points: Score VOC boxes as in 2007, not by the area under the curve.
        classes: The number or the names of the labels 0, 1, … in class maps. By default
            the lines of classes.txt, or else the values in the training maps.
        void: The values in class maps that do not count. 'auto' is 255, unless that is
            the foreground of two classes.
        metres_per_unit: Of depth maps, whose files do not tell it.
        annotated_on: For images with an EXIF turn, whether they were annotated as
            'shown' by a viewer or as 'stored'. By default the annotations must tell.
        image_folder: The folder, below the data, in which a COCO file's images lie.
    """

    train_split: str | None = None
    test_split: str | None = None
    years: Sequence[int] = ()
    eleven_points: bool = False
    classes: int | Sequence[str] | None = None
    void: int | Sequence[int] | str | None = 'auto'
    metres_per_unit: float | None = None
    annotated_on: str | None = None
    image_folder: str | None = None

    def __post_init__(self) -> None:
        check_choice('annotated_on', self.annotated_on or 'shown', ['shown', 'stored'])
        if isinstance(self.void, str):
            check_choice('void', self.void, ['auto'])


class Packed(Generic[T]):
    """A list in two arrays, which workers share; Python objects would be copied."""

    def __init__(self, items: Iterable[T]) -> None:
        blobs = [pickle.dumps(item) for item in items]
        self._bytes = np.frombuffer(b''.join(blobs), np.uint8)
        self._starts = np.cumsum([0, *map(len, blobs)])

    def __getitem__(self, index: int) -> T:
        return pickle.loads(
            self._bytes[self._starts[index] : self._starts[index + 1]].data
        )


class Annotated(ImageFiles):
    """One split: images, each with a target, and the way to score predictions.

    Attributes:
        split: Where its list of images came from, for the log and the result.
        remarks: Sentences on any reading of the annotations that is not the plain one.
        most_objects: The most that one image has.
    """

    most_objects = 0

    def __init__(
        self, root: Path, names: Sequence[str], split: str, options: DataOptions
    ) -> None:
        if not names:
            raise UserError(f'{split} in {root} has no images.')
        super().__init__(root, names)
        self.split, self.classes = split, []
        self.labels = np.full(len(names), -1)
        self.options, self.remarks = options, list[str]()
        self._turns_to_undo = np.ones(len(names), np.uint8)
        self._annotations_digest = ''

    def decoded(self, index: int, max_downscale: MaxDownscale | None) -> np.ndarray:
        return as_stored(
            super().decoded(index, max_downscale), self._turns_to_undo[index]
        )

    def note_annotations(self, annotations: Iterable[Any]) -> None:
        """Hash each image's annotation, as plain data, so that a resume can compare."""
        digest = hashlib.sha256()
        for each in annotations:
            digest.update(ascii(each).encode())
        self._annotations_digest = digest.hexdigest()[:16]

    def labels_fingerprint(self) -> str:
        return self._annotations_digest

    @abstractmethod
    def target(self, index: int, size: tuple[int, ...]) -> Target:
        """Return what to learn of an image of this height and width."""

    @abstractmethod
    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        """Keep what `score` needs of a prediction for a window of the image."""

    @abstractmethod
    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        """Score the images that have a record. They come in their order."""

    def annotated_size(
        self, index: int, declared: Size | None, file: object, turn: int | None = None
    ) -> Size | None:
        """Match an annotation with its image, and return their height and width.

        Args:
            declared: The size that the annotation gives, if any.
            turn: For an annotation that is an image itself, its EXIF orientation.
        """
        try:
            shown = shown_size(path := self.path(index))
        except Unreadable:  # It is named where it is met, if it is there at all.
            Path(path).stat()
            return declared
        orientation, how = orientation_of(path), self.options.annotated_on
        stored = shown[::-1] if orientation >= 5 else shown
        if not how and orientation not in (1, turn) and declared in (None, stored):
            raise UserError(
                f'{path} has an EXIF turn, and {file} does not tell whether it was '
                'drawn before or after it. Set data.annotated_on=stored or '
                'data.annotated_on=shown.'
            )
        size = stored if how == 'stored' else shown
        if how == 'stored':
            self._turns_to_undo[index] = orientation
        # Some tools show the image turned, and then write the size in its header.
        if declared not in (None, size, stored if turn is None else size):
            assert declared is not None
            raise UserError(
                f'{file} is for an image of {declared[1]}×{declared[0]} px, and {path} '
                f'is {size[1]}×{size[0]}. Fix one of the two.'
            )
        return size

    def check_boxes(
        self, index: int, boxes: np.ndarray, size: Size, file: object
    ) -> None:
        """Refuse any of (N, 4) corners that lie wholly outside their image."""
        outside = (boxes[:, :2] > size[::-1]).any(1) | (boxes[:, 2:] < 0).any(1)
        for box in boxes[outside][:1].tolist():
            raise UserError(
                f'{file} has a box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, '
                f'{box[3]:g}), outside the {size[1]}×{size[0]} px of '
                f'{self.path(index)}.'
            )

    def check_box_units(self, largest_side: float) -> None:
        if 0 < largest_side <= 1:
            raise UserError(
                f'No box of {self.split} in {self.root} is larger than 1 px, as if '
                "they were fractions of the image's sides. Give them in pixels."
            )


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map a function that mostly reads files. The first fault ends it."""
    pool = ThreadPoolExecutor(2 * usable_cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
