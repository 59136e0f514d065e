"""The base class of dense tasks, and helpers for feature maps."""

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
    """A model on top of a backbone's feature maps, trained on `batch['targets']`.

    Args:
        backbone: The backbone, or its config.
        frozen: Whether to freeze the backbone.

    Attributes:
        annotations: The annotation type that it needs: 'boxes', 'classes' or 'depth'.
    """

    required_views = ('image',)
    supports_micro_batch = False
    needs_augmentation = False
    annotations: str

    def __init__(self, backbone: Any, frozen: bool) -> None:
        super().__init__(backbone, neck=None)
        if frozen:
            self.freeze_backbone()

    @abstractmethod
    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        """Predict the target of one (1, C, H, W) image, rescaled to `size` (H, W)."""

    def outputs_for_export(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of the ONNX graph for one (1, C, H, W) image."""
        raise UserError(f'{type(self).__name__} does not define outputs_for_export.')

    def expect_objects(self, count: int) -> None:
        """Prepare to predict images with up to `count` objects. A no-op by default."""

    def images_of(self, batch: Batch) -> Tensor:
        """Return the batch's (N, C, H, W) images, and sample the drop path masks."""
        view = batch['views']['image']
        draw_drop_paths(self.online.drop_paths, view.seeds[0])
        return view.images[0]

    def reduced(self) -> torch.autocast:
        """Return an autocast context for the run's precision."""
        return autocast(next(self.parameters()).device, self.online.precision)

    def maps(self, images: Tensor) -> dict[int, Tensor]:
        """Return the backbone's (N, C, h, w) feature maps by stride, a power of two."""
        backbone, size = self.online.backbone, images.shape[-2:]
        if (patch := getattr(backbone, 'patch_size', None)) is None:
            return backbone.feature_maps(images)
        # Resize, because a ViT would drop the pixels beyond its last full patch.
        input_size = [_nearest_multiple(side, patch) for side in size]
        (tokens,) = backbone.feature_maps(resized(images, input_size)).values()
        stride = 2 ** round(math.log2(patch))
        return {
            stride: resized(tokens, [(side + stride - 1) // stride for side in size])
        }

    @torch.no_grad()
    def map_widths(self) -> dict[int, int]:
        """Return the number of channels of each feature map, by stride."""
        backbone = self.online.backbone
        try:
            with backbone.evaluating():
                maps = self.maps(torch.zeros(1, backbone.in_channels or 3, 128, 160))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f'The backbone must take images of any size: {error}'
            ) from error
        return {stride: each.shape[1] for stride, each in maps.items()}


def _nearest_multiple(side: int, step: int) -> Any:
    """Return `max(1, round(side / step)) * step` in integers, which ONNX can trace."""
    is_odd = side // step % 2  # `round` takes a tie to the even number.
    return torch.sym_max(1, (2 * side + step - 1 + is_odd) // (2 * step)) * step


def resized(maps: Tensor, size: Any) -> Tensor:
    """Resize (N, C, H, W) maps bilinearly to `size` (height, width)."""
    if not torch.compiler.is_exporting() and tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode='bilinear')


def padded(images: Tensor, multiple: int) -> Tensor:
    """Pad (N, C, H, W) images at the right and bottom to a multiple of `multiple`.

    The padding is 0, which is the mean colour after normalisation.
    """
    return F.pad(
        images, (0, -images.shape[-1] % multiple, 0, -images.shape[-2] % multiple)
    )


def conv_bn(
    in_channels: int, out_channels: int, kernel: int, dilation: int = 1
) -> nn.Sequential:
    """Return a size-preserving convolution followed by batch norm."""
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(
        in_channels, out_channels, kernel, 1, padding, dilation, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))
