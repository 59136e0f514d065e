"""The two blurs that the papers use."""

import math
import random

import cv2
import numpy as np

from selfsup.errors import UserError
from selfsup.registry import TRANSFORMS
from selfsup.transforms.base import ColorTransform


@TRANSFORMS.register_module()
class GaussianBlur(ColorTransform):
    """PIL's Gaussian blur, with its deviation in pixels drawn from U[`sigma`]."""

    border = cv2.BORDER_REFLECT

    def __init__(
        self, sigma: tuple[float, float] = (0.1, 2.0), prob: float = 1.0
    ) -> None:
        super().__init__(prob)
        if not 0 < sigma[0] <= sigma[1]:
            raise UserError(f'sigma must be (low, high) above 0, not {sigma}.')
        self.sigma = sigma

    def kernel(self, sigma: float, height: int) -> np.ndarray:
        """Return PIL's three box passes as one kernel.

        Unlike a sampled Gaussian, it has variance σ² even far below one pixel.
        """
        variance = sigma**2 / 3
        radius = int((math.sqrt(12 * variance + 1) - 1) / 2)
        taps = 2 * radius + 1
        # The weight of one more tap at each end, which brings the variance up.
        edge = taps * (variance - radius * (radius + 1) / 3)
        edge /= 2 * ((radius + 1) ** 2 - variance)
        box = np.array([edge, *[1.0] * taps, edge]) / (taps + 2 * edge)
        return np.convolve(np.convolve(box, box), box)

    def apply(self, image: np.ndarray) -> np.ndarray:
        kernel = self.kernel(random.uniform(*self.sigma), len(image)).astype(np.float32)
        return cv2.sepFilter2D(image, -1, kernel, kernel, borderType=self.border)


@TRANSFORMS.register_module()
class BYOLBlur(GaussianBlur):
    """A sampled Gaussian a tenth of the image high (23 taps at 224), padded black."""

    border = cv2.BORDER_CONSTANT

    def kernel(self, sigma: float, height: int) -> np.ndarray:
        # The taps beyond 4σ weigh under 1e-4 together, and would double the time.
        radius = min(height // 20, round(4 * sigma))
        return cv2.getGaussianKernel(2 * radius + 1, sigma)
