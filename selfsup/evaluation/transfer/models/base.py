"""What the dense tasks share."""

import math
from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import UserError
from selfsup.models.algorithms import Algorithm
from selfsup.models.layers.drop_path import draw_drop_paths
from selfsup.ops.precision import autocast
from selfsup.structures import Batch

Size = tuple[int, int]


class DenseTask(Algorithm):
    """A network on a backbone's feature maps. It learns from `batch['targets']`.

    Attributes:
        annotations: What it learns from: 'boxes', 'classes' or 'depth'.
    """

    required_views = ('image',)
    takes_micro_batch = False
    needs_augmentation = False
    annotations: str

    def __init__(self, backbone: Any, frozen: bool) -> None:
        super().__init__(backbone, neck=None)
        if frozen:
            self.freeze_backbone()

    @abstractmethod
    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        """Predict the target of one (1, C, H, W) image, as it would be at `size`."""

    def expect_objects(self, count: int) -> None:
        """Get ready to predict images with up to this many objects."""

    def images_of(self, batch: Batch) -> Tensor:
        view = batch['views']['image']
        draw_drop_paths(self.online.drop_paths, view.seeds[0])
        return view.images[0]

    def reduced(self) -> torch.autocast:
        """Multiply in the run's precision."""
        return autocast(next(self.parameters()).device, self.online.precision)

    def maps(self, images: Tensor) -> dict[int, Tensor]:
        """Return the backbone's maps by strides that are powers of two."""
        backbone, size = self.online.backbone, images.shape[-2:]
        if (patch := getattr(backbone, 'patch_size', None)) is None:
            return backbone.feature_maps(images)
        # A ViT would leave out the pixels past its last whole patch.
        whole = [max(1, round(side / patch)) * patch for side in size]
        (tokens,) = backbone.feature_maps(resized(images, whole)).values()
        stride = 2 ** round(math.log2(patch))
        return {stride: resized(tokens, [-(-side // stride) for side in size])}

    @torch.no_grad()
    def map_widths(self) -> dict[int, int]:
        backbone = self.online.backbone
        try:
            with backbone.evaluating():
                maps = self.maps(torch.zeros(1, backbone.in_channels or 3, 128, 160))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f'The backbone must take images of any size: {error}'
            ) from error
        return {stride: each.shape[1] for stride, each in maps.items()}


def resized(maps: Tensor, size: Any) -> Tensor:
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode='bilinear')


def padded(images: Tensor, multiple: int) -> Tensor:
    """Add the mean colour at the right and the bottom."""
    return F.pad(
        images, (0, -images.shape[-1] % multiple, 0, -images.shape[-2] % multiple)
    )


def conv_bn(before: int, after: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(before, after, kernel, 1, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))
