"""Where an encoder looks, as PIC measures it (Cao et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def saliency(feature_map: Tensor) -> Tensor:
    """Return each place's L2 norm in an (N, C, H, W) map, scaled to sum to 1."""
    return _summing_to_one(torch.linalg.vector_norm(feature_map, dim=1))


def overlap(one: Tensor, other: Tensor) -> Tensor:
    """Return Σ min(a, b) for each pair of (N, H, W) maps, on the coarser grid."""
    grid = (min(one.shape[1], other.shape[1]), min(one.shape[2], other.shape[2]))
    maps = (_summing_to_one(F.adaptive_avg_pool2d(x, grid)) for x in (one, other))
    return torch.minimum(*maps).sum((1, 2))


def _summing_to_one(maps: Tensor) -> Tensor:
    maps = maps + torch.finfo(maps.dtype).tiny  # A blank map becomes an even one.
    return maps / maps.sum((1, 2), keepdim=True)
