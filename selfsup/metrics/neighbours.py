"""The nearest neighbours of each image, from which adapting takes its positives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.metrics.knn import nearest


def nearest_after_whitening(
    features: Tensor, k: int, whitening: float, device: torch.device | None = None
) -> Tensor:
    """Return the (N, k) indices of the other rows nearest to each of (N, D) features.

    Args:
        whitening: Each principal component is divided by its standard deviation to this
            power, so that a few strong ones, such as brightness, do not decide alone.
    """
    unit = F.normalize(features - features.mean(0), dim=1)
    variances, axes = torch.linalg.eigh((unit.T @ unit).double())
    gains = variances.clamp_min(1e-6) ** (-whitening / 2)
    whitened = unit @ (axes * gains).to(unit.dtype)
    return torch.cat([rows for _, rows in nearest(whitened, None, k, device)])
