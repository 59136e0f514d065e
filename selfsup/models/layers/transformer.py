"""The block of a ViT. Its parameters have mmpretrain's names."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfsup.models.layers.drop_path import DropPath
from selfsup.ops.attention import attention
from selfsup.ops.positions import rotate


class Arch(NamedTuple):
    """The size of a ViT, with mmpretrain's field names."""

    embed_dims: int
    num_layers: int
    num_heads: int
    feedforward_channels: int


class LayerScale(nn.Module):
    """Multiplies each channel by a learned factor, which starts at `value`."""

    def __init__(self, width: int, value: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), float(value)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def _layer_scale(width: int, value: float | None) -> nn.Module:
    return nn.Identity() if value is None else LayerScale(width, value)


class Attention(nn.Module):
    """Multi-head self-attention, with an optional layer scale."""

    def __init__(self, width: int, heads: int, layer_scale: float | None) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.gamma1 = _layer_scale(width, layer_scale)

    def forward(self, x: Tensor, cls_only: bool, rotation: Tensor | None) -> Tensor:
        """Map (N, L, D) tokens to (N, L, D), or to (N, 1, D) if `cls_only`."""
        if cls_only:
            width = x.shape[-1]
            weights = self.qkv.weight.split([width, 2 * width])
            biases = self.qkv.bias.split([width, 2 * width])
            query = F.linear(x[:, :1].contiguous(), weights[0], biases[0])
            parts = (query, *F.linear(x, weights[1], biases[1]).chunk(2, -1))
        else:
            parts = self.qkv(x).chunk(3, -1)
        q, k, v = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in parts)
        if rotation is not None:
            q, k = q if cls_only else rotate(q, rotation), rotate(k, rotation)
        return self.gamma1(self.proj(attention(q, k, v).transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    """The MLP of a transformer block, with an optional layer scale.

    Args:
        swiglu: Use SiLU(gate)·value in place of GELU. The first linear layer then has
            the `hidden` rows of the gate, followed by those of the value.
    """

    def __init__(
        self, width: int, hidden: int, swiglu: bool, layer_scale: float | None
    ) -> None:
        super().__init__()
        self.swiglu = swiglu
        first = nn.Linear(width, 2 * hidden if swiglu else hidden)
        self.layers = nn.Sequential(nn.Sequential(first), nn.Linear(hidden, width))
        self.gamma2 = _layer_scale(width, layer_scale)

    def _activate_and_project(self, hidden: Tensor) -> Tensor:
        if not self.swiglu:
            return self.layers[1](F.gelu(hidden))
        gate, value = hidden.chunk(2, -1)
        return self.layers[1](F.silu(gate) * value)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.layers[0](x)
        if not hidden.requires_grad:
            return self.gamma2(self._activate_and_project(hidden))
        # GELU's output is a fifth of all activations, so it is not stored. Only GELU is
        # recomputed: the backward pass needs the linear layer's input, not its output.
        output = checkpoint(
            self._activate_and_project,
            hidden,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        return self.gamma2(output)


class Block(nn.Module):
    """A pre-norm transformer block with drop path. `MaskedViT` explains its options."""

    def __init__(
        self,
        arch: Arch,
        drop_path_rate: float,
        norm_eps: float,
        swiglu: bool = False,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        width = arch.embed_dims
        self.ln1 = nn.LayerNorm(width, norm_eps)
        self.attn = Attention(width, arch.num_heads, layer_scale)
        self.ln2 = nn.LayerNorm(width, norm_eps)
        self.ffn = FeedForward(width, arch.feedforward_channels, swiglu, layer_scale)
        self.drop_attn = DropPath(drop_path_rate)
        self.drop_ffn = DropPath(drop_path_rate)

    def forward(
        self, x: Tensor, cls_only: bool = False, rotation: Tensor | None = None
    ) -> Tensor:
        """Map (N, L, D) tokens to (N, L, D), or to (N, 1, D) if `cls_only`.

        Args:
            rotation: (N, 2, L, head width) rotary positions, as `rotate` takes them.
        """
        inputs = (x,) if rotation is None else (x, rotation)
        attend = partial(self._attend, cls_only)
        x = self.drop_attn.add_branch(x[:, :1] if cls_only else x, attend, *inputs)
        return self.drop_ffn.add_branch(x, self._feed_forward, x)

    def _attend(
        self, cls_only: bool, x: Tensor, rotation: Tensor | None = None
    ) -> Tensor:
        return self.attn(self.ln1(x), cls_only, rotation)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.ffn(self.ln2(x))
