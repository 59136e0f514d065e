"""A vision transformer that skips all computation for dropped patches."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfsup.errors import (
    UserError,
    check_choice,
    check_count,
    check_positive,
    check_range,
    construct,
)
from selfsup.models.backbones.base import Backbone, outputs_of_patches, replace_hidden
from selfsup.models.layers import DropPath
from selfsup.models.layers.conv_stack import conv_stack
from selfsup.models.layers.init import xavier_linears_
from selfsup.ops.attention import attention
from selfsup.ops.positions import resize_positions, sincos_positions
from selfsup.registry import MODELS
from selfsup.structures import Mask


class Arch(NamedTuple):
    """The size of a ViT, with mmpretrain's field names."""

    embed_dims: int
    num_layers: int
    num_heads: int
    feedforward_channels: int


# mmpretrain's names. Its 'small' is not the ViT-S of the papers; 'deit-small' is.
ARCHS = {
    'deit-tiny': Arch(192, 12, 3, 768),
    'deit-small': Arch(384, 12, 6, 1536),
    'base': Arch(768, 12, 12, 3072),
    'large': Arch(1024, 24, 16, 4096),
    'huge': Arch(1280, 32, 16, 5120),
}


def _take(tokens: Tensor, keep: Tensor) -> Tensor:
    """Select the (N, K) indices `keep` from (N, L, ...) tokens, giving (N, K, ...)."""
    return tokens[torch.arange(len(keep), device=keep.device)[:, None], keep]


