"""Boxes in Pascal VOC's XML files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import (
    Annotated,
    DataOptions,
    Packed,
    Target,
)
from selfsup.evaluation.transfer.data.layouts import Listing
from selfsup.metrics.voc import Boxes, voc_scores


class VOCBoxes(Annotated):
    """A detection split with one Pascal VOC XML file for each image.

    Args:
        classes: The classes of the training split. None if this is the training split,
            which collects the classes from its own annotations.
    """

    metric = 'AP'

    def __init__(
        self,
        root: Path,
        listing: Listing,
        classes: Sequence[str] | None,
        options: DataOptions,
    ) -> None:
        super().__init__(root, listing.images, listing.split, options)
        self.remarks += listing.remarks
        files = [root / name if name else None for name in listing.annotations]
        objects = self.read_each(lambda index: self._parse(index, files[index]), [])
        self.classes = list(classes or sorted({o[0] for each in objects for o in each}))
        if not self.classes:
            raise UserError(
                f'No annotation of {listing.split} in {root} has an object.'
            )
        self.note_annotations(objects)
        self.most_objects = max(map(len, objects))
        boxes = (o[1] for each in objects for o in each)
        self.check_box_units(
            max((max(b[2] - b[0], b[3] - b[1]) for b in boxes), default=0)
        )
        self._truths = Packed(map(self._to_boxes, objects, files))

    def _parse(
        self, index: int, file: Path | None
    ) -> list[tuple[str, list[float], bool]]:
        """Validate an XML file, and return each object's name, box and `difficult`."""
        if file is None:
            return []

        def number(node: Any, tag: str, default: str = '') -> float:
            if not np.isfinite(value := float(node.findtext(tag) or default)):
                raise ValueError(f'{tag} is {value}')
            return value

        try:
            tree = ElementTree.parse(file).getroot()
            size = [
                int(number(tree, f'size/{side}', '0')) for side in ('height', 'width')
            ]
            objects = [
                (
                    node.findtext('name').strip(),  # type: ignore[union-attr]
                    [
                        number(node, f'bndbox/{t}')
                        for t in ('xmin', 'ymin', 'xmax', 'ymax')
                    ],
                    bool(number(node, 'difficult', '0')),
                )
                for node in tree.findall('object')
            ]
        except (AttributeError, ElementTree.ParseError, ValueError) as error:
            raise UserError(
                f'{file} is not a valid VOC annotation: {error}.'
            ) from error
        declared = tuple(size) if all(size) else None  # Some tools write 0.
        if image_size := self.annotated_size(index, declared, file):
            corners = np.array([each[1] for each in objects]).reshape(-1, 4)
            self.check_boxes(index, corners, image_size, file)
        for name, (x0, y0, x1, y1), _ in objects:
            if x1 < x0 or y1 < y0:
                raise UserError(
                    f'{file} has a box of {name!r} with xmax < xmin or ymax < ymin.'
                )
        return objects

    def _to_boxes(self, objects: list[tuple], file: Path | None) -> Boxes:
        """Convert parsed objects to arrays, with class indices and 0-based boxes."""
        for name, *_ in objects:
            if name not in self.classes:
                self.options.reject(
                    UserError(
                        f'{file} has an object of class {name!r}, which does not occur '
                        'in the training split.'
                    )
                )
                objects = []
        boxes = np.array([o[1] for o in objects], float).reshape(-1, 4)
        boxes[:, :2] -= 1  # VOC counts pixels from 1, and includes both ends.
        labels = np.array([self.classes.index(o[0]) for o in objects], np.int64)
        return Boxes(boxes, labels, np.array([o[2] for o in objects], bool))

    def classes_in(self, index: int) -> np.ndarray:
        return self._truths[index].labels

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        boxes, labels, _ = self._truths[index]
        # A box with a side of 1 px or less is an accidental click by the annotator.
        valid = (boxes[:, 2:] - boxes[:, :2] > 1).all(1)
        return dict(boxes=boxes[valid], labels=labels[valid])

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        return Boxes(*(prediction[key] for key in ('boxes', 'labels', 'scores')))

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        truths = [self._truths[index] for index in records]
        return voc_scores(
            [*records.values()], truths, self.classes, self.options.eleven_points
        )
