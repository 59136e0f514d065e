"""Crops, resizing, flips and quarter turns, for images of any type."""

import math
import random

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform

from selfsup.errors import UserError, check_choice, check_count, check_range
from selfsup.registry import TRANSFORMS
from selfsup.structures import PLACEMENT
from selfsup.transforms.base import Results, map_pixels
from selfsup.transforms.placement import cropped, flipped, turned

INTERPOLATIONS = ('bilinear', 'bicubic')
# The key of a box that was drawn before the image was decoded: top, left, height and
# width, as fractions of the image's sides.
DRAWN_BOX = 'drawn_box'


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

    tracks_placement = True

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
        rows, columns, _ = image.shape
        if (box := results.pop(DRAWN_BOX, None)) is None:
            top, left, height, width = self.draw_box(rows, columns)
        else:
            top, left, height, width = map(round, box * (rows, columns, rows, columns))
        bottom, right = top + height, left + width
        results['img'] = map_pixels(self._resize, image[top:bottom, left:right])
        if before := results.get(PLACEMENT):
            results[PLACEMENT] = cropped(
                before, left / columns, top / rows, right / columns, bottom / rows
            )
        return results


@TRANSFORMS.register_module()
class RandomFlip(BaseTransform):
    """Flip the image with probability `prob`.

    Args:
        direction: 'horizontal' swaps left and right, and 'vertical' top and bottom.
    """

    tracks_placement = True

    def __init__(self, prob: float = 0.5, direction: str = 'horizontal') -> None:
        check_range('prob', prob, 0, 1)
        check_choice('direction', direction, ['horizontal', 'vertical'])
        self.prob, self.horizontal = prob, direction == 'horizontal'

    def transform(self, results: Results) -> Results:
        if random.random() < self.prob:
            image, axis = results['img'], int(self.horizontal)
            if image.shape[2] == 3:  # OpenCV is faster, but limits the channels.
                results['img'] = cv2.flip(image, axis)
            else:
                results['img'] = np.flip(image, axis).copy()
            if before := results.get(PLACEMENT):
                results[PLACEMENT] = flipped(before, self.horizontal)
        return results


@TRANSFORMS.register_module()
class RandomRotate90(BaseTransform):
    """With probability `prob`, rotate by 0°, 90°, 180° or 270°, each equally likely.

    Together with `RandomFlip` it gives all eight orientations, for aerial and
    microscope images, which have no top.
    """

    tracks_placement = True

    def __init__(self, prob: float = 1.0) -> None:
        check_range('prob', prob, 0, 1)
        self.prob = prob

    def transform(self, results: Results) -> Results:
        turns = random.randrange(4) if random.random() < self.prob else 0
        results['img'] = np.ascontiguousarray(np.rot90(results['img'], turns))
        if PLACEMENT in results:
            for _ in range(turns):
                results[PLACEMENT] = turned(results[PLACEMENT])
        return results
