"""Loss terms that keep the embeddings of the global batch spread out."""

import math

import torch
import torch.nn.functional as F
from mmengine.dist import get_world_size
from torch import Tensor

from selfsup.ops.collectives import gather_batch, mean_over_ranks


def cross_products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the diagonal of aᵀb, and the sum of its squared off-diagonal entries.

    `a` and `b` are (N, D). If N < D, no D×D matrix is built: ‖aᵀb‖² = ⟨aaᵀ, bbᵀ⟩.
    """
    diagonal = (a * b).sum(0)
    if len(a) < a.shape[1]:
        gram = a @ a.T
        total = (gram * (gram if b is a else b @ b.T)).sum()
    else:
        total = (a.T @ b).square().sum()
    return diagonal, total - diagonal.square().sum()


def variance_and_covariance(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return VICReg's v and c over the global batch, given this rank's (N, D) rows.

    v is the mean of max(0, 1 − standard deviation) over the channels. c is the sum of
    the squared covariances between different channels, divided by D.
    """
    rows = gather_batch(rows)
    scaled = (rows - rows.mean(0)) / math.sqrt(len(rows) - 1)
    variances, covariances = cross_products(scaled, scaled)
    return F.relu(1 - (variances + 1e-4).sqrt()).mean(), covariances / rows.shape[1]


def koleo(rows: Tensor, group_size: int) -> Tensor:
    """Return the mean of −log(distance to the nearest other row), at unit length.

    Args:
        rows: This rank's (N, D) rows.
        group_size: Neighbours are searched within equal groups of adjacent rows of the
            global batch, which have at most this size.
    """
    unit = gather_batch(F.normalize(rows, dim=1, eps=1e-8))
    with torch.no_grad():
        index = torch.arange(len(unit), device=unit.device)
        group = index * math.ceil(len(unit) / group_size) // len(unit)
        excluded = (group != group[:, None]) | (index == index[:, None])
        nearest = (unit @ unit.T).masked_fill(excluded, -2).argmax(1)
    return -(F.pairwise_distance(unit, unit[nearest], eps=1e-8) + 1e-8).log().mean()


def sigreg(embeddings: Tensor, directions: Tensor) -> Tensor:
    """Return LeJEPA's SIGReg: how far the projections are from a standard normal.

    It is the Epps-Pulley statistic of the global batch, averaged over the crops and the
    directions. Its integral over t from 0 to 3 uses 17 points.

    Args:
        embeddings: This rank's (V, B, D) embeddings.
        directions: (M, D) unit vectors, the same on all ranks.
    """
    t = torch.linspace(0, 3, 17, dtype=embeddings.dtype, device=embeddings.device)
    normal = (-t.square() / 2).exp()  # the characteristic function of N(0, 1)
    angles = (embeddings @ directions.T)[..., None] * t
    means = torch.stack([angles.cos().mean(1), angles.sin().mean(1)])
    real, imaginary = mean_over_ranks(means)
    error = (real - normal).square() + imaginary.square()
    batch_size = embeddings.shape[1] * get_world_size()
    return batch_size * 2 * torch.trapezoid(error * normal, t).mean()
