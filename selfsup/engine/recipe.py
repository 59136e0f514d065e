"""What must stay the same for a resumed run to be the same run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.errors import UserError

_SAMPLED_BYTES, _SAMPLED_IMAGES = 30 * 10**6, (5, 256)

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


def describe_data(images: ImageSource, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Hash the labels, and as many images as a `saved` run did or as take a second."""
    count = np.clip(_SAMPLED_BYTES // max(1, images.stored_bytes(0)), *_SAMPLED_IMAGES)
    count = len(saved.get('some_images', ())) or min(count, len(images))
    return dict(
        some_images=images.some_images(count),
        labels=images.labels_fingerprint(),
        pixels=images.pixels_fingerprint(),
    )


def check_same_recipe(
    saved: Mapping[str, Any], current: Mapping[str, Any], source: Path
) -> int | None:
    """Compare the configs, data and BN groups of two runs, and name changes.

    Return the place in `some_images` of an image that has changed, if only one has. It
    may have been damaged or fixed, and that must not cost a long run.
    """
    before, now = (
        recipe_of({**run['config'], **{k: run[k] for k in ('data', 'norm_group')}})
        for run in (saved, current)
    )
    changes = [
        f'{key} was {before.get(key)!r} and is {now.get(key)!r}'
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]
    pairs = zip(saved.get('some_images', ()), current['some_images'], strict=False)
    differing = [n for n, (old, new) in enumerate(pairs) if old and new and old != new]
    # Each is None where it is not known.
    changed = {
        key
        for key in ('labels', 'pixels')
        if len({saved.get(key), current[key]} - {None}) > 1
    }
    if not changes and (len(differing) > 1 or 'pixels' in changed):
        changes.append('the files have the same names and other pictures')
    if not changes and 'labels' in changed:
        changes.append('the labels or annotations have changed')
    if changes:
        more = f' (and {len(changes) - 5} more)' if len(changes) > 5 else ''
        if before.get('norm_group') != now.get('norm_group'):
            more += '. To keep norm_group, pass --cfg-options micro_batch=auto'
        raise UserError(
            f'Cannot resume {source} with another recipe or data set: '
            f'{"; ".join(changes[:5])}{more}. Repeat the first command with --resume, '
            'or start a new run in another --work-dir.'
        )
    return differing[0] if differing else None
