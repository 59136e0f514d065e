"""Semantic segmentation models."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.evaluation.transfer.models.base import (
    DenseTask,
    Size,
    conv_bn,
    padded,
    resized,
)
from selfsup.evaluation.transfer.models.pyramid import Pyramid
from selfsup.models.backbones import ResNet
from selfsup.ops.collectives import mean_over_ranks
from selfsup.ops.precision import at_least_fp32
from selfsup.registry import MODELS
from selfsup.structures import Batch

_MAX_LOGITS = 2**25


class Segmenter(DenseTask):
    """Base class of models that predict a class per pixel, with cross-entropy loss.

    Attributes:
        gives_confidence: Whether `predict` also returns each pixel's probability.
    """

    annotations = 'classes'
    gives_confidence = False

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """Return fp32 (N, classes, H, W) logits for (N, C, H, W) images."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        truth = torch.stack([target['map'] for target in batch['targets']]).long()
        logits = self.logits(self.images_of(batch))
        total = F.cross_entropy(logits, truth, ignore_index=-1, reduction='sum')
        # Average over the non-void pixels of the global batch: a rank may have none.
        num_valid = mean_over_ranks((truth >= 0).sum().to(total.dtype))
        return {'loss': total / num_valid.clamp_min(1e-6)}

    def outputs_for_export(self, image: Tensor) -> tuple[Tensor, ...]:
        return (self.logits(image),)

    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        logits = self.logits(image)
        best = total = logits.new_full(size, -torch.inf)
        labels = torch.zeros_like(best, dtype=torch.int64)
        # Resize a few classes at a time: all at once takes gigabytes for a large image.
        step = max(1, _MAX_LOGITS // best.numel())
        for first in range(0, logits.shape[1], step):
            value, label = (
                part := resized(logits[:, first : first + step], size)[0]
            ).max(0)
            if self.gives_confidence:
                total = total.logaddexp(part.logsumexp(0))
            labels = torch.where(value > best, label + first, labels)
            best = torch.maximum(best, value)
        if self.gives_confidence:
            return {'map': labels, 'confidence': (best - total).exp()}
        return {'map': labels}


@MODELS.register_module()
class FCN(Segmenter):
    """The head of MoCo and BYOL: two dilated 3×3 convolutions on the last map.

    The last stage of a ResNet is dilated, which gives an output stride of 16.
    """

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        frozen: bool = False,
        channels: int = 256,
        dilation: int = 6,
    ) -> None:
        super().__init__(backbone, frozen)
        if isinstance(self.online.backbone, ResNet):
            self.online.backbone.dilate_last_stage()
        width = max(self.map_widths().items())[1]
        self.head = nn.Sequential(
            conv_bn(width, channels, 3, dilation),
            nn.ReLU(),
            conv_bn(channels, channels, 3, dilation),
            nn.ReLU(),
            nn.Conv2d(channels, num_classes, 1),
        )

    def logits(self, images: Tensor) -> Tensor:
        with self.reduced():
            stride, last = max(self.maps(images).items())
            coarse = at_least_fp32(self.head(last))
        if not isinstance(self.online.backbone, ResNet):
            return resized(coarse, images.shape[2:])
        return at_cell_centres(coarse, stride, images.shape[2:])


def at_cell_centres(coarse: Tensor, stride: int, size: Sequence[int]) -> Tensor:
    """Upsample (N, C, h, w) maps to `size`, with cell j centred on pixel stride·j.

    This is how the feature maps of a ResNet are aligned with its input.
    """
    rows, columns = (stride * (side - 1) + 1 for side in coarse.shape[2:])
    fine = F.interpolate(coarse, (rows, columns), mode='bilinear', align_corners=True)
    return F.pad(fine, (0, size[1] - columns, 0, size[0] - rows), 'replicate')


@MODELS.register_module()
class PyramidSegmenter(Segmenter):
    """Sums the levels of a feature pyramid at the finest stride, and classifies them.

    It works well for ViTs and for thin objects.
    """

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        frozen: bool = False,
        channels: int = 256,
        strides: Sequence[int] = (4, 8, 16, 32),
    ) -> None:
        super().__init__(backbone, frozen)
        self.pyramid = Pyramid(self.map_widths(), strides, channels)
        self.strides = strides
        self.head = nn.Sequential(
            conv_bn(channels, channels, 3),
            nn.ReLU(),
            nn.Conv2d(channels, num_classes, 1),
        )

    def logits(self, images: Tensor) -> Tensor:
        inputs = padded(images, self.strides[-1])
        with self.reduced():
            finest, *coarser = self.pyramid(self.maps(inputs))
            summed = sum((resized(x, finest.shape[2:]) for x in coarser), finest)
            coarse = at_least_fp32(self.head(summed))
        rows, columns = images.shape[2:]
        return resized(coarse, inputs.shape[2:])[..., :rows, :columns]
