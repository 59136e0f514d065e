"""ResNets with the depths and widths of the papers, from torchvision's blocks."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_choice, check_count, check_positive
from selfsup.models.backbones.base import ConvBackbone
from selfsup.models.layers.batch_norm import checkpointed
from selfsup.models.layers.init import fan_in_normal_
from selfsup.registry import MODELS

BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_INITS = {
    'fan_out': lambda weight: nn.init.kaiming_normal_(weight, mode='fan_out'),
    'fan_in': fan_in_normal_,
}


def _pad_same(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    """Forward pre-hook that applies TensorFlow's SAME padding."""
    is_pool = isinstance(layer, nn.MaxPool2d)
    kernel, stride = (3, 2) if is_pool else (layer.kernel_size[0], layer.stride[0])
    pads = []
    for size in inputs[0].shape[:1:-1]:
        total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
        pads += [total // 2, total - total // 2]
    return F.pad(inputs[0], pads, value=-float('inf') if is_pool else 0)


class _Stem(nn.Module):
    """Runs the stem's layers as one module, to compile or checkpoint them together.

    The layers are passed in, so that they keep torchvision's top-level names.
    """

    def forward(
        self, conv: nn.Module, norm: nn.Module, pool: nn.Module, images: Tensor
    ) -> Tensor:
        # ReLU commutes with max pooling, and is 4 times cheaper after it.
        return pool(norm(conv(images))).relu_()


@MODELS.register_module()
class ResNet(ConvBackbone):
    """ResNet v1 with the stride on the 3×3 convolution, and torchvision's keys.

    Args:
        depth: The number of layers, a key of `BLOCKS_PER_STAGE`.
        width: A multiplier for the channels of all layers.
        cifar_stem: Use a 3×3 stem with stride 1 and no pooling, for 32 px images.
        zero_init_residual: Initialise the last BN of each block with γ = 0.
        init: 'fan_out' samples convolution weights from N(0, 2/fan_out), as in
            torchvision. 'fan_in' samples from a truncated N(0, 1/fan_in), as in BYOL.
        style: For weights from other libraries. 'caffe' puts a bottleneck's stride on
            its first 1×1 convolution. 'haiku' uses TensorFlow's SAME padding, which
            puts any extra pixel at the bottom and right.
        stem_padding: Defaults to half the kernel size. solo-learn's CIFAR stems use 2.
    """

    dilated = False
    can_join_passes = True
    can_recompute_blocks = True
    can_split = True

    def __init__(
        self,
        depth: int = 50,
        width: float = 1,
        in_channels: int = 3,
        cifar_stem: bool = False,
        zero_init_residual: bool = True,
        init: str = 'fan_out',
        style: str = 'pytorch',
        stem_padding: int | None = None,
    ) -> None:
        # Imported here because it takes a second, and other backbones do not need it.
        from torchvision.models.resnet import BasicBlock, Bottleneck

        super().__init__()
        check_count('depth', depth)
        check_choice('depth', str(depth), [str(known) for known in BLOCKS_PER_STAGE])
        check_choice('init', init, _INITS)
        check_positive('width', width)
        check_choice('style', style, ['pytorch', 'caffe', 'haiku'])
        self.depth, self.width, self.cifar_stem = depth, width, cifar_stem
        self.style = 'pytorch' if style == 'caffe' and depth < 50 else style
        block_type = Bottleneck if depth >= 50 else BasicBlock
        base = channels = round(64 * width)
        kernel, stride = (3, 1) if cifar_stem else (7, 2)
        self.stem_padding = kernel // 2 if stem_padding is None else stem_padding
        check_count('stem_padding', self.stem_padding, minimum=0)
        self.conv1 = nn.Conv2d(
            in_channels, base, kernel, stride, self.stem_padding, bias=False
        )
        self.bn1 = nn.BatchNorm2d(base)
        self.maxpool = nn.Identity() if cifar_stem else nn.MaxPool2d(3, 2, 1)
        self.stem = _Stem()
        self.stem_stride = 1 if cifar_stem else 4

        for stage_index, count in enumerate(BLOCKS_PER_STAGE[depth]):
            stage, planes = nn.Sequential(), base * 2**stage_index
            for block_index in range(count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                out_channels, shortcut = planes * block_type.expansion, None
                if stride > 1 or out_channels != channels:
                    conv = nn.Conv2d(channels, out_channels, 1, stride, bias=False)
                    shortcut = nn.Sequential(conv, nn.BatchNorm2d(out_channels))
                block = block_type(channels, planes, stride, shortcut)
                if zero_init_residual:
                    nn.init.zeros_(getattr(block, 'bn3', block.bn2).weight)
                if self.style == 'caffe':
                    block.conv1.stride, block.conv2.stride = block.conv2.stride, (1, 1)
                stage.append(block)
                channels = out_channels
            self.add_module(f'layer{stage_index + 1}', stage)
        self.in_channels, self.out_channels = in_channels, channels
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                _INITS[init](layer.weight)
        if style == 'haiku':
            self._use_same_padding()

    def _use_same_padding(self) -> None:
        # With stride 1, SAME padding equals torch's, so only strided layers change.
        strided = (2, (2, 2))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.stride in strided:
                layer.padding = (0, 0)
                layer.register_forward_pre_hook(_pad_same)

    def dilate_last_stage(self) -> None:
        """Use dilation instead of stride in the last stage.

        The receptive field stays the same.
        """
        # Dilate only after the strided convolution, because the resolution of its input
        # does not change.
        before_stride = True
        for layer in self.stages()[-1].modules():
            if not isinstance(layer, nn.Conv2d):
                continue
            if layer.kernel_size == (3, 3) and not before_stride:
                layer.dilation = layer.padding = (2, 2)
            before_stride = before_stride and layer.stride == (1, 1)
            layer.stride = (1, 1)
        self.dilated = True

    def stages(self) -> list[nn.Module]:
        """Return the four stages, `layer1` to `layer4`."""
        return [self.get_submodule(f'layer{number}') for number in (1, 2, 3, 4)]

    def _run(self, part: nn.Module, *inputs: Any) -> Tensor:
        if self.recompute_blocks and torch.is_grad_enabled():
            return checkpointed(self, part, *inputs)
        return part(*inputs)

    def _stem(self, images: Tensor) -> Tensor:
        return self._run(self.stem, self.conv1, self.bn1, self.maxpool, images)

    def forward(self, images: Tensor) -> Tensor:
        return self._last_map(self.forward_frozen(images)).mean((2, 3))

    def forward_frozen(self, images: Tensor) -> Tensor:
        x = self._stem(images)
        for block in self.blocks()[: self.frozen_blocks]:
            x = block(x)
        return x

    def extract_trained(
        self, hidden: Tensor, images: Tensor, outputs: Collection[str]
    ) -> dict[str, Any]:
        last = self._last_map(hidden)
        return dict(pooled=last.mean((2, 3)), patches=last.flatten(2).mT)

    def _last_map(self, hidden: Tensor) -> Tensor:
        for block in self.blocks()[self.frozen_blocks :]:
            hidden = self._run(block, hidden)
        return hidden

    def feature_maps(self, images: Tensor, stages: int = 4) -> dict[int, Tensor]:
        """Return the (N, C, H, W) outputs of the first `stages` stages, by stride."""
        x, maps = self._stem(images), {}
        max_halvings = 2 if self.dilated else 3
        for index, stage in enumerate(self.stages()[:stages]):
            for block in stage.children():
                x = self._run(block, x)
            maps[self.stem_stride * 2 ** min(index, max_halvings)] = x
        return maps

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.stages() for block in stage.children()]

    def compiled_parts(self) -> list[nn.Module]:
        return [self.stem, *self.blocks()]
