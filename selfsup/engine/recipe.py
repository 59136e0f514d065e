"""What must stay the same for a resumed run to be the same run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selfsup.errors import UserError

# How a run is carried out or watched, as opposed to what it computes.
_FREE_KEYS = (
    'compile',
    'custom_hooks',
    'custom_imports',
    'default_hooks',
    'find_unused_parameters',
    'fsdp',
    'micro_batch',  # What it does to BN is the run's `norm_group`.
    'precision',
    'randomness.deterministic',
    'train_dataloader.cache_gb',
    'train_dataloader.dataset.data_prefix',  # The files are the run's `data`.
    'train_dataloader.dataset.data_root',
    'train_dataloader.dataset.root',
    'train_dataloader.max_unreadable',
    'train_dataloader.num_workers',
    'visualizer',
    'work_dir',
)


def _leaves(value: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    if path in _FREE_KEYS:
        return
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _leaves(item, f'{path}.{key}' if path else str(key))
    elif value is not None:
        yield path, value


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that decide what a run computes, by dotted key."""
    return dict(_leaves(config))


def check_same_recipe(
    saved: Mapping[str, Any], current: Mapping[str, Any], source: Path
) -> None:
    """Compare the configs, data and BN groups of two runs, and name changes."""
    before, now = (
        recipe_of({**run['config'], **{k: run[k] for k in ('data', 'norm_group')}})
        for run in (saved, current)
    )
    changes = [
        f'{key} was {before.get(key)!r} and is {now.get(key)!r}'
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]
    # One file may have been damaged or mended; most are another set.
    pairs = zip(saved.get('some_images', ()), current['some_images'], strict=False)
    differing = [old != new for old, new in pairs if old and new]
    if not changes and sum(differing) > max(1, len(differing) / 2):
        changes.append('the files have the same names and other pictures')
    if changes:
        more = f' (and {len(changes) - 5} more)' if len(changes) > 5 else ''
        if before.get('norm_group') != now.get('norm_group'):
            more += '. To keep norm_group, pass --cfg-options micro_batch=auto'
        raise UserError(
            f'Cannot resume {source} with another recipe or data set: '
            f'{"; ".join(changes[:5])}{more}. Repeat the first command with --resume, '
            'or start a new run in another --work-dir.'
        )
