"""Merging configs, and applying options with dotted keys."""

from collections.abc import Mapping
from typing import Any

from selfsup.config.files import copy_containers
from selfsup.errors import UserError


def merge_config(base: Any, new: Any) -> Any:
    """Merge dicts key by key, unless `new` names another type or sets `_delete_`."""
    if not isinstance(new, dict):
        return copy_containers(new)
    keeps = isinstance(base, dict) and not new.get('_delete_')
    if keeps and new.get('type', base.get('type')) != base.get('type'):
        keeps = False
    merged = copy_containers(base) if keeps else {}
    for key, value in new.items():
        if key != '_delete_':
            merged[key] = merge_config(merged.get(key), value)
    return merged


def apply_options(
    values: Mapping[str, Any], *options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return a copy of `values` with options such as `{'model.neck.init': 0.02}`."""
    changed = copy_containers(dict(values))
    for each in filter(None, options):
        for key, value in each.items():
            _set_option(changed, key, value)
    return changed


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
            holder[last] = merge_config(holder.get(last), value)
        elif int(last) == len(holder):
            holder.append(value)
        else:
            holder[int(last)] = merge_config(holder[int(last)], value)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f'Cannot set {key}: the config has no such place.') from error
