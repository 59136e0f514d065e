"""The methods' objectives, as plain tensor functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.ops.collectives import gather_batch, mean_over_ranks, own_rows, stack_ranks


def cosine_logits(rows: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """Return (..., N, M) cosines over `temperature` for (..., N, D) and (M, D)."""
    return (F.normalize(rows, dim=-1) / temperature) @ F.normalize(columns, dim=-1).T


def sinkhorn(log_p: Tensor, rounds: int) -> Tensor:
    """Balance (N, K) log-probabilities so that all ranks use the K columns evenly.

    It stays in logarithms because a sharpened column can underflow to zero.
    """
    for _ in range(rounds):
        column_sums = stack_ranks(log_p.logsumexp(0)).logsumexp(0)
        log_p = (log_p - column_sums).log_softmax(1)
    return log_p


def soft_cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    """Return the mean of −Σ target·log p. `target` broadcasts against `log_p`."""
    return -(target * log_p).sum(-1).mean()


def me_max(p: Tensor) -> Tensor:
    """Return log K − H(p̄), for the mean p̄ of (..., K) probabilities on all ranks."""
    mean = mean_over_ranks(p.flatten(0, -2).mean(0))
    log_mean = mean.clamp_min(torch.finfo(mean.dtype).tiny).log()
    return math.log(len(mean)) + (mean * log_mean).sum()


def spread(embeddings: Tensor, over_ranks: bool = True) -> Tensor:
    """Return √D times the mean per-channel deviation of unit-length (N, D) rows.

    It is near 1 for rows that fill the sphere and 0 for a collapsed encoder.
    """
    unit = F.normalize(embeddings.detach(), dim=1)
    moments = torch.stack([unit.mean(0), unit.square().mean(0)])
    mean, square = mean_over_ranks(moments) if over_ranks else moments
    return (square - mean.square()).clamp_min(0).sqrt().mean() * unit.shape[1] ** 0.5


def prototypes_used(scores: Tensor) -> Tensor:
    """Return exp(entropy) of the best of (..., K) scores, over the global batch."""
    rows = scores.detach().flatten(0, -2)
    picks = torch.zeros_like(rows).scatter_(1, rows.argmax(1, keepdim=True), 1)
    return torch.special.entr(mean_over_ranks(picks.mean(0))).sum().exp()


def log_partition(
    queries: Tensor, same_view: Tensor, other_view: Tensor, temperature: float
) -> Tensor:
    """Return InfoNCE's (N,) log-denominators over the global batch.

    For query i: ln(Σ_{j≠i} exp(q_i·same_j / τ) + Σ_j exp(q_i·other_j / τ)).
    """
    keys = gather_batch(torch.stack([same_view, other_view], dim=1))
    logits = (queries / temperature) @ keys.transpose(0, 1).flatten(0, 1).T
    itself = own_rows(torch.arange(len(keys), device=keys.device))
    return logits.scatter(1, itself[:, None], -torch.inf).logsumexp(1)


def batch_standardize(rows: Tensor, eps: float = 1e-5) -> Tensor:
    """Give each channel mean 0 and variance 1 over the global batch."""
    variance, mean = torch.var_mean(gather_batch(rows), dim=0, correction=0)
    return (rows - mean) * (variance + eps).rsqrt()


def best_linear_map(sources: Tensor, targets: Tensor) -> Tensor:
    """Return W = (SᵀS)⁻¹SᵀT over the global batch, with no gradient."""
    s, t = sources.detach().double(), targets.detach().double()
    gram, cross = mean_over_ranks(s.T @ s), mean_over_ranks(s.T @ t)
    # A trace of ridge, because embeddings need not have full rank.
    gram.diagonal().add_(1e-9 * gram.diagonal().mean())
    return torch.linalg.solve_ex(gram, cross).result.to(sources.dtype)
