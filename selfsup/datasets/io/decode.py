"""Decode image files to the pixels that an image viewer would display.

The format is detected from the contents, not from the file name. Ordinary 8-bit images
are returned as H×W×3 RGB. Other images keep their channels, as uint8, uint16 or
float32.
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
from selfsup.datasets.io.optional_formats import (
    OPTIONAL_SUFFIXES,
    SIGNATURE_BYTES,
    is_dicom,
    is_heic,
    open_heic,
    read_dicom,
)
from selfsup.errors import InvalidPixels, Unreadable

IMAGE_SUFFIXES = tuple(
    f'.{suffix}'
    for suffix in 'avif bmp gif jfif jpe jpeg jpg npy pbm pgm png ppm tif tiff webp'.split()  # noqa: E501, SIM905
)
# Image formats from phones, cameras and scanners that selfsup cannot decode.
UNSUPPORTED_SUFFIXES = tuple(
    f'.{suffix}'
    for suffix in 'arw cr2 cr3 dng exr jp2 jxl nef orf raf rw2'.split()  # noqa: SIM905
)
ALL_IMAGE_SUFFIXES = IMAGE_SUFFIXES + OPTIONAL_SUFFIXES + UNSUPPORTED_SUFFIXES
MAX_FILE_BYTES = 2 * 10**9
# Maps an image's height and width to the largest factor it may be downscaled by.
MaxDownscale = Callable[[int, int], float]

_JPEG, _PNG = b'\xff\xd8\xff', b'\x89PNG'
_TIFF = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
# Only these are allowed, because other Pillow formats may run external programs.
_PILLOW_FORMATS = ('AVIF', 'BMP', 'GIF', 'PPM', 'TIFF', 'WEBP')
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LARGE_PIXELS = 2 * 10**6  # Smaller JPEGs are always decoded at full size.
_DOWNSCALE_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These flags set only the scale bits.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
# These libraries would warn about every file's colour profile or tags in every epoch.
for _library in ('imagecodecs', 'tifffile'):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


def read_bytes(path: str | Path) -> bytes:
    """Return a file's contents. Raise `Unreadable` on failure or above 2 GB."""
    try:
        with open(path, 'rb', buffering=0) as file:  # noqa: PTH123 (Path is slower)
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
    """Read an image file and return H×W×C. See `decode` for the arguments."""
    return decode(read_bytes(path), path, max_downscale, keep_alpha)


def has_alpha_band(channels: int) -> bool:
    """Return whether an encoder with this many channels takes alpha as the last."""
    return channels in (2, 4)


def looks_like_image(path: str) -> bool:
    """Return whether a file starts with a JPEG, PNG, GIF, WebP or DICOM signature.

    TIFF is not checked, because camera raw files have the same signature.
    """
    try:
        with open(path, 'rb', buffering=0) as file:  # noqa: PTH123
            start = file.read(SIGNATURE_BYTES)
    except OSError:
        return False
    if is_dicom(start):
        return not path.endswith('DICOMDIR')  # the index of a disc
    return (
        start.startswith((_JPEG, _PNG, b'GIF87a', b'GIF89a')) or start[8:12] == b'WEBP'
    )


def decode(
    data: bytes,
    name: object,
    max_downscale: MaxDownscale | None = None,
    keep_alpha: bool = False,
) -> np.ndarray:
    """Decode the contents of an image file to an upright H×W×C array.

    Args:
        data: The contents of the file.
        name: The name of the file, for error messages.
        max_downscale: If given, a large JPEG may be decoded at 1/2, 1/4 or 1/8 scale.
        keep_alpha: Return alpha as an extra channel instead of compositing on white.

    Raises:
        Unreadable: If the file is corrupt, too large or in an unsupported format.
    """
    try:
        if data.startswith(_JPEG):
            return _jpeg(data, max_downscale)
        if data.startswith(_PNG):
            return _png(data, keep_alpha)
        if data.startswith(b'\x93NUMPY'):
            return _as_displayed(read_npy(data))
        if is_dicom(data):
            return _as_displayed(read_dicom(data))
        if is_heic(data):
            return from_pillow(open_heic(data), keep_alpha)
        if data.startswith(_TIFF) and (tiff := read_tiff(data, keep_alpha)):
            return _as_displayed(*tiff)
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
    except Exception as error:  # A corrupt file can cause any exception type.
        if str(name).lower().endswith(UNSUPPORTED_SUFFIXES):
            raise Unreadable(f'{name} has an unsupported file format.') from error
        raise Unreadable(f'{name} is empty, truncated or not an image.') from error


def _jpeg(data: bytes, max_downscale: MaxDownscale | None) -> np.ndarray:
    height, width = _jpeg_size(data)
    check_size(height, width)
    flags = cv2.IMREAD_COLOR_RGB
    if max_downscale and height * width >= _LARGE_PIXELS:
        limit = max_downscale(*_header_size(io.BytesIO(data)))
        flags |= next(
            (flag for factor, flag in _DOWNSCALE_FLAGS.items() if factor <= limit), 0
        )
    if not data.endswith(b'\xff\xd9'):
        # A failed download may end in zeros, which would decode as a grey area. Keep 8,
        # so that the decoder can read ahead in a file that lacks only its end marker.
        data = data.rstrip(b'\0') + bytes(8)
    return _by_opencv(data, flags)


