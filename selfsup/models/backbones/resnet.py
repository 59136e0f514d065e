"""ResNets of any of the papers' depths and widths, from torchvision's blocks."""

import math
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
    pools = isinstance(layer, nn.MaxPool2d)
    kernel, stride = (3, 2) if pools else (layer.kernel_size[0], layer.stride[0])
    pads = []
    for size in inputs[0].shape[:1:-1]:
        total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
        pads += [total // 2, total - total // 2]
    return F.pad(inputs[0], pads, value=-float('inf') if pools else 0)


class _Stem(nn.Module):
    """Runs the stem's layers as one part. They keep torchvision's top-level names."""

    def forward(
        self, conv: nn.Module, norm: nn.Module, pool: nn.Module, images: Tensor
    ) -> Tensor:
        # ReLU commutes with the pooling, and has a quarter of the work after it.
        return pool(norm(conv(images))).relu_()


@MODELS.register_module()
class ResNet(ConvBackbone):
    """ResNet v1 with the stride on the 3×3 convolution, and torchvision's names.

    Args:
        width: A factor on all channels.
        cifar_stem: A 3×3 stem with no stride and no pooling, for 32 px images.
        zero_init_residual: Start each block's last BN at γ = 0.
        init: 'fan_out' draws convolutions from N(0, 2/fan_out), as torchvision does;
            'fan_in' from a truncated N(0, 1/fan_in), as BYOL does.
        style: For others' weights: 'caffe' has a bottleneck's stride on its first 1×1,
            and 'haiku' pads as TensorFlow's SAME does, with any odd pixel last.
        stem_padding: By default half the kernel. solo-learn's CIFAR stems have 2.
    """

    dilated = False
    can_join_passes = True
    can_recompute_blocks = True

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
        # Importing torchvision takes a second, which other backbones need not wait.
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
        check_count('stem_padding', self.stem_padding, least=0)
        self.conv1 = nn.Conv2d(
            in_channels, base, kernel, stride, self.stem_padding, bias=False
        )
        self.bn1 = nn.BatchNorm2d(base)
        self.maxpool = nn.Identity() if cifar_stem else nn.MaxPool2d(3, 2, 1)
        self.stem = _Stem()
        self.stem_stride = 1 if cifar_stem else 4

        for number, count in enumerate(BLOCKS_PER_STAGE[depth]):
            stage, inner = nn.Sequential(), base * 2**number
            for place in range(count):
                stride = 2 if number and not place else 1
                after, shortcut = inner * block_type.expansion, None
                if stride > 1 or after != channels:
                    conv = nn.Conv2d(channels, after, 1, stride, bias=False)
                    shortcut = nn.Sequential(conv, nn.BatchNorm2d(after))
                block = block_type(channels, inner, stride, shortcut)
                if zero_init_residual:
                    nn.init.zeros_(getattr(block, 'bn3', block.bn2).weight)
                if self.style == 'caffe':
                    block.conv1.stride, block.conv2.stride = block.conv2.stride, (1, 1)
                stage.append(block)
                channels = after
            self.add_module(f'layer{number + 1}', stage)
        self.in_channels, self.out_channels = in_channels, channels
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                _INITS[init](layer.weight)
        if style == 'haiku':
            self._pad_as_same()

    def _pad_as_same(self) -> None:
        # With stride 1 the two paddings agree.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.stride in (
                2,
                (2, 2),
            ):
                layer.padding = (0, 0)
                layer.register_forward_pre_hook(_pad_same)

    def dilate_last_stage(self) -> None:
        """Keep the last stage at the stride of the one before, with the same reach."""
        first = True  # The convolution that had the stride still sees the old grid.
        for layer in self.stages()[-1].modules():
            if not isinstance(layer, nn.Conv2d):
                continue
            if layer.kernel_size == (3, 3) and not first:
                layer.dilation = layer.padding = (2, 2)
            first = first and layer.stride == (1, 1)
            layer.stride = (1, 1)
        self.dilated = True

    def stages(self) -> list[nn.Module]:
        return [self.get_submodule(f'layer{number}') for number in (1, 2, 3, 4)]

    def _run(self, part: nn.Module, *inputs: Any) -> Tensor:
        if self.recompute_blocks and torch.is_grad_enabled():
            return checkpointed(self, part, *inputs)
        return part(*inputs)

    def _stem(self, images: Tensor) -> Tensor:
        return self._run(self.stem, self.conv1, self.bn1, self.maxpool, images)

    def forward(self, images: Tensor) -> Tensor:
        x = self._stem(images)
        for block in self.blocks():
            x = self._run(block, x)
        return x.mean((2, 3))

    def feature_maps(self, images: Tensor, stages: int = 4) -> dict[int, Tensor]:
        x, maps = self._stem(images), {}
        for number, stage in enumerate(self.stages()[:stages]):
            for block in stage.children():
                x = self._run(block, x)
            maps[self.stem_stride * 2 ** min(number, 3 - self.dilated)] = x
        return maps

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.stages() for block in stage.children()]

    def compiled_parts(self) -> list[nn.Module]:
        return [self.stem, *self.blocks()]
