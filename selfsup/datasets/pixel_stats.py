"""Measuring the channels, range and statistics of images that are not 8-bit RGB."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import read_samples
from selfsup.errors import Unreadable, UserError

_FIRST_LOOK, _MOST_BETWEEN = 16, 17
_MOST_DECODED, _KEPT_VALUES = 4 * 10**8, 2**22
# For their extremes, as a rare class may be the only one with a signal.
_MOST_SCANNED_IMAGES, _MOST_SCANNED_VALUES, _SCAN_BATCH = 50_000, 2 * 10**9, 64
_HOT_PIXELS = 2  # at each end of an image's values, which do not count as its extreme
# Marks for no data or a saturated sensor, in whole numbers and in floats.
_MARKS, _HUGE = (65535, 32767, -32768, -9999), 1e30
_LEAST_CONTRAST = 0.001  # of a range, below which images look like one grey


@dataclass
class PixelStats:
    """A sample of a set's pixels, as (P, C) floats in the files' own units.

    Attributes:
        extremes: (images, 2, C): the darkest and the brightest values of many more
            images, which a sample of a sparse signal misses.
        paths: The names of those images.
        dtype: The type that most of the files have.
    """

    pixels: np.ndarray
    extremes: np.ndarray
    paths: list[str]
    dtype: np.dtype

    @property
    def channels(self) -> int:
        return self.pixels.shape[1]

    @property
    def eight_bit(self) -> bool:
        return self.dtype == np.uint8

    def including(self, other: 'PixelStats | None') -> 'PixelStats':
        """Return a survey whose range spans another set of the same kind too."""
        if other is None or other.channels != self.channels or other.eight_bit:
            return self
        extremes = np.concatenate([self.extremes, other.extremes])
        return replace(self, extremes=extremes, paths=self.paths + other.paths)

    def value_range(self) -> tuple[Any, Any]:
        """Return black and white: for each band, unless the images are grey or RGB."""
        if self.eight_bit:
            return 0, 255
        if self.channels in (1, 3):
            return self._range(slice(None))
        bands = (slice(band, band + 1) for band in range(self.channels))
        lows, highs = zip(*map(self._range, bands), strict=True)
        return list(lows), list(highs)

    def _range(self, bands: slice) -> tuple[float, float]:
        """Span the values but for marks and hot pixels, in round figures if near."""
        values = self.pixels[:, bands]
        real = values[_is_real(values)].astype(float)
        lows, highs = self.extremes[:, 0, bands], self.extremes[:, 1, bands]
        low, high = float(lows.min()), float(highs.max())
        if not len(real) or low > high:
            return 0, 1
        # Not for a sparse signal, where the images' extremes are all that there is.
        usual = np.median(highs.max(1) - lows.min(1))
        if 0 < usual < _LEAST_CONTRAST * (high - low) and np.ptp(real):
            odd = np.argmax(np.where(lows <= highs, highs - lows, 0).max(1))
            if (highs[odd] - lows[odd]).max() > (high - low) / 2:
                raise UserError(
                    f'{self.paths[odd]} holds values from {lows[odd].min():g} to '
                    f'{highs[odd].max():g}, a thousand times the range of most images. '
                    'Give black and white, as in --cfg-options '
                    'preprocess.value_range=0,4095.'
                )
        return _rounded(low, high, whole=bool((real == real.round()).all()))

    def fits(self, value_range: Any) -> bool:
        """Tell whether `value_range` shows these images as neither black nor white."""
        low, high = (np.array(each, float) for each in value_range)
        unit = ((self.pixels - low) / (high - low))[_is_real(self.pixels)]
        if self.eight_bit or not len(unit) or not np.ptp(unit):
            return True
        return ((unit < 0) | (unit > 1)).mean() < 0.5 and np.ptp(unit) > _LEAST_CONTRAST

    def clipped(self, value_range: Any) -> list[str]:
        """Name the images with values that lie well beyond `value_range`."""
        low, high = (np.array(each, float) for each in value_range)
        lows, highs = ((self.extremes - low) / (high - low)).swapaxes(0, 1)
        beyond = ((lows < -0.05) | (highs > 1.05)).any(1) & (not self.eight_bit)
        return [self.paths[row] for row in np.flatnonzero(beyond)]

    def statistics(self, value_range: Any) -> dict[str, list[float]]:
        """Return each channel's `mean` and `std`, as shares of `value_range`."""
        low, high = (np.array(each, float) for each in value_range)
        unit = np.nan_to_num((self.pixels - low) / (high - low)).clip(0, 1)
        # A band that is all one value must not turn colour jitter into huge inputs.
        spreads = unit.std(0).clip(0.02)
        return dict(mean=unit.mean(0).round(4).tolist(), std=spreads.round(4).tolist())


