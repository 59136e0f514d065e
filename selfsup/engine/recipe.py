"""Checks that a resumed run has the same recipe and data as its checkpoint."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.config import storable
from selfsup.datasets import ImageSource
from selfsup.datasets.loader.stream import TrainStream
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.optim.scaling import LrScaling
from selfsup.engine.settings import Randomness
from selfsup.errors import UserError
from selfsup.ops.schedules import RunLength, Schedule
from selfsup.registry import DATA_SAMPLERS, DATASETS, MODELS, OPTIMIZERS, TRANSFORMS
from selfsup.transforms import Preprocess
from selfsup.transforms.views import ViewRecipe

_SAMPLED_BYTES, _SAMPLED_IMAGES = 30 * 10**6, (5, 256)

# These may change on resume. They affect how a run is executed or monitored, not what
# it computes.
_IGNORED_KEYS = frozenset(
    {
        'compile',
        'custom_hooks',
        'custom_imports',
        'default_hooks',
        'default_scope',
        'env_cfg',
        'experiment_name',
        'find_unused_parameters',
        'fsdp',
        'launcher',
        'load_from',
        'log_level',
        'log_processor',
        'micro_batch',  # Its effect on BN is compared as `norm_group`.
        'model.backbone.init',  # The checkpoint replaces the initial weights.
        'model.backbone.zero_init_residual',
        'model.teacher.weights',  # The checkpoint has their hash.
        'precision',
        'randomness.deterministic',
        'resume',
        'runner_type',
        'test_cfg',
        'train_dataloader.cache_gb',
        'train_dataloader.dataset.data_prefix',  # The files are compared as `data`.
        'train_dataloader.dataset.data_root',
        'train_dataloader.dataset.root',
        'train_dataloader.dataset.type',
        'train_dataloader.max_unreadable',
        'train_dataloader.num_workers',
        'visualizer',
        'work_dir',
    }
)
_LENGTH = 'train_cfg.max_epochs'
_DEFAULT_SAMPLER = 'train_dataloader.sampler', dict(type='EpochSampler')
_TOP_LEVEL_DEFAULTS = dict(accumulate=1, norm_eval=False)
# The class that takes the options of each config section without a `type`.
_SECTIONS: dict[str, Callable[..., Any]] = {
    r'auto_scale_lr': LrScaling,
    r'optim_wrapper': ScheduledOptimWrapper,
    r'param_scheduler\.(lr|weight_decay)|model\.(.*\.)?(momentum|sharpen)': Schedule,
    r'preprocess': Preprocess,
    r'randomness': Randomness,
    r'train_dataloader': TrainStream,
    r'views\.[^.]+': ViewRecipe,
}
_REGISTRIES = {
    r'model\b.*': MODELS,
    r'optim_wrapper\.optimizer': OPTIMIZERS,
    r'train_dataloader\.dataset': DATASETS,
    r'train_dataloader\.sampler': DATA_SAMPLERS,
    r'views\..*': TRANSFORMS,
}


def _lookup(table: Mapping[str, Any], path: str) -> Any:
    return next((table[key] for key in table if re.fullmatch(key, path)), None)


def _defaults(section: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return the default values of the options of the config section at `path`."""
    if not path:
        return _TOP_LEVEL_DEFAULTS
    factory, registry = _lookup(_SECTIONS, path), _lookup(_REGISTRIES, path)
    if 'type' in section and registry is not None:
        factory = registry.find_registered(str(section['type']))
    parameters = inspect.signature(factory).parameters.values() if factory else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _normalize(value: Any) -> Any:
    return (
        [*map(_normalize, value)]
        if isinstance(value, list | tuple)
        else storable(value)
    )


