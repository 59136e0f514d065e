"""Image grids and overlays. All images are H×W×3 uint8 RGB."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

_CELL, _GAP, _HEADING = 128, 4, 20  # pixels


def encode(image: np.ndarray) -> bytes:
    """Encode an image as JPEG bytes."""
    quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
    return cv2.imencode('.jpg', image[..., ::-1], quality)[1].tobytes()


def scaled(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize an image by `factor`.

    Upscaling uses nearest-neighbour interpolation, to show the pixels that the network
    really receives.
    """
    kernel = cv2.INTER_NEAREST if factor > 1 else cv2.INTER_AREA
    size = [max(1, round(side * factor)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=kernel)


def hide_patches(images: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Darken the (..., rows, columns) `hidden` patches of (..., H, W, 3) images."""
    (height, width), (rows, columns) = images.shape[-3:-1], hidden.shape[-2:]
    y, x = np.arange(height) * rows // height, np.arange(width) * columns // width
    return np.where(hidden[..., y[:, None], x, None], images // 8, images)


def overlay_heatmap(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Overlay a low-resolution 2-D heatmap on an image: dark is low, bright is high."""
    upsampled = cv2.resize(heat.astype(np.float32), image.shape[1::-1])
    levels = cv2.normalize(upsampled, upsampled, 0, 255, cv2.NORM_MINMAX).astype(
        np.uint8
    )
    colours = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)[..., ::-1]
    return (0.45 * image + 0.55 * colours).astype(np.uint8)


def patch_colours(maps: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    """Show (N, C, rows, columns) features as images, with one colour code for all.

    Red, green and blue are the first three principal components.
    """
    patches = np.moveaxis(maps, 1, -1)
    rows = patches.reshape(-1, maps.shape[1])
    components = np.linalg.svd(rows - rows.mean(0), full_matrices=False).U[:, :3]
    components = np.pad(components, [(0, 0), (0, 3 - components.shape[1])])
    low, high = np.percentile(components, [2, 98], axis=0)
    levels = ((components - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
    colours = (255 * levels).astype(np.uint8).reshape(*patches.shape[:3], 3)
    size = width, height
    return [cv2.resize(x, size, interpolation=cv2.INTER_NEAREST) for x in colours]


def image_grid(columns: Sequence[tuple[str, Any]]) -> np.ndarray:
    """Draw a grid with one column per (title, images) pair, all at the same scale."""
    factor = _CELL / max(max(stack[0].shape[:2]) for _, stack in columns)
    step, rows = _CELL + _GAP, max(len(stack) for _, stack in columns)
    canvas = np.full((_HEADING + rows * step, len(columns) * step, 3), 255, np.uint8)
    for column, (name, stack) in enumerate(columns):
        left = column * step
        font = (cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
        cv2.putText(canvas, name, (left, _HEADING - 6), *font)
        for row, image in enumerate(stack):
            cell, top = scaled(image, factor), _HEADING + row * step
            canvas[top : top + len(cell), left : left + cell.shape[1]] = cell
    return canvas
