"""Turning images into views, in the loader's workers."""

from selfsup.transforms.base import ImageTransform
from selfsup.transforms.blur import BYOLBlur, GaussianBlur
from selfsup.transforms.color import (
    BYOLColorJitter,
    ColorJitter,
    RandomGrayscale,
    Solarize,
)
from selfsup.transforms.geometry import RandomFlip, RandomResizedCrop
from selfsup.transforms.preprocess import Preprocess
from selfsup.transforms.views import MultiView

__all__ = [
    'BYOLBlur',
    'BYOLColorJitter',
    'ColorJitter',
    'GaussianBlur',
    'ImageTransform',
    'MultiView',
    'Preprocess',
    'RandomFlip',
    'RandomGrayscale',
    'RandomResizedCrop',
    'Solarize',
]
