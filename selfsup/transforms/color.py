"""Random colour augmentations."""

import random
from collections.abc import Callable

import numpy as np

from selfsup.errors import check_range
from selfsup.registry import TRANSFORMS
from selfsup.transforms import pixels
from selfsup.transforms.base import ColorTransform

Adjustment = Callable[[np.ndarray, float], np.ndarray]


@TRANSFORMS.register_module()
class ColorJitter(ColorTransform):
    """torchvision's colour jitter: four adjustments applied in random order.

    For each strength s, an amount is sampled from U[−s, s]. Brightness, contrast and
    saturation are scaled by 1 + amount. Hue is shifted by the amount, as a fraction of
    the full colour circle.
    """

    def __init__(
        self,
        brightness: float = 0.0,
        contrast: float = 0.0,
        saturation: float = 0.0,
        hue: float = 0.0,
        prob: float = 1.0,
    ) -> None:
        super().__init__(prob)
        check_range('brightness', brightness, 0, 1)
        check_range('contrast', contrast, 0, 1)
        check_range('saturation', saturation, 0, 1)
        check_range('hue', hue, 0, 0.5)
        adjustments: list[tuple[Adjustment, float]] = [
            (self.brightness, brightness),
            (self.contrast, contrast),
            (self.saturation, saturation),
            (pixels.shift_hue, hue),
        ]
        self.adjustments = [pair for pair in adjustments if pair[1]]

    @staticmethod
    def brightness(image: np.ndarray, amount: float) -> np.ndarray:
        """Multiply the image by 1 + `amount`."""
        return pixels.scale(image, 1 + amount)

    @staticmethod
    def contrast(image: np.ndarray, amount: float) -> np.ndarray:
        """Scale the distance from the image's mean grey level by 1 + `amount`."""
        grey = float(pixels.channel_means(image) @ pixels.grey_weights(image.shape[2]))
        return pixels.scale(image, 1 + amount, -amount * grey)

    @staticmethod
    def saturation(image: np.ndarray, amount: float) -> np.ndarray:
        """Scale each pixel's distance from its grey value by 1 + `amount`."""
        return pixels.blend_with_grey(image, 1 + amount)

    def draw(self) -> list[tuple[Adjustment, float]]:
        """Sample the order and amounts, and return (adjustment, amount) pairs."""
        drawn = [(adjust, random.uniform(-s, s)) for adjust, s in self.adjustments]
        random.shuffle(drawn)
        return drawn

    def apply(self, image: np.ndarray) -> np.ndarray:
        for adjust, amount in self.draw():
            image = adjust(image, amount)
        return image


@TRANSFORMS.register_module()
class BYOLColorJitter(ColorJitter):
    """TensorFlow's colour jitter, which BYOL uses.

    Brightness is additive, contrast is per channel, and saturation is scaled in HSV.
    """

    @staticmethod
    def brightness(image: np.ndarray, amount: float) -> np.ndarray:
        """Add `amount`, as a fraction of the maximum value, to every pixel."""
        return pixels.scale(image, 1, amount)

    @staticmethod
    def contrast(image: np.ndarray, amount: float) -> np.ndarray:
        """Scale each channel's distance from its own mean by 1 + `amount`."""
        offsets = -amount * pixels.channel_means(image)
        return pixels.scale_channels(image, 1 + amount, offsets)

    @staticmethod
    def saturation(image: np.ndarray, amount: float) -> np.ndarray:
        """Multiply the HSV saturation by 1 + `amount`."""
        return pixels.scale_hsv_saturation(image, 1 + amount)


@TRANSFORMS.register_module()
class RandomGrayscale(ColorTransform):
    """With probability `prob`, set every channel to the pixel's grey value."""

    def __init__(self, prob: float = 0.2) -> None:
        super().__init__(prob)

    def apply(self, image: np.ndarray) -> np.ndarray:
        return pixels.blend_with_grey(image, 0)


@TRANSFORMS.register_module()
class Solarize(ColorTransform):
    """With probability `prob`, invert values at or above half of the maximum."""

    def apply(self, image: np.ndarray) -> np.ndarray:
        return pixels.solarize(image)
