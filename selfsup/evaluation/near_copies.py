"""Find images that are resized, recompressed or slightly cropped copies of each other.

Features propose a few neighbours for each image, and aligned thumbnails decide.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.screening import format_examples, pixel_id
from selfsup.distributed.console import progress_bar
from selfsup.errors import Unreadable
from selfsup.metrics.alignment import detail_correlation
from selfsup.metrics.knn import nearest

MAX_IMAGES = 500_000  # The search compares every image with every other.
MIN_SIMILARITY = 0.97
_SIDE, _NEIGHBOURS, _FREQUENCIES = 48, 4, 7
_IMAGES_PER_JOB, _PAIRS_PER_STEP = 64, 2048


def read_thumbnails(images: ImageSource, workers: int) -> Tensor:
    """Return (N, S, S) uint8 grey thumbnails. Blank and unreadable images are all 0."""

    def read(indices: range) -> np.ndarray:
        return np.stack([_thumbnail(images, index) for index in indices])

    rows = range(len(images))
    jobs = [rows[n : n + _IMAGES_PER_JOB] for n in rows[::_IMAGES_PER_JOB]]
    parts = map_in_workers(read, jobs, min(workers, len(jobs) // 2))
    thumbnails = np.empty((len(images), _SIDE, _SIDE), np.uint8)
    progress = progress_bar(parts, f'Reading {len(images):,} thumbnails', len(jobs))
    for part, job in zip(progress, jobs, strict=True):
        thumbnails[job.start : job.stop] = part
    return torch.from_numpy(thumbnails)


def _thumbnail(images: ImageSource, index: int) -> np.ndarray:
    try:
        image = images.read_reduced(index, lambda *size: min(size) / (4 * _SIDE))
    except (Unreadable, OSError):
        return np.zeros((_SIDE, _SIDE), np.uint8)
    if image.dtype == np.uint8 and image.shape[2] == 3:
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    else:
        grey = np.nan_to_num(image.mean(2, np.float32), posinf=0, neginf=0)
    kernel = cv2.INTER_AREA if min(grey.shape) >= _SIDE else cv2.INTER_LINEAR
    small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=kernel)
    return cv2.normalize(small, np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def layout_features(thumbnails: Tensor) -> Tensor:
    """Return (N, D) features that need no weights: the lowest cosine frequencies."""
    frequencies = torch.arange(_FREQUENCIES).float()
    angles = frequencies[:, None] * (torch.arange(_SIDE) + 0.5) * torch.pi / _SIDE
    # The lowest frequencies are the strongest, and would decide alone.
    gains = frequencies.hypot(frequencies[:, None]).sqrt()
    parts = (
        (angles.cos() @ part.float() @ angles.cos().T * gains).flatten(1)
        for part in thumbnails.split(_PAIRS_PER_STEP)
    )
    return torch.cat(list(parts))


@dataclass
class NearCopies:
    """Pairs of near-copies among `count` images.

    Attributes:
        pairs: (P, 2) image indices.
        similarities: (P,) correlations of their details, up to 1.
    """

    count: int
    pairs: np.ndarray
    similarities: np.ndarray

    def groups(self) -> np.ndarray:
        """Return (N,) numbers that are equal for images that a chain of pairs links."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        links = coo_array((self.similarities, self.pairs.T), (self.count, self.count))
        return csgraph.connected_components(links, directed=False)[1]


def find_near_copies(
    thumbnails: Tensor,
    features: Tensor | None = None,
    boundary: int | None = None,
    min_similarity: float = MIN_SIMILARITY,
    device: torch.device | None = None,
) -> NearCopies:
    """Return the near-copies among the images of `read_thumbnails`.

    Args:
        features: An encoder's (N, D) features, which propose more pairs.
        boundary: Compare only the images before this index with those from it on.
    """
    spaces = [layout_features(thumbnails)]
    if features is not None:
        spaces.append(F.normalize(features - features.mean(0), dim=1))
    proposed = torch.cat([_neighbours(each, boundary, device) for each in spaces])
    if boundary is None:  # Many equal images would crowd each other's neighbours.
        proposed = torch.cat([proposed, _equal_pairs(thumbnails)])
    pairs = torch.from_numpy(np.unique(proposed.sort(1).values.numpy(), axis=0))
    steps = pairs.split(_PAIRS_PER_STEP)
    progress = progress_bar(steps, f'Comparing {len(pairs):,} pairs', len(steps))
    scores = [detail_correlation(*thumbnails[step.T]) for step in progress if len(step)]
    similarities = torch.cat([torch.empty(0), *scores])
    kept = similarities >= min_similarity
    return NearCopies(len(thumbnails), pairs[kept].numpy(), similarities[kept].numpy())


def _equal_pairs(thumbnails: Tensor) -> Tensor:
    """Return (P, 2) pairs of each repeated thumbnail and its first occurrence."""
    ids = np.fromiter(map(pixel_id, thumbnails.numpy()), np.uint64)
    _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
    pairs = np.stack([firsts[groups], np.arange(len(ids))], 1)
    return torch.from_numpy(pairs[pairs[:, 0] != pairs[:, 1]])


def _neighbours(
    features: Tensor, boundary: int | None, device: torch.device | None
) -> Tensor:
    """Return (P, 2) pairs of each image and its nearest neighbours."""
    bank, queries = features, None
    if boundary is not None:
        bank, queries = features[:boundary], features[boundary:]
    if not (count := min(_NEIGHBOURS, len(bank) - (queries is None))):
        return torch.empty(0, 2, dtype=torch.int64)
    found = torch.cat([rows for _, rows in nearest(bank, queries, count, device)])
    own = torch.arange(boundary or 0, len(features))[:, None].expand_as(found)
    return torch.stack([found.flatten(), own.flatten()], 1)


def crossing_copies(
    train: ImageSource, val: ImageSource, workers: int
) -> list[tuple[str, str]]:
    """Return the paths of each image of `val` and its near-copy in `train`, if any."""
    thumbnails = torch.cat([read_thumbnails(each, workers) for each in (train, val)])
    pairs = find_near_copies(thumbnails, boundary=len(train)).pairs
    partners = {second - len(train): first for first, second in pairs.tolist()}
    return [(val.path(n), train.path(partners[n])) for n in sorted(partners)]


def describe_crossing(pairs: list[tuple[str, str]], compared: int) -> list[str]:
    """Return a note on the result of `crossing_copies`, unless that is empty."""
    if not pairs:
        return []
    examples = format_examples([f'{val} and {train}' for val, train in pairs])
    return [
        f'{len(pairs):,} of {compared:,} validation images have a copy or near-copy '
        'among the training images, so scores may be optimistic. Plain images can '
        f'match by chance; `selfsup duplicates` shows all pairs, such as {examples}'
    ]
