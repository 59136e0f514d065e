"""Image sizes in pixels: one number for a square, or (height, width)."""

import re
from typing import Any

from selfsup.errors import UserError, check_count

type Size = int | tuple[int, int]


def check_size(name: str, value: Any) -> Size:
    """Return `value` as a `Size`. It may also be a list, or text such as '256x128'."""
    if isinstance(value, str) and re.fullmatch(r'[0-9]+([xX×][0-9]+)?', value):
        sides = [int(side) for side in re.split('[xX×]', value)]
        value = sides[0], sides[-1]
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not is_pair and not isinstance(value, int):
        raise UserError(
            f'{name} must be a number of pixels, or a height and a width such as '
            f'256x128, not {value!r}.'
        )
    for side in value if is_pair else [value]:
        check_count(name, side)
    return _compact(*as_pair(value))


def as_pair(size: Any) -> tuple[int, int]:
    """Return the (height, width) of a size."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _compact(height: int, width: int) -> Size:
    return height if height == width else (height, width)


def scale_size(size: Size, old: Size, new: Size) -> Size:
    """Scale each side of `size` by the factor that takes `old` to `new`."""
    sides = zip(as_pair(size), as_pair(old), as_pair(new), strict=True)
    return _compact(*(max(1, round(side * b / a)) for side, a, b in sides))


def format_size(size: Size) -> str:
    """Return a size as `--image-size` takes it, such as '224' or '256x128'."""
    height, width = as_pair(size)
    return str(height) if height == width else f'{height}x{width}'
