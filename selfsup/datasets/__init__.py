"""Datasets, which map an index to an image, and samplers, which order the indices."""

from selfsup.datasets.loader.samplers import EpochSampler, Sampler, SlidingWindowSampler
from selfsup.datasets.sources.archives import ImageArchives
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.concat import ConcatDataset
from selfsup.datasets.sources.folder import ImageFolder
from selfsup.datasets.sources.in_memory import InMemoryImages
from selfsup.datasets.sources.inaturalist import INaturalist
from selfsup.datasets.sources.lists import ImageList
from selfsup.datasets.sources.parquet import ImageParquet
from selfsup.datasets.sources.shards import ImageShards

__all__ = [
    'ConcatDataset',
    'EpochSampler',
    'INaturalist',
    'ImageArchives',
    'ImageFolder',
    'ImageList',
    'ImageParquet',
    'ImageShards',
    'ImageSource',
    'InMemoryImages',
    'Sampler',
    'SlidingWindowSampler',
]
