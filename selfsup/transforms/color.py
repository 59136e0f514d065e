"""Random changes of colour."""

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
    """torchvision's jitter: four adjustments in a random order.

    Each strength s gives an amount drawn from U[−s, s]. Brightness, contrast and
    saturation take 1 + amount as their factor; hue takes the amount, in turns.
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
        return pixels.scale(image, 1 + amount)

    @staticmethod
    def contrast(image: np.ndarray, amount: float) -> np.ndarray:
        grey = float(pixels.channel_means(image) @ pixels.grey_weights(image.shape[2]))
        return pixels.scale(image, 1 + amount, -amount * grey)

    @staticmethod
    def saturation(image: np.ndarray, amount: float) -> np.ndarray:
        return pixels.blend_with_grey(image, 1 + amount)

    def draw(self) -> list[tuple[Adjustment, float]]:
        """Return the adjustments in the order to apply them, each with its amount."""
        drawn = [(adjust, random.uniform(-s, s)) for adjust, s in self.adjustments]
        random.shuffle(drawn)
        return drawn

    def apply(self, image: np.ndarray) -> np.ndarray:
        for adjust, amount in self.draw():
            image = adjust(image, amount)
        return image


@TRANSFORMS.register_module()
class BYOLColorJitter(ColorJitter):
    """TensorFlow's jitter: added brightness, per-channel contrast, HSV saturation."""

    @staticmethod
    def brightness(image: np.ndarray, amount: float) -> np.ndarray:
        return pixels.scale(image, 1, amount)

    @staticmethod
    def contrast(image: np.ndarray, amount: float) -> np.ndarray:
        offsets = -amount * pixels.channel_means(image)
        return pixels.scale_channels(image, 1 + amount, offsets)

    @staticmethod
    def saturation(image: np.ndarray, amount: float) -> np.ndarray:
        return pixels.scale_hsv_saturation(image, 1 + amount)


@TRANSFORMS.register_module()
class RandomGrayscale(ColorTransform):
    """Set every channel to the pixel's grey."""

    def __init__(self, prob: float = 0.2) -> None:
        super().__init__(prob)

    def apply(self, image: np.ndarray) -> np.ndarray:
        return pixels.blend_with_grey(image, 0)


@TRANSFORMS.register_module()
class Solarize(ColorTransform):
    """Invert the values at or above half of white."""

    def apply(self, image: np.ndarray) -> np.ndarray:
        return pixels.solarize(image)
