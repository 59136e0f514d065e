"""Deciding, once for all maps, which class each value in a file stands for."""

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
_LEAST_SMOOTHED = 3  # values that occur only on edges; fewer are thin classes
_LEAST_GREY_STEP = 32  # between values that were chosen to be seen, as 0, 128 and 255
Colour = tuple[int, ...]


class MapValues(NamedTuple):
    """The values in one file.

    Attributes:
        solid: Those that fill some 3×3 square, as a smoothed edge's do not.
        colours: Those of the present values, if it has a palette.
    """

    present: list[int]
    solid: list[int]
    colours: dict[int, Colour]

    @classmethod
    def of(cls, values: np.ndarray, palette: np.ndarray | None) -> 'MapValues':
        present = solid = np.unique(values).tolist()
        if len(present) > 2:
            image = values if values.dtype == np.uint8 else values.astype(np.float32)
            flat = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3))) == 0
            solid = np.unique(values[flat]).tolist()
        if palette is None:
            return cls(present, solid, {})
        return cls(present, solid, {v: tuple(palette[v].tolist()) for v in present})


class ClassValues:
    """The classes of the training maps, by which the scored ones are read too.

    Attributes:
        remarks: Sentences on any reading that is not the plain one.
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
            void = self._meaning_of_white(present, names)
        values = [value for value in present if value not in void]
        if names is None:
            named = {value: colours.get(value, str(value)) for value in values}
        elif len(names) == len(values) == 2:  # background and foreground
            named = dict(zip(values, names, strict=True))
        else:
            named = {
                value: name for value, name in enumerate(names) if value not in void
            }
        if len(values) < 2 or not 2 <= len(named) <= _MAX_CLASSES:
            raise UserError(
                f'The training maps in {root} have {min(len(values), len(named))} '
                f'class(es), beside the void {void}. If that is a class, set '
                'data.void=None.'
            )
        self.classes = list(named.values())
        self._numbers = dict.fromkeys(void, VOID) | {v: n for n, v in enumerate(named)}

    @classmethod
    def of_cityscapes(cls, root: Path) -> 'ClassValues':
        from torchvision.datasets import Cityscapes

        kinds = [kind for kind in Cityscapes.classes if not kind.ignore_in_eval]
        ids = [kind.id for kind in kinds]  # in the order of their training numbers
        options = DataOptions(void=sorted(set(range(34)) - set(ids)))
        self = cls([MapValues(ids, ids, {})], options, root / 'gtFine')
        self.classes = [kind.name for kind in kinds]
        return self

    def _match_palettes(
        self, files: Sequence[MapValues], names: Sequence[str] | None
    ) -> dict[int, str]:
        """Go by colour where palettes disagree, and return those colours' names."""
        pairs = {pair for each in files for pair in each.colours.items()}
        colours = sorted({colour for _, colour in pairs})
        indices = {index for index, _ in pairs}
        all_grey = all(len(set(colour)) == 1 for colour in colours)
        # An optimiser turns some grey files into palettes of their levels.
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
                f'The maps in {self.root} have different palettes, so an index does '
                'not tell its class. Save all with one palette, or as class numbers.'
            )
        self._by_colour = {colour: number for number, colour in enumerate(colours)}
        self.remarks.append('The maps have different palettes, so colours are classes.')
        return {n: f'#{bytes(colour).hex()}' for n, colour in enumerate(colours)}

    def _value(self, file: MapValues, raw: int) -> int:
        if raw not in file.colours or not self._by_colour:
            return raw
        # An index that stands for another colour elsewhere is no class.
        unknown = -1 - raw if raw in self._by_colour.values() else raw
        return self._by_colour.get(file.colours[raw], unknown)

    def _without_smoothing(
        self,
        present: list[int],
        solid: list[int],
        void: list[int],
        options: DataOptions,
    ) -> list[int]:
        edges = sorted(set(present) - set(solid) - set(void))
        if len(edges) < max(_LEAST_SMOOTHED, len(solid) + 1):
            return present
        if len(solid) != 2 or (options.void != 'auto' and set(void) & set(solid)):
            raise UserError(
                f'{len(edges)} values of the maps in {self.root}, such as {edges[0]}, '
                'occur only on edges, as if the maps were smoothed or saved as JPEG. '
                'Resize them by the nearest pixel. If those are classes, set '
                'data.classes.'
            )
        self._threshold, self._ends = sum(solid) / 2, solid
        self.remarks.append(
            f'The maps have smoothed edges. Each value counts as {solid[0]} or '
            f'{solid[1]}, whichever is nearer.'
        )
        return solid

    def _meaning_of_white(
        self, present: list[int], names: Sequence[str] | None
    ) -> list[int]:
        """Return the void values of maps that hold 255."""
        if present == [0, _WHITE] and (names is None or len(names) == 2):
            self.remarks.append('The maps hold 0 and 255, so 255 is the second class.')
            return []
        if len(present) > 2 and np.diff(present).min() >= _LEAST_GREY_STEP:
            raise UserError(
                f'The maps in {self.root} hold {present}, so 255 may be a class or '
                'void. Set data.void=None or data.void=255.'
            )
        return [_WHITE]

    def numbers_in(self, file: MapValues, path: Path) -> list[int]:
        """Return the class, or VOID, of each of a file's present values."""
        numbers = []
        for raw in file.present:
            value = self._value(file, raw)
            if self._threshold is not None:
                value = self._ends[value > self._threshold]
            if value not in self._numbers:
                colour = f', of the colour {file.colours[raw]}' if file.colours else ''
                raise UserError(
                    f'{path} has the label {raw}{colour}, which is none of the '
                    f'{len(self.classes)} classes. Fix it, or set data.void or '
                    'data.classes.'
                )
            numbers.append(self._numbers[value])
        return numbers


def _void(options: DataOptions) -> list[int]:
    if options.void == 'auto':
        return [_WHITE]
    return [] if options.void is None else np.atleast_1d(options.void).tolist()
