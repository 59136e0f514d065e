"""What must stay the same for a resumed run to be the same run."""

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

# How a run is carried out or watched, as opposed to what it computes.
_FREE_KEYS = frozenset(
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
        'micro_batch',  # Its effect on BN is the run's `norm_group`.
        'precision',
        'randomness.deterministic',
        'resume',
        'runner_type',
        'test_cfg',
        'train_dataloader.cache_gb',
        'train_dataloader.dataset.data_prefix',  # The files are the run's `data`.
        'train_dataloader.dataset.data_root',
        'train_dataloader.dataset.root',
        'train_dataloader.dataset.type',
        'train_dataloader.max_unreadable',
        'train_dataloader.num_workers',
        'visualizer',
        'work_dir',
    }
)
_DEFAULT_SAMPLER = 'train_dataloader.sampler', dict(type='EpochSampler')
_TOP_LEVEL_DEFAULTS = dict(accumulate=1, norm_eval=False)
# What takes the options of each config section that has no `type`.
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
    """Return the default of each option that a section of a config may leave out."""
    if not path:
        return _TOP_LEVEL_DEFAULTS
    factory, registry = _lookup(_SECTIONS, path), _lookup(_REGISTRIES, path)
    if 'type' in section and registry is not None:
        factory = registry.find_registered(str(section['type']))
    parameters = inspect.signature(factory).parameters.values() if factory else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _plain(value: Any) -> Any:
    return [*map(_plain, value)] if isinstance(value, list | tuple) else storable(value)


def _settings(value: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    if path in _FREE_KEYS or (path, value) == _DEFAULT_SAMPLER:
        return
    if isinstance(value, Mapping):
        defaults = _defaults(value, path)
        for key, item in value.items():
            if _plain(item) != _plain(defaults.get(key)):
                yield from _settings(item, f'{path}.{key}' if path else str(key))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            if item is not None:
                yield from _settings(item, f'{path}.{number}')
    else:
        yield path, value


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide what a run computes, by dotted key.

    A setting that has its default value is left out. So spelling a default out does
    not change a recipe, and neither does an option that a later version adds.

    Args:
        config: One that `storable` has made, with MMEngine's keys translated.
    """
    return dict(_settings(config))


def _recipe_of_run(run: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(run['config'])
    per_epoch = run['data']['images'] // config['train_dataloader']['batch_size']
    config['train_cfg'] = dict(
        max_epochs=RunLength(**config['train_cfg']).in_epochs(per_epoch)
    )
    return recipe_of(config | {k: run.get(k) for k in ('data', 'norm_group', 'task')})


def describe_data(images: ImageSource, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Hash the labels, and as many images as a `saved` run did or as take a second."""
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
    """Compare the configs, data and BN groups of two runs, and name changes.

    Return the place in `some_images` of an image that has changed, if only one has. It
    may have been damaged or fixed, and that must not cost a long run.
    """
    before, now = map(_recipe_of_run, (saved, current))
    changes = [
        f'{key} was {_describe(before, key)} and is {_describe(now, key)}'
        for key in sorted(before.keys() | now.keys())
        if (key in before, before.get(key)) != (key in now, now.get(key))
    ]
    pairs = zip(saved.get('some_images', ()), current['some_images'], strict=False)
    differing = [n for n, (old, new) in enumerate(pairs) if old and new and old != new]
    # Each is None where it is not known.
    changed = {
        key
        for key in ('labels', 'pixels')
        if len({saved.get(key), current[key]} - {None}) > 1
    }
    if not changes and (len(differing) > 1 or 'pixels' in changed):
        changes.append('the files have the same names and other pictures')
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


def _describe(recipe: Mapping[str, Any], key: str) -> str:
    return repr(recipe[key]) if key in recipe else 'the default'
