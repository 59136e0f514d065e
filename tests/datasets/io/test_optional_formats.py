"""DICOM files from pydicom, and HEIC files from libheif."""

import numpy as np
import pillow_heif
import pytest
from helpers import picture, save
from PIL import Image, ImageOps
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.datasets.io import optional_formats
from selfsup.datasets.io.decode import read_image
from selfsup.datasets.sources.skip_unreadable import check_listing

STORED = np.random.default_rng(0).integers(0, 4096, (20, 30)).astype(np.uint16)
UNITS = STORED * 0.5 - 1000
RESCALE = dict(RescaleSlope=0.5, RescaleIntercept=-1000)
WINDOW = dict(WindowCenter=[40, 900], WindowWidth=[400, 10])


def write_dicom(path, pixels=STORED, colours='MONOCHROME2', bits=12, rle=False, **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID = uid.CTImageStorage
    file.set_pixel_data(pixels, colours, bits)
    file.update(tags)
    if rle:
        file.compress(uid.RLELossless)
    file.save_as(path, enforce_file_format=True)
    return path


def windowed(values, centre=40, width=400):
    """The formula of the standard, part 3, C.11.2.1.2.1."""
    return (((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1) * 255).round()


@pytest.mark.parametrize('rle', [False, True])
@pytest.mark.parametrize('inverted', [False, True])
def test_dicom_is_rescaled_windowed_and_inverted(inverted, rle, tmp_path):
    colours = 'MONOCHROME1' if inverted else 'MONOCHROME2'
    file = write_dicom(
        tmp_path / 'a.dcm', colours=colours, rle=rle, **RESCALE, **WINDOW
    )
    image, expected = read_image(file), windowed(UNITS)
    assert image.dtype == np.uint8 and image.shape == (20, 30, 3)
    assert np.abs(image[..., 0] - (255 - expected if inverted else expected)).max() <= 1


def test_dicom_without_a_window_keeps_its_units(tmp_path):
    assert (read_image(write_dicom(tmp_path / 'a', **RESCALE))[..., 0] == UNITS).all()
    inverted = read_image(write_dicom(tmp_path / 'b', colours='MONOCHROME1'))
    assert (inverted[..., 0] == 4095 - STORED).all()
    assert (
        read_image(write_dicom(tmp_path / 'c', picture(0), 'RGB', 8)) == picture(0)
    ).all()


def test_enhanced_dicom_has_its_settings_in_functional_groups(tmp_path):
    def item(**tags):
        (dataset := Dataset()).update(tags)
        return [dataset]

    group = item(
        PixelValueTransformationSequence=item(**RESCALE),
        FrameVOILUTSequence=item(**WINDOW),
    )
    frames = np.stack([STORED, 0 * STORED])
    file = write_dicom(tmp_path / 'a.dcm', frames, SharedFunctionalGroupsSequence=group)
    assert np.abs(read_image(file)[..., 0] - windowed(UNITS)).max() <= 1


def write_heic(path, orientation=1):
    image, exif = Image.fromarray(picture(0)), Image.Exif()
    exif[274] = orientation
    image.info['exif'] = exif.tobytes()
    with path.open('wb') as file:
        pillow_heif.encode(
            'RGB',
            image.size,
            image.tobytes(),
            file,
            quality=-1,
            chroma=444,
            exif=exif.tobytes(),
        )
    return np.array(ImageOps.exif_transpose(image))


@pytest.mark.parametrize('orientation', [1, 3, 6])
def test_heic_is_upright(orientation, tmp_path):
    expected = write_heic(tmp_path / 'a.heic', orientation)
    assert np.abs(read_image(tmp_path / 'a.heic').astype(int) - expected).max() < 4


def test_folders_list_these_files_unless_they_repeat_a_jpeg(tmp_path):
    for name in ('IM0001', 'b.DCM', 'DICOMDIR'):
        write_dicom(tmp_path / name)
    for name in ('c.HEIC', 'd.heic'):
        write_heic(tmp_path / name)
    save(tmp_path / 'd.jpg', picture(0))
    images = ImageFolder(tmp_path)
    assert [images.names[n] for n in range(len(images))] == [
        'IM0001',
        'b.DCM',
        'c.HEIC',
        'd.jpg',
    ]


@pytest.mark.parametrize(('extra', 'name'), [('dicom', 'a.dcm'), ('heic', 'a.heic')])
def test_a_missing_extra_is_named(extra, name, tmp_path, monkeypatch):
    (write_dicom if extra == 'dicom' else write_heic)(tmp_path / name)
    monkeypatch.setitem(optional_formats._LIBRARIES, extra, 'not_installed')
    optional_formats.is_installed.cache_clear()
    try:
        for read in (
            lambda: read_image(tmp_path / name),
            lambda: ImageFolder(tmp_path),
        ):
            with pytest.raises(UserError, match=rf'selfsup\[{extra}\]'):
                read()
        save(tmp_path / 'other.png', picture(0))
        assert f'selfsup[{extra}]' in check_listing(ImageFolder(tmp_path), 1)[0]
    finally:
        optional_formats.is_installed.cache_clear()
