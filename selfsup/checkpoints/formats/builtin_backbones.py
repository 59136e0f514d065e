"""Infer and build the built-in ResNet or ViT that matches a state dict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.checkpoints.formats.state_dict import State, load_strict
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE

TOLERANCE = 1e-4  # relative error between two fp32 implementations of a network
# A state dict does not show the number of heads. All released ViTs of these widths use
# the same number. At width 384 they differ: DeiT has 6 and MoCo v3 has 12.
_USUAL_HEADS = {768: 12, 1024: 16, 1280: 16}

BuiltinBackbone = tuple[Backbone, dict[str, Any]]  # a backbone and its config


class MissingOption(Exception):
    """A setting cannot be inferred from the tensors.

    The two arguments describe the setting and the option that sets it.
    """


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return max |actual − expected| / max |expected|, or inf if the shapes differ."""
    if actual.shape != expected.shape:
        return float('inf')
    error = (actual - expected).abs().max() / expected.abs().max().clamp_min(1e-30)
    return float(error.nan_to_num(torch.inf))


def _count_children(state: State, prefix: str) -> int:
    """Count the numbered submodules under `prefix`."""
    return len({k[len(prefix) :].split('.')[0] for k in state if k.startswith(prefix)})


def _resnet_config(
    state: State, style: str = 'pytorch', stem_padding: int | None = None, **_: Any
) -> dict[str, Any]:
    """Infer a `ResNet` config from the keys and shapes in `state`."""
    channels, in_channels, kernel = state['conv1.weight'].shape[:3]
    blocks = tuple(_count_children(state, f'layer{stage}.') for stage in (1, 2, 3, 4))
    bottleneck = 'layer1.0.conv3.weight' in state
    for depth, depth_blocks in BLOCKS_PER_STAGE.items():
        if depth_blocks == blocks and (depth >= 50) == bottleneck:
            sizes = dict(depth=depth, width=channels / 64, in_channels=in_channels)
            config = dict(type='ResNet', **sizes, cifar_stem=kernel == 3, style=style)
            if stem_padding is None and kernel == 3:
                raise MissingOption(
                    "how the ResNet's 3×3 stem is padded",
                    '#stem_padding=1 (2 for solo-learn; the stem must have stride 1 '
                    'and no pooling)',
                )
            default_padding = stem_padding in (None, kernel // 2)
            return (
                config if default_padding else dict(config, stem_padding=stem_padding)
            )
    raise UserError(
        f'No ResNet has stages of {blocks} blocks. Some blocks may be missing.'
    )


def _vit_config(
    state: State,
    num_heads: int | None = None,
    norm_eps: float = 1e-6,
    pool: str = 'cls',
    position_resize: str = 'bicubic',
    rope_base: float | None = None,
    **_: Any,
) -> dict[str, Any]:
    """Infer a `MaskedViT` config from the keys and shapes in `state`."""
    width, in_channels, patch = state['patch_embed.projection.weight'].shape[:3]
    hidden = state['layers.0.ffn.layers.1.weight'].shape[1]
    options: dict[str, Any] = {}
    if (periods := state.get('rope_periods')) is not None:
        # The periods are base^(j/P) for j < P, and a head is 4·P wide.
        num_heads = num_heads or width // (4 * len(periods))
        exponent = len(periods) / max(1, len(periods) - 1)
        base = float(f'{float(periods[-1]) ** exponent:.2g}')  # They may be in bf16.
        options['rope_base'] = rope_base or base
        size = 224 // patch * patch  # Rotary positions fit any size.
    else:
        size = patch * round((state['pos_embed'].shape[1] - 1) ** 0.5)
        if position_resize != 'bicubic':
            options['position_resize'] = position_resize
    if not num_heads and (hidden != 4 * width or width not in _USUAL_HEADS):
        raise MissingOption(
            f'how many heads this ViT of width {width} has',
            "#num_heads=N (a ViT-S has 6, but MoCo v3's has 12)",
        )
    if pool != 'cls':
        options['pool'] = pool
    if 'layers.0.attn.gamma1.weight' in state:
        options['layer_scale'] = 1.0  # An untrained baseline is then a plain ViT.
    if 'register_tokens' in state:
        options['num_registers'] = state['register_tokens'].shape[1]
    if 'mask_token' in state:
        options['mask_token'] = True
    if len(state['layers.0.ffn.layers.0.0.weight']) == 2 * hidden:
        options['swiglu'] = True
    arch = dict(
        embed_dims=width,
        num_layers=_count_children(state, 'layers.'),
        num_heads=num_heads or _USUAL_HEADS[width],
        feedforward_channels=hidden,
    )
    sizes = dict(img_size=size, patch_size=patch, in_channels=in_channels)
    return dict(type='MaskedViT', arch=arch, **sizes, norm_eps=norm_eps, **options)


def build_builtin(state: State, source: object, **known: Any) -> BuiltinBackbone:
    """Build the ResNet or ViT that matches `state`, and load the weights.

    Args:
        state: A state dict with our keys.
        source: The name of the weights, for error messages.
        known: Settings that the tensors do not show: `style`, `stem_padding`,
            `num_heads`, `norm_eps`, `pool`, `position_resize` and `rope_base`.
    """
    if 'mask_token' in state:  # Some libraries store it as (1, 1, D).
        state = dict(state, mask_token=state['mask_token'].reshape(1, -1))
    try:
        config = (_vit_config if 'cls_token' in state else _resnet_config)(
            state, **known
        )
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f'The weights in {source} do not fit: {error} is missing or has the wrong '
            'shape.'
        ) from error
    except MissingOption as missing:
        what, option = missing.args
        raise UserError(
            f'{source} does not say {what}. Append this option to the path: {option}.'
        ) from missing
    except UserError as error:
        raise UserError(f'The weights in {source} do not fit: {error}') from error
    backbone = build_backbone(config)
    load_strict(backbone, state, source)
    return backbone.eval(), config


@torch.no_grad()
def builtin_equivalent(
    state: State, network: nn.Module, pooled: Callable[[Tensor], Tensor], **known: Any
) -> BuiltinBackbone | None:
    """Return a built-in backbone that computes the same as `network`, or None.

    Matching keys and shapes are not enough, because a variant may have a different
    stride or activation. So both networks are run on a random image and compared.

    Args:
        state: The weights of `network`, with our keys.
        pooled: Computes the (N, D) pooled features of `network` from images.
        known: Settings for `build_builtin` that are not read from `network`.
    """
    stem = getattr(network, 'conv1', None)
    found: dict[str, Any] = dict(
        num_heads=_first_attribute(network, 'num_heads'),
        norm_eps=_first_attribute(network, 'eps'),
        style=getattr(network, 'style', 'pytorch'),
        stem_padding=stem.padding[0] if isinstance(stem, nn.Conv2d) else None,
    )
    try:
        backbone, config = build_builtin(state, 'it', **found | known)
    except UserError:
        return None
    size = config.get('img_size', 64)
    shape = (1, config['in_channels'], size, size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    same = relative_error(backbone(images), pooled(images)) < TOLERANCE
    return (backbone, config) if same else None


def _first_attribute(network: nn.Module, name: str) -> Any:
    """Return the attribute `name` of the first submodule that has it, or None."""
    return next((getattr(m, name) for m in network.modules() if hasattr(m, name)), None)
