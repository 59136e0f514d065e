"""Cropping, resizing, flipping and 90° rotation for uint8 and float images."""

import math
import random

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform

from selfsup.errors import UserError, check_choice, check_range
from selfsup.registry import TRANSFORMS
from selfsup.sizes import Size, as_pair, check_size
from selfsup.structures import PLACEMENT
from selfsup.transforms.base import Results, map_pixels
from selfsup.transforms.placement import cropped, flipped, turned

INTERPOLATIONS = ('bilinear', 'bicubic')
# The `results` key for a crop box that was sampled before the image was decoded. The
# box is (top, left, height, width), as fractions of the image size.
DRAWN_BOX = 'drawn_box'


def resize(
    image: np.ndarray, height: int, width: int, interpolation: str
) -> np.ndarray:
    """Resize an H×W×C uint8 or float32 image, matching PIL's antialiased kernels."""
    upscaling = height >= image.shape[0] and width >= image.shape[1]
    # OpenCV is faster, but it matches PIL only in this case.
    if upscaling and interpolation == 'bilinear' and 1 < image.shape[2] <= 4:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    # Contiguous channels-last memory selects torch's vectorised uint8 kernel.
    planes = torch.from_numpy(image.copy()[None].transpose(0, 3, 1, 2))
    resized = F.interpolate(planes, (height, width), mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


@TRANSFORMS.register_module()
class RandomResizedCrop(BaseTransform):
    """Crop a random box and resize it to `size`.

    Args:
        size: The side length of the output, or its (height, width), in pixels.
        scale: The range of the box area as a fraction of the image area, sampled
            uniformly.
        ratio: The range of the box aspect ratio (width / height) relative to that of
            the output, sampled log-uniformly.
        interpolation: 'bilinear' or 'bicubic'.
        clamp: If True, clamp a box that is too large to the image size, as BYOL does.
            If False, sample again as torchvision does, and fall back to a centre crop
            after ten failed attempts.
    """

    tracks_placement = True

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = 'bilinear',
        clamp: bool = False,
    ) -> None:
        self.size = check_size('size', size)
        check_choice('interpolation', interpolation, INTERPOLATIONS)
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise UserError(
                'scale and ratio must each be (low, high) with 0 < low <= high, and '
                f'scale must be at most 1. Got {scale} and {ratio}.'
            )
        self.shape = height, width = as_pair(self.size)
        self.scale = scale
        self.ratio = [each * (width / height) for each in ratio]
        self.log_ratio = [math.log(each) for each in self.ratio]
        self.interpolation = interpolation
        self.clamp = clamp

    def draw_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Sample a (top, left, height, width) box, in pixels, for this image size."""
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

    def max_downscale(self, height: int, width: int) -> float:
        """Return by how much an image can shrink before any box has too few pixels."""
        area = height * width * self.scale[0]
        rows = min(math.sqrt(area / self.ratio[1]), height, width / self.ratio[1])
        columns = min(math.sqrt(area * self.ratio[0]), width, height * self.ratio[0])
        return min(rows / self.shape[0], columns / self.shape[1])

    def _resize(self, crop: np.ndarray) -> np.ndarray:
        return resize(crop, *self.shape, self.interpolation)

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
        direction: 'horizontal' swaps left and right; 'vertical' swaps top and bottom.
    """

    tracks_placement = True

    def __init__(self, prob: float = 0.5, direction: str = 'horizontal') -> None:
        check_range('prob', prob, 0, 1)
        check_choice('direction', direction, ['horizontal', 'vertical'])
        self.prob, self.horizontal = prob, direction == 'horizontal'

    def transform(self, results: Results) -> Results:
        if random.random() < self.prob:
            image, axis = results['img'], int(self.horizontal)
            if image.shape[2] == 3:  # OpenCV is faster, but has a channel limit.
                results['img'] = cv2.flip(image, axis)
            else:
                results['img'] = np.flip(image, axis).copy()
            if before := results.get(PLACEMENT):
                results[PLACEMENT] = flipped(before, self.horizontal)
        return results


@TRANSFORMS.register_module()
class RandomRotate90(BaseTransform):
    """With probability `prob`, rotate by 0°, 90°, 180° or 270°, each equally likely.

    Combined with `RandomFlip`, this gives all eight orientations. Use it for images
    with no natural up direction, such as aerial and microscope images.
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
