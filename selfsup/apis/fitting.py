"""Fitting configs and weights to images other than 8-bit RGB, on all ranks."""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.config import Config

from selfsup.checkpoints.encoder import Encoder
from selfsup.checkpoints.format import load_whole
from selfsup.checkpoints.weights import read_weights
from selfsup.config import load_config
from selfsup.datasets import ImageSource
from selfsup.datasets.survey import Survey, survey
from selfsup.errors import UserError, construct
from selfsup.models.backbones import build_backbone
from selfsup.ops.collectives import on_first_rank, rank
from selfsup.transforms import Preprocess

_AS_VIEWERS_SHOW = ((0, 65535), (0, 256), (0, 1))


def _survey(images: ImageSource) -> Survey | None:
    return on_first_rank(lambda: survey(images))


def _channels_key(backbone: Mapping[str, Any]) -> str:
    return (
        'in_chans' if str(backbone.get('type')).startswith('timm.') else 'in_channels'
    )


def _measured(found: Survey, value_range: Any, channels: int) -> dict[str, Any]:
    value_range = value_range or found.value_range()
    neutral = dict(mean=[0] * found.channels, std=[1] * found.channels)
    construct(Preprocess, dict(neutral, value_range=value_range), 'preprocess')
    copies = channels // found.channels or 1  # Grey serves for each of RGB.
    shares = {k: v * copies for k, v in found.statistics(value_range).items()}
    if channels < found.channels:  # and the mean of RGB for grey
        shares = {key: [fmean(values)] for key, values in shares.items()}
    return dict(shares, value_range=value_range)


def options_for(cfg: Config, images: ImageSource) -> dict[str, Any]:
    """Return the options that give a config the channels and values of `images`."""
    if (found := _survey(images)) is None:
        return {}
    backbone = cfg.model.get('backbone') or {}
    channels = backbone.get(_channels_key(backbone), found.channels)
    return options_from(
        cfg, _measured(found, cfg.preprocess.get('value_range'), channels)
    )


def options_from(cfg: Config, measured: Mapping[str, Any]) -> dict[str, Any]:
    """The same from a `preprocess` that was measured. What the config sets stays."""
    if tuple(measured.get('value_range', (0, 255))) == (0, 255) and (
        len(measured.get('mean', 'RGB')) == 3
    ):
        return {}
    own, channels = cfg.preprocess, len(measured['mean'])
    keys = {'value_range'} - set(own)
    mean = tuple(own.get('mean', Preprocess.mean))
    # ImageNet's mean says nothing of these images.
    if len(mean) != channels or mean == Preprocess.mean:
        keys |= {'mean', 'std'}
    options = {f'preprocess.{key}': measured[key] for key in sorted(keys)}
    key = _channels_key(backbone := cfg.model.get('backbone') or {})
    if channels != 3 and key not in backbone:
        options[f'model.backbone.{key}'] = channels
    return options


def fitted_start(
    start: Encoder, images: ImageSource, own: Mapping[str, Any]
) -> Encoder:
    """Give weights the range, statistics and bands of `images`, unless theirs fit."""
    view, found = start.preprocessing, _survey(images)
    if found is None:
        return start
    had = len(view.mean)
    channels = had if {had, found.channels} == {1, 3} else found.channels
    deeper = view.eight_bit and not found.eight_bit
    if channels == had and not deeper and found.fits(view.value_range):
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
        load_whole(backbone, state, start.source)
        start.backbone = backbone.eval()
    return start


def read_for(
    images: ImageSource,
    weights: str | Path,
    branch: str | None,
    seed: int | None,
    changes: Any,
    measures: bool = True,
) -> Encoder:
    """Return the encoder in `weights`, ready for `images`.

    Args:
        changes: The user's `preprocess` options.
        measures: Give 8-bit weights the images' range. If not, ask for it: two calls
            would otherwise measure two ranges, and their features would not compare.
    """
    given = changes.get('value_range') if isinstance(changes, Mapping) else None
    kind, _, config = str(weights).partition(':')
    if kind == 'random' and config:
        own = {'preprocess.value_range': given} if given else {}
        options = own | options_for(load_config(config, own), images)
        return read_weights(weights, branch, seed, options)
    encoder = read_weights(weights, branch, seed)
    view, found = encoder.preprocessing, _survey(images)
    have, want = found.channels if found else 3, len(view.mean)
    if have != want and {have, want} != {1, 3}:
        raise UserError(
            f'The images have {have} channel(s), and {encoder.source} takes {want}. '
            'To adapt weights to them, pretrain with --init.'
        )
    if given or not found or found.eight_bit:
        return encoder
    low, high = value_range = found.value_range()
    if not view.eight_bit:
        if found.fits(view.value_range):
            return encoder
        raise UserError(
            f'{encoder.source} takes values from {view.value_range[0]} to '
            f'{view.value_range[1]}, and these images hold {low} to {high}. Set '
            '--cfg-options preprocess.value_range to their black and white.'
        )
    if not measures and value_range not in _AS_VIEWERS_SHOW:
        example = f'{low},{high}' if have in (1, 3) else 'LOW,HIGH'
        raise UserError(
            f'{encoder.source} was made for 8-bit images, and these hold values from '
            f'{low} to {high}. Pass --cfg-options preprocess.value_range={example}, '
            'and the same for all images whose features are to be compared.'
        )
    encoder.preprocessing = view.changed(dict(value_range=value_range))
    if rank() == 0:
        print(f'Taking {low} as black and {high} as white.', file=sys.stderr)
    return encoder
