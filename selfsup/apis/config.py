"""`selfsup config`."""

from pathlib import Path

from selfsup.config import load_config
from selfsup.errors import UserError
from selfsup.files import prepare_output


def write_config(config: str | Path, out: str | Path) -> Path:
    """Write a copy of `config` that needs no other file, and return its path."""
    text = load_config(config).pretty_text
    path = prepare_output(out, '.py')
    if path.exists():
        raise UserError(f'{out} exists. Delete it, or pass another --out.')
    path.write_text(text, encoding='utf-8')
    print(f'Wrote {path}')
    return path
