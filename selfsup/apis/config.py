"""`selfsup config`."""

from pathlib import Path

from selfsup.config import load_config
from selfsup.errors import UserError
from selfsup.files import prepare_output


def write_config(config: str | Path, out: str | Path) -> Path:
    """Write a copy of `config` that needs no other file, and return its path."""
    text = load_config(config).pretty_text
    if Path(out).suffix != '.py':
        raise UserError(f'A config is a Python file: end {out} with .py.')
    if Path(out).exists():
        raise UserError(f'{out} exists. Delete it, or pass another --out.')
    path = prepare_output(out)
    path.write_text(text, encoding='utf-8')
    print(f'Wrote {path}')
    return path
