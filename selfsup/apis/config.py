"""`selfsup config`: list the shipped configs, or write one to edit."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from selfsup.config import (
    StoredConfig,
    load_config,
    load_transfer_config,
    shipped_benchmarks,
    storable,
    values_of,
)
from selfsup.config.files import find_config, shipped_configs
from selfsup.config.load import NOT_FOR_TRANSFER
from selfsup.errors import UserError
from selfsup.fileio import prepare_output

# What to train, on which views and data, and how. Other keys follow in their order.
_ORDER = (
    'custom_imports',
    'model',
    'trained_blocks',
    'norm_eval',
    'views',
    'neighbours',
    'pipeline',
    'test_view',
    'preprocess',
    'data',
    'train_dataloader',
    'train_cfg',
    'optim_wrapper',
    'auto_scale_lr',
    'param_scheduler',
)


def write_config(
    config: str | Path | None = None, out: str | Path | None = None
) -> Path | None:
    """Write `config` and its bases to one new file `out`, and return its path.

    Without `out`, print it. Without `config`, list the shipped configs.

    Args:
        config: A path, or the name of a shipped pretraining or transfer config.
    """
    if config is None:
        if out is not None:
            raise UserError('Name the config to write. `selfsup config` lists them.')
        print(*_listing(), sep='\n')
        return None
    if str(config) in shipped_benchmarks('transfer'):
        cfg = load_transfer_config(config)
        for key in (*NOT_FOR_TRANSFER, 'runner_type'):
            cfg.pop(key)
    else:
        cfg = load_config(config)
    values = values_of(cfg)
    ordered = {key: values[key] for key in _ORDER if key in values} | values
    text = StoredConfig(storable(ordered)).pretty_text
    if out is None:
        print(text, end='')
        return None
    path = prepare_output(out, '.py')
    if path.exists():
        raise UserError(f'{out} exists. Delete it, or pass another --out.')
    path.write_text(text, encoding='utf-8')
    print(f'Wrote {path}')
    return path


def _listing() -> Iterator[str]:
    """Yield each shipped config's name, with the first sentence of its comment."""
    groups = dict(
        train={name: find_config(name) for name in shipped_configs()},
        transfer=shipped_benchmarks('transfer'),
    )
    for verb, files in groups.items():
        yield f'For `selfsup {verb}`:'
        for name, path in files.items():
            lines = path.read_text('utf-8').splitlines()
            comment = ' '.join(
                x[2:] for x in takewhile(lambda x: x.startswith('#'), lines)
            )
            yield f'  {name:<27} {comment.split(". ")[0].removesuffix(".")}'
    yield 'To edit one: selfsup config NAME --out my_config.py'
