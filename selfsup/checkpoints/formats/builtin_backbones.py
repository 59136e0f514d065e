"""Telling which of our backbones a state dict with our names is."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.checkpoints.formats.state_dict import State, load_strict
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE

TOLERANCE = 1e-4  # between two fp32 implementations of one network
# A state dict does not show the heads. At these widths the released ViTs agree; at 384
# DeiT has 6 and MoCo v3 12.
_USUAL_HEADS = {768: 12, 1024: 16, 1280: 16}

BuiltinBackbone = tuple[Backbone, dict[str, Any]]  # with the config that builds it


class Undetermined(Exception):
    """What the tensors do not show, and the option that gives it."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference, as a share of the largest expected value."""
    if actual.shape != expected.shape:
        return float('inf')
    error = (actual - expected).abs().max() / expected.abs().max().clamp_min(1e-30)
    return float(error.nan_to_num(torch.inf))


def _count(state: State, prefix: str) -> int:
    return len({k[len(prefix) :].split('.')[0] for k in state if k.startswith(prefix)})


def _resnet(
    state: State, style: str = 'pytorch', stem_padding: int | None = None, **_: Any
) -> dict[str, Any]:
    channels, in_channels, kernel = state['conv1.weight'].shape[:3]
    blocks = tuple(_count(state, f'layer{stage}.') for stage in (1, 2, 3, 4))
    bottleneck = 'layer1.0.conv3.weight' in state
    for depth, known in BLOCKS_PER_STAGE.items():
        if known == blocks and (depth >= 50) == bottleneck:
            sizes = dict(depth=depth, width=channels / 64, in_channels=in_channels)
            config = dict(type='ResNet', **sizes, cifar_stem=kernel == 3, style=style)
            if stem_padding is None and kernel == 3:
                raise Undetermined(
                    "how the ResNet's 3×3 stem is padded",
                    '#stem_padding=1, or 2 for solo-learn; it must have a stride of 1 '
                    'and no pooling',
                )
            usual = stem_padding in (None, kernel // 2)
            return config if usual else dict(config, stem_padding=stem_padding)
    raise UserError(f'No ResNet has stages of {blocks} blocks, so some may be missing.')


def _vit(
    state: State,
    num_heads: int | None = None,
    norm_eps: float = 1e-6,
    pool: str = 'cls',
    **_: Any,
) -> dict[str, Any]:
    width, in_channels, patch = state['patch_embed.projection.weight'].shape[:3]
    hidden = len(state['layers.0.ffn.layers.0.0.weight'])
    if not num_heads and (hidden != 4 * width or width not in _USUAL_HEADS):
        raise Undetermined(
            f'how many heads this ViT of width {width} has',
            "#num_heads=N: a ViT-S has 6, but MoCo v3's has 12",
        )
    arch = dict(
        embed_dims=width,
        num_layers=_count(state, 'layers.'),
        num_heads=num_heads or _USUAL_HEADS[width],
        feedforward_channels=hidden,
    )
    size = patch * round((state['pos_embed'].shape[1] - 1) ** 0.5)
    sizes = dict(img_size=size, patch_size=patch, in_channels=in_channels)
    config = dict(type='MaskedViT', arch=arch, **sizes, norm_eps=norm_eps)
    return config if pool == 'cls' else dict(config, pool=pool)


def build_builtin(state: State, source: object, **known: Any) -> BuiltinBackbone:
    """Build and load the ResNet or ViT that `state` is.

    Args:
        known: What tensors do not show: `style`, `stem_padding`, `num_heads`,
            `norm_eps` and `pool`.
    """
    try:
        config = (_vit if 'cls_token' in state else _resnet)(state, **known)
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(
            f'The weights in {source} do not fit: {error} is missing or misshapen.'
        ) from error
    except Undetermined as gap:
        what, option = gap.args
        raise UserError(
            f'{source} does not say {what}. End its name with {option}.'
        ) from gap
    except UserError as error:
        raise UserError(f'The weights in {source} do not fit: {error}') from error
    backbone = build_backbone(config)
    load_strict(backbone, state, source)
    return backbone.eval(), config


@torch.no_grad()
def builtin_equivalent(
    state: State, network: nn.Module, pooled: Callable[[Tensor], Tensor]
) -> BuiltinBackbone | None:
    """Return our backbone that computes what `pooled` does, if there is one.

    Equal names and shapes are not enough: a variant may differ in a stride or an
    activation. So both are run.
    """
    stem = getattr(network, 'conv1', None)
    known: Mapping[str, Any] = dict(
        num_heads=_first(network, 'num_heads'),
        norm_eps=_first(network, 'eps'),
        style=getattr(network, 'style', 'pytorch'),
        stem_padding=stem.padding[0] if isinstance(stem, nn.Conv2d) else None,
    )
    try:
        backbone, config = build_builtin(state, 'it', **known)
    except UserError:
        return None
    size = config.get('img_size', 64)
    shape = (1, config['in_channels'], size, size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    same = relative_error(backbone(images), pooled(images)) < TOLERANCE
    return (backbone, config) if same else None


def _first(network: nn.Module, name: str) -> Any:
    return next((getattr(m, name) for m in network.modules() if hasattr(m, name)), None)
