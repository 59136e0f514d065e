"""Base classes for transforms that modify `results['img']`.

Images are H×W×C arrays in one of two formats: uint8 RGB (the fast path), or float32 in
[0, 1] with any number of channels. `Preprocess.conform` converts decoded images to
these formats.
"""

import random
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform

from selfsup.errors import check_range

Results = dict[str, Any]


def map_pixels(
    function: Callable[[np.ndarray], np.ndarray], image: np.ndarray
) -> np.ndarray:
    """Apply `function` to an image. A float result is kept H×W×C and in [0, 1]."""
    if image.dtype == np.uint8:
        return function(image)
    # OpenCV drops the channel axis of a grey image.
    return np.atleast_3d(function(image)).clip(0, 1)


class ImageTransform(BaseTransform):
    """Base class for transforms that modify the image with probability `prob`.

    Subclasses should use the global random generators of `random`, NumPy or torch,
    because the loader seeds those for each image.

    Attributes:
        tracks_placement: Whether `View.box` and `View.flip` are still correct after
            this transform. Set it to True in a subclass that does not move pixels.
    """

    tracks_placement = False

    def __init__(self, prob: float = 1.0) -> None:
        check_range('prob', prob, 0, 1)
        self.prob = prob

    @abstractmethod
    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a new H×W×C image of the same dtype (uint8, or float32 in [0, 1])."""

    def transform(self, results: Results) -> Results:
        """Call `apply` on `results['img']` with probability `prob`."""
        if random.random() < self.prob:
            results['img'] = map_pixels(self.apply, results['img'])
        return results


class ColorTransform(ImageTransform):
    """An `ImageTransform` that changes pixel values but does not move pixels."""

    tracks_placement = True
