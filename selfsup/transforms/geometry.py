"""Crops, resizing and flips."""

import math
import random

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform

from selfsup.errors import UserError, check_choice, check_count
from selfsup.registry import TRANSFORMS
from selfsup.transforms.base import ImageTransform, Results, map_pixels

INTERPOLATIONS = ('bilinear', 'bicubic')


def resize(
    image: np.ndarray, height: int, width: int, interpolation: str
) -> np.ndarray:
    """Resize a uint8 or float32 image with PIL's antialiased kernels."""
    grows = height >= image.shape[0] and width >= image.shape[1]
    # OpenCV is faster, but its kernel equals PIL's only in this case.
    if grows and interpolation == 'bilinear' and 1 < image.shape[2] <= 4:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    # Dense channels-last memory selects torch's vectorised uint8 kernel.
    planes = torch.from_numpy(image.copy()[None].transpose(0, 3, 1, 2))
    resized = F.interpolate(planes, (height, width), mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


@TRANSFORMS.register_module()
class RandomResizedCrop(BaseTransform):
    """Cut a random box and resize it to `size`×`size`.

    Args:
        scale: The box's area as a share of the image's, drawn uniformly.
        ratio: Its width over its height, drawn log-uniformly.
        clamp: Cut a box that is too large down to the image, as BYOL does. Otherwise
            draw again, as torchvision does, and take the centre after ten failures.
    """

    def __init__(
        self,
        size: int,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = 'bilinear',
        clamp: bool = False,
    ) -> None:
        check_count('size', size)
        check_choice('interpolation', interpolation, INTERPOLATIONS)
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise UserError(
                'scale and ratio must each be (low, high) above 0, and scale at most '
                f'1, not {scale} and {ratio}.'
            )
        self.size = size
        self.scale = scale
        self.ratio = ratio
        self.log_ratio = (math.log(ratio[0]), math.log(ratio[1]))
        self.interpolation = interpolation
        self.clamp = clamp

    def draw_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the top, left, height and width of a box in an image of this size."""
        for _ in range(10):
            area = height * width * random.uniform(*self.scale)
            ratio = math.exp(random.uniform(*self.log_ratio))
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if self.clamp:
                h, w = max(1, min(h, height)), max(1, min(w, width))
            if 0 < h <= height and 0 < w <= width:
                return random.randint(0, height - h), random.randint(0, width - w), h, w
        h = max(1, min(height, round(width / self.ratio[0])))
        w = max(1, min(width, round(height * self.ratio[1])))
        return (height - h) // 2, (width - w) // 2, h, w

    def _resize(self, crop: np.ndarray) -> np.ndarray:
        return resize(crop, self.size, self.size, self.interpolation)

    def transform(self, results: Results) -> Results:
        image = results['img']
        if (box := results.pop('box', None)) is None:
            top, left, height, width = self.draw_box(*image.shape[:2])
        else:  # in shares of the sides, drawn before the image was decoded
            top, left, height, width = (box * (image.shape[:2] * 2)).round().astype(int)
        crop = image[top : top + height, left : left + width]
        results['img'] = map_pixels(self._resize, crop, results['value_range'])
        return results


@TRANSFORMS.register_module()
class RandomFlip(ImageTransform):
    """Mirror left and right."""

    def __init__(self, prob: float = 0.5) -> None:
        super().__init__(prob)

    def apply(self, image: np.ndarray) -> np.ndarray:
        return cv2.flip(image, 1)