class PatchEmbed(nn.Module):
    """Linear patch embedding that computes only the kept patches.

    Pixels beyond the last complete patch are ignored.
    """

    def __init__(self, in_channels: int, width: int, patch_size: int) -> None:
        super().__init__()
        self.size = patch_size
        self.projection = nn.Conv2d(in_channels, width, patch_size, patch_size)
        nn.init.kaiming_normal_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)  # type: ignore[arg-type]

    def forward(self, images: Tensor, keep: Tensor | None) -> Tensor:
        """Map (N, C, H, W) images to (N, K, D) tokens.

        Args:
            keep: The (N, K) indices of the patches to embed. None embeds all.
        """
        size = self.size
        # (N, rows, columns, size, size, C), still without a copy
        patches = images.unfold(2, size, size).unfold(3, size, size).movedim(1, -1)
        if keep is None:
            patches = patches.flatten(3).flatten(1, 2)
        else:
            image = torch.arange(len(keep), device=keep.device)[:, None]
            columns = patches.shape[2]
            patches = patches[image, keep // columns, keep % columns].flatten(2)
        weight = self.projection.weight.movedim(1, -1).flatten(1)
        return F.linear(patches, weight, self.projection.bias)


class ConvStem(nn.Module):
    """Patch embedding with 3×3 convolutions, which makes a small ViT learn faster.

    The last log2(patch_size) convolutions have stride 2. The convolutions need the full
    image, so patches are dropped after them.

    Args:
        channels: The input channels, then the output channels of each convolution.
        width: The width of the tokens.
    """

    def __init__(self, channels: Sequence[int], width: int, patch_size: int) -> None:
        super().__init__()
        self.size = patch_size
        strided = patch_size.bit_length() - 1
        unstrided = len(channels) - 1 - strided
        if patch_size != 2**strided or unstrided < 0:
            raise UserError(
                'With stem_channels, patch_size must be a power of two, and at most '
                f'{2 ** (len(channels) - 1)} for this many convolutions.'
            )
        self.convs = conv_stack(channels, [1] * unstrided + [2] * strided)
        self.projection = nn.Linear(channels[-1], width)

    def forward(self, images: Tensor, keep: Tensor | None) -> Tensor:
        """Map images to (N, K, D) tokens, as `PatchEmbed.forward` does."""
        height, width = (side - side % self.size for side in images.shape[-2:])
        tokens = self.convs(images[..., :height, :width]).flatten(2).mT
        return self.projection(tokens if keep is None else _take(tokens, keep))


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, cls_only: bool) -> Tensor:
        """Map (N, L, D) tokens to (N, L, D), or to (N, 1, D) if `cls_only`."""
        if cls_only:
            width = x.shape[-1]
            weights = self.qkv.weight.split([width, 2 * width])
            biases = self.qkv.bias.split([width, 2 * width])
            query = F.linear(x[:, :1].contiguous(), weights[0], biases[0])
            parts = (query, *F.linear(x, weights[1], biases[1]).chunk(2, -1))
        else:
            parts = self.qkv(x).chunk(3, -1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        return self.proj(attention(*heads).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """The MLP of a transformer block: linear, GELU, linear."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        # The nesting gives the parameters mmpretrain's names.
        self.layers = nn.Sequential(
            nn.Sequential(nn.Linear(width, hidden)), nn.Linear(hidden, width)
        )

    def _gelu_and_project(self, hidden: Tensor) -> Tensor:
        return self.layers[1](F.gelu(hidden))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.layers[0](x)
        if not hidden.requires_grad:
            return self._gelu_and_project(hidden)
        # GELU's output is a fifth of all activations, so it is not stored. Only GELU is
        # recomputed: the backward pass needs the linear layer's input, not its output.
        return checkpoint(
            self._gelu_and_project,
            hidden,
            use_reentrant=False,
            preserve_rng_state=False,
        )


class Block(nn.Module):
    """A pre-norm transformer block with drop path."""

    def __init__(self, arch: Arch, drop_path_rate: float, norm_eps: float) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(arch.embed_dims, norm_eps)
        self.attn = Attention(arch.embed_dims, arch.num_heads)
        self.ln2 = nn.LayerNorm(arch.embed_dims, norm_eps)
        self.ffn = FeedForward(arch.embed_dims, arch.feedforward_channels)
        self.drop_attn = DropPath(drop_path_rate)
        self.drop_ffn = DropPath(drop_path_rate)

    def forward(self, x: Tensor, cls_only: bool = False) -> Tensor:
        """Map (N, L, D) tokens to (N, L, D), or to (N, 1, D) if `cls_only`."""
        attended = self.drop_attn(self.attn(self.ln1(x), cls_only))
        x = (x[:, :1] if cls_only else x) + attended
        return x + self.drop_ffn(self.ffn(self.ln2(x)))


@MODELS.register_module()
class MaskedViT(Backbone):
    """A pre-norm ViT with the same state dict as mmpretrain's `VisionTransformer`.

    Args:
        arch: A name in `ARCHS`, or a dict with the fields of `Arch`.
        img_size: The image size in pixels that the position embeddings are learned for.
            They are interpolated for other sizes.
        drop_path_rate: The rate of the last block. It increases linearly from 0.
        pool: 'cls' uses the CLS token, so the last block computes only that token.
            'mean' averages all tokens, which learns faster in a short run.
        stem_channels: The widths of a convolutional stem that replaces the linear patch
            embedding. mmpretrain has no equivalent of its weights.
        init: 'normal' samples weights and position embeddings from N(0, 0.02²), as in
            MSN. 'mae' uses Xavier initialisation and sine-cosine position embeddings.
    """

    maskable = True
    can_join_passes = True
    final_norm = 'ln1'

    def __init__(
        self,
        arch: str | Mapping[str, int] = 'base',
        img_size: int = 224,
        patch_size: int = 16,
        in_channels: int = 3,
        drop_path_rate: float = 0.0,
        pool: str = 'cls',
        stem_channels: Sequence[int] = (),
        norm_eps: float = 1e-6,
        init: str = 'normal',
    ) -> None:
        super().__init__()
        if isinstance(arch, str):
            check_choice('arch', arch, ARCHS)
        shape = ARCHS[arch] if isinstance(arch, str) else construct(Arch, arch, 'arch')
        if shape.embed_dims % shape.num_heads:
            raise UserError('arch.num_heads must divide arch.embed_dims.')
        check_choice('pool', pool, ['cls', 'mean'])
        check_choice('init', init, ['normal', 'mae'])
        check_count('patch_size', patch_size)
        check_count('img_size', img_size, minimum=patch_size)
        check_range('drop_path_rate', drop_path_rate, 0, 0.99)
        width = self.out_channels = shape.embed_dims
        self.in_channels = in_channels
        self.patch_size = patch_size
        self.pool = pool
        check_positive('norm_eps', norm_eps)
        self.arch, self.img_size, self.norm_eps = shape, img_size, float(norm_eps)
        self.has_conv_stem = bool(stem_channels)
        self.grid = self.patch_grid(img_size, img_size)

        self.patch_embed = (
            ConvStem([in_channels, *stem_channels], width, patch_size)
            if stem_channels
            else PatchEmbed(in_channels, width, patch_size)
        )
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        tokens = 1 + math.prod(self.grid)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        rate_step = drop_path_rate / max(1, shape.num_layers - 1)
        self.layers = nn.ModuleList(
            Block(shape, rate_step * depth, norm_eps)
            for depth in range(shape.num_layers)
        )
        self.ln1 = nn.LayerNorm(width, norm_eps)
        for layer in self.layers.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        if init == 'mae':
            self._init_as_mae()

    @torch.no_grad()
    def _init_as_mae(self) -> None:
        xavier_linears_(self)
        nn.init.xavier_uniform_(self.patch_embed.projection.weight.flatten(1))
        positions = sincos_positions(self.grid, self.out_channels)
        self.pos_embed.copy_(F.pad(positions, (0, 0, 1, 0)))  # zeros for CLS

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        if min(height, width) < self.patch_size:
            raise UserError(
                f'A {height}×{width} view is smaller than a patch of {self.patch_size} '
                'px.'
            )
        return height // self.patch_size, width // self.patch_size

    def patch_stride(self) -> int:
        return self.patch_size

    def check_size(self, height: int, width: int) -> None:
        self.patch_grid(height, width)

    @torch.no_grad()
    def resize_to(self, img_size: int) -> None:
        """Replace the position embeddings with ones interpolated for `img_size`."""
        grid = self.patch_grid(img_size, img_size)
        patches = resize_positions(self.pos_embed[0, 1:], self.grid, grid)
        self.pos_embed = nn.Parameter(
            torch.cat([self.pos_embed[:, :1], patches[None]], 1)
        )
        self.img_size, self.grid = img_size, grid

    def tokens(self, images: Tensor, mask: Mask | None = None) -> Tensor:
        """Return the first block's (N, 1 + patches, D) input, with CLS first."""
        positions, keep = self.pos_embed[0, 1:], mask and mask.kept
        if (grid := self.patch_grid(*images.shape[-2:])) != self.grid:
            positions = resize_positions(positions, self.grid, grid)
        if keep is not None:
            positions = F.embedding(keep, positions)
        patches = self.patch_embed(images, keep)
        if mask and mask.token is not None:
            patches = replace_hidden(patches, mask)
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(len(images), -1, -1)
        return torch.cat([cls, patches + positions], dim=1)

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        tokens = self.tokens(images, mask)
        only_pooled = set(outputs) == {'pooled'}
        *earlier_blocks, last = self.layers
        for block in earlier_blocks:
            tokens = block(tokens)
        tokens = self.ln1(last(tokens, cls_only=only_pooled and self.pool == 'cls'))
        features = {'pooled': tokens[:, 0] if self.pool == 'cls' else tokens.mean(1)}
        if only_pooled:
            return features
        grid = self.patch_grid(*images.shape[-2:])
        return features | outputs_of_patches(tokens[:, 1:], grid, self.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.extract(images, ['pooled'])['pooled']

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        return self.extract(images, ['maps'])['maps']

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)
