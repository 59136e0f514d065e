"""A vision transformer that skips all computation for dropped patches."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import (
    UserError,
    check_choice,
    check_count,
    check_flag,
    check_positive,
    check_range,
    construct,
)
from selfsup.models.backbones.base import Backbone, outputs_of_patches, replace_hidden
from selfsup.models.layers.init import xavier_linears_
from selfsup.models.layers.patch_embed import ConvStem, PatchEmbed
from selfsup.models.layers.transformer import Arch, Block
from selfsup.ops.positions import (
    RESIZE_MODES,
    resize_positions,
    rotary_angles,
    rotation_of,
    sincos_positions,
)
from selfsup.registry import MODELS
from selfsup.structures import Mask

# mmpretrain's names. Its 'small' is not the ViT-S of the papers; 'deit-small' is.
ARCHS = {
    'deit-tiny': Arch(192, 12, 3, 768),
    'deit-small': Arch(384, 12, 6, 1536),
    'base': Arch(768, 12, 12, 3072),
    'large': Arch(1024, 24, 16, 4096),
    'huge': Arch(1280, 32, 16, 5120),
}


@MODELS.register_module()
class MaskedViT(Backbone):
    """A pre-norm ViT, with the options that DINOv2 and DINOv3 need.

    By default it has the same state dict as mmpretrain's `VisionTransformer`.

    Args:
        arch: A name in `ARCHS`, or a dict with the fields of `Arch`.
        img_size: The image size in pixels that the position embeddings are learned for.
            They are interpolated for other sizes.
        drop_path_rate: The rate of the last block. It increases linearly from 0.
        pool: 'cls' uses the CLS token, so the last block computes only that token.
            'mean' averages CLS and the patches, which learns faster in a short run.
            'patches' averages only the patches, as timm's DINOv3 does.
        stem_channels: The widths of a convolutional stem that replaces the linear patch
            embedding. mmpretrain has no equivalent of its weights.
        init: 'normal' samples weights and position embeddings from N(0, 0.02²), as in
            MSN. 'dino' keeps torch's default for the patch embedding. 'mae' uses Xavier
            initialisation and sine-cosine position embeddings. 'mocov3' is 'mae' with
            a CLS token near 0, and with queries, keys and values as separate layers.
        uniform_drop_path: Give every block the full `drop_path_rate`, as DINOv2 does.
        layer_scale: The initial value of a learned factor on each residual branch.
        num_registers: The number of extra tokens after CLS. They have no position, and
            are not part of any output.
        mask_token: Whether to store a token that replaces masked patches. It is frozen,
            unless a method that uses it trains it.
        swiglu: Use a SwiGLU MLP with `feedforward_channels` hidden channels.
        rope_base: Use DINOv3's rotary positions with this base (it has 100), and no
            position embeddings.
        position_resize: How position embeddings are interpolated: 'bicubic',
            'antialias' as in timm and DINOv2 with registers, or 'offset' as in the
            official DINO and DINOv2.
        dct_stem: Start the convolutional stem with a fixed whitening layer.
    """

    maskable = True
    can_split = True
    can_join_passes = True
    final_norm = 'ln1'

    pos_embed: nn.Parameter
    rope_periods: Tensor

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
        uniform_drop_path: bool = False,
        layer_scale: float | None = None,
        num_registers: int = 0,
        mask_token: bool = False,
        swiglu: bool = False,
        rope_base: float | None = None,
        position_resize: str = 'bicubic',
        dct_stem: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(arch, str):
            check_choice('arch', arch, ARCHS)
        shape = ARCHS[arch] if isinstance(arch, str) else construct(Arch, arch, 'arch')
        if shape.embed_dims % shape.num_heads:
            raise UserError('arch.num_heads must divide arch.embed_dims.')
        check_choice('pool', pool, ['cls', 'mean', 'patches'])
        check_choice('init', init, ['normal', 'dino', 'mae', 'mocov3'])
        check_choice('position_resize', position_resize, RESIZE_MODES)
        check_count('num_registers', num_registers, minimum=0)
        check_flag('uniform_drop_path', uniform_drop_path)
        check_flag('mask_token', mask_token)
        check_flag('swiglu', swiglu)
        if dct_stem and not stem_channels:
            raise UserError('dct_stem needs stem_channels.')
        if layer_scale is not None:
            check_positive('layer_scale', layer_scale)
        check_count('patch_size', patch_size)
        check_count('img_size', img_size, minimum=patch_size)
        check_range('drop_path_rate', drop_path_rate, 0, 0.99)
        width = self.out_channels = shape.embed_dims
        self.in_channels = in_channels
        self.patch_size = patch_size
        self.pool = pool
        check_positive('norm_eps', norm_eps)
        self.arch, self.img_size, self.norm_eps = shape, img_size, float(norm_eps)
        self.has_conv_stem, self.swiglu = bool(stem_channels), swiglu
        self.layer_scale, self.num_registers = layer_scale, num_registers
        self.rope_base, self.position_resize = rope_base, position_resize
        self.grid = self.patch_grid(img_size, img_size)

        self.patch_embed = (
            ConvStem([in_channels, *stem_channels], width, patch_size, dct_stem)
            if stem_channels
            else PatchEmbed(in_channels, width, patch_size)
        )
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        if rope_base is None:
            tokens = 1 + math.prod(self.grid)
            self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        else:
            self.rope_periods = nn.Buffer(rope_periods(shape, rope_base))
        if num_registers:
            registers = 1e-6 * torch.randn(1, num_registers, width)
            self.register_tokens = nn.Parameter(registers)
        if mask_token:
            # DDP would wait forever for its gradient in a method that does not use it.
            self.mask_token = nn.Parameter(torch.zeros(1, width), requires_grad=False)
        rate_step = drop_path_rate / max(1, shape.num_layers - 1)
        rates = (
            drop_path_rate if uniform_drop_path else rate_step * depth
            for depth in range(shape.num_layers)
        )
        self.layers = nn.ModuleList(
            Block(shape, rate, norm_eps, swiglu, layer_scale) for rate in rates
        )
        self.ln1 = nn.LayerNorm(width, norm_eps)
        self._init_weights(init)

    @torch.no_grad()
    def _init_weights(self, init: str) -> None:
        for layer in self.layers.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        if init == 'dino':
            self.patch_embed.projection.reset_parameters()
        if init in ('mae', 'mocov3'):
            xavier_linears_(self)
            nn.init.xavier_uniform_(self.patch_embed.projection.weight.flatten(1))
            if self.rope_base is None:
                positions = sincos_positions(self.grid, self.out_channels)
                self.pos_embed.copy_(F.pad(positions, (0, 0, 1, 0)))  # zeros for CLS
        if init == 'mocov3':
            nn.init.normal_(self.cls_token, std=1e-6)
            for name, weight in self.named_parameters():
                if name.endswith('qkv.weight'):
                    for part in weight.chunk(3):
                        nn.init.xavier_uniform_(part)

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        if height < self.patch_size or width < self.patch_size:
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
        if self.rope_base is None:
            positions = [self.pos_embed[:, :1], self._positions(grid)[None]]
            self.pos_embed = nn.Parameter(torch.cat(positions, dim=1))
        self.img_size, self.grid = img_size, grid

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        """Return the (rows·columns, D) position embeddings of the patches."""
        positions = self.pos_embed[0, 1:]
        # A size is symbolic in an exported graph, which must then work for every size.
        if isinstance(grid[0], int) and grid == self.grid:
            return positions
        return resize_positions(positions, self.grid, grid, self.position_resize)

    def tokens(self, images: Tensor, mask: Mask | None = None) -> Tensor:
        """Return the first block's (N, tokens, D) input: CLS, registers and patches."""
        grid, keep = self.patch_grid(*images.shape[-2:]), mask and mask.kept
        patches = self.patch_embed(images, keep)
        if mask and mask.token is not None:
            patches = replace_hidden(patches, mask)
        prefix: Tensor = self.cls_token
        if self.rope_base is None:
            prefix = prefix + self.pos_embed[:, :1]
            patches = patches + _kept_rows(self._positions(grid), keep)
        if self.num_registers:
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        return torch.cat([prefix.expand(images.shape[0], -1, -1), patches], dim=1)

    def _rotation(self, images: Tensor, mask: Mask | None) -> Tensor | None:
        """Return the tokens' rotary positions. CLS and registers are not rotated."""
        if self.rope_base is None:
            return None
        angles = rotary_angles(self.patch_grid(*images.shape[-2:]), self.rope_periods)
        angles = _kept_rows(angles, mask and mask.kept)
        rotation = rotation_of(F.pad(angles, (0, 0, 1 + self.num_registers, 0)))
        return rotation.expand(images.shape[0], -1, -1, -1)

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        return self._extract_from(0, self.tokens(images, mask), images, outputs, mask)

    def forward_frozen(self, images: Tensor) -> Tensor:
        tokens, rotation = self.tokens(images), self._rotation(images, None)
        for block in self.blocks()[: self.frozen_blocks]:
            tokens = block(tokens, rotation=rotation)
        return tokens

    def extract_trained(
        self, hidden: Tensor, images: Tensor, outputs: Collection[str]
    ) -> dict[str, Any]:
        return self._extract_from(self.frozen_blocks, hidden, images, outputs, None)

    def _extract_from(
        self,
        first: int,
        tokens: Tensor,
        images: Tensor,
        outputs: Collection[str],
        mask: Mask | None,
    ) -> dict[str, Any]:
        """Finish `extract`, given the input `tokens` of the block at index `first`."""
        rotation = self._rotation(images, mask)
        only_pooled = set(outputs) == {'pooled'}
        *earlier_blocks, last = self.blocks()[first:]
        for block in earlier_blocks:
            tokens = block(tokens, rotation=rotation)
        tokens = self.ln1(last(tokens, only_pooled and self.pool == 'cls', rotation))
        if self.num_registers:
            tokens = torch.cat([tokens[:, :1], tokens[:, 1 + self.num_registers :]], 1)
        features = {'pooled': self._pooled(tokens)}
        if only_pooled:
            return features
        grid = self.patch_grid(*images.shape[-2:])
        return features | outputs_of_patches(tokens[:, 1:], grid, self.patch_size)

    def _pooled(self, tokens: Tensor) -> Tensor:
        """Pool CLS and the patches, of shape (N, 1 + L, D), to (N, D)."""
        if self.pool == 'cls':
            return tokens[:, 0]
        return (tokens if self.pool == 'mean' else tokens[:, 1:]).mean(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.extract(images, ['pooled'])['pooled']

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        return self.extract(images, ['maps'])['maps']

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)


def _kept_rows(table: Tensor, keep: Tensor | None) -> Tensor:
    """Return the (N, K) rows `keep` of an (L, D) table, or all if that is None."""
    return table if keep is None else F.embedding(keep, table)


def rope_periods(arch: Arch, base: float) -> Tensor:
    """Return the (head width / 4,) periods of DINOv3's rotary positions."""
    check_positive('rope_base', base)
    head_width = arch.embed_dims // arch.num_heads
    if head_width % 4:
        raise UserError(
            f'Rotary positions need a head width divisible by 4, not {head_width}.'
        )
    return base ** (4 * torch.arange(head_width // 4) / head_width)
