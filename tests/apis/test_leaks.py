"""An image is its decoded pixels, and is never both learned from and scored."""

import shutil

import numpy as np
import pytest
from helpers import QUICK, log_of, on_ranks, picture, quick_train, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageList, ImageSource
from selfsup.datasets.screening import Screened, screen
from selfsup.datasets.splits import draw

NO_WORKERS = dict(num_workers=0)


def knn(weights, data, val_data, protocol='knn', **options):
    options = NO_WORKERS | (dict(k=5) if protocol == 'knn' else {}) | options
    return selfsup.evaluate(
        protocol, weights, data=data, val_data=val_data, cfg_options=options
    )


def write_list(path, rows):
    path.write_text(
        'filename,class\n' + ''.join(f'{file},{name}\n' for file, name in rows)
    )
    return path


def rows_of(folder):
    return [(file, file.parent.name) for file in sorted(folder.glob('*/*'))]


@pytest.fixture
def leaky(hard, tmp_path):
    """The scored set, with three training images in other formats and classes."""
    val = shutil.copytree(hard['val_data'], tmp_path / 'val')
    notes = PngImagePlugin.PngInfo()
    notes.add_text('Software', 'another')
    Image.open(hard['data'] / 'red/0.png').save(val / 'red/a.png', pnginfo=notes)
    Image.open(hard['data'] / 'red/1.png').save(val / 'red/b.bmp')
    Image.open(hard['data'] / 'red/2.png').save(val / 'blue/c.tif')
    return val


def test_copies_are_left_out_of_the_score_and_named(
    trained, hard, leaky, tmp_path, capsys
):
    clean = knn(trained, **hard)

    def check():
        result = knn(trained, hard['data'], leaky)
        assert (result['top1'], result['images_in_both_sets']) == (clean['top1'], 3)
        names = [path.rpartition('/')[2] for path in result['val_data']['copies']]
        assert (
            names == ['c.tif', 'a.png', 'b.bmp'] and result['val_data']['images'] == 35
        )

    check()
    assert '3 image(s) that are copies of training images' in capsys.readouterr().err
    on_ranks(2, tmp_path, check)
    with pytest.raises(UserError, match='45 of the 45 images to score'):
        knn(
            trained,
            hard['data'],
            write_list(tmp_path / 'l.csv', rows_of(hard['data'])[::-1]),
        )


@pytest.mark.parametrize(
    ('protocol', 'options'),
    [
        ('knn', {}),
        ('logistic', dict(l2=[0.1, 10])),
        ('lowshot', dict(shots=2, l2=[0.1, 10])),
    ],
)
def test_a_file_on_several_rows_counts_once(protocol, options, trained, hard, tmp_path):
    rows = rows_of(hard['data'])
    repeated = write_list(tmp_path / 'boxes.csv', rows * 4)
    val = {repeated: repeated, hard['data']: hard['data']} if protocol == 'knn' else {}
    often, once = (
        knn(trained, data, val.get(data, hard['val_data']), protocol, **options)
        for data in (repeated, hard['data'])
    )
    assert (often['data']['images'], often['data']['repeats']) == (
        45,
        135,
    ) or options.get('shots')
    if protocol == 'knn':
        assert often['top1'] == once['top1']
    elif protocol == 'logistic':
        assert (often['held_out'], often['learned_from']) == (once['held_out'], 45)
    else:
        assert often['shots']['2']['splits'][0]['held_out'] == 45 - 6


def test_a_split_file_may_name_a_repeat(trained, hard, tmp_path):
    data = shutil.copytree(hard['data'], tmp_path / 'train')
    shutil.copy(data / 'red/0.png', data / 'red/again.png')
    (split := tmp_path / 's.txt').write_text('again.png\nblue/1.png\ngreen/1.png')
    result = knn(
        trained, data, hard['val_data'], 'lowshot', split_files=str(split), l2=1
    )
    assert result['shots']['1']['splits'][0]['learned_from'] == 3