def _jpeg_size(data: bytes) -> tuple[int, int]:
    """Return the height and width from the JPEG frame header.

    Pillow would take as long for this as decoding a small image takes.
    """
    offset = 2
    while (
        marker := data[(offset := data.index(255, offset)) + 1]
    ) not in _FRAME_MARKERS:
        padding = marker in (0, 255)
        offset += 1 if padding else 2 + (data[offset + 2] << 8 | data[offset + 3])
    return struct.unpack_from('>HH', data, offset + 5)


def _png(data: bytes, keep_alpha: bool) -> np.ndarray:
    import imagecodecs  # OpenCV would drop a grey image's transparent value.

    check_size(*struct.unpack_from('>II', data, 16)[::-1])
    image = np.atleast_3d(imagecodecs.png_decode(data))
    has_exif = b'eXIf' in data[: data.find(b'IDAT')] or b'Raw profile' in data[:4096]
    orientation = _orientation(Image.open(io.BytesIO(data))) if has_exif else 1
    return _as_displayed(
        image, image.shape[2] in (2, 4) and not keep_alpha, orientation
    )


def _by_pillow(data: bytes, keep_alpha: bool) -> np.ndarray:
    image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    check_size(image.height, image.width)
    if image.format == 'PPM':  # Pillow would reduce 16-bit colour to 8 bits.
        pixels = _by_opencv(data, cv2.IMREAD_UNCHANGED)
        if pixels.dtype != np.uint8:
            return np.atleast_3d(pixels)[..., ::-1].copy()
    return from_pillow(image, keep_alpha)


def from_pillow(image: Image.Image, keep_alpha: bool = False) -> np.ndarray:
    """Convert a PIL image to an upright H×W×C array, by the rules of `decode`."""
    if image.mode.startswith(('I', 'F')):  # `convert` would clip these at 255.
        return _as_displayed(as_image(np.array(image), 2), False, _orientation(image))
    alpha = image.has_transparency_data
    # Convert first: Pillow rotates a TIFF on loading and then drops the EXIF tag.
    pixels = np.array(image.convert('RGBA' if alpha else 'RGB'))
    return _as_displayed(pixels, alpha and not keep_alpha, _orientation(image))


def from_array(array: np.ndarray) -> np.ndarray:
    """Convert an H×W, H×W×C or C×H×W array to H×W×C, as for a .npy file."""
    return _as_displayed(as_image(array, find_band_axis(array.shape)))


def _by_opencv(data: bytes, flags: int) -> np.ndarray:
    if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        raise ValueError('OpenCV decoded nothing.')
    return image


def _as_displayed(
    image: np.ndarray, alpha: bool = False, orientation: int = 1
) -> np.ndarray:
    """Composite an H×W×C image on white if it has `alpha`, and make it upright.

    An 8-bit grey image is also expanded to RGB.
    """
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
    """Apply an EXIF orientation to stored pixels, to make the image upright."""
    if 5 <= orientation <= 8:
        image = image.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(image[::rows, ::columns])


def undo_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Undo `turned`. Every orientation is its own inverse except for 6 and 8."""
    return turned(image, {6: 8, 8: 6}.get(orientation, orientation))


def orientation_of(path: str | Path) -> int:
    """Return a file's EXIF orientation, which is 1 if it is stored upright."""
    try:
        with Image.open(path, formats=('JPEG', 'PNG', *_PILLOW_FORMATS)) as image:
            found = _orientation(image)
    except (OSError, Image.DecompressionBombError):
        return 1
    return found if 1 <= found <= 8 else 1


def _orientation(image: Image.Image) -> int:
    # Call the base class method: the PNG override decodes the image to find EXIF data.
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):  # as viewers do
        return 1


def _header_size(file: str | Path | io.BytesIO) -> tuple[int, int]:
    """Return the upright height and width from the file header."""
    with Image.open(file, formats=('JPEG', 'PNG', 'BMP', 'WEBP')) as image:
        return image.size if 5 <= _orientation(image) <= 8 else image.size[::-1]


def decoded_size(path: str | Path) -> tuple[int, ...]:
    """Return the height and width of `read_image(path)`, using the header if it can."""
    try:
        return _header_size(path)
    except (OSError, Image.DecompressionBombError):
        return read_image(path).shape[:2]


def shrink(image: np.ndarray, short_side: int) -> np.ndarray:
    """Downscale an image to `short_side` if its short side is longer than that."""
    factor = short_side / min(image.shape[:2])
    if factor >= 1:
        return image
    size = (round(image.shape[1] * factor), round(image.shape[0] * factor))
    # OpenCV can resize at most 4 channels at a time.
    parts = (image[..., n : n + 4] for n in range(0, image.shape[2], 4))
    return np.dstack([cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in parts])
