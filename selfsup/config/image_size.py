"""Applies `--image-size` to the transforms of a config."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from selfsup.config.files import copy_containers
from selfsup.errors import UserError
from selfsup.sizes import Size, as_pair, check_size, scale_size

_BLURS = ('GaussianBlur', 'BYOLBlur')  # Their `sigma` is in pixels.
_LENGTHS = ('size', 'min_size', 'max_size', 'long_side')


def resized_views(views: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """Return a copy of a config's `views`, in which the largest have `size`.

    The other views, and each blur, are scaled in proportion.
    """
    views = copy_containers(dict(views))
    steps = {
        name: list(_steps(view.get('transforms', ())))
        for name, view in views.items()
        if view.get('count', 1)
    }
    outputs = []
    for name, transforms in steps.items():
        sizes = [each['size'] for each in transforms if 'size' in each]
        if not (sizes or views[name].get('follow')):
            raise UserError(
                f'--image-size cannot scale views.{name}, because none of its '
                'transforms has a `size`. Set the sizes in the config instead.'
            )
        outputs += [check_size('size', each) for each in sizes[-1:]]
    largest = max(outputs, key=_area, default=size)
    factor = math.sqrt(_area(size) / _area(largest))
    for transform in (each for transforms in steps.values() for each in transforms):
        if 'size' in transform:
            old = check_size('size', transform['size'])
            transform['size'] = scale_size(old, largest, size)
        if transform.get('type') in _BLURS and factor != 1:
            sigma = transform.get('sigma', (0.1, 2.0))
            transform['sigma'] = tuple(factor * each for each in sigma)
    return views


def transfer_size_options(cfg: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """Return the options that give a transfer config's test images a short side.

    The training sizes are scaled in proportion. A non-square `size` also sets the limit
    on the long side.
    """
    if not (old := cfg['test_view'].get('short_side')):
        raise UserError(
            '--image-size needs a config that sets test_view.short_side. This one '
            'keeps the size of the images. Change its pipeline and test_view instead.'
        )
    short, long = sorted(as_pair(size))

    def scale(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(scale, value)]
        return value and max(1, round(value * short / old))

    max_side = long if long > short else scale(cfg['test_view'].get('max_side', 1333))
    pipeline = copy_containers(cfg['pipeline'])
    for transform in _steps(pipeline):
        transform |= {k: scale(transform[k]) for k in _LENGTHS if k in transform}
        if long > short and 'max_size' in transform:
            transform['max_size'] = long
    return dict(pipeline=pipeline, test_view=dict(short_side=short, max_side=max_side))


def _steps(transforms: Any) -> Iterator[dict[str, Any]]:
    """Yield each transform config, including nested ones, as in `RandomApply`."""
    for transform in transforms:
        if isinstance(transform, dict):
            yield transform
            yield from _steps(transform.get('transforms', ()))


def _area(size: Size) -> int:
    return math.prod(as_pair(size))