def _kind(image: np.ndarray) -> tuple[int, bool]:
    return image.shape[2], image.dtype == np.uint8


def measure_pixels(images: ImageSource, workers: int = 0) -> PixelStats | None:
    """Sample evenly spaced images, unless most are 8-bit RGB or grey."""

    def look(index: int) -> tuple[tuple[int, bool], np.dtype, int]:
        image = images.read_reduced(index, lambda *_: 8)
        return _kind(image), image.dtype, image.size

    kinds, types, sizes = zip(*read_samples(images, _FIRST_LOOK, look), strict=True)
    usual: tuple[int, bool] = Counter(kinds).most_common(1)[0][0]
    if usual == (3, True):
        return None
    of_usual = (each for kind, each in zip(kinds, types, strict=True) if kind == usual)
    ((dtype, _),) = Counter(of_usual).most_common(1)
    # Between those of the first look, so that they are among these.
    between = _MOST_DECODED // sum(sizes)
    count = 1 + (_FIRST_LOOK - 1) * min(max(between, 1), _MOST_BETWEEN)
    kept = _KEPT_VALUES // min(count, len(images)) // usual[0]
    rng, samples, found = np.random.default_rng(0), [], {}
    for index, image in read_samples(images, count, lambda i: (i, images.original(i))):
        if _kind(image) == usual:
            rows = image.reshape(-1, usual[0])
            samples.append(rows[rng.integers(len(rows), size=min(kept, len(rows)))])
            found[index] = _extremes(image)
    most = min(_MOST_SCANNED_IMAGES, int(_MOST_SCANNED_VALUES / np.mean(sizes)))
    if dtype != np.uint8 and min(most, len(images)) > count:
        found |= _scan_extremes(images, most, usual, workers)
    pixels = np.concatenate(samples, dtype=np.float32)
    return PixelStats(
        pixels, np.stack([*found.values()]), [*map(images.path, found)], dtype
    )


def _scan_extremes(
    images: ImageSource, most: int, kind: tuple[int, bool], workers: int
) -> dict[int, np.ndarray]:
    def scan(indices: np.ndarray) -> dict[int, np.ndarray]:
        found = {}
        for index in indices.tolist():
            with suppress(Unreadable, OSError):  # It is named where it is used.
                if _kind(image := images.original(index)) == kind:
                    found[index] = _extremes(image)
        return found

    places = images.evenly_spaced(min(most, len(images)))
    jobs = np.array_split(places, max(1, len(places) // _SCAN_BATCH))
    parts = map_in_workers(scan, jobs, min(workers, len(jobs) // 2))
    return {index: each for part in parts for index, each in part.items()}


def _extremes(image: np.ndarray) -> np.ndarray:
    """Return (2, C). A band with no real value gets (inf, −inf)."""
    found = np.empty((2, image.shape[2]), np.float32)
    for band, values in enumerate(image.reshape(-1, image.shape[2]).T):
        real = values[_is_real(values)]
        hot = _HOT_PIXELS if len(real) > 4 * _HOT_PIXELS else 0
        ends = [hot, len(real) - 1 - hot]
        found[:, band] = (
            np.partition(real, ends)[ends] if len(real) else (np.inf, -np.inf)
        )
    return found


def _is_real(values: np.ndarray) -> np.ndarray:
    return (np.abs(values) < _HUGE) & ~np.isin(values, _MARKS)


def _rounded(low: float, high: float, whole: bool) -> tuple[float, float]:
    if low < 0 or low > high / 4 or low == high:  # such as CT or temperatures
        return _figures(low), _figures(high if high > low else low + max(1, abs(low)))
    if 128 <= high < 256:
        return 0, 256  # (0, 255) stands for weights that have seen only 8-bit files.
    if whole:
        return 0, 2 ** int(high).bit_length() - 1
    return 0, 1 if 0.25 < high <= 1 else _figures(high)


def _figures(value: float) -> float:
    return float(str(np.float32(value)))
