"""Draw boxes, masks, class maps and depth maps as H×W×3 uint8 RGB images."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from selfsup.distributed.console import printable
from selfsup.visualization.captions import font
from selfsup.visualization.pictures import scaled

_MIN_SIDE = 400


def _colours(numbers: np.ndarray) -> np.ndarray:
    """Map each integer to a bright colour. Golden-angle hues keep neighbours apart."""
    hues = (numbers * 0.618 % 1 * 180).astype(np.uint8).reshape(1, -1)
    hsv = np.dstack([hues, np.full_like(hues, 220), np.full_like(hues, 255)])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).reshape(*numbers.shape, 3)


def palette(count: int) -> np.ndarray:
    """Return the (count, 3) colours of the first classes."""
    return _colours(np.arange(count))


def objects(
    image: np.ndarray,
    found: Mapping[str, np.ndarray],
    names: Sequence[str],
    long_side: int | None = None,
) -> np.ndarray:
    """Draw detections or ground-truth objects on a copy of `image`.

    Args:
        found: (N, 4) `boxes` as x0, y0, x1, y1 in pixels, (N,) `labels`, and optionally
            (N, H, W) `masks` and (N,) `scores`.
        names: The class names.
        long_side: The size of the result. By default a small image is enlarged, so that
            the text fits.
    """
    canvas, colours = image.copy(), palette(len(names))
    for index, label in enumerate(found['labels'] if 'masks' in found else ()):
        mask = found['masks'][index] > 0
        canvas[mask] = canvas[mask] // 2 + colours[label] // 2
    own_side = max(image.shape[:2])
    long_side = long_side or max(own_side, _MIN_SIDE)
    picture = Image.fromarray(scaled(canvas, factor := long_side / own_side))
    draw, size = ImageDraw.Draw(picture), max(13, long_side // 60)
    for index, label in enumerate(found['labels']):
        box, colour = (found['boxes'][index] * factor).tolist(), tuple(colours[label])
        text = printable(names[label])
        text += f' {found["scores"][index]:.2f}' if 'scores' in found else ''
        draw.rectangle(box, outline=colour, width=size // 6)
        left = min(box[0] + 4, picture.width - font(size).getlength(text) - 2)
        corner = max(2, left), max(0, box[1]) + 2
        draw.text(
            corner, text, 'white', font(size), stroke_width=2, stroke_fill='black'
        )
    return np.array(picture)


def classes(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tint each pixel by its class in (H, W) `labels`. Void (negative) is dark."""
    return image // 2 + _colours(labels) // 2 * (labels >= 0)[..., None]


def depths(*maps: np.ndarray) -> list[np.ndarray]:
    """Colour (H, W) depth maps, all on the scale of the last map.

    Void pixels, whose depth is not above 0, are black.
    """
    levels = ((each / max(maps[-1].max(), 1e-6)).clip(0, 1) * 255 for each in maps)
    coloured = (
        cv2.applyColorMap(x.astype(np.uint8), cv2.COLORMAP_TURBO) for x in levels
    )
    pairs = zip(coloured, maps, strict=True)
    return [colours[..., ::-1] * (each > 0)[..., None] for colours, each in pairs]
