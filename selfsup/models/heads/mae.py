"""MAE's decoder and pixel reconstruction loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import UserError, check_count
from selfsup.models.layers.init import xavier_linears_
from selfsup.models.layers.transformer import Arch, Block
from selfsup.ops.positions import sincos_positions
from selfsup.registry import MODELS


@MODELS.register_module()
class MAEHead(nn.Module):
    """A small transformer that predicts every patch's pixels from the visible patches.

    Args:
        embed_dims, num_layers, num_heads: The size of the transformer.
        norm_pix: Standardise each target patch by its own mean and variance.
    """

    def __init__(
        self,
        in_channels: int,
        embed_dims: int = 512,
        num_layers: int = 8,
        num_heads: int = 16,
        norm_pix: bool = True,
    ) -> None:
        super().__init__()
        check_count('num_layers', num_layers)
        check_count('num_heads', num_heads)
        if embed_dims % num_heads:
            raise UserError('num_heads must divide embed_dims.')
        arch = Arch(embed_dims, num_layers, num_heads, 4 * embed_dims)
        self.norm_pix = norm_pix
        self.embed = nn.Linear(in_channels, embed_dims)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, embed_dims))
        self.layers = nn.ModuleList(Block(arch, 0.0, 1e-6) for _ in range(num_layers))
        self.norm = nn.LayerNorm(embed_dims, 1e-6)

    def prepare(self, grid: tuple[int, int], patch_size: int, channels: int) -> None:
        """Build the layers that depend on the view size, and initialise the weights.

        Args:
            grid: The rows and columns of patches.
            patch_size: The side of a patch in pixels.
            channels: The number of image channels.
        """
        width, self.patch_size = self.embed.out_features, patch_size
        self.positions = nn.Buffer(sincos_positions(grid, width), persistent=False)
        self.predict = nn.Linear(width, patch_size**2 * channels)
        xavier_linears_(self)

    def forward(
        self, cls: Tensor, patches: Tensor, kept: Tensor, images: Tensor
    ) -> Tensor:
        """Return the (N, L) mean squared error of each patch.

        Args:
            cls: The encoder's (N, D) CLS tokens.
            patches: The encoder's (N, K, D) tokens of the visible patches.
            kept: The (N, K) indices of the visible patches.
            images: The (N, C, H, W) input images, with L patches each.
        """
        encoded = self.embed(torch.cat([cls[:, None], patches], dim=1)).to(cls.dtype)
        tokens = self.mask_token.expand(len(cls), len(self.positions), -1)
        tokens = tokens.scatter(
            1, kept[..., None].expand_as(encoded[:, 1:]), encoded[:, 1:]
        )
        tokens = torch.cat([encoded[:, :1], tokens + self.positions], dim=1)
        for block in self.layers:
            tokens = block(tokens)
        predicted = self.predict(self.norm(tokens[:, 1:])).to(images.dtype)
        return F.mse_loss(predicted, self._targets(images), reduction='none').mean(2)

    def _targets(self, images: Tensor) -> Tensor:
        """Return the (N, L, patch_size²·C) target pixels."""
        size = self.patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).movedim(1, -1)
        patches = patches.flatten(3).flatten(1, 2)
        if not self.norm_pix:
            return patches
        variance, mean = torch.var_mean(patches, dim=2, keepdim=True)
        return (patches - mean) * (variance + 1e-6).rsqrt()
