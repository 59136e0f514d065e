"""A class for each pixel."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.downstream.models.base import DenseTask, Size, conv_bn, padded, resized
from selfsup.downstream.models.pyramid import Pyramid
from selfsup.models.backbones import ResNet
from selfsup.ops.collectives import mean_over_ranks
from selfsup.ops.precision import at_least_fp32
from selfsup.registry import MODELS
from selfsup.structures import Batch


class Segmenter(DenseTask):
    annotations = 'classes'

    @abstractmethod
    def coarse_logits(self, images: Tensor) -> Tensor:
        """Return (N, classes, h, w) that span the images."""

    def _logits(self, images: Tensor, size: Any) -> Tensor:
        with self.reduced():
            logits = self.coarse_logits(images)
        return resized(at_least_fp32(logits), size)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        truth = torch.stack([target['map'] for target in batch['targets']]).long()
        logits = self._logits(self.images_of(batch), truth.shape[1:])
        total = F.cross_entropy(logits, truth, ignore_index=-1, reduction='sum')
        # Over the global batch's counted pixels, of which a rank may have none.
        counted = mean_over_ranks((truth >= 0).sum().to(total.dtype))
        return {'loss': total / counted.clamp_min(1e-6)}

    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        return {'map': self._logits(image, size)[0].argmax(0)}


@MODELS.register_module()
class FCN(Segmenter):
    """MoCo's and BYOL's head: two dilated 3×3 convolutions on the last map.

    A ResNet's last stage is dilated, for a stride of 16.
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

    def coarse_logits(self, images: Tensor) -> Tensor:
        maps = self.maps(images)
        return self.head(maps[max(maps)])


@MODELS.register_module()
class PyramidSegmenter(Segmenter):
    """Sums a pyramid's levels at its finest stride. It suits ViTs, and thin objects."""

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

    def coarse_logits(self, images: Tensor) -> Tensor:
        finest, *coarser = self.pyramid(self.maps(padded(images, self.strides[-1])))
        logits = self.head(sum((resized(x, finest.shape[2:]) for x in coarser), finest))
        rows, columns = (-(-side // self.strides[0]) for side in images.shape[2:])
        return logits[..., :rows, :columns]
