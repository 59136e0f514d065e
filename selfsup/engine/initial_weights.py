"""Loads a run's initial weights, and adapts the config to them and to the images."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import nn

from selfsup.checkpoints.formats.selfsup import (
    load_run_weights,
    read_checkpoint,
    restore_encoder,
)
from selfsup.checkpoints.input_adaptation import (
    adapt_to_images,
    options_for_images,
    options_from_stats,
)
from selfsup.checkpoints.weights import read_weights
from selfsup.config import check_backbone, values_of
from selfsup.datasets import ImageSource
from selfsup.errors import UserError
from selfsup.models import Algorithm, Encoder
from selfsup.transforms import Preprocess


def initial_weights_of(cfg: Mapping[str, Any]) -> Any:
    """Return the WEIGHTS in a config's `init` or `load_from`, or None."""
    given = [
        cfg[key] for key in ('init', 'load_from') if cfg.get(key) not in (None, '')
    ]
    if len(given) > 1:
        raise UserError('Set init or load_from, but not both.')
    return given[0] if given else None


def find_initial_encoder(
    cfg: Config, images: ImageSource, resume_from: Path | None
) -> tuple[Encoder | None, dict[str, Any]]:
    """Return the run's initial encoder, if any, and the config options it implies.

    The options set the backbone, and the channels and normalisation of the images. A
    resumed run reads all of this from its checkpoint, because the original sources may
    no longer exist.
    """
    values = values_of(cfg)
    weights = initial_weights_of(values)
    if resume_from:
        saved = read_checkpoint(resume_from)
        if weights is None and not saved['config'].get('load_from'):
            return None, options_from_stats(values, saved['config']['preprocess'])
        start = restore_encoder(saved, None, resume_from, _copy_if_module(weights))
    elif weights is None:
        check_backbone(values)
        return None, options_for_images(values, images)
    else:
        start = adapt_to_images(read_weights(weights), images, values['preprocess'])
    return start, _options_of(start, values)


def _copy_if_module(weights: Any) -> nn.Module | None:
    """Return a copy of the backbone if `weights` is a module, or else None."""
    return read_weights(weights).backbone if isinstance(weights, nn.Module) else None


def _options_of(start: Encoder, cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return config options that set the backbone and preprocessing of `start`."""
    view, keys = start.preprocessing, ['mean', 'std', 'value_range']
    # A config without `mean` takes all its unset preprocessing from the weights.
    if 'mean' not in cfg['preprocess']:
        defaults = asdict(Preprocess())
        unset = defaults.keys() - cfg['preprocess'].keys()
        keys += sorted(key for key in unset if getattr(view, key) != defaults[key])
    options: dict[str, Any] = {'preprocess': {key: getattr(view, key) for key in keys}}
    if isinstance(cfg['model'], Mapping):  # A built algorithm keeps its backbone.
        backbone = cfg['model'].get('backbone')
        drop_path_rate = (
            backbone.get('drop_path_rate') if isinstance(backbone, Mapping) else None
        )
        options['model.backbone'] = dict(
            start.config_with_drop_path(drop_path_rate), _delete_=True
        )
    return options


def load_all_weights(algorithm: Algorithm, start: Encoder) -> None:
    """For `load_from`: if `start` is from a run's checkpoint, load all its weights."""
    if (path := start.run_checkpoint) is None:
        return
    try:
        load_run_weights(algorithm, read_checkpoint(path), path, averaged=True)
    except UserError as error:
        raise UserError(
            f'load_from needs a run with the same networks. {error} To take only the '
            'backbone, set init instead.'
        ) from error


def freeze_first_blocks(
    algorithm: Algorithm, trained_blocks: float | None, pretrained: bool
) -> None:
    """Apply a config's `trained_blocks`. From scratch, a fraction trains all blocks."""
    if trained_blocks is None or (isinstance(trained_blocks, float) and not pretrained):
        return
    if not pretrained:
        raise UserError(
            'trained_blocks would leave the other blocks random. Pass --init, or set '
            'trained_blocks=None.'
        )
    for backbone in algorithm.backbones_to_init():
        backbone.train_last_blocks(trained_blocks)
