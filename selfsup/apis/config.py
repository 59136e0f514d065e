"""`selfsup config`."""

from pathlib import Path

from selfsup.config import (
    StoredConfig,
    load_config,
    load_transfer_config,
    shipped_benchmarks,
)
from selfsup.config.load import NOT_FOR_TRANSFER
from selfsup.errors import UserError
from selfsup.fileio import prepare_output


def write_config(config: str | Path, out: str | Path) -> Path:
    """Write a copy of `config` that needs no other file, and return its path."""
    if str(config) in shipped_benchmarks('transfer'):
        cfg = load_transfer_config(config)
        for key in (*NOT_FOR_TRANSFER, 'runner_type'):
            cfg.pop(key)
    else:
        cfg = load_config(config)
    text = StoredConfig.of(cfg).pretty_text
    path = prepare_output(out, '.py')
    if path.exists():
        raise UserError(f'{out} exists. Delete it, or pass another --out.')
    path.write_text(text, encoding='utf-8')
    print(f'Wrote {path}')
    return path
