"""Map the pixel values of class maps to class indices, consistently for all files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import VOID, DataOptions
from selfsup.evaluation.transfer.data.layouts import read_lines

_MAX_CLASSES = 4096
_WHITE = 255
# This many edge-only values indicate smoothing. Fewer are treated as thin classes.
_MIN_EDGE_VALUES = 3
# Values at least this far apart were chosen to be visible, such as 0, 128 and 255.
_MIN_GREY_STEP = 32
Colour = tuple[int, ...]


class MapValues(NamedTuple):
    """The pixel values that occur in one class map file.

    Attributes:
        present: All distinct values, sorted.
        solid: The values that fill at least one 3×3 square, which the values on a
            smoothed edge do not.
        colours: The RGB colour of each present value. Empty without a palette.
    """

    present: list[int]
    solid: list[int]
    colours: dict[int, Colour]

    @classmethod
    def of(cls, values: np.ndarray, palette: np.ndarray | None) -> 'MapValues':
        """Collect the values of an (H, W) map, with an optional (256, 3) palette."""
        present = solid = np.unique(values).tolist()
        if len(present) > 2:
            image = values if values.dtype == np.uint8 else values.astype(np.float32)
            flat = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3))) == 0
            solid = np.unique(values[flat]).tolist()
        if palette is None:
            return cls(present, solid, {})
        return cls(present, solid, {v: tuple(palette[v].tolist()) for v in present})


class ClassValues:
    """The mapping from pixel values to classes, inferred from the training maps.

    The test maps are read with the same mapping.

    Attributes:
        classes: The class names, in the order of their indices.
        remarks: Notes for the user on any non-obvious reading of the values.
    """

    def __init__(
        self, files: Sequence[MapValues], options: DataOptions, root: Path
    ) -> None:
        self.root, self.remarks = root, list[str]()
        self._by_colour: dict[Colour, int] = {}
        self._threshold: float | None = None
        names = options.classes
        if names is None and (root / 'classes.txt').is_file():
            names = read_lines(root / 'classes.txt')
        if isinstance(names, int):
            names = [str(number) for number in range(names)]
        colours = self._match_palettes(files, names)
        present = sorted({self._value(f, v) for f in files for v in f.present})
        solid = sorted({self._value(f, v) for f in files for v in f.solid})
        void = _void(options)
        if names is None or len(names) == 2:
            present = self._without_smoothing(present, solid, void, options)
        if options.void == 'auto' and _WHITE in present:
            void = self._infer_void(present, names)
        values = [value for value in present if value not in void]
        if names is None:
            named = {value: colours.get(value, str(value)) for value in values}
        elif len(names) == len(values) == 2:  # background and foreground
            named = dict(zip(values, names, strict=True))
        else:
            named = {
                value: name for value, name in enumerate(names) if value not in void
            }
        if len(named) > _MAX_CLASSES:
            raise UserError(
                f'The training maps in {root} have {len(named):,} distinct values, and '
                f'at most {_MAX_CLASSES:,} classes are supported. Are they class maps?'
            )
        if min(len(values), len(named)) < 2:
            raise UserError(
                f'The training maps in {root} have {min(len(values), len(named))} '
                f'class(es), not counting the void values {void}. If a void value is a '
                'class, set data.void=None.'
            )
        self.classes = list(named.values())
        self._class_indices = dict.fromkeys(void, VOID) | {
            v: n for n, v in enumerate(named)
        }

    @classmethod
    def of_cityscapes(cls, root: Path) -> 'ClassValues':
        """Return the standard mapping from Cityscapes label IDs to its 19 classes."""
        from torchvision.datasets import Cityscapes

        categories = [
            category for category in Cityscapes.classes if not category.ignore_in_eval
        ]
        ids = [
            category.id for category in categories
        ]  # in the order of their train IDs
        options = DataOptions(void=sorted(set(range(34)) - set(ids)))
        self = cls([MapValues(ids, ids, {})], options, root / 'gtFine')
        self.classes = [category.name for category in categories]
        return self

    def _match_palettes(
        self, files: Sequence[MapValues], names: Sequence[str] | None
    ) -> dict[int, str]:
        """Identify classes by colour if the files' palettes disagree.

        Returns:
            The hex colour name of each class, or {} if classes are not named by colour.
        """
        pairs = {pair for each in files for pair in each.colours.items()}
        colours = sorted({colour for _, colour in pairs})
        indices = {index for index, _ in pairs}
        all_grey = all(len(set(colour)) == 1 for colour in colours)
        # PNG optimisers convert some greyscale files to palettes of their grey levels.
        among_grey_files = all_grey and not all(each.colours for each in files)
        if len(indices) == len(pairs) and not among_grey_files:
            if len(colours) == len(pairs):
                self._by_colour = {colour: index for index, colour in pairs}
            return {}
        if all_grey:
            self._by_colour = {(level,) * 3: level for level in range(256)}
            return {}
        if names is not None or not all(each.colours for each in files):
            raise UserError(
                f'The maps in {self.root} have different palettes, so a palette index '
                'does not identify a class. Save all maps with the same palette, or as '
                'class indices.'
            )
        self._by_colour = {colour: number for number, colour in enumerate(colours)}
        self.remarks.append(
            'The maps have different palettes, so each colour is treated as a class.'
        )
        return {n: f'#{bytes(colour).hex()}' for n, colour in enumerate(colours)}

    def _value(self, file: MapValues, raw: int) -> int:
        """Convert a file's raw value to the value that all files use for its colour."""
        if raw not in file.colours or not self._by_colour:
            return raw
        # If other files use this index for another colour, it must match no class.
        unknown = -1 - raw if raw in self._by_colour.values() else raw
        return self._by_colour.get(file.colours[raw], unknown)

    def _without_smoothing(
        self,
        present: list[int],
        solid: list[int],
        void: list[int],
        options: DataOptions,
    ) -> list[int]:
        """Return the values that are classes, without those caused by smoothed edges.

        A smoothed two-class map is thresholded. Any other smoothed map is an error.
        """
        edges = sorted(set(present) - set(solid) - set(void))
        if len(edges) < max(_MIN_EDGE_VALUES, len(solid) + 1):
            return present
        if len(solid) != 2 or (options.void != 'auto' and set(void) & set(solid)):
            raise UserError(
                f'{len(edges)} values of the maps in {self.root}, such as {edges[0]}, '
                'occur only on edges, as if the maps were smoothed or saved as JPEG. '
                'Resize them with nearest-neighbour interpolation. If these values are '
                'classes, set data.classes.'
            )
        self._threshold, self._binary_values = sum(solid) / 2, solid
        self.remarks.append(
            f'The maps have smoothed edges. Each value counts as {solid[0]} or '
            f'{solid[1]}, whichever is nearer.'
        )
        return solid

    def _infer_void(self, present: list[int], names: Sequence[str] | None) -> list[int]:
        """Return the void values for maps that contain 255: either [255] or []."""
        if present == [0, _WHITE] and (names is None or len(names) == 2):
            self.remarks.append(
                'The maps contain only 0 and 255, so 255 is the second class.'
            )
            return []
        if len(present) > 2 and np.diff(present).min() >= _MIN_GREY_STEP:
            raise UserError(
                f'The maps in {self.root} contain {present}, so 255 may be a class or '
                'void. Set data.void=None or data.void=255.'
            )
        return [_WHITE]

    def numbers_in(self, file: MapValues, path: Path) -> list[int]:
        """Return the class index, or VOID, for each value in `file.present`."""
        numbers = []
        for raw in file.present:
            value = self._value(file, raw)
            if self._threshold is not None:
                value = self._binary_values[value > self._threshold]
            if value not in self._class_indices:
                colour = f' with the colour {file.colours[raw]}' if file.colours else ''
                raise UserError(
                    f'{path} has the label {raw}{colour}, which is not one of the '
                    f'{len(self.classes)} classes. Fix it, or set data.void or '
                    'data.classes.'
                )
            numbers.append(self._class_indices[value])
        return numbers


def _void(options: DataOptions) -> list[int]:
    if options.void == 'auto':
        return [_WHITE]
    return [] if options.void is None else np.atleast_1d(options.void).tolist()
