"""Faster R-CNN and Mask R-CNN, built from torchvision components."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.transform import resize_boxes

from selfsup.errors import UserError, check_choice
from selfsup.evaluation.transfer.models.base import DenseTask, Size, padded
from selfsup.evaluation.transfer.models.pyramid import Pyramid
from selfsup.evaluation.transfer.models.rcnn_inference import detect, propose
from selfsup.evaluation.transfer.models.roi_pooler import RoIPooler
from selfsup.models.backbones import ResNet
from selfsup.ops.precision import at_least_fp32
from selfsup.registry import MODELS
from selfsup.structures import Batch

_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_CROWDED = 75  # Above this many objects per image, 100 detections are too few.
_RCNN_SETTINGS = [
    name
    for name, option in inspect.signature(FasterRCNN).parameters.items()
    if name.startswith(('rpn_', 'box_')) and option.default is not None
]


class Detector(DenseTask):
    """Base class of R-CNN detectors.

    The networks run in the run's precision. Boxes and losses are computed in fp32.

    Args:
        masks: Whether to also predict a mask for each object.

    Attributes:
        multiple: Images are padded to a multiple of this size, so that the anchors
            align with the cells of the feature maps.
        strides: The stride of each of the `levels`.
        lowest_score: `predict` drops detections below it early, which saves time.
    """

    annotations = 'boxes'
    multiple = 32
    strides: list[int]
    lowest_score = 0.0

    def __init__(self, backbone: Any, frozen: bool, masks: bool) -> None:
        super().__init__(backbone, frozen)
        self.masks = masks

    def assemble(
        self,
        width: int,
        anchors: Sequence[tuple],
        settings: Mapping[str, Any],
        **box: Any,
    ) -> None:
        """Build `rpn` and `roi_heads`.

        Args:
            width: The number of channels of the feature maps.
            anchors: The anchor sizes of each level, in pixels.
            settings: The `rpn_*` and `box_*` settings of torchvision's `FasterRCNN`.
            **box: Its `box_roi_pool`, `box_head` and `box_predictor`.
        """
        for key in settings:
            check_choice('rcnn option', key, _RCNN_SETTINGS)
        dummy_backbone: Any = nn.Identity()
        dummy_backbone.out_channels = (
            width  # all that FasterRCNN reads from its backbone
        )
        generator = AnchorGenerator(tuple(anchors), (_ASPECT_RATIOS,) * len(anchors))
        rcnn = FasterRCNN(
            dummy_backbone, rpn_anchor_generator=generator, **box, **settings
        )
        self.rpn, self.roi_heads = rcnn.rpn, rcnn.roi_heads
        self.rpn.head = self.with_autocast(self.rpn.head)
        # detectron2's initialisation. Without it, the first box losses are large.
        predictor = self.roi_heads.box_predictor
        nn.init.normal_(predictor.cls_score.weight, std=0.01)
        nn.init.normal_(predictor.bbox_pred.weight, std=0.001)

    def with_autocast(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that it runs under autocast and returns fp32."""
        return _Autocast(module, self.reduced)

    @abstractmethod
    def levels(self, images: Tensor) -> list[Tensor]:
        """Return the (N, C, h, w) feature maps for region proposals, finest first."""

    def _maps(self, images: Tensor) -> dict[str, Tensor]:
        """Return the fp32 `levels` of padded images, named as torchvision needs."""
        with self.reduced():
            levels = self.levels(images)
        return {str(index): at_least_fp32(x) for index, x in enumerate(levels)}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        # torchvision reserves class 0 for the background.
        targets = [dict(each, labels=each['labels'] + 1) for each in batch['targets']]
        sizes = [each.pop('size') for each in targets]
        maps = self._maps(images := padded(self.images_of(batch), self.multiple))
        proposals, losses = self.rpn(ImageList(images, sizes), maps, targets)
        losses |= self.roi_heads(maps, proposals, sizes, targets)[1]
        parts = {name.removeprefix('loss_'): value for name, value in losses.items()}
        return {'loss': torch.stack(list(parts.values())).sum(), **parts}

    def expect_objects(self, count: int) -> None:
        if count > _CROWDED:
            heads = self.roi_heads
            heads.detections_per_img = max(heads.detections_per_img, 2 * count)
            for limits in (self.rpn._pre_nms_top_n, self.rpn._post_nms_top_n):
                limits['testing'] = max(limits['testing'], 10 * count)

    def _detect(self, image: Tensor, threshold: Any) -> dict[str, Tensor]:
        maps, size = self._maps(padded(image, self.multiple)), tuple(image.shape[2:])
        proposals = propose(self.rpn, list(maps.values()), self.strides, size)
        return detect(self.roi_heads, maps, proposals, size, threshold)

    def outputs_for_export(  # type: ignore[override]
        self, image: Tensor, threshold: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(self._detect(image, threshold).values())

    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        # The masks stay small patches: at full size they would take gigabytes.
        found = self._detect(image, max(self.roi_heads.score_thresh, self.lowest_score))
        found['boxes'] = resize_boxes(found['boxes'], list(image.shape[2:]), list(size))
        return found


class _Autocast(nn.Module):
    """Runs a network under autocast, and casts its outputs to at least fp32."""

    def __init__(self, network: nn.Module, context: Callable[[], Any]) -> None:
        super().__init__()
        self.network, self._context = network, context

    def forward(self, inputs: Any) -> Any:
        with self._context():
            outputs = self.network(inputs)
        if isinstance(outputs, Tensor):
            return at_least_fp32(outputs)
        return tuple([at_least_fp32(x) for x in levels] for levels in outputs)


@MODELS.register_module()
class PyramidDetector(Detector):
    """R-CNN on a feature pyramid: an FPN, or ViTDet's simple pyramid for a ViT.

    Args:
        strides: The strides of the pyramid levels.
        channels: The number of channels of each level.
        anchor_scale: The anchor size of a level, as a multiple of its stride.
        hidden: The width of the two layers of the box head.
        rcnn: The `rpn_*` and `box_*` settings of torchvision's `FasterRCNN`.
    """

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        frozen: bool = False,
        masks: bool = False,
        strides: Sequence[int] = (4, 8, 16, 32),
        channels: int = 256,
        anchor_scale: float = 8,
        hidden: int = 1024,
        rcnn: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, frozen, masks)
        self.pyramid = Pyramid(self.map_widths(), strides, channels)
        self.multiple = 2 * strides[-1]
        self.strides = [*strides, self.multiple]
        self.assemble(
            channels,
            [(anchor_scale * stride,) for stride in self.strides],
            rcnn or {},
            box_roi_pool=RoIPooler(strides, 7, 2),
            box_head=self.with_autocast(TwoMLPHead(channels * 7**2, hidden)),
            box_predictor=FastRCNNPredictor(hidden, num_classes + 1),
        )
        if masks:
            heads = self.roi_heads
            heads.mask_roi_pool = RoIPooler(strides, 14, 2)
            heads.mask_head = self.with_autocast(
                MaskRCNNHeads(channels, [channels] * 4, 1)
            )
            heads.mask_predictor = self.with_autocast(
                _mask_predictor(channels, channels, num_classes)
            )

    def levels(self, images: Tensor) -> list[Tensor]:
        levels = self.pyramid(self.maps(images))
        return [*levels, levels[-1][..., ::2, ::2]]  # extra level, for proposals only


