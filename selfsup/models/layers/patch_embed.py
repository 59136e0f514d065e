"""The first layers of a ViT, which turn an image into one token per patch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import UserError
from selfsup.models.layers.conv_stack import conv_stack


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
        rows, columns = images.shape[2] // size, images.shape[3] // size
        patches = images[..., : rows * size, : columns * size]
        patches = patches.unflatten(3, (columns, size)).unflatten(2, (rows, size))
        # (N, rows, columns, size, size, C), still without a copy
        patches = patches.permute(0, 2, 4, 3, 5, 1)
        if keep is None:
            patches = patches.flatten(3).flatten(1, 2)
        else:
            image = torch.arange(len(keep), device=keep.device)[:, None]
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
        dct_stem: Start with a `DCTStem`, which halves the resolution once.
    """

    def __init__(
        self, channels: Sequence[int], width: int, patch_size: int, dct_stem: bool
    ) -> None:
        super().__init__()
        self.size = patch_size
        strided = patch_size.bit_length() - 1 - dct_stem
        unstrided = len(channels) - 1 - strided
        if patch_size != 2 ** (strided + dct_stem) or min(strided, unstrided) < 0:
            raise UserError(
                'With stem_channels, patch_size must be a power of two, and at most '
                f'{2 ** (len(channels) - 1 + dct_stem)} for this many convolutions.'
            )
        self.convs = conv_stack(channels, [1] * unstrided + [2] * strided, dct_stem)
        self.projection = nn.Linear(channels[-1], width)

    def forward(self, images: Tensor, keep: Tensor | None) -> Tensor:
        """Map images to (N, K, D) tokens, as `PatchEmbed.forward` does."""
        height, width = (side - side % self.size for side in images.shape[-2:])
        tokens = self.convs(images[..., :height, :width]).flatten(2).mT
        return self.projection(tokens if keep is None else _take(tokens, keep))
