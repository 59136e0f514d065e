"""Loss terms and collapse metrics of the methods, as plain tensor functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.ops.collectives import gather_batch, mean_over_ranks, own_rows, stack_ranks


def cosine_logits(rows: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """Return the pairwise cosine similarities, divided by `temperature`.

    Args:
        rows: (..., N, D) vectors.
        columns: (M, D) vectors.

    Returns:
        (..., N, M) logits.
    """
    return (F.normalize(rows, dim=-1) / temperature) @ F.normalize(columns, dim=-1).T


def sinkhorn(log_p: Tensor, rounds: int) -> Tensor:
    """Apply Sinkhorn-Knopp, so that the global batch uses all K columns evenly.

    It works in log space because a sharpened column can underflow to zero.

    Args:
        log_p: (N, K) logits or log-probabilities on this rank.
        rounds: The number of iterations.

    Returns:
        (N, K) balanced log-probabilities.
    """
    for _ in range(rounds):
        column_sums = stack_ranks(log_p.logsumexp(0)).logsumexp(0)
        log_p = (log_p - column_sums).log_softmax(1)
    return log_p


def soft_cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    """Return the mean over rows of −Σ target·log p.

    Args:
        log_p: (..., K) predicted log-probabilities.
        target: (..., K) target probabilities, broadcast against `log_p`.
    """
    return -(target * log_p).sum(-1).mean()


def cross_view_cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    """Return the mean cross-entropy over all pairs of different crops of an image.

    Args:
        log_p: (V, B, K) predicted log-probabilities of all V crops.
        target: (G, B, K) target probabilities of the first G of those crops.
    """
    # Sum over all pairs, minus those in which a crop predicts its own target.
    all_pairs = (target.sum(0) * log_p.sum(0)).sum()
    same_crop = (target * log_p[: len(target)]).sum()
    num_pairs = len(target) * (len(log_p) - 1) * log_p.shape[1]
    return (same_crop - all_pairs) / num_pairs


def info_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Return the mean loss of finding each query's key among the global batch's keys.

    `queries` and `keys` are this rank's (N, D) rows, and are compared by cosine.
    """
    logits = cosine_logits(queries, gather_batch(keys), temperature)
    own_keys = own_rows(torch.arange(logits.shape[1], device=logits.device))
    return -logits.log_softmax(1).gather(1, own_keys[:, None]).mean()


def me_max(p: Tensor) -> Tensor:
    """Return MSN's mean entropy maximisation (ME-MAX) regulariser, log K − H(p̄).

    p̄ is the mean of the (..., K) probabilities `p` over all rows on all ranks.
    """
    mean = mean_over_ranks(p.flatten(0, -2).mean(0))
    log_mean = mean.clamp_min(torch.finfo(mean.dtype).tiny).log()
    return math.log(len(mean)) + (mean * log_mean).sum()


def spread(embeddings: Tensor, over_ranks: bool = True) -> Tensor:
    """Return a collapse metric: √D times the mean per-channel standard deviation.

    The (N, D) `embeddings` are L2-normalised first. The result is near 1 if they cover
    the unit sphere, and 0 for a collapsed encoder.

    Args:
        over_ranks: Use the global batch, and not only the rows on this rank.
    """
    unit = F.normalize(embeddings.detach(), dim=1)
    moments = torch.stack([unit.mean(0), unit.square().mean(0)])
    mean, square = mean_over_ranks(moments) if over_ranks else moments
    return (square - mean.square()).clamp_min(0).sqrt().mean() * unit.shape[1] ** 0.5


def prototypes_used(scores: Tensor) -> Tensor:
    """Return the effective number of prototypes that the global batch uses.

    Each row of the (..., K) `scores` is assigned to its argmax. The result, from 1 to
    K, is exp(entropy) of the distribution of these assignments.
    """
    rows = scores.detach().flatten(0, -2)
    assignments = torch.zeros_like(rows).scatter_(1, rows.argmax(1, keepdim=True), 1)
    return torch.special.entr(mean_over_ranks(assignments.mean(0))).sum().exp()


def log_partition(
    queries: Tensor, same_view: Tensor, other_view: Tensor, temperature: float
) -> Tensor:
    """Return the (N,) log-denominators of InfoNCE over the global batch.

    For query i: ln(Σ_{j≠i} exp(q_i·same_j / τ) + Σ_j exp(q_i·other_j / τ)).

    Args:
        queries: (N, D) queries on this rank.
        same_view: (N, D) keys on this rank, from the same view as the queries.
        other_view: (N, D) keys on this rank, from the other view.
    """
    keys = gather_batch(torch.stack([same_view, other_view], dim=1))
    logits = (queries / temperature) @ keys.transpose(0, 1).flatten(0, 1).T
    self_index = own_rows(torch.arange(len(keys), device=keys.device))
    return logits.scatter(1, self_index[:, None], -torch.inf).logsumexp(1)


def batch_standardize(rows: Tensor, eps: float = 1e-5) -> Tensor:
    """Scale each channel of (N, D) to mean 0 and variance 1 over the global batch."""
    variance, mean = torch.var_mean(gather_batch(rows), dim=0, correction=0)
    return (rows - mean) * (variance + eps).rsqrt()


def least_squares_map(sources: Tensor, targets: Tensor) -> Tensor:
    """Return the least-squares map W = (SᵀS)⁻¹SᵀT over the global batch.

    `sources` S is (N, D), `targets` T is (N, E), and W is (D, E), without gradients.
    """
    s, t = sources.detach().double(), targets.detach().double()
    gram, cross = mean_over_ranks(s.T @ s), mean_over_ranks(s.T @ t)
    # Add a tiny ridge term, because the embeddings may not have full rank.
    gram.diagonal().add_(1e-9 * gram.diagonal().mean())
    return torch.linalg.solve_ex(gram, cross).result.to(sources.dtype)
