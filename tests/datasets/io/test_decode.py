"""Each format against another decoder, or against the pixels that were written."""

import io
import struct
import zlib

import cv2
import numpy as np
import png
import pytest
import tifffile
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from selfsup.datasets.io.decode import decode, decoded_size, shrink
from selfsup.errors import Unreadable

PHOTO = picture(0)
BANDS = np.random.default_rng(0).integers(0, 4096, (20, 30, 13), np.uint16)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def on_white(image):
    paper = Image.new('RGBA', image.size, 'white')
    return np.asarray(Image.alpha_composite(paper, image.convert('RGBA')), int)[..., :3]


@pytest.mark.parametrize(
    ('kind', 'mode', 'options'),
    [
        ('JPEG', 'RGB', dict(progressive=True)),
        *[('JPEG', mode, {}) for mode in ('L', 'CMYK')],
        *[('PNG', mode, {}) for mode in ('1', 'LA', 'RGBA', 'P')],
        *[('TIFF', mode, {}) for mode in ('1', 'L', 'LA', 'P', 'RGBA', 'CMYK')],
        *[('TIFF', 'RGB', dict(compression=c)) for c in ('tiff_lzw', 'jpeg')],
        *[('WEBP', mode, {}) for mode in ('RGB', 'RGBA')],
        *[('BMP', mode, {}) for mode in ('1', 'P', 'RGB')],
        ('GIF', 'P', dict(transparency=3)),
        ('PPM', 'L', {}),
    ],
)
def test_ordinary_files_give_what_a_viewer_shows(kind, mode, options):
    image = Image.fromarray(PHOTO).convert(mode)
    if 'A' in mode:
        ramp = np.linspace(0, 300, 64).clip(0, 255).astype(np.uint8)
        image.putalpha(Image.fromarray(np.tile(ramp, (48, 1))))
    data = saved(image, kind, **options)
    ours = decode(data, 'a')
    assert ours.dtype == np.uint8
    assert np.abs(ours - on_white(Image.open(io.BytesIO(data)))).max() <= 2


