"""DICOM and HEIC, whose libraries are extras."""

import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from selfsup.datasets.io.bands import check_size
from selfsup.errors import InvalidPixels, one_line

SIGNATURE_BYTES = 132
_EXTRAS = {'.dcm': 'dicom', '.dicom': 'dicom', '.heic': 'heic', '.heif': 'heic'}
_LIBRARIES = dict(dicom='pydicom', heic='pillow_heif')
OPTIONAL_SUFFIXES = tuple(_EXTRAS)
_HEIC_BRANDS = (b'heic', b'heix', b'hevc', b'heim', b'heis', b'mif1', b'msf1')


@cache
def is_installed(extra: str) -> bool:
    """Return whether the library of the extra 'dicom' or 'heic' is installed."""
    return find_spec(_LIBRARIES[extra]) is not None


def extra_for(name: str) -> str | None:
    """Return the extra that a file with this name needs, if any."""
    return _EXTRAS.get(Path(f'x{name}').suffix.lower())


def install_advice(extra: str) -> str:
    """Return a sentence that says how to install an extra."""
    return f"To read {extra.upper()} files, run `pip install 'selfsup[{extra}]'`."


def _require(extra: str) -> None:
    if not is_installed(extra):
        raise InvalidPixels(f'is a {extra.upper()} file. {install_advice(extra)}')


def is_dicom(data: bytes) -> bool:
    """Return whether a file's first `SIGNATURE_BYTES` are those of DICOM."""
    return data[128:SIGNATURE_BYTES] == b'DICM'


def is_heic(data: bytes) -> bool:
    """Return whether a file starts like HEIC. AVIF has the same container."""
    is_heif = data[4:8] == b'ftyp' and data[8:12] in _HEIC_BRANDS
    return is_heif and b'avif' not in data[12 : int.from_bytes(data[:4])]


def open_heic(data: bytes) -> Image.Image:
    """Decode the primary image of a HEIC file, upright and with 8 bits."""
    _require('heic')
    from pillow_heif import open_heif

    file = open_heif(io.BytesIO(data))
    check_size(*file.size[::-1])
    return file.to_pillow()


def read_dicom(data: bytes) -> np.ndarray:
    """Decode the first frame of a DICOM file to H×W×C, with bright values high.

    With a window or a VOI table, the result is the uint8 image that a viewer shows.
    Without one, images of more than 8 bits are float32 in the file's own units.
    """
    _require('dicom')
    from pydicom import dcmread, pixels

    file = dcmread(io.BytesIO(data))
    if 'Rows' not in file:
        raise InvalidPixels('is a DICOM file without an image.')
    check_size(file.Rows, file.Columns)
    try:
        stored = pixels.pixel_array(file, index=0)
    except (NotImplementedError, RuntimeError) as error:  # It lists the plugins.
        raise InvalidPixels(f'cannot be decoded: {one_line(error)}') from error
    if file.PhotometricInterpretation == 'PALETTE COLOR':
        return pixels.apply_color_lut(stored, file)[..., :3]
    if stored.ndim == 3:
        return stored
    _use_first_frame_settings(file)
    values, (low, high) = _grey_values(stored, file)
    if file.PhotometricInterpretation == 'MONOCHROME1':
        values = low + high - values
    has_window = file.get('VOILUTSequence') or file.get('WindowWidth')
    if has_window or file.BitsStored <= 8:
        levels = (values - low) / (high - low) * 255
        return levels.round().clip(0, 255).astype(np.uint8)[..., None]
    return values.astype(np.float32)[..., None]


def _use_first_frame_settings(file: Any) -> None:
    """Copy an enhanced file's rescale and window to where pydicom reads them."""
    for groups in ('Shared', 'PerFrame'):
        for group in list(file.get(f'{groups}FunctionalGroupsSequence', ()))[:1]:
            for name in ('PixelValueTransformationSequence', 'FrameVOILUTSequence'):
                for settings in list(group.get(name, ()))[:1]:
                    file.update(settings)


def _grey_values(stored: np.ndarray, file: Any) -> tuple[np.ndarray, list[float]]:
    """Apply the rescale and the window. Return the values and their possible range."""
    from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

    values = apply_modality_lut(stored, file)
    if tables := file.get('VOILUTSequence'):
        shown = apply_voi(values.round().astype(np.int32), file).astype(float)
        return shown, [0, 2 ** tables[0].LUTDescriptor[2] - 1]
    if file.get('WindowWidth'):
        ends = apply_windowing(np.array([-np.inf, np.inf]), file)
        return apply_windowing(values, file), ends.tolist()
    first = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
    ends = apply_modality_lut(np.array([first, first + 2**file.BitsStored - 1]), file)
    return values.astype(float), sorted(ends.astype(float).tolist())
