"""Read TIFF and .npy files, which can have any number of bands and any dtype."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.errors import InvalidPixels

MAX_PIXELS = 150 * 10**6
_MAX_BANDS = 512


def check_size(height: int, width: int, bands: int = 3) -> None:
    """Raise `InvalidPixels` if decoding an image of this size would take gigabytes."""
    if height * width * max(bands, 3) > 3 * MAX_PIXELS:
        raise InvalidPixels(
            f'has {width:,}×{height:,} pixels, more than the limit of '
            f'{3 * MAX_PIXELS // max(bands, 3):,}. Shrink it, or cut it into tiles.'
        )


def find_band_axis(shape: Sequence[int], axes: str = '') -> int:
    """Validate the shape of an image array, and return the index of its band axis.

    Args:
        shape: A 2-D or 3-D shape.
        axes: tifffile's axis codes, if known. Otherwise the axis is inferred from the
            shape.
    """
    if len(shape) not in (2, 3) or 0 in shape:
        raise InvalidPixels(
            f'contains an array of shape {tuple(shape)}, which is not an image.'
        )
    first, middle, last = (*shape, 1)[:3]
    if named := [n for n, name in enumerate(axes) if name not in 'YXQI']:
        axis = named[0]
    elif len(shape) == 3 and (first == middle) != (middle == last):
        axis = 2 if first == middle else 0  # The two equal axes are H and W.
    else:
        axis = 0 if first < last else 2
    bands = (first, middle, last)[axis]
    if bands > _MAX_BANDS:
        raise InvalidPixels(
            f'has {bands:,} bands, more than the limit of {_MAX_BANDS}.'
        )
    check_size(math.prod(shape) // bands // middle, middle, bands)
    return axis


def as_image(array: np.ndarray, band_axis: int) -> np.ndarray:
    """Convert an array to H×W×C with dtype uint8, uint16 or float32."""
    image = np.moveaxis(np.atleast_3d(array), band_axis, 2)
    dtype = image.dtype.newbyteorder('=')
    if dtype.kind == 'b':
        return image * np.uint8(255)
    if dtype.kind not in 'uif':
        raise InvalidPixels(f'has {dtype} values, which cannot be used as pixels.')
    with np.errstate(over='ignore'):  # GDAL's no-data value overflows float32.
        return image.astype(dtype if dtype in ('u1', 'u2') else 'f4', copy=False)


def read_npy(data: bytes) -> np.ndarray:
    """Decode a .npy file to H×W×C. Pickled data is never loaded."""
    file, formats = io.BytesIO(data), np.lib.format
    is_v1 = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_v1 else formats.read_array_header_2_0
    axis = find_band_axis(read(file)[0])
    return as_image(np.load(io.BytesIO(data), allow_pickle=False), axis)


def read_tiff(data: bytes, keep_alpha: bool) -> tuple[np.ndarray, bool, int] | None:
    """Decode a TIFF file.

    Returns:
        The H×W×C image, whether its last channel is alpha, and its EXIF orientation.
            None for files that need a colour conversion, such as CMYK.
    """
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        source: Any = tiff.series[0]
        page = source.keyframe
        photometric = tifffile.PHOTOMETRIC(page.photometric).name
        if page.bitspersample < 8 or (
            page.bitspersample == 8 and photometric not in ('MINISBLACK', 'RGB')
        ):
            return None
        # Each page is a separate image, as in a scanned document: read only the first.
        if 'S' in source.axes or (source.axes == 'IYX' and page.bitspersample == 8):
            source = page
        for part in getattr(source, 'pages', None) or [page]:
            ends = np.add(part.dataoffsets, part.databytecounts)
            if ends.max() > len(data):
                raise EOFError
        sizes = zip(source.shape, source.axes, strict=True)
        shape, axes = zip(
            *((n, a) for n, a in sizes if n > 1 or a in 'YX'), strict=True
        )
        axis = find_band_axis(shape, ''.join(axes))
        image = as_image(source.asarray(maxworkers=1).reshape(shape), axis)
        # In scientific TIFFs, GDAL and tifffile tag any fourth band as alpha.
        has_bands = page.is_geotiff or page.is_shaped or page.is_ome or page.is_imagej
        orientation = int(page.tags.valueof('Orientation', 1))
        no_data = page.tags.valueof('GDAL_NODATA')
    if no_data is not None and image.dtype != np.uint8:
        image = _no_data_to_nan(image, float(no_data))
    if photometric == 'MINISWHITE' and image.dtype == np.uint16:
        image = 2**page.bitspersample - 1 - image
    alpha = image.shape[2] in (2, 4) and image.dtype.kind == 'u'
    alpha = alpha and any(page.extrasamples) and not (has_bands or keep_alpha)
    if alpha and page.extrasamples[-1] == tifffile.EXTRASAMPLE.ASSOCALPHA:
        transparency = np.iinfo(image.dtype).max - image[..., -1:]
        return (
            np.minimum(image[..., :-1], image[..., -1:]) + transparency,
            False,
            orientation,
        )
    return image, alpha, orientation


def _no_data_to_nan(image: np.ndarray, no_data: float) -> np.ndarray:
    """Replace the file's declared no-data value with NaN, which later becomes black."""
    with np.errstate(over='ignore'):
        missing = image == np.float32(no_data)
    return np.where(missing, np.float32('nan'), image) if missing.any() else image
