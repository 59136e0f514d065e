"""16-bit, float and many-band images, from pretraining to export."""

import shutil

import cv2
import numpy as np
import pytest
import tifffile
import timm
import torch
from helpers import (
    METHODS,
    SMALL_VIT,
    assert_same_features,
    assert_same_weights,
    picture,
    save,
    train_small,
)

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.datasets.pixel_stats import measure_pixels
from selfsup.errors import InvalidPixels
from selfsup.transforms import Preprocess

GAINS = np.geomspace(0.2, 40, 13)  # Bands differ in scale, as a satellite's do.


def write_bands(root, seed):
    for kind in range(2):
        (root / str(kind)).mkdir(parents=True)
        for number in range(12):
            image = np.dstack([picture([seed, kind, number, n]) for n in range(5)])
            image = image[..., :13] / 2 + 120 * kind * (np.arange(13) > 8)
            tifffile.imwrite(
                root / f'{kind}/{number}.tif',
                (image * GAINS).astype(np.uint16),
                planarconfig='contig',
            )
    return root


@pytest.fixture(scope='module')
def bands(tmp_path_factory):
    home = tmp_path_factory.mktemp('bands')
    return dict(data=write_bands(home / 'a', 0), val_data=write_bands(home / 'b', 1))


@pytest.fixture(scope='module')
def twelve_bit(images, tmp_path_factory):
    """The usual images, as the values 0 to 4095 in 16-bit files."""
    root = tmp_path_factory.mktemp('twelve')
    for path in images.glob('*/*'):
        values = cv2.imread(str(path))[..., ::-1] * (4095 / 255)
        save(root / path.relative_to(images), values.round().astype(np.uint16))
    return root


@pytest.mark.parametrize('method', [m for m in METHODS if m != 'mae'])
@pytest.mark.slow
def test_thirteen_bands_train_and_their_last_four_count(method, bands, tmp_path):
    run = train_small(f'{method}/tiny', bands['data'], tmp_path)
    encoder = selfsup.load(run)
    inputs = torch.stack([encoder.preprocess(p) for p in bands['data'].glob('*/*')])
    assert inputs.mean((0, 2, 3)).abs().max() < 0.2
    assert (inputs.std((0, 2, 3)) - 1).abs().max() < 0.35
    assert selfsup.evaluate('knn', run, **bands, cfg_options=dict(k=3))['top1'] > 90


def test_the_papers_views_take_them_and_a_resume_keeps_their_statistics(
    bands, tmp_path
):
    data = shutil.copytree(bands['data'], tmp_path / 'data')
    small = {f'views.view{n}.transforms.0.size': 32 for n in (1, 2)}
    whole = train_small('byol/resnet50', data, tmp_path / 'whole', small)
    again = shutil.copytree(whole, tmp_path / 'again')
    (again / 'step_6.pth').unlink()
    train_small('byol/resnet50', data, again, small, resume=True)
    assert_same_weights(whole, again, atol=0)
    shutil.copy(data / '0/1.tif', data / '1/11.tif')  # It would measure otherwise now.
    train_small('byol/resnet50', data, again, small, resume=True)


@pytest.fixture(scope='module')
def vit(bands, tmp_path_factory):
    options = {'model.backbone': dict(arch=SMALL_VIT, stem_channels=None)}
    return train_small(
        'msn/tiny', bands['data'], tmp_path_factory.mktemp('vit'), options
    )


@pytest.mark.parametrize(
    ('to', 'ending'), [('timm', ''), ('transformers', ''), ('mmpretrain', '.pth')]
)
@torch.no_grad()
def test_exports_hold_the_bands_and_their_statistics(to, ending, vit, bands, tmp_path):
    path = selfsup.convert(vit, to, tmp_path / f'out{ending}')['path']
    ours, again, file = selfsup.load(vit), selfsup.load(path), bands['data'] / '0/1.tif'
    torch.testing.assert_close(again.preprocess(file), ours.preprocess(file))
    if to == 'timm':
        model = timm.create_model(f'local-dir:{path}', pretrained=True).eval()
        config = timm.data.resolve_model_data_config(model)
        raw = tifffile.imread(file)[:32, :32]
        theirs = timm.data.create_transform(**config)(
            torch.tensor(raw.astype('f4')).permute(2, 0, 1)
        )
        assert_same_features(model(theirs[None]), ours(ours.preprocess(raw)[None]))


@pytest.mark.slow
def test_probes_reports_and_untrained_weights_take_them(vit, bands, tmp_path):
    how = dict(work_dir=tmp_path, epochs=10, batch_size=8)
    assert selfsup.evaluate('linear', vit, **bands, **how)['top1'] > 90
    untrained = selfsup.evaluate('knn', 'random:byol/tiny', **bands)
    assert len(untrained['preprocess']['mean']) == 13
    assert selfsup.report(vit, tmp_path / 'r.html').stat().st_size > 10_000


def test_rgb_weights_are_refused_until_a_run_adapts_them(trained, bands, tmp_path):
    with pytest.raises(UserError, match=r'13 channel.*takes 3.*--init'):
        selfsup.embed(trained, bands['data'])
    train_small('msn/tiny', bands['data'], tmp_path, init=trained)
    grey = torch.randn(2, 1, 32, 32)
    assert_same_features(
        selfsup.load(tmp_path / 'init.pth')(grey.expand(-1, 13, -1, -1)),
        selfsup.load(trained)(grey.expand(-1, 3, -1, -1)),
    )


