"""Measuring the channels, range and statistics of images that are not 8-bit RGB."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.faults import probes

_FIRST_LOOK, _MOST_BETWEEN = 16, 17
_MOST_DECODED, _KEPT_VALUES = 4 * 10**8, 2**22
_HOT_PIXELS = 2  # in an image, which do not count as its peak
# Marks for no data or a saturated sensor, in whole numbers and in floats.
_MARKS, _HUGE = (65535, 32767, -32768, -9999), 1e30


@dataclass
class Survey:
    """A sample of a set's pixels, as (P, C) floats in the files' own units.

    Attributes:
        peaks: (images, C) brightest values, which a sample of a sparse signal misses.
    """

    pixels: np.ndarray
    peaks: np.ndarray
    eight_bit: bool

    @property
    def channels(self) -> int:
        return self.pixels.shape[1]

    def value_range(self) -> tuple[Any, Any]:
        """Return black and white: for each band, unless the images are grey or RGB."""
        if self.eight_bit:
            return 0, 255
        if self.channels in (1, 3):
            return _range(self.pixels.ravel(), self.peaks.max(1))
        lows, highs = zip(*map(_range, self.pixels.T, self.peaks.T), strict=True)
        return list(lows), list(highs)

    def fits(self, value_range: Any) -> bool:
        """Tell whether `value_range` shows these images as neither black nor white."""
        low, high = (np.array(each, float) for each in value_range)
        unit = ((self.pixels - low) / (high - low))[_is_real(self.pixels)]
        if self.eight_bit or not len(unit) or not np.ptp(unit):
            return True
        return ((unit < 0) | (unit > 1)).mean() < 0.5 and np.ptp(unit) > 0.001

    def statistics(self, value_range: Any) -> dict[str, list[float]]:
        """Return each channel's `mean` and `std`, as shares of `value_range`."""
        low, high = (np.array(each, float) for each in value_range)
        unit = np.nan_to_num((self.pixels - low) / (high - low)).clip(0, 1)
        # A band that is all one value must not turn colour jitter into huge inputs.
        spreads = unit.std(0).clip(0.02)
        return dict(mean=unit.mean(0).round(4).tolist(), std=spreads.round(4).tolist())


def survey(images: ImageSource) -> Survey | None:
    """Sample evenly spaced images, unless most are 8-bit RGB or grey."""

    def kind(image: np.ndarray) -> tuple[int, bool]:
        return image.shape[2], image.dtype == np.uint8

    def read(index: int) -> np.ndarray:
        return images.read_reduced(index, lambda *_: 8)

    seen = [(kind(image), image.size) for image in probes(images, _FIRST_LOOK, read)]
    ((usual, _),) = Counter(each for each, _ in seen).most_common(1)
    if usual == (3, True):
        return None
    # Between those of the first look, so that they are among these.
    between = _MOST_DECODED // sum(size for _, size in seen)
    count = 1 + (_FIRST_LOOK - 1) * min(max(between, 1), _MOST_BETWEEN)
    kept = _KEPT_VALUES // min(count, len(images)) // usual[0]
    rng, samples, peaks = np.random.default_rng(0), [], []
    for image in probes(images, count, images.original):
        if kind(image) == usual:
            rows = image.reshape(-1, usual[0])
            samples.append(rows[rng.integers(len(rows), size=min(kept, len(rows)))])
            real = np.where(_is_real(rows), rows, np.float32(-np.inf))
            place = max(0, len(rows) - 1 - _HOT_PIXELS)
            peaks.append(np.partition(real, place, 0)[place].copy())
    return Survey(np.concatenate(samples, dtype=np.float32), np.stack(peaks), usual[1])


def _is_real(values: np.ndarray) -> np.ndarray:
    return (np.abs(values) < _HUGE) & ~np.isin(values, _MARKS)


def _range(values: np.ndarray, peaks: np.ndarray) -> tuple[float, float]:
    """Span the values but for marks and far outliers, in round figures if they fit."""
    real = values[_is_real(values)].astype(float)
    if not len(real):
        return 0, 1
    first, last = np.quantile(real, [0.001, 0.999])
    reach = last - first or np.inf
    low, high = max(real.min(), first - reach), min(real.max(), last + reach)
    high = max(high, np.quantile(peaks, 0.9, method='lower'))
    if low < 0 or low > high / 4 or low == high:  # such as CT or temperatures
        return _figures(low), _figures(high if high > low else low + max(1, abs(low)))
    if 128 <= high < 256:
        return 0, 256  # (0, 255) stands for weights that have seen only 8-bit files.
    if (real == real.round()).all():
        return 0, 2 ** int(high).bit_length() - 1
    return 0, 1 if 0.25 < high <= 1 else _figures(high)


def _figures(value: float) -> float:
    return float(str(np.float32(value)))
