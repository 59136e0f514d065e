"""Merging configs, and applying options with dotted keys."""

from collections.abc import Mapping
from typing import Any

from selfsup.config.files import copy_containers
from selfsup.errors import UserError


def merge_config(base: Any, new: Any) -> Any:
    """Return `new` merged recursively into a copy of `base`.

    A dict in `new` replaces the one in `base`, instead of being merged into it, if it
    has a different `type` or sets `_delete_`.
    """
    if not isinstance(new, dict):
        return copy_containers(new)
    keep_base = isinstance(base, dict) and not new.get('_delete_')
    if keep_base and new.get('type', base.get('type')) != base.get('type'):
        keep_base = False
    merged = copy_containers(base) if keep_base else {}
    for key, value in new.items():
        if key != '_delete_':
            merged[key] = merge_config(merged.get(key), value)
    return merged


def apply_options(
    values: Mapping[str, Any], *options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return a copy of `values` with options such as `{'model.neck.init': 0.02}`."""
    changed = copy_containers(dict(values))
    for overrides in filter(None, options):
        for key, value in overrides.items():
            _set_option(changed, key, value)
    return changed


def _set_option(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split('.')
    container: Any = values
    try:
        for part in parents:
            if not isinstance(container, dict):
                container = container[int(part)]
                continue
            if container.get(part) is None:
                container[part] = {}
            container = container[part]
        if isinstance(container, dict):
            container[last] = merge_config(container.get(last), value)
        elif int(last) == len(container):
            container.append(value)
        else:
            container[int(last)] = merge_config(container[int(last)], value)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(
            f'Cannot set {key}: the config has no such key or list index.'
        ) from error