def test_twelve_bits_give_8_bit_weights_the_same_picture(trained, images, twelve_bit):
    with pytest.raises(UserError, match=r'8-bit.*preprocess\.value_range=0,4095'):
        selfsup.embed(trained, twelve_bit)
    options = {'preprocess.value_range': (0, 4095)}
    ours = selfsup.embed(trained, twelve_bit, precision='fp32', cfg_options=options)
    theirs = selfsup.embed(trained, images, precision='fp32')
    np.testing.assert_allclose(ours['features'], theirs['features'], atol=0.02)
    result = selfsup.evaluate('knn', trained, data=twelve_bit, val_data=twelve_bit)
    assert result['preprocess']['value_range'] == [0, 4095]


def test_one_step_in_sixteen_bits_reaches_the_network(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):
        np.save(
            tmp_path / f'{number}.npy', rng.integers(0, 60_000, (40, 40), np.uint16)
        )
    encoder = selfsup.load(train_small('simsiam/tiny', tmp_path, tmp_path / '.run'))
    darker, lighter = (np.full((40, 40), value, np.uint16) for value in (900, 901))
    step = encoder.preprocess(lighter) - encoder.preprocess(darker)
    assert step.shape[0] == 1
    assert step.mean() == pytest.approx(12**0.5 / 60_000, rel=0.05)


@pytest.mark.parametrize(
    ('low', 'high', 'whole', 'expected'),
    [
        (60, 3900, True, (0, 4095)),
        (0, 250, True, (0, 256)),
        (-1024, 3000, True, (-1024, 3000)),
        (29_000, 31_000, True, (29_000, 31_000)),
        (0.5, 255, False, (0, 256)),
        (0.01, 0.8, False, (0, 1)),
        (-30, 5, False, (-30, 5)),
    ],
)
def test_marks_and_outliers_do_not_set_the_range(low, high, whole, expected, tmp_path):
    values = np.linspace(low, high, 8_490).repeat(3)
    marks = [65535] * 500 + [np.nan, -3e38] * 500
    pixels = np.float32([*(values.round() if whole else values), *marks, *[high] * 30])
    np.save(tmp_path / 'a.npy', pixels.reshape(150, 180))
    assert measure_pixels(ImageFolder(tmp_path)).value_range() == expected
    pixels[100] = 64_000
    np.save(tmp_path / 'a.npy', pixels.reshape(150, 180))
    assert measure_pixels(ImageFolder(tmp_path)).value_range() == expected


def test_one_image_of_a_wild_range_is_named(tmp_path):
    for number, scale in enumerate([1, 1, 1e6]):
        np.save(tmp_path / f'{number}.npy', np.float32(scale) * picture(number))
    with pytest.raises(UserError, match=r'2\.npy .* preprocess.value_range'):
        measure_pixels(ImageFolder(tmp_path)).value_range()


def test_a_stray_deep_file_is_shown_as_a_viewer_would_or_named(images):
    assert measure_pixels(ImageFolder(images)) is None
    photo, view = picture(0), Preprocess()
    for deep in (
        photo * np.uint16(257),
        photo / np.float32(255),
    ):
        np.testing.assert_array_equal(view.conform(deep), photo)
    for unclear in (photo * np.uint16(16), photo * np.float32(1)):
        with pytest.raises(InvalidPixels, match='black or white'):
            view.conform(unclear)


def test_colour_transforms_that_assume_8_bits_are_refused(bands, tmp_path):
    options = {'views.view1.transforms.1': dict(type='mmpretrain.Equalize')}
    with pytest.raises(UserError, match=r'Equalize.*8-bit'):
        train_small('byol/tiny', bands['data'], tmp_path, options)


def test_a_sparse_signal_is_not_clipped(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        image = rng.normal(100, 5, (120, 120))
        image[5:8, 5:8] = 3500
        np.save(tmp_path / f'{number}.npy', image.astype(np.uint16))
    assert measure_pixels(ImageFolder(tmp_path)).value_range() == (0, 4095)


def test_deep_weights_refuse_another_range_and_a_run_measures_it(twelve_bit, tmp_path):
    own = {'preprocess': dict(mean=[0.1] * 3, std=[0.3] * 3)}
    run = train_small('simsiam/tiny', twelve_bit, tmp_path / 'run', own)
    assert list(selfsup.load(run).preprocessing.mean) == [0.1] * 3
    for name, gain in dict(brighter=np.uint16(250), darker=np.float32(1 / 255)).items():
        (tmp_path / name).mkdir()
        for number in range(8):
            np.save(tmp_path / f'{name}/{number}.npy', picture(number) * gain)
        with pytest.raises(UserError, match='takes values from 0 to 4095'):
            selfsup.embed(run, tmp_path / name)
    again = train_small(
        'simsiam/tiny', tmp_path / 'brighter', tmp_path / 'again', init=run
    )
    assert selfsup.load(again).preprocessing.value_range == (0, 65535)
