"""The base class and options of datasets with boxes, class maps or depth maps."""

import hashlib
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets.io.decode import (
    MaxDownscale,
    decoded_size,
    orientation_of,
    undo_orientation,
)
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.limits import usable_cores
from selfsup.errors import Unreadable, UserError, check_choice, check_count, check_range

# For detection: `boxes` (N, 4) as x0, y0, x1, y1 in pixels, `labels` (N,) from 0, and
# optionally N `masks` (H, W). Otherwise: a `map` (H, W) of class indices or of depths
# in metres, with VOID at ignored pixels.
Target = dict[str, Any]
Size = tuple[int, ...]  # height and width
VOID = -1


@dataclass(frozen=True)
class DataOptions:
    """The `data` section of a transfer config.

    Attributes:
        train_split: The name of the training split, if it is not the default one.
        test_split: The same for the split to score.
        years: The years of a VOCdevkit to train on; by default all. The first year is
            the one that is scored.
        eleven_points: Use the 11-point AP of VOC 2007, not the area under the curve.
        classes: The number of classes in class maps, or the names of labels 0, 1, … By
            default the lines of classes.txt, or else the values in the training maps.
        void: The values to ignore in class maps. 'auto' means 255, unless 255 is the
            foreground of a two-class problem.
        metres_per_unit: The unit of depth maps, which their files do not store.
        annotated_on: For images with an EXIF rotation, whether they were annotated as
            'shown' by a viewer or as 'stored' in the file. By default this must be
            clear from the annotations.
        image_folder: The folder with a COCO file's images, relative to the data folder.
        unannotated: What an image without an annotation file is: 'empty', which means
            that it has no objects, or 'skip'. The default is 'empty' for YOLO, whose
            convention that is, and otherwise an error.
        holdout: The fraction of training images on which to choose the best step and a
            detector's threshold. They are not trained on.
        max_holdout: The largest number of such images.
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
    unannotated: str | None = None
    holdout: float = 0.0
    max_holdout: int = 500

    def __post_init__(self) -> None:
        check_choice('annotated_on', self.annotated_on or 'shown', ['shown', 'stored'])
        if isinstance(self.void, str):
            check_choice('void', self.void, ['auto'])
        check_choice('unannotated', self.unannotated or 'skip', ['empty', 'skip'])
        check_range('holdout', self.holdout, 0, 0.9)
        check_count('max_holdout', self.max_holdout)

    def reject(self, error: UserError) -> None:
        """Handle a fault in one image's annotation, by raising it."""
        raise error


@dataclass(frozen=True)
class CheckingOptions(DataOptions):
    """Options that collect the faults of annotations in `problems`, and carry on."""

    problems: list[str] = field(default_factory=list)

    def reject(self, error: UserError) -> None:
        self.problems.append(str(error))


class Packed[T]:
    """A read-only list, pickled into two arrays so that loader workers share it.

    A list of Python objects would be copied into each worker's memory.
    """

    def __init__(self, items: Iterable[T]) -> None:
        blobs = [pickle.dumps(item) for item in items]
        self._bytes = np.frombuffer(b''.join(blobs), np.uint8)
        self._starts = np.cumsum([0, *map(len, blobs)])

    def __getitem__(self, index: int) -> T:
        return pickle.loads(
            self._bytes[self._starts[index] : self._starts[index + 1]].data
        )


