"""Faster ways to compute a network's convolutions and linear layers, for a while."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from selfsup.ops import winograd
from selfsup.ops.precision import DTYPES

# Below these sizes, transforms and reorders cost more than faster products save.
_MIN_CHANNELS, _MIN_TILES, _MIN_ROWS = 128, 48, 256
# In the classes of these modules, each `bnN` alone takes the output of `convN`.
_RESNET_MODULES = (
    'torchvision.models.resnet',
    'timm.models.resnet',
    'selfsup.models.backbones.resnet',
)


def training_kernels(
    network: nn.Module, device: torch.device, precision: str
) -> AbstractContextManager:
    """Return a context in which `network` gives the same gradients in less time."""
    forwards: dict[nn.Module, Callable] = {}
    if device.type == 'cpu' and precision == 'fp32':
        forwards = _faster_linears(network)
        forwards |= {
            x: partial(_train_convolution, x)
            for x in network.modules()
            if _suits_winograd(x)
        }
    return _replaced(forwards)


@torch.no_grad()
def inference_kernels(
    network: nn.Module, device: torch.device, precision: str
) -> AbstractContextManager:
    """Return a context in which `network` is faster in eval mode, without gradients.

    Batch norm is folded into convolutions, and weights are cast and transformed once.
    They must not change during the context.
    """
    cpu_fp32 = device.type == 'cpu' and precision == 'fp32'
    forwards = _faster_linears(network) if cpu_fp32 else {}
    norms = dict(_convolutions_with_norm(network))
    for layer in network.modules():
        if type(layer) not in (nn.Conv2d, nn.Linear) or layer in forwards:
            continue
        plain: Any = layer
        weights = plain.weight, plain.bias
        if norm := norms.get(layer):
            statistics = norm.running_mean, norm.running_var, norm.eps
            weights = fuse_conv_bn_weights(
                *weights, *statistics, norm.weight, norm.bias
            )
            forwards[norm] = _unchanged
        if type(layer) is nn.Conv2d:
            forwards[layer] = _FrozenConvolution(layer, *weights, precision, cpu_fp32)
        elif precision != 'fp32':
            forwards[layer] = partial(_frozen_linear, _by_autocast(weights, precision))
    return _replaced(forwards)


@contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    earlier = {layer: vars(layer).get('forward') for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)['forward'] = forward
    try:
        yield
    finally:
        for layer, before in earlier.items():
            del vars(layer)['forward']
            if before:
                vars(layer)['forward'] = before


def _convolutions_with_norm(network: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Yield each convolution with the batch norm that can be folded into it."""
    pairs: list[tuple[Any, Any]] = []
    for parent in network.modules():
        if type(parent) is nn.Sequential:
            pairs += pairwise(parent)
        elif type(parent).__module__ in _RESNET_MODULES:
            pairs += [
                (getattr(parent, f'conv{n}', None), getattr(parent, f'bn{n}', None))
                for n in (1, 2, 3)
            ]
    # A layer that is also used elsewhere must stay as it is.
    uses = Counter(x for _, x in network.named_modules(remove_duplicate=False))
    for conv, norm in pairs:
        is_pair = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d
        if not is_pair or norm.running_var is None or uses[conv] + uses[norm] > 2:
            continue
        if not (conv._forward_hooks or norm._forward_hooks or norm._forward_pre_hooks):
            yield conv, norm


def _unchanged(inputs: Tensor) -> Tensor:
    return inputs


def _by_autocast(weights: Any, precision: str) -> dict[bool, list[Any]]:
    """Return the weights for when autocast is on and for when it is off."""
    reduced = [
        x if x is None or precision == 'fp32' else x.to(DTYPES[precision])
        for x in weights
    ]
    return {True: reduced, False: list(weights)}


def _frozen_linear(weights: dict[bool, list[Any]], inputs: Tensor) -> Tensor:
    return F.linear(inputs, *weights[torch.is_autocast_enabled(inputs.device.type)])


class _FrozenConvolution:
    def __init__(
        self,
        layer: nn.Conv2d,
        weight: Tensor,
        bias: Tensor | None,
        precision: str,
        cpu_fp32: bool,
    ) -> None:
        self._layer, self._weights = layer, _by_autocast((weight, bias), precision)
        self._may_transform = cpu_fp32 and _suits_winograd(layer)
        self._transformed: Tensor | None = None

    def __call__(self, images: Tensor) -> Tensor:
        weight, bias = self._weights[torch.is_autocast_enabled(images.device.type)]
        if not (self._may_transform and _is_worth_transforming(images)):
            return self._layer._conv_forward(images, weight, bias)
        if self._transformed is None:
            self._transformed = winograd.transform_weight(weight)
        output = winograd.convolve(images, self._transformed)
        return output if bias is None else output.add_(bias[:, None, None])


def _suits_winograd(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.groups, layer.padding_mode)
        == ((3, 3), 1, 'zeros')
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
    )


def _is_worth_transforming(images: Tensor) -> bool:
    is_fp32 = images.dtype == torch.float32 and images.ndim == 4
    # On smaller maps, most of a tile would be padding.
    return (
        is_fp32
        and min(images.shape[2:]) >= 3
        and winograd.count_tiles(images) >= _MIN_TILES
    )


def _train_convolution(layer: Any, images: Tensor) -> Tensor:
    if not _is_worth_transforming(images):
        return nn.Conv2d.forward(layer, images)
    output = winograd.conv3x3(images, layer.weight)
    return output if layer.bias is None else output + layer.bias[:, None, None]


@cache
def _is_amd() -> bool:
    return 'AuthenticAMD' in Path('/proc/cpuinfo').read_text()


def _faster_linears(network: nn.Module) -> dict[nn.Module, Callable]:
    """On AMD's CPUs, oneDNN's 1×1 convolution is faster than MKL's matrix product."""
    return {
        layer: partial(_linear_as_convolution, layer)
        for layer in network.modules()
        if type(layer) is nn.Linear
        and min(layer.weight.shape) >= _MIN_CHANNELS
        and _is_amd()
    }


def _linear_as_convolution(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(1, -1, 1, inputs.shape[-1])
    if rows.shape[1] < _MIN_ROWS or inputs.dtype != torch.float32:
        return nn.Linear.forward(layer, inputs)
    output = F.conv2d(
        rows.permute(0, 3, 1, 2), layer.weight[..., None, None], layer.bias
    )
    return output.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
