"""Draw boxes, masks, class maps and depth maps as H×W×3 uint8 RGB images."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

_MIN_CONFIDENCE = 0.5


def _colours(numbers: np.ndarray) -> np.ndarray:
    """Map each integer to a bright colour. Golden-angle hues keep neighbours apart."""
    hues = (numbers * 0.618 % 1 * 180).astype(np.uint8).reshape(1, -1)
    hsv = np.dstack([hues, np.full_like(hues, 220), np.full_like(hues, 255)])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).reshape(*numbers.shape, 3)


def objects(
    image: np.ndarray, found: Mapping[str, np.ndarray], names: Sequence[str]
) -> np.ndarray:
    """Draw detections or ground-truth objects on a copy of `image`.

    Args:
        found: (N, 4) `boxes` as x0, y0, x1, y1 in pixels, (N,) `labels`, and optionally
            (N, H, W) `masks` and (N,) `scores`. Objects with a score below 0.5 are
            skipped.
        names: The class names.
    """
    canvas, scores = image.copy(), found.get('scores')
    for index, label in enumerate(found['labels']):
        if scores is not None and scores[index] < _MIN_CONFIDENCE:
            continue
        colour = _colours(np.array(label))
        if 'masks' in found:
            mask = found['masks'][index] > 0
            canvas[mask] = canvas[mask] // 2 + colour // 2
        x0, y0, x1, y1 = found['boxes'][index].round().astype(int).tolist()
        text = names[label] + ('' if scores is None else f' {scores[index]:.2f}')
        cv2.rectangle(canvas, (x0, y0), (x1, y1), colour.tolist(), 2)
        for text_colour, thickness in [((0, 0, 0), 3), (colour.tolist(), 1)]:
            font = (cv2.FONT_HERSHEY_SIMPLEX, 0.45, text_colour, thickness, cv2.LINE_AA)
            cv2.putText(canvas, text, (x0 + 3, y0 + 14), *font)
    return canvas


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
