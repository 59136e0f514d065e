"""Attention, in the form that is fastest for its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Past this length the score matrix outweighs the other activations.
_MAX_EXPLICIT_TOKENS = 256


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return softmax(q·kᵀ/√d)·v for inputs of shape (N, heads, tokens, d)."""
    # On a CPU the fused kernel's bf16 backward pass is slower than two products.
    if (
        query.is_cpu
        and query.requires_grad
        and query.dtype == torch.bfloat16
        and key.shape[2] <= _MAX_EXPLICIT_TOKENS
    ):
        scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
        return scores.softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)
