"""From a file's bytes to the picture that a viewer shows, whatever its name says.

An 8-bit picture is H×W×3 RGB. Others keep their channels, as uint8, uint16 or float32.
"""

import io
import logging
import struct
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from selfsup.datasets.io.bands import (
    as_image,
    check_size,
    find_band_axis,
    read_npy,
    read_tiff,
)
from selfsup.errors import InvalidPixels, Unreadable

IMAGE_SUFFIXES = tuple(
    f'.{suffix}'
    for suffix in 'avif bmp gif jfif jpe jpeg jpg npy pbm pgm png ppm tif tiff webp'.split()  # noqa: E501, SIM905
)
# Phones', cameras' and scanners' pictures that we have no decoder for.
UNREAD_SUFFIXES = tuple(
    f'.{suffix}'
    for suffix in 'arw cr2 cr3 dcm dng exr heic heif jp2 jxl nef orf raf rw2'.split()  # noqa: SIM905
)
PICTURE_SUFFIXES = IMAGE_SUFFIXES + UNREAD_SUFFIXES
MAX_FILE_BYTES = 2 * 10**9
# Given an image's height and width, by how much its sides may shrink.
MaxDownscale = Callable[[int, int], float]

_JPEG, _PNG = b'\xff\xd8\xff', b'\x89PNG'
_TIFF = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
_PILLOWS = ('AVIF', 'BMP', 'GIF', 'PPM', 'TIFF', 'WEBP')  # Others may run programs.
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LARGE_PIXELS = 2 * 10**6  # Smaller photographs are always decoded whole.
_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These are the factors' bits alone.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
# They would remark on each file's profile or tags, in each epoch.
for _library in ('imagecodecs', 'tifffile'):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


def read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, 'rb', buffering=0) as file:  # noqa: PTH123 (a Path costs time)
            if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
                raise Unreadable(f'{path} is larger than 2 GB. Cut it into tiles.')
            file.seek(0)
            return file.read()
    except OSError as error:
        raise Unreadable(f'{path} cannot be read: {error.strerror}.') from error


def read_image(
    path: str | Path,
    max_downscale: MaxDownscale | None = None,
    keep_alpha: bool = False,
) -> np.ndarray:
    return decode(read_bytes(path), path, max_downscale, keep_alpha)


def has_alpha_band(channels: int) -> bool:
    """Tell whether an encoder of this many channels takes transparency as its last."""
    return channels in (2, 4)


def looks_like_image(path: str) -> bool:
    """Tell a picture by its start. TIFF's would fit cameras' raw files too."""
    try:
        with open(path, 'rb', buffering=0) as file:  # noqa: PTH123
            start = file.read(12)
    except OSError:
        return False
    return start.startswith((_JPEG, _PNG, b'GIF87a', b'GIF89a')) or start[8:] == b'WEBP'


def decode(
    data: bytes,
    name: object,
    max_downscale: MaxDownscale | None = None,
    keep_alpha: bool = False,
) -> np.ndarray:
    """Decode a file.

    Args:
        max_downscale: With it, a large JPEG may come at 1/2, 1/4 or 1/8 scale.
        keep_alpha: Give transparency as one more band, and do not lay it on white.
    """
    try:
        if data.startswith(_JPEG):
            return _jpeg(data, max_downscale)
        if data.startswith(_PNG):
            return _png(data, keep_alpha)
        if data.startswith(b'\x93NUMPY'):
            return _shown(read_npy(data))
        if data.startswith(_TIFF) and (tiff := read_tiff(data, keep_alpha)):
            return _shown(*tiff)
        return _by_pillow(data, keep_alpha)
    except (InvalidPixels, Image.DecompressionBombError) as error:
        reason = (
            error
            if isinstance(error, InvalidPixels)
            else 'has too many pixels to decode.'
        )
        raise Unreadable(f'{name} {reason}') from error
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make a decoder raise anything.
        if str(name).lower().endswith(UNREAD_SUFFIXES):
            raise Unreadable(f'{name} is of a type that we cannot read.') from error
        raise Unreadable(f'{name} is empty, cut short or not an image.') from error


def _jpeg(data: bytes, max_downscale: MaxDownscale | None) -> np.ndarray:
    height, width = _jpeg_size(data)
    check_size(height, width)
    flags = cv2.IMREAD_COLOR_RGB
    if max_downscale and height * width >= _LARGE_PIXELS:
        most = max_downscale(*_header_size(io.BytesIO(data)))
        flags |= next((flag for factor, flag in _REDUCED.items() if factor <= most), 0)
    if not data.endswith(b'\xff\xd9'):
        # A broken download may end in zeros, which would decode as a grey area. A few
        # let the decoder look ahead in a file that lacks only its end mark.
        data = data.rstrip(b'\0') + bytes(8)
    return _by_opencv(data, flags)


