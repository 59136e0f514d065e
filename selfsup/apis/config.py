"""`selfsup config`: write a self-contained config to edit."""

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
    """Write `config` and its bases to one new file `out`, and return its path.

    Args:
        config: A path, or the name of a shipped pretraining or transfer config.
    """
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
