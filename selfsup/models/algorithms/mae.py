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
        backbone: A plain ViT. A `MaskedViT` keeps its positions fixed.
        head: The decoder, with the loss.
        mask_ratio: The fraction of the patches to hide.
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
                f'MAE needs views of whole {patch_size} px patches, not {height}×{width}.'
            )
        self.head.prepare(grid, patch_size, backbone.in_channels or 3)

    def describe(self) -> Iterator[str]:
        yield "MAE's frozen features score low in kNN. Judge it by `eval finetune`."

    def compiled_parts(self) -> list[nn.Module]:
        return [*super().compiled_parts(), *self.head.layers]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        view = batch['views']['image']
        mask = self.online.draw_mask(self.mask, view)
        encoded = self.online.extract(view, 'pooled', 'patches', mask=mask)
        # No loss trains CLS, so only the patches can tell a collapse.
        self.watch(view, encoded.pooled, embeddings=encoded.patches[:, 0])
        inputs = (encoded.pooled, encoded.patches, mask.kept[0], view.images[0])  # type: ignore[index]
        errors = self.online.run_in_chunks(self.head, view, *inputs)
        hidden = mask.hidden[0]
        # Every image hides as many patches, so the ranks' means have equal weights.
        return {'loss': (errors * hidden).sum() / hidden.sum()}
