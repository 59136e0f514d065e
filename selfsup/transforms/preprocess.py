"""Input preprocessing for an encoder: the test-time view and normalisation."""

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
    construct,
)
from selfsup.sizes import Size, as_pair, check_size, format_size, scale_size
from selfsup.transforms.base import map_pixels
from selfsup.transforms.geometry import INTERPOLATIONS, resize
from selfsup.transforms.pixels import grey_weights

# Images with a larger aspect ratio are centre-cropped first, because resizing a very
# long strip would use gigabytes of memory.
_MAX_ASPECT = 8


@dataclass
class Preprocess:
    """The input format of an encoder, and the steps that convert images to it.

    The test view resizes the short side to `resize` and takes a centre crop of size
    `crop`. All views are normalised with `mean` and `std`.

    Attributes:
        resize: The length of the short side after resizing, in pixels. With (height,
            width), the image is resized until it just covers that size.
        crop: The side length of the centre crop, or its (height, width), in pixels.
        interpolation: 'bilinear' or 'bicubic'.
        mean, std: One value per channel, for pixel values scaled to [0, 1].
        value_range: The values that map to black and white in 16-bit or float images.
            Each is one number, or one number per channel. (0, 255) means that only
            8-bit images are expected.
        squash: Resize both sides to `resize`, ignoring the aspect ratio.
    """

    resize: Size = 256
    crop: Size = 224
    interpolation: str = 'bilinear'
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    value_range: tuple[Any, Any] = (0, 255)
    squash: bool = False

    def __post_init__(self) -> None:
        self.crop = check_size('crop', self.crop)
        self.resize = check_size('resize', self.resize)
        self.shape = as_pair(self.crop)
        if (np.array(as_pair(self.resize)) < self.shape).any():
            raise UserError(
                f'resize must be at least crop, but {format_size(self.resize)} is less '
                f'than {format_size(self.crop)}. --image-size sets both.'
            )
        check_choice('interpolation', self.interpolation, INTERPOLATIONS)
        if len(self.mean) != len(self.std) or not all(0 < s <= 1 for s in self.std):
            raise UserError(
                'mean and std need one value per channel, on a scale of 0 to 1 (0.229, '
                f'not 58.4). Got {self.mean} and {self.std}.'
            )
        low, high = self.value_range
        self.value_range = (low, high)
        bounds = (np.array(each, float) for each in (low, high))
        self._low, self._high = (np.broadcast_to(x, len(self.mean)) for x in bounds)
        if not (np.isfinite(self._high - self._low) & (self._low < self._high)).all():
            raise UserError(f'value_range must be (low, high), not {self.value_range}.')
        self.eight_bit = self.value_range == (0, 255)
        self.is_rgb8 = self.eight_bit and len(self.mean) == 3
        # Cached per device and image width: creating them each call stalls the GPU.
        self._affine: dict[tuple[torch.device, int], Tensor] = {}

    def changed(self, options: Any) -> 'Preprocess':
        """Return a copy with the user's `preprocess` options applied.

        Besides the fields, they may hold `image_size`, which is passed to `resized`.
        """
        if not isinstance(options, Mapping):
            raise UserError(
                'preprocess must be a dict of options. Set one field at a time, as '
                'in preprocess.crop=224.'
            )
        fields = asdict(self) | dict(options)
        size = fields.pop('image_size', None)
        changed = construct(Preprocess, fields, 'preprocess')
        return changed if size is None else changed.resized(size)

    def resized(self, size: Any) -> 'Preprocess':
        """Return a copy whose crop has `size`, and keeps its fraction of `resize`."""
        crop = check_size('--image-size', size)
        resize = scale_size(self.resize, self.crop, crop)
        return replace(self, resize=resize, crop=crop)

    def square_side(self, user: str) -> int:
        """Return the side of the crop. Raise `UserError` if `user` needs a square."""
        if not (isinstance(self.crop, int) and isinstance(self.resize, int)):
            raise UserError(
                f'{user} needs a square test view, but the weights have one of '
                f'{format_size(self.crop)} px. Pass --image-size with one number.'
            )
        return self.crop

    def describe_pixels(self) -> str:
        """Return a log line with the expected channels, range and statistics."""
        low, high = self.value_range
        return (
            f'{len(self.mean)} channel(s), from {low} to {high}; as fractions of that '
            f'range, mean {self.mean}, std {self.std}'
        )

    def in_file_units(self) -> dict[str, list[float]]:
        """Return `mean` and `std` in raw pixel values, as stored in the files."""
        span = self._high - self._low
        exact = dict(mean=self._low + span * self.mean, std=span * self.std)
        return {k: [float(f'{x:.9g}') for x in values] for k, values in exact.items()}

    @classmethod
    def from_file_units(cls, value_range: Any, **fields: Any) -> 'Preprocess':
        """Build a `Preprocess` from `mean` and `std` given in raw pixel values.

        This is the inverse of `in_file_units`.
        """
        low, high = (np.array(each, float) for each in value_range)
        fields['mean'] = ((np.array(fields['mean']) - low) / (high - low)).tolist()
        fields['std'] = (np.array(fields['std']) / (high - low)).tolist()
        return cls(**fields, value_range=value_range)

    def for_hubs(self) -> dict[str, Any]:
        """Return `mean` and `std` in the convention of timm and transformers.

        These libraries scale 8-bit images to [0, 1] before normalising, but do not
        scale other images. For those, the statistics are in raw pixel values and
        `value_range` is included.
        """
        if self.eight_bit:
            return dict(mean=list(self.mean), std=list(self.std))
        return dict(self.in_file_units(), value_range=self.value_range)

    @classmethod
    def from_hubs(cls, value_range: Any, **fields: Any) -> 'Preprocess':
        """Build a `Preprocess` from values in the format that `for_hubs` returns."""
        return (
            cls.from_file_units(value_range, **fields) if value_range else cls(**fields)
        )

    def conform(self, image: np.ndarray) -> np.ndarray:
        """Convert a decoded H×W×C image to the encoder's channels and value range.

        Returns:
            uint8 RGB if `is_rgb8`, otherwise float32 in [0, 1].

        Raises:
            InvalidPixels: If the channels or the values cannot be converted.
        """
        have, want = image.shape[2], len(self.mean)
        if self.is_rgb8 and have == 3 and image.dtype == np.uint8:
            return image
        if (
            (have, want) == (4, 3)
            and image.dtype == np.uint8
            and image[..., 3].min() == 255
        ):
            return self.conform(image[..., :3])  # Drop a fully opaque alpha channel.
        if have != want and {have, want} != {1, 3}:
            raise InvalidPixels(f'has {have} channel(s), but the encoder takes {want}.')
        if have > want:
            grey = image @ grey_weights(3).astype(np.float32)[:, None] / 0.9999
            image = (
                grey if image.dtype.kind == 'f' else grey.round().astype(image.dtype)
            )
        low, high = self._low, self._high
        if image.dtype == np.uint8 or self.eight_bit:
            low, high = np.zeros(want), np.full(want, _white_level(image))
        with np.errstate(over='ignore'):
            scaled = (image - low.astype('f4')) / (high - low).astype('f4')
        scaled = np.fmin(np.fmax(scaled, 0), 1, dtype='f4')  # Also maps NaN to 0.
        return (scaled * 255).round().astype(np.uint8) if self.is_rgb8 else scaled

    def max_downscale(self, height: int, width: int) -> float:
        """Return the factor by which the decoder may downscale an image.

        It keeps twice the resolution of the test view, so features barely change.
        """
        rows, columns = as_pair(self.resize)
        return min(height / rows, width / columns) / 2

    def test_view(self, image: np.ndarray) -> np.ndarray:
        """Return the H×W×C test view of a decoded image, after `conform`."""
        if not self.squash:
            rows, columns = as_pair(self.resize)
            limit = _MAX_ASPECT * min(image.shape[0] / rows, image.shape[1] / columns)
            image = _centre_crop(image, round(limit * rows), round(limit * columns))
        return map_pixels(self._resize_and_crop, self.conform(image))

    def _resize_and_crop(self, image: np.ndarray) -> np.ndarray:
        (rows, columns), (height, width) = image.shape[:2], as_pair(self.resize)
        if not self.squash:
            height, width = (
                max(height, width * rows // columns),
                max(width, height * columns // rows),
            )
        resized = resize(image, height, width, self.interpolation)
        return _centre_crop(resized, *self.shape)

    def normalize(self, images: Tensor) -> Tensor:
        """Normalise (..., H, W, C) views and return float32 (..., C, H, W).

        The result is in channels-last memory format.
        """
        key = (images.device, images.shape[-2])
        if key not in self._affine:
            mean, std = torch.tensor([self.mean, self.std], dtype=torch.float64)
            gain = 1 / (std * (255 if self.is_rgb8 else 1))
            affine = torch.stack([gain, -mean / std]).float()
            self._affine[key] = affine.repeat(1, images.shape[-2]).to(images.device)
        gain, offset = self._affine[key]
        # Flatten each row, because a last axis of size 3 does not vectorise.
        rows = images.flatten(-2).to(torch.float32, copy=True)
        torch.addcmul(offset, rows, gain, out=rows)
        return rows.view(images.shape).movedim(-1, -3)

    def conversion_from(self, other: 'Preprocess') -> tuple[Tensor, Tensor]:
        """Return the (C,) gain and offset that map `other`'s inputs to this format.

        If both have a `value_range`, the conversion preserves raw pixel values.
        Otherwise it preserves black and white. A single grey channel is broadcast to
        three channels.
        """
        channels = (len(other.mean), len(self.mean))
        if channels[0] != channels[1] and channels != (1, 3):
            raise UserError(
                f'The views have {len(other.mean)} channel(s), but the frozen network '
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
        """Return the region of the test view as uint8 RGB, with a long `side`."""
        small = self.resized(scale_size(self.crop, max(self.shape), side))
        view = torch.from_numpy(small.test_view(image).copy())
        return self.to_display(small.normalize(view))

    def to_display(self, images: Tensor) -> np.ndarray:
        """Convert normalised (..., C, H, W) to (..., H, W, 3) uint8, for display."""
        scaled = images.cpu().movedim(-3, -1).numpy() * self.std + self.mean
        rgb = scaled[..., :3] if scaled.shape[-1] >= 3 else scaled[..., [0, 0, 0]]
        return (rgb * 255).round().clip(0, 255).astype(np.uint8)


def _white_level(image: np.ndarray) -> int:
    """Return the value that an image viewer would display as white.

    Raises:
        InvalidPixels: If the image would look almost entirely black or white.
    """
    if image.dtype == np.uint8:
        return 255
    low, high = np.fmin.reduce(image, None), np.fmax.reduce(image, None)
    white = 65535 if image.dtype == np.uint16 else 1
    if not (
        high == low == 0 or (low > -white / 100 and white / 4 < high < 1.01 * white)
    ):
        raise InvalidPixels(
            f'has values from {low:g} to {high:g}, so it would be black or white as '
            'an 8-bit image. Set the value range, as in --cfg-options '
            'preprocess.value_range=0,4095 (for 8-bit values, 0,256).'
        )
    return white


def _centre_crop(image: np.ndarray, height: int, width: int) -> np.ndarray:
    top = max(0, round((image.shape[0] - height) / 2))
    left = max(0, round((image.shape[1] - width) / 2))
    return image[top : top + height, left : left + width]
