"""Adapt configs and weights to images that are not 8-bit RGB.

The functions that take images must be called on all ranks.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from selfsup.checkpoints.formats.state_dict import load_strict
from selfsup.checkpoints.weights import Weights, read_weights
from selfsup.config import load_config
from selfsup.datasets import ImageSource
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.pixel_stats import PixelStats, measure_pixels
from selfsup.datasets.screening import format_examples
from selfsup.distributed.console import print_notes
from selfsup.distributed.host_group import on_rank0
from selfsup.errors import UserError, construct
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess


def _measure(images: ImageSource) -> PixelStats | None:
    """Measure the pixel statistics on rank 0, and return them on all ranks."""
    return on_rank0(lambda: measure_pixels(images, resolve_workers('auto')))


def _channels_key(backbone: Mapping[str, Any]) -> str:
    """Return the name of the backbone option that sets the input channels."""
    return (
        'in_chans' if str(backbone.get('type')).startswith('timm.') else 'in_channels'
    )


def _preprocess_from_stats(
    stats: PixelStats, value_range: Any, channels: int
) -> dict[str, Any]:
    """Return `mean`, `std` and `value_range` for a model with `channels` inputs."""
    value_range = value_range or stats.value_range()
    identity = dict(mean=[0] * stats.channels, std=[1] * stats.channels)
    construct(Preprocess, dict(identity, value_range=value_range), 'preprocess')
    copies = channels // stats.channels or 1  # Repeat grey statistics for RGB.
    mean_std = {k: v * copies for k, v in stats.statistics(value_range).items()}
    if channels < stats.channels:  # Average RGB statistics for a grey model.
        mean_std = {key: [fmean(values)] for key, values in mean_std.items()}
    return dict(mean_std, value_range=value_range)


def options_for_images(cfg: Mapping[str, Any], images: ImageSource) -> dict[str, Any]:
    """Return the config overrides that match the channels and values of `images`."""
    return _options_for(cfg, _measure_all([images], _declared_channels(cfg) or 3))


def _backbone_config(cfg: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the backbone's config, or None if it is an already built module."""
    backbone = (
        cfg['model'].get('backbone', {}) if isinstance(cfg['model'], Mapping) else None
    )
    return backbone if isinstance(backbone, Mapping) else None


def _declared_channels(cfg: Mapping[str, Any]) -> int | None:
    """Return the number of input channels that the config asks for, if any."""
    backbone = _backbone_config(cfg) or {}
    declared = backbone.get(_channels_key(backbone))
    mean = cfg['preprocess'].get('mean')
    return declared or (4 if isinstance(mean, Sequence) and len(mean) == 4 else None)


def _options_for(cfg: Mapping[str, Any], stats: PixelStats | None) -> dict[str, Any]:
    if stats is None:
        return {}
    channels = _declared_channels(cfg) or stats.channels
    return options_from_stats(
        cfg,
        _preprocess_from_stats(stats, cfg['preprocess'].get('value_range'), channels),
    )