def _flatten(value: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs, without defaults and ignored keys."""
    if (
        re.sub(r'\.datasets\.\d+', '', path) in _IGNORED_KEYS
        or (path, value) == _DEFAULT_SAMPLER
    ):
        return
    if isinstance(value, Mapping):
        defaults = _defaults(value, path)
        for key, item in value.items():
            inner = f'{path}.{key}' if path else str(key)
            if item in ([], (), {}) and defaults.get(key):
                yield inner, []  # It has no leaves, but it differs from the default.
            elif _normalize(item) != _normalize(defaults.get(key)):
                yield from _flatten(item, inner)
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            if item is not None:
                yield from _flatten(item, f'{path}.{number}')
    else:
        yield path, value


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that determine what a run computes, by dotted key.

    Settings with their default value are left out. So the recipe does not change when a
    config writes a default explicitly, or when a later version adds an option.

    Args:
        config: The output of `storable`, with MMEngine's keys already translated.
    """
    return dict(_flatten(config))


def _recipe_of_run(run: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(run['config'])
    per_epoch = run['data']['images'] // config['train_dataloader']['batch_size']
    config['train_cfg'] = dict(
        max_epochs=RunLength(**config['train_cfg']).in_epochs(per_epoch)
    )
    return recipe_of(config | {k: run.get(k) for k in ('data', 'norm_group', 'task')})


def describe_data(images: ImageSource, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return hashes of the labels, the pixels and a sample of the images.

    Args:
        saved: The checkpoint being resumed, or an empty dict. The sample has the same
            size as in that checkpoint, or else takes about a second to read.
    """
    count = np.clip(_SAMPLED_BYTES // max(1, images.stored_bytes(0)), *_SAMPLED_IMAGES)
    count = len(saved.get('some_images', ())) or min(count, len(images))
    return dict(
        some_images=images.some_images(count),
        labels=images.labels_fingerprint(),
        pixels=images.pixels_fingerprint(),
    )


def check_same_recipe(
    saved: Mapping[str, Any], current: Mapping[str, Any], source: Path
) -> int | None:
    """Raise `UserError` if two runs differ in config, data or batch norm group.

    One changed image is allowed. It may have been damaged or repaired, and that should
    not prevent a long run from resuming.

    Args:
        saved: The checkpoint.
        current: The `TrainSetup.identity` of this run.
        source: The checkpoint's path, for the error message.

    Returns:
        The index in `some_images` of the one changed image, or None.
    """
    before, now = map(_recipe_of_run, (saved, current))
    if _extends_finished_task(saved, before[_LENGTH], now[_LENGTH]):
        before[_LENGTH] = now[_LENGTH]
    changes = [
        f'{key} was {_describe(before, key)} and is {_describe(now, key)}'
        for key in sorted(before.keys() | now.keys())
        if (key in before, before.get(key)) != (key in now, now.get(key))
    ]
    pairs = zip(saved.get('some_images', ()), current['some_images'], strict=False)
    differing = [n for n, (old, new) in enumerate(pairs) if old and new and old != new]
    # A hash is None if it is unknown, which does not count as a change.
    changed = {
        key
        for key in ('labels', 'pixels')
        if len({saved.get(key), current[key]} - {None}) > 1
    }
    if not changes and (len(differing) > 1 or 'pixels' in changed):
        changes.append('the files have the same names but different contents')
    if not changes and 'labels' in changed:
        changes.append('the labels or annotations have changed')
    if changes:
        more = f' (and {len(changes) - 5} more)' if len(changes) > 5 else ''
        if before.get('norm_group') != now.get('norm_group'):
            more += '. To keep norm_group, pass --cfg-options micro_batch=auto'
        raise UserError(
            f'Cannot resume {source} with another recipe or data set: '
            f'{"; ".join(changes[:5])}{more}. Repeat the first command with --resume, '
            'or start a new run in another --work-dir.'
        )
    return differing[0] if differing else None


def _extends_finished_task(saved: Mapping[str, Any], before: float, now: float) -> bool:
    """Return whether a finished `eval` or `transfer` run is given more epochs."""
    per_epoch = (
        saved['data']['images'] // saved['config']['train_dataloader']['batch_size']
    )
    is_finished = saved['step'] >= round(before * per_epoch)
    return bool(saved.get('task')) and is_finished and now > before


def _describe(recipe: Mapping[str, Any], key: str) -> str:
    return repr(recipe[key]) if key in recipe else 'the default'
