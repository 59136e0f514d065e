"""Measure the channels, value range and statistics of images that are not 8-bit RGB."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import read_samples
from selfsup.errors import Unreadable, UserError

# A first pass reads a few images. The second pass samples up to 17 times as densely.
_PROBE_IMAGES, _MAX_SUBDIVISIONS = 16, 17
_MAX_DECODED_VALUES, _KEPT_VALUES = 4 * 10**8, 2**22
# Many more images are scanned for their minimum and maximum, because a rare class may
# be the only one with a signal.
_MAX_SCANNED_IMAGES, _MAX_SCANNED_VALUES, _SCAN_BATCH = 50_000, 2 * 10**9, 64
_HOT_PIXELS = 2  # outliers to ignore at each end of an image's sorted values
# Values that mark missing data or a saturated sensor, in integer and in float images.
_NO_DATA_VALUES, _NO_DATA_MAGNITUDE = (65535, 32767, -32768, -9999), 1e30
_MIN_CONTRAST = 0.001  # fraction of the range below which images look uniformly grey


@dataclass
class PixelStats:
    """A sample of a dataset's pixels, in raw values as stored in the files.

    Attributes:
        pixels: (P, C) sampled pixels, as floats.
        extremes: (images, 2, C) minimum and maximum of each of many more images. A
            pixel sample alone would miss a sparse signal.
        paths: The paths of the images in `extremes`.
        dtype: The most common dtype of the files.
    """

    pixels: np.ndarray
    extremes: np.ndarray
    paths: list[str]
    dtype: np.dtype

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.pixels.shape[1]

    @property
    def eight_bit(self) -> bool:
        """Whether most of the files are 8-bit."""
        return self.dtype == np.uint8

    def including(self, other: 'PixelStats | None') -> 'PixelStats':
        """Return statistics whose value range also covers `other`.

        `other` is ignored if it is 8-bit or has a different number of channels.
        """
        if other is None or other.channels != self.channels or other.eight_bit:
            return self
        extremes = np.concatenate([self.extremes, other.extremes])
        return replace(self, extremes=extremes, paths=self.paths + other.paths)

    def value_range(self) -> tuple[Any, Any]:
        """Return the (low, high) values that should map to black and white.

        Each is one number for grey and RGB images, and a list with one number per band
        otherwise.
        """
        if self.eight_bit:
            return 0, 255
        if self.channels in (1, 3):
            return self._range(slice(None))
        bands = (slice(band, band + 1) for band in range(self.channels))
        lows, highs = zip(*map(self._range, bands), strict=True)
        return list(lows), list(highs)

    def _range(self, bands: slice) -> tuple[float, float]:
        """Return the range of `bands`, ignoring no-data values and hot pixels.

        The range is widened to round numbers if those are close.
        """
        values = self.pixels[:, bands]
        valid = values[_is_valid(values)].astype(float)
        lows, highs = self.extremes[:, 0, bands], self.extremes[:, 1, bands]
        low, high = float(lows.min()), float(highs.max())
        if not len(valid) or low > high:
            return 0, 1
        # Reject an outlier image that would flatten all others. Skip this check for a
        # sparse signal, which appears only in the extremes.
        typical_range = np.median(highs.max(1) - lows.min(1))
        if 0 < typical_range < _MIN_CONTRAST * (high - low) and np.ptp(valid):
            outlier = np.argmax(np.where(lows <= highs, highs - lows, 0).max(1))
            if (highs[outlier] - lows[outlier]).max() > (high - low) / 2:
                raise UserError(
                    f'{self.paths[outlier]} has values from {lows[outlier].min():g} to '
                    f'{highs[outlier].max():g}, a thousand times the range of most '
                    'images. Set the values for black and white, as in '
                    '--cfg-options preprocess.value_range=0,4095.'
                )
        return _round_range(low, high, integers=bool((valid == valid.round()).all()))

    def fits(self, value_range: Any) -> bool:
        """Return whether `value_range` is suitable for these images.

        It is unsuitable if it clips half of the values or leaves almost no contrast.
        """
        low, high = (np.array(each, float) for each in value_range)
        scaled = ((self.pixels - low) / (high - low))[_is_valid(self.pixels)]
        if self.eight_bit or not len(scaled) or not np.ptp(scaled):
            return True
        return ((scaled < 0) | (scaled > 1)).mean() < 0.5 and np.ptp(
            scaled
        ) > _MIN_CONTRAST

    def clipped(self, value_range: Any) -> list[str]:
        """Return the paths of images with values well outside `value_range`."""
        low, high = (np.array(each, float) for each in value_range)
        lows, highs = ((self.extremes - low) / (high - low)).swapaxes(0, 1)
        beyond = ((lows < -0.05) | (highs > 1.05)).any(1) & (not self.eight_bit)
        return [self.paths[row] for row in np.flatnonzero(beyond)]

    def statistics(self, value_range: Any) -> dict[str, list[float]]:
        """Return the per-channel `mean` and `std`, with `value_range` as [0, 1]."""
        low, high = (np.array(each, float) for each in value_range)
        scaled = np.nan_to_num((self.pixels - low) / (high - low)).clip(0, 1)
        # Without a lower bound, colour jitter on a constant band gives huge inputs.
        stds = scaled.std(0).clip(0.02)
        return dict(mean=scaled.mean(0).round(4).tolist(), std=stds.round(4).tolist())


def _kind(image: np.ndarray) -> tuple[int, bool]:
    """Return the number of channels and whether the image is 8-bit."""
    return image.shape[2], image.dtype == np.uint8


def measure_pixels(images: ImageSource, workers: int = 0) -> PixelStats | None:
    """Collect pixel statistics from evenly spaced images.

    Returns:
        The statistics, or None if most images are 8-bit RGB or grey.
    """

    def probe(index: int) -> tuple[tuple[int, bool], np.dtype, int]:
        image = images.read_reduced(index, lambda *_: 8)
        return _kind(image), image.dtype, image.size

    kinds, types, sizes = zip(*read_samples(images, _PROBE_IMAGES, probe), strict=True)
    main_kind: tuple[int, bool] = Counter(kinds).most_common(1)[0][0]
    if main_kind == (3, True):
        return None
    main_dtypes = (
        each for kind, each in zip(kinds, types, strict=True) if kind == main_kind
    )
    ((dtype, _),) = Counter(main_dtypes).most_common(1)
    # Subdivide the spacing of the first pass, so that its images are included again.
    subdivisions = _MAX_DECODED_VALUES // sum(sizes)
    count = 1 + (_PROBE_IMAGES - 1) * min(max(subdivisions, 1), _MAX_SUBDIVISIONS)
    per_image = _KEPT_VALUES // min(count, len(images)) // main_kind[0]
    rng, samples, extremes = np.random.default_rng(0), [], {}
    for index, image in read_samples(images, count, lambda i: (i, images.original(i))):
        if _kind(image) == main_kind:
            rows = image.reshape(-1, main_kind[0])
            samples.append(
                rows[rng.integers(len(rows), size=min(per_image, len(rows)))]
            )
            extremes[index] = _extremes(image)
    scan_limit = min(_MAX_SCANNED_IMAGES, int(_MAX_SCANNED_VALUES / np.mean(sizes)))
    if dtype != np.uint8 and min(scan_limit, len(images)) > count:
        extremes |= _scan_extremes(images, scan_limit, main_kind, workers)
    pixels = np.concatenate(samples, dtype=np.float32)
    return PixelStats(
        pixels, np.stack([*extremes.values()]), [*map(images.path, extremes)], dtype
    )


def _scan_extremes(
    images: ImageSource, limit: int, kind: tuple[int, bool], workers: int
) -> dict[int, np.ndarray]:
    """Return `_extremes` by index, for up to `limit` images of the given `kind`."""

    def scan(indices: np.ndarray) -> dict[int, np.ndarray]:
        extremes = {}
        for index in indices.tolist():
            with suppress(Unreadable, OSError):  # Reported when it is loaded.
                if _kind(image := images.original(index)) == kind:
                    extremes[index] = _extremes(image)
        return extremes

    selected = images.evenly_spaced(min(limit, len(images)))
    jobs = np.array_split(selected, max(1, len(selected) // _SCAN_BATCH))
    parts = map_in_workers(scan, jobs, min(workers, len(jobs) // 2))
    return {index: each for part in parts for index, each in part.items()}


def _extremes(image: np.ndarray) -> np.ndarray:
    """Return the (2, C) minimum and maximum, or (inf, −inf) for an invalid band."""
    extremes = np.empty((2, image.shape[2]), np.float32)
    for band, values in enumerate(image.reshape(-1, image.shape[2]).T):
        valid = values[_is_valid(values)]
        hot = _HOT_PIXELS if len(valid) > 4 * _HOT_PIXELS else 0
        ends = [hot, len(valid) - 1 - hot]
        extremes[:, band] = (
            np.partition(valid, ends)[ends] if len(valid) else (np.inf, -np.inf)
        )
    return extremes


def _is_valid(values: np.ndarray) -> np.ndarray:
    """Return a mask that is False for NaN, no-data and saturation values."""
    return (np.abs(values) < _NO_DATA_MAGNITUDE) & ~np.isin(values, _NO_DATA_VALUES)


def _round_range(low: float, high: float, integers: bool) -> tuple[float, float]:
    """Widen a measured range to a conventional one, such as (0, 4095), if possible."""
    if low < 0 or low > high / 4 or low == high:  # such as CT or temperatures
        return _round_float32(low), _round_float32(
            high if high > low else low + max(1, abs(low))
        )
    if 128 <= high < 256:
        return 0, 256  # (0, 255) is reserved for weights trained on 8-bit files only.
    if integers:
        return 0, 2 ** int(high).bit_length() - 1
    return 0, 1 if 0.25 < high <= 1 else _round_float32(high)


def _round_float32(value: float) -> float:
    """Round to the shortest decimal that identifies the float32 value."""
    return float(str(np.float32(value)))