def options_from_stats(
    cfg: Mapping[str, Any], measured: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the config overrides for already measured `preprocess` values.

    Values that the config sets itself are kept. 8-bit RGB images need no overrides.

    Args:
        measured: The `mean`, `std` and `value_range` of the images.
    """
    if tuple(measured.get('value_range', (0, 255))) == (0, 255) and (
        'mean' not in measured or len(measured['mean']) == 3
    ):
        return {}
    configured, channels = cfg['preprocess'], len(measured['mean'])
    keys = {'value_range'} - set(configured)
    mean = tuple(configured.get('mean', Preprocess.mean))
    # The default mean is ImageNet's, which does not apply to these images.
    if len(mean) != channels or mean == Preprocess.mean:
        keys |= {'mean', 'std'}
    options = {f'preprocess.{key}': measured[key] for key in sorted(keys)}
    backbone = _backbone_config(cfg)
    if (
        channels != 3
        and backbone is not None
        and (key := _channels_key(backbone)) not in backbone
    ):
        options[f'model.backbone.{key}'] = channels
    return options


def adapt_to_images(
    start: Encoder, images: ImageSource, preprocess_cfg: Mapping[str, Any]
) -> Encoder:
    """Adapt an encoder in place to the value range and channels of `images`.

    An encoder that already suits the images is returned unchanged. Otherwise its
    normalisation is measured from the images, and its input layer is rebuilt if the
    number of channels differs.

    Args:
        start: The encoder that training starts from.
        preprocess_cfg: The `preprocess` section of the run's config.
    """
    preprocess = start.preprocessing
    stats = _measure_all([images], len(preprocess_cfg.get('mean', preprocess.mean)))
    if stats is None:
        return start
    old_channels = len(preprocess.mean)
    channels = (
        old_channels if {old_channels, stats.channels} == {1, 3} else stats.channels
    )
    needs_wider_range = preprocess.eight_bit and not stats.eight_bit
    user_range = preprocess_cfg.get('value_range')
    clips = stats.clipped(preprocess.value_range) and not user_range
    if (
        channels == old_channels
        and not (needs_wider_range or clips)
        and stats.fits(preprocess.value_range)
    ):
        return start
    start.preprocessing = preprocess.changed(
        _preprocess_from_stats(stats, user_range, channels)
    )
    if channels != old_channels:
        start.config = {**start.config, _channels_key(start.config): channels}
        with torch.random.fork_rng(devices=[]):
            backbone = build_backbone(start.config)
        state = start.backbone.state_dict()
        for name, new_tensor in backbone.state_dict().items():
            if (
                name in state
                and state[name].shape[1:2] == (old_channels,) != new_tensor.shape[1:2]
            ):
                # An image with identical channels then gives the same output as a grey
                # image did before.
                state[name] = (state[name].sum(1, keepdim=True) / channels).expand_as(
                    new_tensor
                )
        load_strict(backbone, state, start.source)
        start.backbone = backbone.eval()
    return start


def load_encoder_for(
    sets: Sequence[ImageSource],
    weights: Weights,
    branch: str | None,
    seed: int | None,
    changes: Any,
    measure_range: bool = True,
) -> Encoder:
    """Load the encoder in `weights`, with preprocessing that suits the images.

    Args:
        sets: The datasets. The mean and std are measured on the first one. A measured
            value range covers all of them.
        weights, branch, seed: See `read_weights`.
        changes: The user's `preprocess` options.
        measure_range: How to choose the value range when weights for 8-bit images get
            16-bit or float images. If True, it is measured from the images. If False,
            it comes from the dtype or from the user, so that features from separate
            calls are comparable.
    """
    user_range = changes.get('value_range') if isinstance(changes, Mapping) else None
    scheme, _, config = str(weights).partition(':')
    if scheme == 'random' and config and isinstance(weights, str):
        options = _untrained_options(sets, config, user_range, measure_range)
        return read_weights(weights, branch, seed, options)
    encoder = read_weights(weights, branch, seed)
    check_images_suit(encoder, sets, changes, measure_range)
    return encoder


def check_images_suit(
    encoder: Encoder, sets: Sequence[ImageSource], changes: Any, measure_range: bool
) -> None:
    """Check the images' channels and values, and set an 8-bit encoder's value range.

    See `load_encoder_for` for the arguments.
    """
    user_range = changes.get('value_range') if isinstance(changes, Mapping) else None
    preprocess = encoder.preprocessing
    stats = _measure_all(sets, model_channels := len(preprocess.mean))
    image_channels = stats.channels if stats else 3
    if image_channels != model_channels and {image_channels, model_channels} != {1, 3}:
        raise UserError(
            f'The images have {image_channels} channel(s), but {encoder.source} takes '
            f'{model_channels}. To adapt the weights to these images, pretrain with '
            '--init.'
        )
    if user_range or not stats or stats.eight_bit:
        return
    if not preprocess.eight_bit:
        _check_value_range(stats, preprocess, encoder.source)
        return
    low, high = (
        stats.value_range() if measure_range else _dtype_range(stats, encoder.source)
    )
    encoder.preprocessing = preprocess.changed(dict(value_range=(low, high)))
    print_notes(f'Using the value range {low} (black) to {high} (white).')


def _untrained_options(
    sets: Sequence[ImageSource], config: str, value_range: Any, measure_range: bool
) -> dict[str, Any]:
    """Return the config overrides that adapt `random:CONFIG` to the images."""
    overrides = {'preprocess.value_range': value_range} if value_range else {}
    cfg = load_config(config, overrides)
    stats = _measure_all(sets, _declared_channels(cfg) or 3)
    if measure_range or not stats:
        return overrides | _options_for(cfg, stats)
    if not (stats.eight_bit or 'value_range' in cfg['preprocess']):
        overrides = {'preprocess.value_range': _dtype_range(stats, f'random:{config}')}
    options = _options_for(load_config(config, overrides), stats)
    for key, value in {'preprocess.mean': 0.5, 'preprocess.std': 0.25}.items():
        if key in options:
            options[key] = [value] * len(options[key])
    return overrides | options


def _measure_all(sets: Sequence[ImageSource], channels: int) -> PixelStats | None:
    """Return the statistics of the first dataset, with a range that covers all."""
    for images in sets:
        images.expect_channels(channels)
    stats = _measure(sets[0])
    for images in sets[1:]:
        stats = stats and stats.including(_measure(images))
    return stats


def _dtype_range(stats: PixelStats, source: str) -> tuple[int, int]:
    """Return the dtype's standard range: 0 to 65535 for uint16, else 0 to 1.

    Raise `UserError` if the images exceed that range or use too little of it.
    """
    white = 65535 if stats.dtype == np.uint16 else 1
    low, high = stats.value_range()
    if np.min(low) < 0 or not white / 4 < np.max(high) <= white:
        example = f'{low},{high}' if stats.channels in (1, 3) else 'LOW,HIGH'
        raise UserError(
            f'{source} was made for 8-bit images, but these images have values from '
            f'{low} to {high}. Pass --cfg-options preprocess.value_range={example}. '
            'Use the same range for all images whose features you want to compare.'
        )
    return 0, white


def _check_value_range(stats: PixelStats, preprocess: Preprocess, source: str) -> None:
    """Raise if the images do not fit the weights' range, and warn of clipping."""
    black, white = preprocess.value_range
    if not stats.fits(preprocess.value_range):
        low, high = stats.value_range()
        raise UserError(
            f'{source} takes values from {black} to {white}, but these images have '
            f'values from {low} to {high}. Set --cfg-options preprocess.value_range to '
            'the values of black and white in these images.'
        )
    # Only a warning: the run may have chosen a narrow range on purpose, as for CT.
    if clipped := stats.clipped(preprocess.value_range):
        print_notes(
            f'{len(clipped):,} of {len(stats.paths):,} images are clipped to the range '
            f'of {source}, {black} to {white}: {format_examples(clipped)}. If the '
            'values outside this range matter, pretrain with --init.'
        )
