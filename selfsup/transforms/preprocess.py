"""What an encoder expects of its input: the test view and the normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.errors import UserError, check_choice, check_count, construct
from selfsup.transforms.base import ValueRange, map_pixels
from selfsup.transforms.geometry import INTERPOLATIONS, resize

# A longer image is cut to this shape first: resizing a strip whole takes gigabytes.
_MAX_ASPECT = 8


@dataclass
class Preprocess:
    """Resize the short side to `resize`, cut the centre `crop`, and normalise.

    `mean` and `std` are per channel, as shares of `value_range`. With `squash`, both
    sides are resized to `resize`.
    """

    resize: int = 256
    crop: int = 224
    interpolation: str = 'bilinear'
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    value_range: ValueRange = (0, 255)
    squash: bool = False

    def __post_init__(self) -> None:
        check_count('crop', self.crop)
        check_count('resize', self.resize, least=self.crop)
        check_choice('interpolation', self.interpolation, INTERPOLATIONS)
        low, high = self.value_range
        self.value_range = (low, high)
        if len(self.mean) != len(self.std) or not all(0 < s <= 1 for s in self.std):
            raise UserError(
                'mean and std need one value per channel, as shares of white (0.229, '
                f'not 58.4), not {self.mean} and {self.std}.'
            )
        # For each device and row width: making them anew would stall a GPU.
        self._affine: dict[tuple[torch.device, int], Tensor] = {}

    def changed(self, options: Any) -> 'Preprocess':
        """Return a copy with the fields that a user's `preprocess` options set."""
        if not isinstance(options, Mapping):
            raise UserError('Name a part of preprocess, as in preprocess.crop=224.')
        return construct(Preprocess, asdict(self) | dict(options), 'preprocess')

    def test_view(self, image: np.ndarray) -> np.ndarray:
        """Return the crop×crop×C view, in the image's own type."""
        if not self.squash:
            image = _centre(image, _MAX_ASPECT * min(image.shape[:2]))
        return map_pixels(self._resize_and_crop, image, self.value_range)

    def _resize_and_crop(self, image: np.ndarray) -> np.ndarray:
        short = min(image.shape[:2])
        height, width = (self.resize * side // short for side in image.shape[:2])
        if self.squash:
            height = width = self.resize
        return _centre(resize(image, height, width, self.interpolation), self.crop)

    def normalize(self, images: Tensor) -> Tensor:
        """Turn raw (..., H, W, C) into float32 (..., C, H, W), channels last."""
        key = (images.device, images.shape[-2])
        if key not in self._affine:
            low, high = self.value_range
            mean, std = torch.tensor([self.mean, self.std], dtype=torch.float64)
            gain = 1 / (std * (high - low))
            affine = torch.stack([gain, -low * gain - mean / std]).float()
            self._affine[key] = affine.repeat(1, images.shape[-2]).to(images.device)
        gain, offset = self._affine[key]
        # Whole rows vectorise; a last axis of 3 does not.
        rows = images.flatten(-2).to(torch.float32, copy=True)
        torch.addcmul(offset, rows, gain, out=rows)
        return rows.view(images.shape).movedim(-1, -3)

    def thumbnail(self, image: np.ndarray, side: int = 128) -> np.ndarray:
        """Return the test view's region as side×side×3 uint8, to look at."""
        small = replace(self, resize=round(side * self.resize / self.crop), crop=side)
        view = torch.from_numpy(small.test_view(image).copy())
        return self.displayed(small.normalize(view))

    def displayed(self, images: Tensor) -> np.ndarray:
        """Turn normalised (..., C, H, W) into (..., H, W, 3) uint8, to look at."""
        unit = images.cpu().movedim(-3, -1).numpy() * self.std + self.mean
        shown = unit[..., :3] if unit.shape[-1] >= 3 else unit[..., [0, 0, 0]]
        return (shown * 255).round().clip(0, 255).astype(np.uint8)


def _centre(image: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, round((size - side) / 2)) for size in image.shape[:2])
    return image[top : top + side, left : left + side]
