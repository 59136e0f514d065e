"""Formatting a config as Python source, to save it to a file."""

import keyword
import math
from typing import Any

from mmengine.config import Config

from selfsup.config.files import values_of
from selfsup.config.type_names import storable

_LINE_LENGTH, _INDENT = 88, '    '


class StoredConfig(Config):
    """A `Config` that holds only plain values and has its own fast formatter.

    MMEngine's formatter sorts the keys and calls yapf, which adds 0.5 s to startup.
    """

    @classmethod
    def of(cls, cfg: Config) -> 'StoredConfig':
        """Return a copy of `cfg` with its classes and objects made plain values."""
        return cls(storable(values_of(cfg)))

    @property
    def pretty_text(self) -> str:
        """The config as Python source, with its keys in their original order."""
        return ''.join(
            f'{key} = {_format(value, "", len(key) + 3)}\n'
            for key, value in values_of(self).items()
        )


def _format(value: Any, indent: str, column: float) -> str:
    """Return Python code for `value`, on one line if that fits after `column`."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if not isinstance(value, dict | list | tuple):
        return repr(value)
    if not isinstance(value, dict):
        opening, closing = ('[', ']') if isinstance(value, list) else ('(', ')')
        items = [('', item) for item in value]
    elif all(str(key).isidentifier() and not keyword.iskeyword(key) for key in value):
        opening, closing, items = 'dict(', ')', [(f'{k}=', v) for k, v in value.items()]
    else:
        opening, closing, items = '{', '}', [(f'{k!r}: ', v) for k, v in value.items()]
    line = ', '.join(key + _format(item, '', -math.inf) for key, item in items)
    line += ',' if isinstance(value, tuple) and len(value) == 1 else ''
    if column + len(opening + line + closing) < _LINE_LENGTH:
        return opening + line + closing
    inner = indent + _INDENT
    rows = (f'{inner}{k}{_format(v, inner, len(inner + k))},\n' for k, v in items)
    return f'{opening}\n{"".join(rows)}{indent}{closing}'
