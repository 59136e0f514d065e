"""Gaussian blur, in the PIL and BYOL variants that the papers use."""

import math
import random

import cv2
import numpy as np

from selfsup.errors import UserError
from selfsup.registry import TRANSFORMS
from selfsup.transforms.base import ColorTransform


@TRANSFORMS.register_module()
class GaussianBlur(ColorTransform):
    """Gaussian blur that matches PIL's implementation.

    Args:
        sigma: The (low, high) range from which the standard deviation, in pixels, is
            sampled uniformly.
        prob: The probability of applying the blur.
    """

    border = cv2.BORDER_REFLECT

    def __init__(
        self, sigma: tuple[float, float] = (0.1, 2.0), prob: float = 1.0
    ) -> None:
        super().__init__(prob)
        if not 0 < sigma[0] <= sigma[1]:
            raise UserError(
                f'sigma must be (low, high) with 0 < low <= high, not {sigma}.'
            )
        self.sigma = sigma

    def kernel(self, sigma: float, height: int) -> np.ndarray:
        """Return the 1-D kernel that is equivalent to PIL's three box blur passes.

        Unlike a sampled Gaussian, it has variance σ² even when σ is far below one
        pixel. `height` is the image height, which only subclasses use.
        """
        variance = sigma**2 / 3
        radius = int((math.sqrt(12 * variance + 1) - 1) / 2)
        taps = 2 * radius + 1
        # One extra tap at each end, weighted so that the box has the target variance.
        edge = taps * (variance - radius * (radius + 1) / 3)
        edge /= 2 * ((radius + 1) ** 2 - variance)
        box = np.array([edge, *[1.0] * taps, edge]) / (taps + 2 * edge)
        return np.convolve(np.convolve(box, box), box)

    def apply(self, image: np.ndarray) -> np.ndarray:
        kernel = self.kernel(random.uniform(*self.sigma), len(image)).astype(np.float32)
        return cv2.sepFilter2D(image, -1, kernel, kernel, borderType=self.border)


@TRANSFORMS.register_module()
class BYOLBlur(GaussianBlur):
    """BYOL's blur: a sampled Gaussian kernel with zero (black) padding.

    The kernel size is at most a tenth of the image height (23 taps at 224 pixels).
    """

    border = cv2.BORDER_CONSTANT

    def kernel(self, sigma: float, height: int) -> np.ndarray:
        # Taps beyond 4σ have a total weight below 1e-4 and would double the run time.
        radius = min(height // 20, round(4 * sigma))
        return cv2.getGaussianKernel(2 * radius + 1, sigma)