def _mask_predictor(in_channels: int, channels: int, num_classes: int) -> nn.Module:
    predictor = MaskRCNNPredictor(in_channels, channels, num_classes + 1)
    nn.init.normal_(predictor[-1].weight, std=0.001)
    return predictor


@MODELS.register_module()
class C4Detector(Detector):
    """R-CNN on a ResNet's third stage. The last stage and a batch norm are the head.

    Args:
        anchors: The anchor sizes, in pixels.
        rcnn: The `rpn_*` and `box_*` settings of torchvision's `FasterRCNN`.
    """

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        frozen: bool = False,
        masks: bool = False,
        anchors: Sequence[float] = (32, 64, 128, 256, 512),
        rcnn: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, frozen, masks)
        resnet = self.online.backbone
        if not isinstance(resnet, ResNet):
            raise UserError(
                'C4 needs a plain ResNet. Use a config with PyramidDetector.'
            )
        width, self.strides = resnet.out_channels, [4 * resnet.stem_stride]
        self.norm = nn.BatchNorm2d(width)
        self.assemble(
            width // 2,
            [tuple(anchors)],
            rcnn or {},
            box_roi_pool=RoIPooler(self.strides, 14, 0),
            box_head=self._box_head,
            box_predictor=FastRCNNPredictor(width, num_classes + 1),
        )
        if masks:
            heads = self.roi_heads
            self._sample = heads.select_training_samples
            heads.select_training_samples = self._sample_and_record
            heads.mask_roi_pool, heads.mask_head = self._mask_maps, nn.Identity()
            heads.mask_predictor = self.with_autocast(
                _mask_predictor(width, 256, num_classes)
            )

    def levels(self, images: Tensor) -> list[Tensor]:
        resnet: Any = self.online.backbone
        return [max(resnet.feature_maps(images, stages=3).items())[1]]

    def _last_stage(self, regions: Tensor) -> Tensor:
        resnet: Any = self.online.backbone
        with self.reduced():
            regions = regions.contiguous(memory_format=torch.channels_last)
            return self.norm(resnet.layer4(regions))

    def _box_head(self, regions: Tensor) -> Tensor:
        """The box head: map (R, C, 14, 14) region features to (R, 2C) vectors."""
        maps = self._last_stage(regions)
        if self.training and self.masks:
            self._object_maps = maps[self._is_foreground]
        return at_least_fp32(maps.mean((2, 3)))

    def _sample_and_record(self, *inputs: Any) -> Any:
        """Sample the training regions, and record which of them are foreground."""
        sampled = self._sample(*inputs)
        self._is_foreground = torch.cat(sampled[2]) > 0  # sampled[2] is the labels
        return sampled

    def _mask_maps(self, *inputs: Any) -> Tensor:
        """Return the features for the mask head.

        In training, this reuses the box head's forward pass. A second pass would give
        batch norm a batch of only foreground regions.
        """
        if self.training:
            return self.__dict__.pop('_object_maps')
        return self._last_stage(self.roi_heads.box_roi_pool(*inputs))
