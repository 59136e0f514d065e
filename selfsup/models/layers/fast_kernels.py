"""Faster ways to compute a network's convolutions and linear layers, for a while."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from selfsup.ops import winograd
from selfsup.ops.precision import DTYPES

# Below these sizes, the transforms cost more than faster products save.
_MIN_CHANNELS, _MIN_TILES = 128, 48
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
        forwards = {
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
    cpu_fp32 = (
        device.type == 'cpu'
        and precision == 'fp32'
        and torch.backends.mkldnn.is_available()
    )
    # An enclosing context may have folded a layer that this one cannot fold.
    forwards: dict[nn.Module, Callable] = {
        layer: partial(type(layer).forward, layer)
        for layer in network.modules()
        if layer.forward is _unchanged
    }
    norms = dict(_convolutions_with_norm(network))
    for layer in network.modules():
        if type(layer) not in (nn.Conv2d, nn.Linear):
            continue
        plain: Any = layer
        weights = plain.weight, plain.bias
        if norm := norms.get(layer):
            statistics = norm.running_mean, norm.running_var, norm.eps
            weights = fuse_conv_bn_weights(
                *weights, *statistics, norm.weight, norm.bias
            )
            forwards[norm] = _unchanged
        if type(layer) is nn.Conv2d and cpu_fp32:
            forwards[layer] = _CpuConvolution(layer, *weights)
        elif type(layer) is nn.Conv2d:
            forwards[layer] = partial(
                _frozen_convolution, layer, _by_autocast(weights, precision)
            )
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


def _arguments(inputs: Tensor, weights: dict[bool, list[Any]]) -> list[Any]:
    """Return the input, weight and bias in the type that autocast would give them."""
    weight, bias = weights[torch.is_autocast_enabled(inputs.device.type)]
    return [inputs.to(weight.dtype), weight, bias]


def _frozen_linear(weights: dict[bool, list[Any]], inputs: Tensor) -> Tensor:
    return F.linear(*_arguments(inputs, weights))


def _frozen_convolution(
    layer: Any, weights: dict[bool, list[Any]], images: Tensor
) -> Tensor:
    return layer._conv_forward(*_arguments(images, weights))


class _CpuConvolution:
    """A frozen fp32 convolution, whose weight is transformed or packed only once.

    Packing pays for single images, where it would take much of each call.
    """

    def __init__(self, layer: Any, weight: Tensor, bias: Tensor | None) -> None:
        self._layer, self._weight, self._bias = layer, weight, bias
        self._geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self._suits_winograd = _suits_winograd(layer)
        self._can_pack = layer.padding_mode == 'zeros' and not isinstance(
            layer.padding, str
        )
        self._packed_for: Any = None

    @cached_property
    def _transformed(self) -> Tensor:
        return winograd.transform_weight(self._weight)

    def __call__(self, images: Tensor) -> Tensor:
        if self._suits_winograd and _is_worth_transforming(images):
            output = winograd.convolve(images, self._transformed)
            return (
                output if self._bias is None else output.add_(self._bias[:, None, None])
            )
        is_single = images.ndim == 4 and len(images) == 1
        if not (self._can_pack and is_single and images.dtype == torch.float32):
            return self._layer._conv_forward(images, self._weight, self._bias)
        onednn = torch.ops.mkldnn
        # oneDNN would be slow to reorder a packed weight for another shape.
        if images.shape != self._packed_for:
            self._packed_for = images.shape
            self._packed = onednn._reorder_convolution_weight(
                self._weight, *self._geometry, images.shape
            )
        return onednn._convolution_pointwise(
            images, self._packed, self._bias, *self._geometry, 'none', [], ''
        )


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
