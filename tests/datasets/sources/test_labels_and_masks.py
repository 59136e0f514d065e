"""What is taken for an image, and for a class."""

import os

import numpy as np
import pytest
import tifffile
from helpers import log_of, picture, quick_train, save, train_small
from PIL import Image

import selfsup
from selfsup import UserError
from selfsup.config import load_config
from selfsup.datasets import ImageFolder, ImageList
from selfsup.datasets.pixel_stats import measure_pixels

NO_WORKERS = dict(num_workers=0)


def tree(root, *names):
    for number, name in enumerate(names):
        save(root / name, picture(number, 8, 8))
    return root


@pytest.fixture
def table(tmp_path):
    def read(*lines, **options):
        tree(tmp_path, *(f'{kind}/{n}.png' for kind in ('i', 'm') for n in range(1, 4)))
        (tmp_path / 'l.csv').write_text('\n'.join(lines))
        return ImageList(tmp_path / 'l.csv', **options)

    return read


def names(images):
    return [images.names[index] for index in range(len(images))]


def test_the_header_picks_the_column_whichever_files_are_missing(table):
    rows = [f'm/{n}.png,i/{n}.png,{"ab"[n % 2]}' for n in (1, 2)] + [
        'm/3.png,i/gone.png,a'
    ]
    for head in (
        'mask,image,label',
        'mask_path,Image Path,class',
        'gt,file_name,label',
    ):
        assert names(table(head, *rows)) == ['i/1.png', 'i/2.png', 'i/gone.png']
    for head in ('before,after,label', ''):
        with pytest.raises(UserError, match='Several columns'):
            table(head, *rows)
    assert (
        names(table('before,after,label', *rows, path_column='before'))[0] == 'm/1.png'
    )


@pytest.mark.parametrize(
    ('head', 'cells', 'classes'),
    [
        ('species', ['cat', 'dog', 'cat'], ['cat', 'dog']),
        ('label', ['caf\xe9', 'cafe\u0301', 'b'], ['b', 'caf\xe9']),
        ('label', ['train', 'bus', 'test tube'], ['bus', 'test tube', 'train']),
        ('label', ['"crane, bird"', 'crane', 'cat'], ['cat', 'crane', 'crane, bird']),
        ('part', ['train', 'val', 'test'], []),
        ('fold', ['0', '1', '2'], []),
        ('labels', ['Mass', 'Edema', 'Mass|Edema'], ['Edema', 'Mass']),
        ('labels', ['Mass', 'Edema', '"Mass, Edema"'], []),
        ('label', ['a', 'b', '#N/A'], []),
        ('label', ['a', 'b', '#REF!'], []),
    ],
)
def test_only_classes_become_classes(head, cells, classes, table):
    rows = [f'i/{n}.png,{cell}' for n, cell in enumerate(cells, 1)]
    assert table(f'path,{head}', *rows).classes == classes


def test_rows_of_unread_types_are_kept_to_be_counted(table):
    images = table('path,label', 'i/0.heic,a', 'i/1.png,b', 'i/2.HEIC,a')
    assert (names(images), images.classes) == (
        ['i/0.heic', 'i/1.png', 'i/2.HEIC'],
        ['a', 'b'],
    )


@pytest.mark.parametrize(
    ('files', 'count', 'classes', 'skipped'),
    [
        (['images/a.png', 'masks/a.png'], 1, [], ['masks/']),
        (
            ['JPEGImages/a.jpg', 'SegmentationClass/a.png'],
            1,
            [],
            ['SegmentationClass/'],
        ),
        (
            ['ill/images/a.png', 'ill/masks/a.png', 'well/images/a.png'],
            2,
            ['ill', 'well'],
            ['masks/'],
        ),
        (
            ['ill/a.png', 'ill/a_mask.png', 'well/b_mask.png'],
            2,
            ['ill', 'well'],
            ['*_mask.*'],
        ),
        (['masks/a.png', 'no_masks/a.png'], 2, ['masks', 'no_masks'], []),
        (['images/a.png', 'previews/a.png'], 2, [], []),
        (['train_images/a.png', 'test_images/a.png'], 2, [], []),
        (['.22 LR/a.png', '9mm/a.png', '.NET/a.png'], 2, ['.22 LR', '9mm'], ['.NET/']),
    ],
)
def test_a_folders_images_and_classes(files, count, classes, skipped, tmp_path):
    images = ImageFolder(tree(tmp_path, *files))
    assert (len(images), images.classes, list(images.skipped_files)) == (
        count,
        classes,
        skipped,
    )


def test_pictures_of_unread_types_are_told_and_limited(trained, tmp_path, capsys):
    data = tree(tmp_path / 'data', *(f'{n}.jpg' for n in range(20)))
    for number in range(20):
        (data / f'{number}.CR2').write_bytes(b'II*\0')  # beside their JPEGs
    for verb in (selfsup.embed, selfsup.pack):
        arguments = (trained, data) if verb is selfsup.embed else (data, tmp_path / 's')
        verb(*arguments)
        assert '20 .cr2' in capsys.readouterr().err
    for number in range(20):
        (data / f'IMG_{number}.NEF').write_bytes(b'II*\0')
    with pytest.raises(UserError, match=r'20 of the 40 .* 20 \.nef'):
        selfsup.embed(trained, data)
    assert (
        len(selfsup.embed(trained, data, cfg_options=dict(max_unreadable=1))['paths'])
        == 20
    )


