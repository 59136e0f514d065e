"""The base of transforms that change `results['img']`."""

import random
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform

from selfsup.errors import check_range

Results = dict[str, Any]
ValueRange = tuple[float, float]


def map_pixels(
    function: Callable[[np.ndarray], np.ndarray],
    image: np.ndarray,
    value_range: ValueRange,
) -> np.ndarray:
    """Apply `function` to an H×W×C image of any type, and keep the type.

    `function` sees one of two forms: uint8 RGB as it is, which is the fast case, or
    else float32 with `value_range` mapped to [0, 1].
    """
    if image.dtype == np.uint8 and image.shape[2] == 3 and value_range == (0, 255):
        return function(image)
    if image.dtype == np.float32 and value_range == (0, 1):
        return np.atleast_3d(function(image)).clip(0, 1)
    low, high = value_range
    unit = function((image.astype(np.float32) - low) / (high - low))
    # OpenCV drops the channel axis of a grey image.
    values = np.atleast_3d(unit).clip(0, 1) * (high - low) + low
    return (values if image.dtype.kind == 'f' else values.round()).astype(image.dtype)


class ImageTransform(BaseTransform):
    """Changes the image with probability `prob`.

    Draw random numbers from the global generators of `random`, NumPy or torch: the
    loader seeds them for each image.
    """

    def __init__(self, prob: float = 1.0) -> None:
        check_range('prob', prob, 0, 1)
        self.prob = prob

    @abstractmethod
    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a new H×W×C image: uint8 RGB, or float32 in [0, 1], as it came."""

    def transform(self, results: Results) -> Results:
        if random.random() < self.prob:
            image = results['img']
            results['img'] = map_pixels(self.apply, image, results['value_range'])
        return results
