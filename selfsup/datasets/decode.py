"""From a file to pixels."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from selfsup.errors import UserError

IMAGE_SUFFIXES = tuple(
    f'.{suffix}'
    for suffix in 'bmp gif jfif jpe jpeg jpg pbm pgm png ppm tif tiff webp'.split()  # noqa: SIM905
)


def read_image(path: str | Path) -> np.ndarray:
    """Return H×W×3 uint8 RGB, turned as the file's EXIF orientation says."""
    try:
        with open(path, 'rb', buffering=0) as file:  # noqa: PTH123 (a Path costs time)
            data = np.frombuffer(file.read(), np.uint8)
        image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from error
    except cv2.error:
        image = None
    if image is None:
        raise UserError(
            f'{path} is empty, cut short or not an image. Mend or remove it.'
        )
    if image.dtype != np.uint8:
        # Keeping the top 8 bits would turn 12-bit data black without a word.
        raise UserError(f'{path} holds {image.dtype} values. Convert it to 8 bits.')
    return image


def shown_size(path: str | Path) -> tuple[int, int]:
    """Return the height and width that `read_image` gives, from the file's header."""
    try:
        with Image.open(path) as image:
            # The base class's, since a PNG's own would decode it to look further.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
            # Pillow has already turned a TIFF's size.
            return image.size if turned and image.format != 'TIFF' else image.size[::-1]
    except OSError as error:
        raise UserError(
            f'Cannot read {path}: {error.strerror or "it is no image"}.'
        ) from error


def shrink(image: np.ndarray, short_side: int) -> np.ndarray:
    """Reduce an image whose short side is longer than `short_side`."""
    factor = short_side / min(image.shape[:2])
    if factor >= 1:
        return image
    size = (round(image.shape[1] * factor), round(image.shape[0] * factor))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