class Annotated(ImageFiles):
    """Base class of a split: its images, their targets, and how to score predictions.

    Attributes:
        split: The name of the split or of its annotation file, for logs and results.
        remarks: Notes for the user on any non-obvious reading of the annotations.
        most_objects: The largest number of objects in one image.
        metric: The score by which models are compared.
    """

    most_objects = 0
    metric: str

    def __init__(
        self, root: Path, names: Sequence[str], split: str, options: DataOptions
    ) -> None:
        if not names:
            raise UserError(f'{split} in {root} has no images.')
        super().__init__(root, names)
        self.split, self.classes = split, []
        self.labels = np.full(len(names), -1)
        self.options, self.remarks = options, list[str]()
        self._orientations_to_undo = np.ones(len(names), np.uint8)
        self._annotations_digest = ''

    def decoded(self, index: int, max_downscale: MaxDownscale | None) -> np.ndarray:
        orientation = int(self._orientations_to_undo[index])
        return undo_orientation(super().decoded(index, max_downscale), orientation)

    def read_each[T](self, function: Callable[[int], T], fallback: Any) -> list[T]:
        """Call `function` on each index, and `options.reject` on its errors.

        Args:
            fallback: The result for an image whose error does not stop the command.
        """

        def guarded(index: int) -> T:
            try:
                return function(index)
            except UserError as error:
                self.options.reject(error)
            except FileNotFoundError as error:
                self.options.reject(UserError(f'{error.filename} does not exist.'))
            return fallback

        return in_threads(guarded, range(len(self)))

    def classes_in(self, index: int) -> np.ndarray:
        """Return the class of each object in an image, or each class in its map."""
        return np.empty(0, int)

    def note_annotations(self, annotations: Iterable[Any]) -> None:
        """Hash the annotations (plain data, one per image) to compare on resume."""
        digest = hashlib.sha256()
        for each in annotations:
            digest.update(ascii(each).encode())
        self._annotations_digest = digest.hexdigest()[:16]

    def labels_fingerprint(self) -> str:
        return self._annotations_digest

    @abstractmethod
    def target(self, index: int, size: tuple[int, ...]) -> Target:
        """Return the target of an image whose height and width are `size`."""

    @abstractmethod
    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        """Reduce one image's prediction to the data that `score` needs.

        Args:
            window: The rows and columns of the image that the prediction covers.
        """

    @abstractmethod
    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        """Compute the metrics from `records`, which are keyed and sorted by index."""

    def annotated_size(
        self,
        index: int,
        declared: Size | None,
        file: object,
        own_orientation: int | None = None,
    ) -> Size | None:
        """Check an annotation's size against its image, and return (height, width).

        If the image was annotated as stored, this also records its EXIF rotation, to
        undo it when decoding. For an unreadable image it returns `declared`.

        Args:
            declared: The height and width that the annotation gives, if any.
            file: The annotation file, for error messages.
            own_orientation: The EXIF orientation of the annotation, if it is an image.
        """
        try:
            shown = decoded_size(path := self.path(index))
        except Unreadable:
            # Raise only if the file is missing. A corrupt one is reported when read.
            Path(path).stat()
            return declared
        orientation, annotated_on = orientation_of(path), self.options.annotated_on
        stored = shown[::-1] if orientation >= 5 else shown
        if (
            not annotated_on
            and orientation not in (1, own_orientation)
            and declared in (None, stored)
        ):
            raise UserError(
                f'{path} has an EXIF rotation, and {file} does not specify whether it '
                'was annotated before or after that rotation. Set '
                'data.annotated_on=stored or data.annotated_on=shown.'
            )
        size = stored if annotated_on == 'stored' else shown
        if annotated_on == 'stored':
            self._orientations_to_undo[index] = orientation
        # Some tools display the rotated image, but write the size from its header.
        if declared not in (None, size, stored if own_orientation is None else size):
            assert declared is not None
            raise UserError(
                f'{file} is for an image of {declared[1]}×{declared[0]} px, but {path} '
                f'is {size[1]}×{size[0]}. Fix one of the two.'
            )
        return size

    def check_boxes(
        self, index: int, boxes: np.ndarray, size: Size, file: object
    ) -> None:
        """Raise if any (N, 4) x0, y0, x1, y1 box is entirely outside its image."""
        outside = (boxes[:, :2] > size[::-1]).any(1) | (boxes[:, 2:] < 0).any(1)
        if outside.any():
            box = boxes[outside][0].tolist()
            raise UserError(
                f'{file} has a box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, '
                f'{box[3]:g}), outside the {size[1]}×{size[0]} px of '
                f'{self.path(index)}. Fix or remove the box.'
            )

    def check_box_units(self, largest_side: float) -> None:
        """Raise if the boxes seem to be in normalised coordinates, not in pixels."""
        if 0 < largest_side <= 1:
            raise UserError(
                f'No box of {self.split} in {self.root} is larger than 1 px, so the '
                'boxes seem to be fractions of the image size. Give them in pixels.'
            )


def in_threads[T](function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map an I/O-bound function in a thread pool. The first error cancels the rest."""
    pool = ThreadPoolExecutor(2 * usable_cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class AnnotatedSubset(Subset):
    """Some images of a split, with the methods of `Annotated` that training uses."""

    source: Any

    def __init__(self, source: Any, indices: np.ndarray, split: str) -> None:
        super().__init__(source, indices)
        self.split, self.remarks = split, list[str]()
        self.most_objects, self.metric = source.most_objects, source.metric

    def labels_fingerprint(self) -> str:
        return self.source.labels_fingerprint()

    def classes_in(self, index: int) -> np.ndarray:
        return self.source.classes_in(self.indices[index])

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        return self.source.target(self.indices[index], size)

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        return self.source.record(int(self.indices[index]), prediction, window)

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        return self.source.score({int(self.indices[n]): x for n, x in records.items()})


Split = Annotated | AnnotatedSubset
