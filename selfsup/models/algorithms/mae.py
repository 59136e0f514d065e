"""Masked autoencoders (He et al., 2022, arXiv:2111.06377)."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from selfsup.errors import UserError, check_positive
from selfsup.models.algorithms.base import Algorithm
from selfsup.registry import MODELS
from selfsup.structures import Batch, ViewShape
from selfsup.transforms import RandomMask


@MODELS.register_module()
class MAE(Algorithm):
    """Encode a few patches of the 'image' view, and predict the pixels of the others.

    Args:
        backbone: A plain ViT. The position embeddings of a `MaskedViT` are frozen.
        head: The decoder, which also computes the loss.
        mask_ratio: The fraction of the patches to mask.
    """

    required_views = ('image',)
    needs_augmentation = False

    def __init__(self, backbone: Any, head: Any, mask_ratio: float = 0.75) -> None:
        super().__init__(backbone, neck=None, head=head)
        check_positive('mask_ratio', mask_ratio)
        self.mask = RandomMask(mask_ratio)
        self.mask_generators = {'image': self.mask}
        self.online.backbone.check_maskable()
        if hasattr(self.online.backbone, 'pos_embed'):
            self.online.backbone.get_parameter('pos_embed').requires_grad_(False)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        backbone, (_, height, width) = self.online.backbone, views['image']
        rows, columns = grid = backbone.patch_grid(height, width)
        self.mask.count_kept(grid)
        patch_size = backbone.patch_stride()
        if (rows * patch_size, columns * patch_size) != (height, width):
            raise UserError(
                f'MAE needs a view size that divides evenly into {patch_size} px '
                f'patches, not {height}×{width}.'
            )
        self.head.prepare(grid, patch_size, backbone.in_channels or 3)

    def describe(self) -> Iterator[str]:
        yield (
            "MAE's frozen features score low in kNN. Evaluate it with `eval finetune`."
        )

    def compiled_parts(self) -> list[nn.Module]:
        return [*super().compiled_parts(), *self.head.layers]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        view = batch['views']['image']
        mask = self.online.draw_mask(self.mask, view)
        encoded = self.online.extract(view, 'pooled', 'patches', mask=mask)
        # No loss trains the CLS token, so only the patch tokens can show a collapse.
        self.watch(view, encoded.pooled, embeddings=encoded.patches[:, 0])
        inputs = (encoded.pooled, encoded.patches, mask.kept[0], view.images[0])  # type: ignore[index]
        errors = self.online.run_in_chunks(self.head, view, *inputs)
        hidden = mask.hidden[0]
        # All images mask the same number of patches, so averaging over ranks is exact.
        return {'loss': (errors * hidden).sum() / hidden.sum()}
