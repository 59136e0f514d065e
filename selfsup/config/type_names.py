"""Replacing a config's classes and objects by names, to store it in checkpoints."""

import math
import os
from collections.abc import Mapping
from typing import Any

from selfsup import registry
from selfsup.registry import LazyRegistry, qualified_type

_REGISTRIES = [
    each for each in vars(registry).values() if isinstance(each, LazyRegistry)
]
_MAX_ARRAY_SIZE = 10**5  # Larger arrays and tensors are data, and are not stored.
_PREFIXED_LIBRARIES = ('mmpretrain', 'torchvision')


def registered_name(kind: type) -> str | None:
    """Return the config `type` that builds the class `kind`, or None."""
    library = kind.__module__.partition('.')[0]
    if library in _PREFIXED_LIBRARIES:
        return f'{library}.{kind.__name__}'
    return next(filter(None, (each.name_of(kind) for each in _REGISTRIES)), None)


def with_type_names(value: Any) -> Any:
    """Normalise each nested `type` to its registered name, prefixed by any `_scope_`.

    A class that is not registered stays a class.
    """
    if type(value) in (list, tuple):
        return type(value)(map(with_type_names, value))
    if not isinstance(value, dict):
        return value
    name = qualified_type(value)
    if isinstance(name, type):
        name = registered_name(name) or name
    scope = str(name).rpartition('.')[0]
    if scope == 'mmpretrain':  # Its nested configs are built in mmpretrain's scope.
        return {key: value[key] for key in value if key != '_scope_'} | dict(type=name)
    named = {key: with_type_names(value[key]) for key in value if key != '_scope_'}
    return named | dict(type=name) if 'type' in value else named


def storable(value: Any) -> Any:
    """Return `value` with only None, numbers, strings, lists, tuples and dicts.

    A built object becomes its `to_config()`, or else a dict with only its `type`.
    """
    if hasattr(value, 'tolist') and math.prod(value.shape) <= _MAX_ARRAY_SIZE:
        return storable(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(storable, value))
    if isinstance(value, type):
        return registered_name(value) or f'{value.__module__}.{value.__qualname__}'
    if hasattr(value, 'to_config'):
        return storable(value.to_config())
    return dict(type=storable(type(value)))
