"""Scaled dot-product attention, using the fastest implementation for the inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Above this length, the score matrix uses more memory than the other activations.
_MAX_EXPLICIT_TOKENS = 1024


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return softmax(q·kᵀ/√d)·v for inputs of shape (N, heads, tokens, d)."""
    cpu_bf16 = query.is_cpu and query.dtype == torch.bfloat16
    if not cpu_bf16 or key.shape[2] > _MAX_EXPLICIT_TOKENS:
        return F.scaled_dot_product_attention(query, key, value)
    # For bf16 on a CPU, two matmuls are several times faster than the fused kernel.
    q, k, v = (part.flatten(0, 1) for part in (query, key, value))
    scores = torch.baddbmm(q.new_zeros(()), q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5)
    return (scores.softmax(-1) @ v).view(query.shape)