def test_one_image_under_two_labels_is_no_evidence(trained, hard, tmp_path):
    rows = rows_of(hard['data'])
    few = write_list(tmp_path / 'few.csv', [*rows, (rows[0][0], 'red')])
    assert len(knn(trained, few, few)['data']['conflicting_labels']) == 2
    many = write_list(tmp_path / 'many.csv', rows + [(file, 'red') for file, _ in rows])
    with pytest.raises(UserError, match='60 of 90 images'):
        knn(trained, many, many)


def test_each_set_keeps_its_own_labels(trained, images, tmp_path):
    rows, other = rows_of(images), dict(red='blue', blue='green', green='red')
    right = write_list(tmp_path / 'right.csv', rows)
    wrong = write_list(
        tmp_path / 'wrong.csv', [(file, other[name]) for file, name in rows]
    )
    assert knn(trained, right, right)['top1'] > 80
    assert knn(trained, right, wrong)['top1'] < 20


def test_pretraining_on_the_scored_images_is_told_everywhere(hard, tmp_path, capsys):
    for name, folder in dict(train=hard['data'], val=hard['val_data']).items():
        shutil.copytree(folder, tmp_path / 'all' / name)
    sets = dict(data=tmp_path / 'all', val_data=tmp_path / 'all/val')
    run = quick_train(**sets, work_dir=tmp_path / 'run', epochs=0.2)
    assert '35 images of --val-data are also in --data' in log_of(run)
    page = selfsup.report(run, data=tmp_path / 'all/train', cfg_options=NO_WORKERS)
    assert '35 of the scored images are also in' in page.read_text()
    assert knn(run, tmp_path / 'all/train', sets['val_data'])['pretrained_on_val_data']
    how = dict(batch_size=8, seconds=0.1, out=tmp_path / 'v.jpg', cfg_options=QUICK)
    assert len(selfsup.check('msn/tiny', **sets, **how)['val_images_in_data']) == 35


def test_a_report_halves_by_image(trained, tmp_path, capsys):
    files = [save(tmp_path / f'{n}.png', picture(n)) for n in range(80)]
    rows = write_list(
        tmp_path / 'l.csv', [(f, 'ab'[n % 2]) for n, f in enumerate(files)] * 5
    )
    page = selfsup.report(
        trained, tmp_path / 'r.html', data=rows, cfg_options=NO_WORKERS
    )
    assert 'and 40 images of' in page.read_text()


def test_of_a_large_set_only_what_is_needed_is_read(hard, tmp_path, monkeypatch):
    monkeypatch.setattr('selfsup.datasets.screening._ALWAYS_READ', 10)
    read, needed = [], lambda images: draw(images, 30)
    source = ImageList(write_list(tmp_path / 'l.csv', rows_of(hard['data']) * 4))
    kept = screen(source, read.append, 0, needed=needed)
    assert len(set(kept.pixel_ids[needed(kept)]) - {0}) == 30 < len(read) < 90


class Numbers(ImageSource):
    read = path = fingerprint = None

    def __init__(self, labels):
        self.classes, self.labels = ['a', 'b'], np.array(labels)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), min_size=1),
    st.sets(st.integers(1, 9)),
)
def test_what_is_kept_is_each_undisputed_image_once(rows, others):
    ids, labels = zip(*rows, strict=True)
    kept = Screened(Numbers(labels), np.array(ids, np.uint64), {}, list(others))
    undisputed = [i for i in dict.fromkeys(ids) if not {(i, 0), (i, 1)} <= set(rows)]
    assert kept.pixel_ids.tolist() == [i for i in undisputed if i not in others]
    for image, place in zip(ids, kept.places, strict=True):
        assert (
            kept.pixel_ids[place] == image
            if place >= 0
            else image not in kept.pixel_ids
        )


def test_a_copy_of_a_set_is_that_set_only_if_all_images_are(trained, images, tmp_path):
    other = shutil.copytree(images, tmp_path / 'other')
    assert knn(trained, images, other)['leave_one_out']
    save(other / 'blue/1.png', picture(0))
    with pytest.raises(UserError, match='23 of the 24 images to score'):
        knn(trained, images, other)
