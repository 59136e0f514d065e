"""Turning an index into an image, and deciding the order of the indices."""

from selfsup.datasets.base import ImageSource
from selfsup.datasets.folder import ImageFolder
from selfsup.datasets.inaturalist import INaturalist
from selfsup.datasets.samplers import EpochSampler, Sampler, SlidingWindowSampler

__all__ = [
    'EpochSampler',
    'INaturalist',
    'ImageFolder',
    'ImageSource',
    'Sampler',
    'SlidingWindowSampler',
]
