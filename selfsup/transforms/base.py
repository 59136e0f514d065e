"""The base classes of transforms that change `results['img']`.

An image is H×W×C, and has one of two forms: uint8 RGB, which is the fast case, or
float32 in [0, 1] with any number of channels. `Preprocess.conform` makes these forms.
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
    """Apply `function` to an image, and keep a float result H×W×C and in [0, 1]."""
    if image.dtype == np.uint8:
        return function(image)
    # OpenCV drops the channel axis of a grey image.
    return np.atleast_3d(function(image)).clip(0, 1)


class ImageTransform(BaseTransform):
    """Changes the image with probability `prob`.

    Draw random numbers from the global generators of `random`, NumPy or torch: the
    loader seeds them for each image.

    Attributes:
        tracks_placement: Whether `View.box` and `View.flip` are still right after this
            transform. Set it in one that moves no pixels.
    """

    tracks_placement = False

    def __init__(self, prob: float = 1.0) -> None:
        check_range('prob', prob, 0, 1)
        self.prob = prob

    @abstractmethod
    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a new H×W×C image of the same type: uint8, or float32 in [0, 1]."""

    def transform(self, results: Results) -> Results:
        if random.random() < self.prob:
            results['img'] = map_pixels(self.apply, results['img'])
        return results


class ColorTransform(ImageTransform):
    """An `ImageTransform` that changes the pixels' values, and moves none of them."""

    tracks_placement = True
