"""Text on pictures, and sheets of captioned pictures."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from selfsup.distributed.console import printable

Cell = tuple[np.ndarray, Sequence[str]]  # an RGB picture and the lines of its caption
_FONT_SIZE, _LINE, _GAP = 14, 18, 10  # pixels


@cache
def font(size: int) -> Any:
    """Return a font with more alphabets than OpenCV's or Pillow's own."""
    file = Path(matplotlib.get_data_path(), 'fonts', 'ttf', 'DejaVuSans.ttf')
    return ImageFont.truetype(file, size)


def _shortened(text: str, width: int) -> str:
    """Return one line that fits in `width` pixels, without the middle if need be."""
    line = text = ' '.join(printable(text).split())
    kept = min(len(text), width) // 2
    while kept and font(_FONT_SIZE).getlength(line) > width:
        kept -= 1
        line = f'{text[:kept]}…{text[len(text) - kept :]}'
    return line


def sheet(rows: Sequence[Sequence[Cell]], min_width: int = 0) -> np.ndarray:
    """Draw rows of captioned pictures on white, in columns of equal width."""
    cells = [cell for row in rows for cell in row]
    width = max(min_width, *(picture.shape[1] for picture, _ in cells))
    heights = [max(len(x) + _LINE * len(lines) for x, lines in row) for row in rows]
    tops = np.cumsum([_GAP, *(height + _GAP for height in heights)]).tolist()
    size = _GAP + max(map(len, rows)) * (width + _GAP), tops[-1]
    draw = ImageDraw.Draw(canvas := Image.new('RGB', size, 'white'))
    for row, top in zip(rows, tops, strict=False):
        for column, (picture, lines) in enumerate(row):
            left = _GAP + column * (width + _GAP)
            canvas.paste(Image.fromarray(picture), (left, top))
            for number, line in enumerate(lines):
                corner = left, top + len(picture) + 2 + number * _LINE
                draw.text(corner, _shortened(line, width), 'black', font(_FONT_SIZE))
    return np.array(canvas)
