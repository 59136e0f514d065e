"""What the three kinds of annotated images share."""

import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from selfsup.datasets.decode import shown_size
from selfsup.datasets.files import ImageFiles
from selfsup.distributed.limits import usable_cores
from selfsup.errors import Unreadable, UserError

T = TypeVar('T')
# `boxes` (N, 4) as x0, y0, x1, y1, with `labels` from 0 and perhaps `masks` (N, H, W);
# or a `map` (H, W) of class numbers or metres, which is VOID where it does not count.
Target = dict[str, Any]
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
        void: The values in class maps that do not count.
        metres_per_unit: Of depth maps. By default 16-bit ones hold millimetres.
    """

    train_split: str | None = None
    test_split: str | None = None
    years: Sequence[int] = ()
    eleven_points: bool = False
    classes: int | Sequence[str] | None = None
    void: int | Sequence[int] | None = 255
    metres_per_unit: float | None = None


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
    """

    def __init__(self, root: Path, names: Sequence[str], split: str) -> None:
        if not names:
            raise UserError(f'{split} in {root} has no images.')
        super().__init__(root, names)
        self.split, self.classes = split, []
        self.labels = np.full(len(names), -1)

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

    def check_size(self, index: int, annotated: tuple[int, ...], file: object) -> None:
        """Refuse an annotation that was made for an image of another size."""
        try:
            shown = shown_size(self.path(index))
        except Unreadable:  # It is named where it is met, if it is there at all.
            Path(self.path(index)).stat()
            return
        if shown != tuple(annotated):
            turned = shown == tuple(annotated)[::-1]
            raise UserError(
                f'{file} is for an image of {annotated[1]}×{annotated[0]} px, and '
                f'{self.path(index)} is {shown[1]}×{shown[0]}'
                + ', once turned as its EXIF orientation says' * turned
                + '. Mend one of the two.'
            )


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map a function that mostly reads files. The first fault ends it."""
    pool = ThreadPoolExecutor(2 * usable_cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
