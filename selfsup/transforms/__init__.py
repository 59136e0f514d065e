"""Transforms that turn an image into views, and mask generators."""

from selfsup.transforms.base import ColorTransform, ImageTransform
from selfsup.transforms.blur import BYOLBlur, GaussianBlur
from selfsup.transforms.color import (
    BYOLColorJitter,
    ColorJitter,
    RandomGrayscale,
    Solarize,
)
from selfsup.transforms.geometry import RandomFlip, RandomResizedCrop, RandomRotate90
from selfsup.transforms.masks import BlockMask, MaskGenerator, RandomMask
from selfsup.transforms.preprocess import Preprocess
from selfsup.transforms.views import MultiView

__all__ = [
    'BYOLBlur',
    'BYOLColorJitter',
    'BlockMask',
    'ColorJitter',
    'ColorTransform',
    'GaussianBlur',
    'ImageTransform',
    'MaskGenerator',
    'MultiView',
    'Preprocess',
    'RandomFlip',
    'RandomGrayscale',
    'RandomMask',
    'RandomResizedCrop',
    'RandomRotate90',
    'Solarize',
]
