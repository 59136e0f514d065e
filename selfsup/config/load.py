"""Finding, reading and overriding configs."""

import copy
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module, resources
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.errors import UserError, check_choice, suggest

SHIPPED = Path(str(resources.files('selfsup'))) / 'configs'

_REQUIRED_KEYS = (
    'model',
    'views',
    'preprocess',
    'train_dataloader',
    'optim_wrapper',
    'train_cfg',
)
_OPTIONAL_KEYS = (
    'accumulate',
    'auto_scale_lr',
    'compile',
    'custom_hooks',
    'custom_imports',
    'default_hooks',
    'default_scope',
    'find_unused_parameters',
    'fsdp',
    'init',
    'micro_batch',
    'norm_eval',
    'param_scheduler',
    'precision',
    'randomness',
    'visualizer',
    'work_dir',
)
NOT_FOR_TRANSFER = ('micro_batch', 'fsdp')  # defaults that it does not take
_TRANSFER_KEYS = ('model', 'data', 'pipeline', 'test_view', *_REQUIRED_KEYS[3:])


def shipped_configs() -> list[str]:
    """List the names, such as `msn/vit_b`, that stand for a shipped config."""
    paths = SHIPPED.glob('[!_]*/*.py')
    return sorted(f'{path.parent.name}/{path.stem}' for path in paths)


def find_config(config: str | Path) -> Path:
    """Turn a path or a shipped config's name into a path."""
    if Path(config).is_file():
        return Path(config)
    name = str(config).removeprefix('configs/').removesuffix('.py')
    if name not in (names := shipped_configs()):
        raise UserError(
            f'{config} is neither a file nor a shipped config. {suggest(name, names)}'
        )
    return SHIPPED / f'{name}.py'


def load_config(config: str | Path, *options: Mapping[str, Any]) -> Config:
    """Read a config, apply dotted `options` in turn, and import `custom_imports`."""
    return _load(find_config(config), options, _REQUIRED_KEYS, _OPTIONAL_KEYS)


def check_backbone(cfg: Mapping[str, Any]) -> None:
    """Refuse to start an `adapt` config, or the like, from nothing."""
    if not cfg['model'].get('backbone'):
        raise UserError(
            'The config names no backbone. Train it with --init and the weights to '
            'start from, such as timm:resnet50.a1_in1k, or set model.backbone.'
        )


def load_transfer_config(config: str | Path, *options: Mapping[str, Any]) -> Config:
    """The same for a config of `selfsup transfer`."""
    path = _find_benchmark('transfer', config, 'transfer config')
    optional = {*_OPTIONAL_KEYS, 'preprocess'} - {'init', *NOT_FOR_TRANSFER}
    return _load(path, options, _TRANSFER_KEYS, optional)


def _load(
    path: Path,
    options: Sequence[Mapping[str, Any]],
    required: Sequence[str],
    optional: Iterable[str],
) -> Config:
    written, known = read_config(path), [*required, *optional]
    for key in written:
        if key not in known:
            raise UserError(
                f'{path} sets {key!r}, which nothing reads. {suggest(key, known)} '
                'Start the name of a helper variable with an underscore.'
            )
    for key in chain(*options):
        check_choice('config key', key.split('.')[0], known)
    cfg = with_defaults(written, *options)
    if missing := [key for key in required if key not in cfg]:
        raise UserError(
            f'{path} lacks {", ".join(missing)}. Start from a whole config: '
            '`selfsup config NAME --out my_config.py`.'
        )
    try:
        json.dumps(cfg.to_dict())
    except TypeError as error:
        raise UserError(
            f'{path} may hold only numbers, text, lists and dicts, because checkpoints '
            f'store it: {error}. Name a component by its registered name.'
        ) from error
    import_modules(custom_imports(cfg), path.parent)
    return cfg


def with_defaults(values: Mapping[str, Any], *options: Mapping[str, Any]) -> Config:
    """Complete a run's config with the defaults that every run gets."""
    runtime = read_config(SHIPPED / '_base_' / 'runtime.py')
    return Config(merge_config(runtime, values, *options))


def merge_config(
    defaults: Mapping[str, Any], values: Mapping[str, Any], *options: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge `values` into `defaults`, then apply dotted `options`."""
    merged = _merged(copy.deepcopy(defaults), values)
    for key, value in chain(*(each.items() for each in options)):
        _set_option(merged, key, value)
    return merged


def read_benchmark(folder: str, name: str | Path, what: str) -> dict[str, Any]:
    """Read a file, or the shipped `configs/benchmarks/<folder>/<name>.py`."""
    return read_config(_find_benchmark(folder, name, what))


def shipped_benchmarks(folder: str) -> dict[str, Path]:
    return {p.stem: p for p in sorted((SHIPPED / 'benchmarks' / folder).glob('*.py'))}


def _find_benchmark(folder: str, name: str | Path, what: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = shipped_benchmarks(folder)
    name = str(name).removeprefix('configs/').removeprefix(f'benchmarks/{folder}/')
    check_choice(what, name.removesuffix('.py'), shipped)
    return shipped[name.removesuffix('.py')]


def custom_imports(cfg: Mapping[str, Any]) -> list[str]:
    """List the modules that register a config's own components."""
    imports = (cfg.get('custom_imports') or {}).get('imports', [])
    return [imports] if isinstance(imports, str) else list(imports)


def import_modules(names: Iterable[str], *folders: Path) -> None:
    """Import users' modules, looking in the current folder and in `folders` too."""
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


def _merged(base: Any, new: Any) -> Any:
    """Merge dicts key by key, unless `new` names another type or sets `_delete_`."""
    if not isinstance(new, Mapping):
        return copy.deepcopy(new)
    keeps = isinstance(base, Mapping) and not new.get('_delete_')
    if keeps and new.get('type', base.get('type')) != base.get('type'):
        keeps = False
    merged = dict(base) if keeps else {}
    for key, value in new.items():
        if key != '_delete_':
            merged[key] = _merged(merged.get(key), value)
    return merged


def _set_option(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split('.')
    holder: Any = values
    try:
        for part in parents:
            if not isinstance(holder, dict):
                holder = holder[int(part)]
                continue
            if holder.get(part) is None:
                holder[part] = {}
            holder = holder[part]
        if isinstance(holder, dict):
            holder[last] = _merged(holder.get(last), value)
        elif int(last) == len(holder):
            holder.append(value)
        else:
            holder[int(last)] = _merged(holder[int(last)], value)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f'Cannot set {key}: the config has no such place.') from error


def read_config(path: Path) -> dict[str, Any]:
    """Return a config file's values, without its helper variables."""
    try:
        cfg = Config.fromfile(path, import_custom_modules=False, lazy_import=False)
    except Exception as error:  # A config is the user's program: anything can fail.
        raise UserError(f'Cannot read the config {path}: {error}') from error
    return {key: value for key, value in cfg.to_dict().items() if key[0] != '_'}
