"""Label-free measures of how many dimensions the features use."""

import torch
import torch.nn.functional as F
from torch import Tensor


def effective_rank(features: Tensor) -> float:
    """Return exp(entropy of the singular values) of (N, D) features.

    The rows are L2-normalised and then centred. The result is at most min(N − 1, D),
    and is near 1 for a collapsed encoder.
    """
    unit = F.normalize(features.double(), dim=1)
    values = torch.linalg.svdvals(unit - unit.mean(0))
    values = values[values > 1e-6]  # Smaller values are rounding error.
    return float(torch.special.entr(values / values.sum()).sum().exp())


def participation_ratio(embeddings: Tensor) -> Tensor:
    """Return (Σλ)² / Σλ² over the covariance eigenvalues λ of (N, D) embeddings.

    The rows are L2-normalised first. This is an effective rank that needs no matrix
    decomposition, so it is cheap enough to compute every few steps.
    """
    unit = F.normalize(embeddings, dim=1)
    centred = unit - unit.mean(0)
    gram = centred @ centred.T
    return (gram.trace().square() / gram.square().sum()).nan_to_num(0)
