"""Turning an index into an image, and deciding the order of the indices."""

from selfsup.datasets.base import ImageSource
from selfsup.datasets.folder import ImageFolder
from selfsup.datasets.inaturalist import INaturalist
from selfsup.datasets.lists import ImageList
from selfsup.datasets.samplers import EpochSampler, Sampler, SlidingWindowSampler
from selfsup.datasets.shards import ImageShards

__all__ = [
    'EpochSampler',
    'INaturalist',
    'ImageFolder',
    'ImageList',
    'ImageShards',
    'ImageSource',
    'Sampler',
    'SlidingWindowSampler',
]