def test_data_root_beats_an_inherited_root_and_data_beats_both(images, hard, tmp_path):
    own = dict(
        type='mmpretrain.CustomDataset', data_root=str(images / 'red'), with_label=False
    )
    options = {'train_dataloader.dataset': dict(own, root=str(images))}
    load_config('byol/tiny', options).dump(config := tmp_path / 'own.py')
    assert 'Data: 8 images' in log_of(
        train_small(config, None, tmp_path / 'a', epochs=1)
    )
    assert 'Data: 45 images' in log_of(
        train_small(config, hard['data'], tmp_path / 'b', epochs=0.2)
    )


def test_a_name_that_is_not_utf8_reaches_the_log(tmp_path, capsys):
    data = tree(tmp_path / 'data', *(f'{n}.png' for n in range(15)))
    (data / os.fsdecode(b'caf\xe9.png')).write_text('x')
    assert 'caf\\udce9.png is empty' in log_of(
        quick_train(data, tmp_path / 'run', epochs=1)
    )
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ('dtype', 'no_data'), [('f4', -99999), ('u2', 60000), ('i2', -3000)]
)
def test_a_declared_no_data_value_does_not_set_the_range(dtype, no_data, tmp_path):
    for number in range(4):
        image = np.random.default_rng(number).integers(0, 1024, (16, 16)).astype(dtype)
        image[:4] = no_data
        tag = (42113, 's', 0, str(no_data), True)  # as GDAL writes it
        tifffile.imwrite(tmp_path / f'{number}.tif', image, extratags=[tag])
    assert measure_pixels(ImageFolder(tmp_path)).value_range() == (0, 1023)


def write_deep(folder, count, white, bright=()):
    folder.mkdir(parents=True)
    for number in range(count):
        image = np.random.default_rng([white, number]).integers(
            0, white, (16, 16), np.uint16
        )
        image[4:7, 4:7] = dict(bright).get(number, 0)
        Image.fromarray(image).save(folder / f'{number:03}.png')
    return folder


def test_a_range_spans_one_rare_image_and_the_scored_set(tmp_path):
    found = measure_pixels(
        ImageFolder(write_deep(tmp_path / 'a', 600, 1024, {1: 30000}))
    )
    assert found.value_range() == (0, 32767)
    assert found.clipped((0, 1023)) == [str(tmp_path / 'a/001.png')]
    for split, white in dict(train=1000, val=4000).items():
        for number in range(2):
            write_deep(tmp_path / f'{split}/{number}', 12, white + number)
    sets = dict(data=tmp_path / 'train', val_data=tmp_path / 'val')
    result = selfsup.evaluate('knn', 'random:byol/tiny', **sets, cfg_options=NO_WORKERS)
    assert result['preprocess']['value_range'] == [0, 4095]


@pytest.mark.parametrize('untrained', [False, True])
def test_embed_gives_a_file_one_feature_in_any_company(untrained, trained, tmp_path):
    weights = 'random:byol/tiny' if untrained else trained
    folder = write_deep(tmp_path / 'all', 4, 65000)
    alone, among = (
        selfsup.embed(weights, p, precision='fp32')
        for p in (folder / '000.png', folder)
    )
    np.testing.assert_allclose(alone['features'][0], among['features'][0], atol=1e-4)
    with pytest.raises(UserError, match='value_range'):
        selfsup.embed(weights, write_deep(tmp_path / 'dark', 1, 250))


def test_a_run_of_four_channels_keeps_the_fourth(tmp_path):
    (data := tmp_path / 'data').mkdir()
    bands = np.random.default_rng(0).integers(0, 200, (8, 32, 32, 4), np.uint8)
    for number, image in enumerate(bands):
        Image.fromarray(image).save(data / f'{number}.png')
    run = train_small(
        'byol/tiny', data, tmp_path / 'run', {'model.backbone.in_channels': 4}
    )
    encoder = selfsup.load(run)
    expected = encoder(encoder.preprocess(bands[0])[None]).detach()
    features = selfsup.embed(run, data, precision='fp32')['features']
    np.testing.assert_allclose(features[:1], expected, atol=1e-4)
    assert encoder.preprocess(data / '0.png').equal(encoder.preprocess(bands[0]))


def test_the_default_probe_tells_left_from_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, diagonal = np.random.default_rng(0), np.mgrid[:32, :32].sum(0)
    for number in range(96):
        stripes = 128 + 90 * np.sin(0.6 * diagonal + rng.uniform(0, 7))
        step, split = (-1) ** number, 'train' if number < 64 else 'val'
        save(
            tmp_path / f'{split}/{step}/{number}.png',
            np.dstack([np.uint8(stripes[:, ::step])] * 3),
        )
    how = dict(data='train', val_data='val', cfg_options=NO_WORKERS)
    assert selfsup.evaluate('linear', 'random:byol/tiny', **how)['top1'] > 90
