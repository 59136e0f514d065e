"""What an encoder expects of its input: the test view and the normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.errors import (
    InvalidPixels,
    UserError,
    check_choice,
    check_count,
    construct,
)
from selfsup.transforms.base import map_pixels
from selfsup.transforms.geometry import INTERPOLATIONS, resize
from selfsup.transforms.pixels import grey_weights

# A longer image is cut to this shape first: resizing a strip whole takes gigabytes.
_MAX_ASPECT = 8


@dataclass
class Preprocess:
    """Resize the short side to `resize`, cut the centre `crop`, and normalise.

    `mean` and `std` are per channel, as shares of white. With `squash`, both sides are
    resized to `resize`.

    Attributes:
        value_range: Black and white in files deeper than 8 bits, each a number or one
            for each channel. (0, 255) means that no such files are expected.
    """

    resize: int = 256
    crop: int = 224
    interpolation: str = 'bilinear'
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    value_range: tuple[Any, Any] = (0, 255)
    squash: bool = False

    def __post_init__(self) -> None:
        check_count('crop', self.crop)
        check_count('resize', self.resize, least=self.crop)
        check_choice('interpolation', self.interpolation, INTERPOLATIONS)
        if len(self.mean) != len(self.std) or not all(0 < s <= 1 for s in self.std):
            raise UserError(
                'mean and std need one value per channel, as shares of white (0.229, '
                f'not 58.4), not {self.mean} and {self.std}.'
            )
        low, high = self.value_range
        self.value_range = (low, high)
        bounds = (np.array(each, float) for each in (low, high))
        self._low, self._high = (np.broadcast_to(x, len(self.mean)) for x in bounds)
        if not (np.isfinite(self._high - self._low) & (self._low < self._high)).all():
            raise UserError(f'value_range must be (low, high), not {self.value_range}.')
        self.eight_bit = self.value_range == (0, 255)
        self.is_rgb8 = self.eight_bit and len(self.mean) == 3
        # For each device and row width: making them anew would stall a GPU.
        self._affine: dict[tuple[torch.device, int], Tensor] = {}

    def changed(self, options: Any) -> 'Preprocess':
        """Return a copy with the fields that a user's `preprocess` options set."""
        if not isinstance(options, Mapping):
            raise UserError('Name a part of preprocess, as in preprocess.crop=224.')
        return construct(Preprocess, asdict(self) | dict(options), 'preprocess')

    def describe_pixels(self) -> str:
        """Say which channels and values it expects, for a log."""
        low, high = self.value_range
        return (
            f'{len(self.mean)} channel(s), from {low} to {high}; as fractions of that '
            f'range, mean {self.mean}, std {self.std}'
        )

    def in_file_units(self) -> dict[str, list[float]]:
        """Return the `mean` and `std` of the values that the files hold."""
        span = self._high - self._low
        exact = dict(mean=self._low + span * self.mean, std=span * self.std)
        return {k: [float(f'{x:.9g}') for x in values] for k, values in exact.items()}

    @classmethod
    def from_file_units(cls, value_range: Any, **fields: Any) -> 'Preprocess':
        """Build one whose `mean` and `std` are given as `in_file_units` gives them."""
        low, high = (np.array(each, float) for each in value_range)
        fields['mean'] = ((np.array(fields['mean']) - low) / (high - low)).tolist()
        fields['std'] = (np.array(fields['std']) / (high - low)).tolist()
        return cls(**fields, value_range=value_range)

    def for_hubs(self) -> dict[str, Any]:
        """Return `mean` and `std` for timm and transformers, with any `value_range`.

        They scale 8-bit values to [0, 1] before these apply, and leave others alone.
        """
        if self.eight_bit:
            return dict(mean=list(self.mean), std=list(self.std))
        return dict(self.in_file_units(), value_range=self.value_range)

    @classmethod
    def from_hubs(cls, value_range: Any, **fields: Any) -> 'Preprocess':
        return (
            cls.from_file_units(value_range, **fields) if value_range else cls(**fields)
        )

    def conform(self, image: np.ndarray) -> np.ndarray:
        """Give a file's pixels our channels, as uint8 RGB or else float32 in [0, 1]."""
        have, want = image.shape[2], len(self.mean)
        if self.is_rgb8 and have == 3 and image.dtype == np.uint8:
            return image
        if (
            (have, want) == (4, 3)
            and image.dtype == np.uint8
            and image[..., 3].min() == 255
        ):
            return self.conform(image[..., :3])  # an alpha that says nothing
        if have != want and {have, want} != {1, 3}:
            raise InvalidPixels(f'has {have} channel(s), and the encoder takes {want}.')
        if have > want:
            grey = image @ grey_weights(3).astype(np.float32)[:, None] / 0.9999
            image = (
                grey if image.dtype.kind == 'f' else grey.round().astype(image.dtype)
            )
        low, high = self._low, self._high
        if image.dtype == np.uint8 or self.eight_bit:
            low, high = np.zeros(want), np.full(want, _white(image))
        with np.errstate(over='ignore'):
            unit = (image - low.astype('f4')) / (high - low).astype('f4')
        unit = np.fmin(np.fmax(unit, 0), 1, dtype='f4')  # These turn NaN into black.
        return (unit * 255).round().astype(np.uint8) if self.is_rgb8 else unit

    def max_downscale(self, height: int, width: int) -> float:
        """Leave twice the view's detail, so that features hardly move."""
        return min(height, width) / (2 * self.resize)

    def test_view(self, image: np.ndarray) -> np.ndarray:
        """Return the crop×crop×C view of a file's pixels, conformed."""
        if not self.squash:
            image = _centre(image, _MAX_ASPECT * min(image.shape[:2]))
        return map_pixels(self._resize_and_crop, self.conform(image))

    def _resize_and_crop(self, image: np.ndarray) -> np.ndarray:
        short = min(image.shape[:2])
        height, width = (self.resize * side // short for side in image.shape[:2])
        if self.squash:
            height = width = self.resize
        return _centre(resize(image, height, width, self.interpolation), self.crop)

    def normalize(self, images: Tensor) -> Tensor:
        """Turn (..., H, W, C) views into float32 (..., C, H, W), channels last."""
        key = (images.device, images.shape[-2])
        if key not in self._affine:
            mean, std = torch.tensor([self.mean, self.std], dtype=torch.float64)
            gain = 1 / (std * (255 if self.is_rgb8 else 1))
            affine = torch.stack([gain, -mean / std]).float()
            self._affine[key] = affine.repeat(1, images.shape[-2]).to(images.device)
        gain, offset = self._affine[key]
        # Whole rows vectorise; a last axis of 3 does not.
        rows = images.flatten(-2).to(torch.float32, copy=True)
        torch.addcmul(offset, rows, gain, out=rows)
        return rows.view(images.shape).movedim(-1, -3)

    def conversion_from(self, other: 'Preprocess') -> tuple[Tensor, Tensor]:
        """Return the (C,) gain and offset that turn `other`'s inputs into ours.

        If both have a `value_range`, a value in the files keeps its meaning. Otherwise
        black and white do. One grey channel serves for each of three.
        """
        if len(other.mean) != len(self.mean) and (len(other.mean), len(self.mean)) != (
            1,
            3,
        ):
            raise UserError(
                f'The views have {len(other.mean)} channel(s), and the frozen network '
                f'takes {len(self.mean)}.'
            )
        by_range = self.eight_bit or other.eight_bit
        ours, theirs = (
            asdict(each) if by_range else each.in_file_units() for each in (self, other)
        )
        mean, std = torch.tensor([ours['mean'], ours['std']])
        their_mean, their_std = torch.tensor([theirs['mean'], theirs['std']])
        return their_std / std, (their_mean - mean) / std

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


def _white(image: np.ndarray) -> int:
    """Return the value that a viewer shows as white, if it would show a picture."""
    if image.dtype == np.uint8:
        return 255
    low, high = np.fmin.reduce(image, None), np.fmax.reduce(image, None)
    white = 65535 if image.dtype == np.uint16 else 1
    if not (
        high == low == 0 or (low > -white / 100 and white / 4 < high < 1.01 * white)
    ):
        raise InvalidPixels(
            f'holds values from {low:g} to {high:g}, which as an 8-bit picture would '
            'be black or white. Give their range, as in --cfg-options '
            'preprocess.value_range=0,4095 (for 8-bit values, 0,256).'
        )
    return white


def _centre(image: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, round((size - side) / 2)) for size in image.shape[:2])
    return image[top : top + side, left : left + side]