def _jpeg_size(data: bytes) -> tuple[int, int]:
    """Find the frame's header. Pillow would take as long as a small image's pixels."""
    place = 2
    while (marker := data[(place := data.index(255, place)) + 1]) not in _FRAME_MARKERS:
        padding = marker in (0, 255)
        place += 1 if padding else 2 + (data[place + 2] << 8 | data[place + 3])
    return struct.unpack_from('>HH', data, place + 5)


def _png(data: bytes, keep_alpha: bool) -> np.ndarray:
    import imagecodecs  # OpenCV would drop a grey image's transparent value.

    check_size(*struct.unpack_from('>II', data, 16)[::-1])
    image = np.atleast_3d(imagecodecs.png_decode(data))
    tagged = b'eXIf' in data[: data.find(b'IDAT')] or b'Raw profile' in data[:4096]
    turn = _orientation(Image.open(io.BytesIO(data))) if tagged else 1
    return _shown(image, image.shape[2] in (2, 4) and not keep_alpha, turn)


def _by_pillow(data: bytes, keep_alpha: bool) -> np.ndarray:
    image = Image.open(io.BytesIO(data), formats=_PILLOWS)
    check_size(image.height, image.width)
    if image.format == 'PPM':  # Pillow would cut 16-bit colour down to 8 bits.
        deep = _by_opencv(data, cv2.IMREAD_UNCHANGED)
        if deep.dtype != np.uint8:
            return np.atleast_3d(deep)[..., ::-1].copy()
    return from_pillow(image, keep_alpha)


def from_pillow(image: Image.Image, keep_alpha: bool = False) -> np.ndarray:
    if image.mode.startswith(('I', 'F')):  # Converting would cut these off at 255.
        return _shown(as_image(np.array(image), 2), False, _orientation(image))
    alpha = image.has_transparency_data
    # Pillow turns a TIFF as it loads it, and then drops the tag.
    pixels = np.array(image.convert('RGBA' if alpha else 'RGB'))
    return _shown(pixels, alpha and not keep_alpha, _orientation(image))


def from_array(array: np.ndarray) -> np.ndarray:
    """Take an H×W, H×W×C or C×H×W array, by the same rules as a .npy file."""
    return _shown(as_image(array, find_band_axis(array.shape)))


def _by_opencv(data: bytes, flags: int) -> np.ndarray:
    if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        raise ValueError('OpenCV decoded nothing.')
    return image


def _shown(image: np.ndarray, alpha: bool = False, orientation: int = 1) -> np.ndarray:
    """Lay H×W×C on white if its last channel is `alpha`, and turn it upright."""
    if alpha:
        white = np.iinfo(image.dtype).max
        colour, opacity = image[..., :-1], image[..., -1:]
        if opacity.min() < white:
            shade = (white - colour) * (opacity / np.float32(white))
            colour = white - shade.round().astype(image.dtype)
        image = colour
    image = turned(image, orientation)
    if image.dtype == np.uint8 and image.shape[2] == 1:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return image


def turned(image: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels upright, as an EXIF orientation says."""
    if 5 <= orientation <= 8:
        image = image.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(image[::rows, ::columns])


def as_stored(image: np.ndarray, orientation: int) -> np.ndarray:
    """Undo `turned`. All but the two quarter turns undo themselves."""
    return turned(image, {6: 8, 8: 6}.get(orientation, orientation))


def orientation_of(path: str | Path) -> int:
    """Return a file's EXIF orientation, which is 1 if it is stored upright."""
    try:
        with Image.open(path, formats=('JPEG', 'PNG', *_PILLOWS)) as image:
            found = _orientation(image)
    except (OSError, Image.DecompressionBombError):
        return 1
    return found if 1 <= found <= 8 else 1


def _orientation(image: Image.Image) -> int:
    # The base class's, since a PNG's own would decode it to look further.
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):  # Viewers go on too.
        return 1


def _header_size(file: str | Path | io.BytesIO) -> tuple[int, int]:
    with Image.open(file, formats=('JPEG', 'PNG', 'BMP', 'WEBP')) as image:
        return image.size if 5 <= _orientation(image) <= 8 else image.size[::-1]


def shown_size(path: str | Path) -> tuple[int, ...]:
    """Return the height and width that `read_image` gives; if it can, by the header."""
    try:
        return _header_size(path)
    except (OSError, Image.DecompressionBombError):
        return read_image(path).shape[:2]


def shrink(image: np.ndarray, short_side: int) -> np.ndarray:
    """Reduce an image whose short side is longer than `short_side`."""
    factor = short_side / min(image.shape[:2])
    if factor >= 1:
        return image
    size = (round(image.shape[1] * factor), round(image.shape[0] * factor))
    parts = (image[..., n : n + 4] for n in range(0, image.shape[2], 4))  # its limit
    return np.dstack([cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in parts])
