"""Saliency maps of an encoder, as defined by PIC (Cao et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def saliency(feature_map: Tensor) -> Tensor:
    """Return the (N, H, W) L2 norms of an (N, C, H, W) map, scaled to sum to 1."""
    return _normalize_sum(torch.linalg.vector_norm(feature_map, dim=1))


def overlap(one: Tensor, other: Tensor) -> Tensor:
    """Return the (N,) overlap Σ min(a, b) of two batches of (N, H, W) saliency maps.

    Both are first pooled to the coarser of the two grids.
    """
    grid = (min(one.shape[1], other.shape[1]), min(one.shape[2], other.shape[2]))
    maps = (_normalize_sum(F.adaptive_avg_pool2d(x, grid)) for x in (one, other))
    return torch.minimum(*maps).sum((1, 2))


def _normalize_sum(maps: Tensor) -> Tensor:
    maps = maps + torch.finfo(maps.dtype).tiny  # An all-zero map becomes uniform.
    return maps / maps.sum((1, 2), keepdim=True)
