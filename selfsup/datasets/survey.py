"""Measuring the channels, range and statistics of images that are not 8-bit RGB."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.faults import probes

_FIRST_LOOK, _MOST_BETWEEN = 16, 17
_MOST_DECODED, _KEPT_VALUES = 4 * 10**8, 2**22
# Marks for no data or a saturated sensor, in whole numbers and in floats.
_MARKS, _HUGE = (65535, 32767, -32768, -9999), 1e30


@dataclass
class Survey:
    """A sample of a set's pixels, as (P, C) floats in the files' own units."""

    pixels: np.ndarray
    eight_bit: bool

    @property
    def channels(self) -> int:
        return self.pixels.shape[1]

    def value_range(self) -> tuple[Any, Any]:
        """Return black and white: for each band, unless the images are grey or RGB."""
        if self.eight_bit:
            return 0, 255
        if self.channels in (1, 3):
            return _range(self.pixels.ravel())
        lows, highs = zip(*map(_range, self.pixels.T), strict=True)
        return list(lows), list(highs)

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
    rng, samples = np.random.default_rng(0), []
    for image in probes(images, count, images.original):
        if kind(image) == usual:
            rows = image.reshape(-1, usual[0])
            samples.append(rows[rng.integers(len(rows), size=min(kept, len(rows)))])
    return Survey(np.concatenate(samples, dtype=np.float32), usual[1])


def _range(values: np.ndarray) -> tuple[float, float]:
    """Span the values but for marks and far outliers, in round figures if they fit."""
    real = values[(np.abs(values) < _HUGE) & ~np.isin(values, _MARKS)].astype(float)
    if not len(real):
        return 0, 1
    first, last = np.quantile(real, [0.001, 0.999])
    reach = last - first or np.inf
    low, high = max(real.min(), first - reach), min(real.max(), last + reach)
    if low < 0 or low > high / 4 or low == high:  # such as CT or temperatures
        return _figures(low), _figures(high if high > low else low + max(1, abs(low)))
    if (real == real.round()).all():
        # Never (0, 255), which stands for weights that have seen only 8-bit files.
        return 0, 256 if 128 <= high < 256 else 2 ** int(high).bit_length() - 1
    return 0, 1 if 0.25 < high <= 1 else _figures(high)


def _figures(value: float) -> float:
    return float(str(np.float32(value)))
