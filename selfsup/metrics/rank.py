"""How many directions features use: a measure that needs no labels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def effective_rank(features: Tensor) -> float:
    """Return exp(entropy of the singular values) of centred, unit-length (N, D) rows.

    It is at most min(N − 1, D), and near 1 for a collapsed encoder.
    """
    unit = F.normalize(features.double(), dim=1)
    values = torch.linalg.svdvals(unit - unit.mean(0))
    values = values[values > 1e-6]  # the rest is rounding
    return float(torch.special.entr(values / values.sum()).sum().exp())


def participation_ratio(embeddings: Tensor) -> Tensor:
    """Count the directions in which unit-length (N, D) rows vary: (Σλ)² / Σλ².

    It is an effective rank that needs no decomposition, and so suits every few steps.
    """
    unit = F.normalize(embeddings, dim=1)
    centred = unit - unit.mean(0)
    gram = centred @ centred.T
    return (gram.trace().square() / gram.square().sum()).nan_to_num(0)