@pytest.mark.parametrize('kind', ['JPEG', 'PNG', 'TIFF', 'WEBP'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_every_orientation_is_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    (path := tmp_path / 'a').write_bytes(saved(Image.fromarray(PHOTO), kind, exif=exif))
    theirs = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)
    assert np.abs(decode(path.read_bytes(), path) - theirs).max() <= 2
    assert decoded_size(path) == theirs.shape[:2]


@given(st.sampled_from([1, 2, 4, 8, 16]), st.booleans(), st.booleans(), st.booleans())
def test_a_png_keeps_its_depth(bits, grey, interlace, transparent):
    grey, white = grey or bits < 8, 2**bits - 1
    values = np.random.default_rng(0).integers(white + 1, size=(5, 7, 1 if grey else 3))
    clear = tuple(values[0, 0].tolist()) if transparent else None
    options = dict(
        greyscale=grey, bitdepth=bits, interlace=interlace, transparent=clear
    )
    png.Writer(7, 5, **options).write(
        file := io.BytesIO(), values.reshape(5, -1).tolist()
    )
    if transparent:
        values[(values == clear).all(2)] = white
    ours = decode(file.getvalue(), 'a')
    assert ours.dtype == (np.uint16 if bits == 16 else np.uint8)
    assert (ours == values * (np.iinfo(ours.dtype).max // white)).all()


@pytest.mark.parametrize('dtype', ['u2', '>u2', 'i2', 'f4', 'f8'])
@pytest.mark.parametrize('count', [1, 2, 3, 4, 13])
def test_bands_keep_their_values_in_every_layout(dtype, count):
    last = BANDS[..., :count].astype(dtype)
    first = last.transpose(2, 0, 1).copy()
    files = [npy(last), npy(first), tiff(last), tiff(first, photometric='minisblack')]
    if count > 1:
        plain = dict(photometric='minisblack', compression='lzw', tile=(16, 16))
        files.append(tiff(last, planarconfig='contig', **plain))
        files.append(tiff(first, planarconfig='separate', **plain))
    for data in files:
        ours = decode(data, 'a')
        assert ours.dtype == (np.uint16 if 'u2' in dtype else np.float32)
        np.testing.assert_array_equal(ours, last)


def test_many_bands_shrink_as_each_would_alone():
    alone = cv2.resize(BANDS[..., 12], (15, 10), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(shrink(BANDS, 10)[..., 12], alone)


KINDS = ['JPEG', 'PNG', 'TIFF', 'WEBP', 'BMP', 'GIF']
WHOLE = {
    **{kind: saved(Image.fromarray(PHOTO), kind) for kind in KINDS},
    'bands': tiff(BANDS, photometric='minisblack', planarconfig='contig'),
    'npy': npy(BANDS),
}


@pytest.mark.parametrize('kind', WHOLE)
@given(share=st.floats(0, 0.9))
def test_a_cut_file_is_named(kind, share):
    with pytest.raises(Unreadable, match=r'^my\.file is empty, truncated'):
        decode(WHOLE[kind][: int(share * len(WHOLE[kind]))], 'my.file')


def test_a_jpeg_that_ends_in_zeros_is_cut_too():
    with pytest.raises(Unreadable, match='truncated'):
        decode(WHOLE['JPEG'][:1000] + bytes(9000), 'a')
    assert decode(WHOLE['JPEG'] + bytes(9000), 'a').shape == PHOTO.shape


def test_a_header_past_the_limit_is_refused_before_any_pixel():
    jpeg, size = WHOLE['JPEG'], struct.pack('>HH', 48, 64)
    header = b'IHDR' + struct.pack('>II', 40_000, 40_000) + WHOLE['PNG'][24:29]
    small = tiff(PHOTO, metadata=None)
    tags = tifffile.TiffFile(file := io.BytesIO(small)).pages[0].tags
    for name in ('ImageWidth', 'ImageLength'):
        tags[name].overwrite(40_000)
    for data in [
        jpeg.replace(size, struct.pack('>HH', 40_000, 40_000), 1),
        WHOLE['PNG'][:12] + header + struct.pack('>I', zlib.crc32(header)),
        WHOLE['BMP'][:18] + struct.pack('<II', 40_000, 40_000) + WHOLE['BMP'][26:],
        WHOLE['npy'].replace(b'(20, 30, 13), }    ', b'(9000, 9000, 13), }'),
        file.getvalue(),
    ]:
        with pytest.raises(Unreadable, match=r'^big has .*pixels'):
            decode(data, 'big')


def test_an_array_of_objects_is_not_unpickled():
    with pytest.raises(Unreadable):
        decode(npy(np.full((3, 3), None)), 'a')


@pytest.mark.parametrize(
    ('max_downscale', 'factor'), [(1.9, 1), (2, 2), (7.9, 4), (99, 8)]
)
def test_a_large_jpeg_shrinks_no_more_than_it_may(max_downscale, factor):
    exif, asked = Image.Exif(), []
    exif[0x112] = 6
    large = Image.fromarray(cv2.resize(PHOTO, (1760, 1200)))
    data = saved(large, 'JPEG', exif=exif, quality=95)
    ours = decode(data, 'a', lambda *size: asked.append(size) or max_downscale)
    theirs = np.asarray(large.rotate(-90, expand=True).reduce(factor), int)
    assert asked == [(1760, 1200)] and np.abs(ours - theirs).mean() < 1.5
    assert decode(WHOLE['JPEG'], 'a', lambda *_: 8).shape == PHOTO.shape


def test_a_tiffs_own_account_of_its_axes_holds():
    cube = np.zeros((40, 10, 12), np.uint16)
    assert decode(tiff(cube, imagej=True), 'a').shape == (10, 12, 40)
    assert decode(tiff(BANDS.transpose(2, 0, 1)[None]), 'a').shape == BANDS.shape
    bright = np.dstack([PHOTO, np.full_like(PHOTO[..., 0], 255)])
    assert decode(tiff(bright), 'a').shape == bright.shape
    pages = [Image.new('L', (8, 6), shade) for shade in (200, 0, 0)]
    scan = saved(pages[0], 'TIFF', save_all=True, append_images=pages[1:])
    assert (decode(scan, 'a') == 200).all()


@given(st.integers(0, 99))
def test_a_jpeg_needs_no_end_mark(seed):
    data = saved(Image.fromarray(picture(seed)), 'JPEG')
    np.testing.assert_array_equal(decode(data[:-2], 'a'), decode(data, 'a'))
