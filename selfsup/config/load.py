"""Loading a run's config: applying defaults and overrides, and checking its keys."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.config.files import (
    SHIPPED,
    find_benchmark,
    find_config,
    read_config,
    values_of,
)
from selfsup.config.merge import apply_options, merge_config
from selfsup.config.mmengine_keys import translate
from selfsup.config.type_names import storable, with_type_names
from selfsup.errors import UserError, check_choice, suggest

# A path, a shipped config's name, or an already loaded config.
type ConfigLike = str | Path | Config | Mapping[str, Any]
Options = Mapping[str, Any] | None

DATA_ROOT = 'train_dataloader.dataset.root'
NOT_FOR_TRANSFER = ('micro_batch', 'fsdp')  # default keys that `transfer` rejects

_TRAINING_KEYS = ('model', 'train_dataloader', 'optim_wrapper', 'train_cfg')
_OPTIONAL_KEYS = (
    'accumulate',
    'auto_scale_lr',
    'compile',
    'custom_hooks',
    'custom_imports',
    'default_hooks',
    'default_scope',
    'env_cfg',
    'experiment_name',
    'find_unused_parameters',
    'launcher',
    'log_level',
    'log_processor',
    'norm_eval',
    'param_scheduler',
    'precision',
    'preprocess',
    'randomness',
    'runner_type',
    'visualizer',
    'work_dir',
)
_PRETRAINING_KEYS = (
    *NOT_FOR_TRANSFER,
    'image_size',
    'init',
    'load_from',
    'neighbours',
    'resume',
    'trained_blocks',
    *(
        f'{mode}_{part}'
        for mode in ('val', 'test')
        for part in ('cfg', 'dataloader', 'evaluator')
    ),
)


def load_config(config: ConfigLike, *options: Options) -> Config:
    """Load and check a pretraining config, with the defaults filled in.

    It also imports the config's `custom_imports`.

    Args:
        config: A path, a shipped config's name, an MMEngine `Config` or a dict.
        options: Dicts of overrides by dotted key. Later ones take precedence.
    """
    if isinstance(config, str | Path):
        config = find_config(config)
    required = ('views', 'preprocess', *_TRAINING_KEYS)
    return _load(config, options, required, {*_OPTIONAL_KEYS, *_PRETRAINING_KEYS})


def load_transfer_config(config: ConfigLike, *options: Options) -> Config:
    """Like `load_config`, but for a config of `selfsup transfer`."""
    if isinstance(config, str | Path):
        config = find_benchmark('transfer', config, 'transfer config')
    required = ('data', 'pipeline', 'test_view', *_TRAINING_KEYS)
    return _load(config, options, required, _OPTIONAL_KEYS)


def _load(
    config: Path | Config | Mapping[str, Any],
    options: Sequence[Options],
    required: Sequence[str],
    optional: Iterable[str],
) -> Config:
    if isinstance(config, Path):
        path, raw_values = config, read_config(config)
    else:
        name = config.filename if isinstance(config, Config) else None
        path, raw_values = name and Path(name), values_of(config)  # type: ignore[assignment]
    known, source = [*required, *optional], path or 'The config'
    raw_values = _without_helper_variables(raw_values, known, source)
    for overrides in filter(None, options):
        for key in overrides:
            check_choice('config key', key.split('.')[0], known)
    cfg = with_defaults(raw_values, *options, path=path)
    if missing := [key for key in required if key not in cfg]:
        raise UserError(
            f'{source} lacks {", ".join(missing)}. Start from a complete config: '
            '`selfsup config NAME --out my_config.py`.'
        )
    import_modules(custom_imports(cfg), *[path.parent] if path else [])
    return cfg


def _without_helper_variables(
    raw_values: dict[str, Any], known: Collection[str], source: object
) -> dict[str, Any]:
    """Drop helper variables, such as `train_pipeline`, that a known key uses.

    Any other unknown key raises `UserError`: it is a typo, or would have no effect.
    """
    values = {key: value for key, value in raw_values.items() if key in known}
    unknown = {key: value for key, value in raw_values.items() if key not in known}
    used = list(_nested_values(storable(values))) if unknown else []
    for key, value in unknown.items():
        # Numbers never count as used, since one could equal a setting by chance.
        if (
            not isinstance(value, str | dict | list | tuple)
            or storable(value) not in used
        ):
            raise UserError(
                f'{source} sets {key!r}, which nothing reads. {suggest(key, known)} '
                'Start the name of a helper variable with an underscore.'
            )
    return values


def _nested_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested_values(item)


def with_defaults(
    values: Mapping[str, Any], *options: Options, path: Path | None = None
) -> Config:
    """Merge `values` into the runtime defaults, and then apply `options`.

    Args:
        options: Dicts of overrides by dotted key. Later ones take precedence.
        path: The file that the values came from.
    """
    defaults = read_config(SHIPPED / '_base_' / 'runtime.py')
    merged = translate(merge_config(defaults, with_type_names(dict(values))))
    return changed_config(_as_config(merged, path), *options)


def changed_config(cfg: Config, *options: Options) -> Config:
    """Return a copy of a loaded config, with more options applied."""
    values = values_of(cfg)
    for overrides in filter(None, options):
        values = translate(_with_options(values, with_type_names(dict(overrides))))
    return _as_config(values, cfg.filename)


def _as_config(values: dict[str, Any], path: str | Path | None) -> Config:
    # Without `cfg_text`, MMEngine would reread the file, which may no longer exist.
    return Config(values, filename=path and str(path), cfg_text='\n')


def _with_options(values: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Apply `options`, and update the keys that set the same thing by another name."""
    if 'train_cfg.max_epochs' in options:
        options = {'train_cfg.max_iters': None} | options
    values = apply_options(values, options)
    dataset = values['train_dataloader']['dataset'] if DATA_ROOT in options else {}
    if dataset.pop('datasets', None) is not None:  # --data replaces the sources.
        dataset['type'] = 'ImageFolder'
    if dataset.get('data_root'):
        dataset['data_root'] = dataset['root']
    return values


def check_backbone(cfg: Mapping[str, Any]) -> None:
    """Raise `UserError` if the config has no backbone.

    Configs such as `simclr/adapt` get their backbone from `--init`.
    """
    if isinstance(cfg['model'], Mapping) and cfg['model'].get('backbone') in (None, {}):
        raise UserError(
            'The config has no backbone. Train it with --init and the weights to '
            'start from, such as timm:resnet50.a1_in1k, or set model.backbone.'
        )


def custom_imports(cfg: Mapping[str, Any]) -> list[str]:
    """Return the module names in a config's `custom_imports`."""
    imports = (cfg.get('custom_imports') or {}).get('imports', [])
    return [imports] if isinstance(imports, str) else list(imports)


def import_modules(names: Iterable[str], *folders: Path) -> None:
    """Import user modules, adding the current folder and `folders` to `sys.path`."""
    for name in names:
        for folder in (Path.cwd(), *folders):
            if (entry := str(folder.resolve())) not in sys.path:
                sys.path.append(entry)
        try:
            import_module(name)
        except ImportError as error:
            raise UserError(
                f'Cannot import {name!r}: {error}. Give a module name, without .py, '
                'from the current folder or PYTHONPATH.'
            ) from error
