"""Fitting configs and weights to images other than 8-bit RGB, on all ranks."""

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


def _survey(images: ImageSource) -> PixelStats | None:
    return on_rank0(lambda: measure_pixels(images, resolve_workers('auto')))


def _channels_key(backbone: Mapping[str, Any]) -> str:
    return (
        'in_chans' if str(backbone.get('type')).startswith('timm.') else 'in_channels'
    )


def _measured(found: PixelStats, value_range: Any, channels: int) -> dict[str, Any]:
    value_range = value_range or found.value_range()
    neutral = dict(mean=[0] * found.channels, std=[1] * found.channels)
    construct(Preprocess, dict(neutral, value_range=value_range), 'preprocess')
    copies = channels // found.channels or 1  # Grey serves for each of RGB.
    shares = {k: v * copies for k, v in found.statistics(value_range).items()}
    if channels < found.channels:  # and the mean of RGB for grey
        shares = {key: [fmean(values)] for key, values in shares.items()}
    return dict(shares, value_range=value_range)


def options_for(cfg: Mapping[str, Any], images: ImageSource) -> dict[str, Any]:
    """Return the options that give a config the channels and values of `images`."""
    return _options_for(cfg, _survey_all([images], _declared_channels(cfg) or 3))


def _backbone_config(cfg: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return None if the config holds a built algorithm or backbone."""
    backbone = (
        cfg['model'].get('backbone', {}) if isinstance(cfg['model'], Mapping) else None
    )
    return backbone if isinstance(backbone, Mapping) else None


def _declared_channels(cfg: Mapping[str, Any]) -> int | None:
    backbone = _backbone_config(cfg) or {}
    declared = backbone.get(_channels_key(backbone))
    mean = cfg['preprocess'].get('mean')
    return declared or (4 if isinstance(mean, Sequence) and len(mean) == 4 else None)


def _options_for(cfg: Mapping[str, Any], found: PixelStats | None) -> dict[str, Any]:
    if found is None:
        return {}
    channels = _declared_channels(cfg) or found.channels
    return options_from(
        cfg, _measured(found, cfg['preprocess'].get('value_range'), channels)
    )


def options_from(cfg: Mapping[str, Any], measured: Mapping[str, Any]) -> dict[str, Any]:
    """The same from a `preprocess` that was measured. What the config sets stays."""
    if tuple(measured.get('value_range', (0, 255))) == (0, 255) and (
        len(measured.get('mean', 'RGB')) == 3
    ):
        return {}
    own, channels = cfg['preprocess'], len(measured['mean'])
    keys = {'value_range'} - set(own)
    mean = tuple(own.get('mean', Preprocess.mean))
    # ImageNet's mean says nothing of these images.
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
    start: Encoder, images: ImageSource, own: Mapping[str, Any]
) -> Encoder:
    """Give weights the range, statistics and bands of `images`, unless theirs fit."""
    view = start.preprocessing
    found = _survey_all([images], len(own.get('mean', view.mean)))
    if found is None:
        return start
    had = len(view.mean)
    channels = had if {had, found.channels} == {1, 3} else found.channels
    deeper = view.eight_bit and not found.eight_bit
    clips = found.clipped(view.value_range) and not own.get('value_range')
    if channels == had and not (deeper or clips) and found.fits(view.value_range):
        return start
    start.preprocessing = view.changed(
        _measured(found, own.get('value_range'), channels)
    )
    if channels != had:
        start.config = {**start.config, _channels_key(start.config): channels}
        with torch.random.fork_rng(devices=[]):
            backbone = build_backbone(start.config)
        state = start.backbone.state_dict()
        for name, wanted in backbone.state_dict().items():
            if name in state and state[name].shape[1:2] == (had,) != wanted.shape[1:2]:
                # Equal bands then give what a grey picture gave.
                state[name] = (state[name].sum(1, keepdim=True) / channels).expand_as(
                    wanted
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
    measures: bool = True,
) -> Encoder:
    """Return the encoder in `weights`, ready for the images of `sets`.

    Args:
        sets: The first gives any statistics, and a measured range spans all.
        changes: The user's `preprocess` options.
        measures: Give 8-bit weights the images' range. If not, it is that of the files'
            type, or the user's: features of two calls could otherwise not be compared.
    """
    given = changes.get('value_range') if isinstance(changes, Mapping) else None
    kind, _, config = str(weights).partition(':')
    if kind == 'random' and config and isinstance(weights, str):
        options = _untrained_options(sets, config, given, measures)
        return read_weights(weights, branch, seed, options)
    encoder = read_weights(weights, branch, seed)
    view = encoder.preprocessing
    found = _survey_all(sets, want := len(view.mean))
    have = found.channels if found else 3
    if have != want and {have, want} != {1, 3}:
        raise UserError(
            f'The images have {have} channel(s), and {encoder.source} takes {want}. '
            'To adapt weights to them, pretrain with --init.'
        )
    if given or not found or found.eight_bit:
        return encoder
    if not view.eight_bit:
        _check_range_suits(found, view, encoder.source)
        return encoder
    low, high = (
        found.value_range() if measures else _range_of_type(found, encoder.source)
    )
    encoder.preprocessing = view.changed(dict(value_range=(low, high)))
    print_notes(f'Taking {low} as black and {high} as white.')
    return encoder


def _untrained_options(
    sets: Sequence[ImageSource], config: str, value_range: Any, measures: bool
) -> dict[str, Any]:
    own = {'preprocess.value_range': value_range} if value_range else {}
    cfg = load_config(config, own)
    found = _survey_all(sets, _declared_channels(cfg) or 3)
    if measures or not found:
        return own | _options_for(cfg, found)
    if not (found.eight_bit or 'value_range' in cfg['preprocess']):
        own = {'preprocess.value_range': _range_of_type(found, f'random:{config}')}
    options = _options_for(load_config(config, own), found)
    for key, value in {'preprocess.mean': 0.5, 'preprocess.std': 0.25}.items():
        if key in options:
            options[key] = [value] * len(options[key])
    return own | options


def _survey_all(sets: Sequence[ImageSource], channels: int) -> PixelStats | None:
    for images in sets:
        images.expect_channels(channels)
    found = _survey(sets[0])
    for images in sets[1:]:
        found = found and found.including(_survey(images))
    return found


def _range_of_type(found: PixelStats, source: str) -> tuple[int, int]:
    """Return what a viewer takes for black and white, if these images span that."""
    white = 65535 if found.dtype == np.uint16 else 1
    low, high = found.value_range()
    if np.min(low) < 0 or not white / 4 < np.max(high) <= white:
        example = f'{low},{high}' if found.channels in (1, 3) else 'LOW,HIGH'
        raise UserError(
            f'{source} was made for 8-bit images, and these hold values from {low} to '
            f'{high}. Pass --cfg-options preprocess.value_range={example}, and the '
            'same for all images whose features are to be compared.'
        )
    return 0, white


def _check_range_suits(found: PixelStats, view: Preprocess, source: str) -> None:
    black, white = view.value_range
    if not found.fits(view.value_range):
        low, high = found.value_range()
        raise UserError(
            f'{source} takes values from {black} to {white}, and these images hold '
            f'{low} to {high}. Set --cfg-options preprocess.value_range to their black '
            'and white.'
        )
    # The run may have chosen a window, as for CT, so this is no error.
    if clipped := found.clipped(view.value_range):
        print_notes(
            f'{len(clipped):,} of {len(found.paths):,} images are clipped to the range '
            f'of {source}, {black} to {white}: {format_examples(clipped)}. If their signal '
            'lies beyond it, pretrain with --init.'
        )
