"""Near-copies, the splits that keep them together, and the check of a dataset."""

import csv
import shutil

import cv2
import numpy as np
import pytest
from helpers import picture, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.evaluation.seeded_split import choose_held_out

WEIGHTS, QUICK = 'random:simclr/tiny', dict(num_workers=0)


def photo(seed):
    """An image with details of several sizes."""
    rng = np.random.default_rng(seed)
    layers = (rng.normal(0, 30, (side, side, 3)) for side in (4, 10, 24))
    layers = (cv2.resize(x, (120, 90), interpolation=cv2.INTER_CUBIC) for x in layers)
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def save_near_copy(source, path, kind):
    image = Image.open(source)
    if kind % 3 == 0:
        image = image.resize((70, 52))
    elif kind % 3 == 1:
        image = image.crop((8, 2, 117, 84))
    image.save(path, quality=40)


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Two classes of 20 images, of which the first 6 have a near-copy."""
    monkeypatch.chdir(tmp_path)
    for label, name in enumerate('ab'):
        for n in range(20):
            path = save(tmp_path / f'set/{name}/{n}.png', photo([label, n]))
            if n < 6:
                save_near_copy(path, path.with_suffix('.jpg'), n)
    return tmp_path / 'set'


def stems(paths):
    return {str(path).split('/set/')[-1][:-4] for path in paths}


def test_duplicates_finds_the_planted_copies_and_no_others(planted):
    before = sorted(planted.rglob('*'))
    main(['duplicates', WEIGHTS, str(planted), '--out', 'copies.csv'])
    with open('copies.csv') as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    groups = [[x['path'] for x in rows if x['group'] == str(n)] for n in range(1, 13)]
    assert len(rows) == 24 and all(len(each) == 2 for each in groups)
    assert sorted(map(list, map(stems, groups))) == [
        [f'{c}/{n}'] for c in 'ab' for n in range(6)
    ]
    assert (
        Image.open('copies.jpg').height > 12 * 120
        and sorted(planted.rglob('*')) == before
    )


def test_duplicates_between_two_sets(planted, tmp_path):
    save(tmp_path / 'new/other.png', photo(99))
    save_near_copy(planted / 'b/9.png', tmp_path / 'new/copy.jpg', 1)
    (group,) = selfsup.duplicates(WEIGHTS, planted, against='new', cfg_options=QUICK)
    assert [(x['path'][-8:], x['set']) for x in group] == [
        ('/b/9.png', 1),
        ('copy.jpg', 2),
    ]


def test_many_equal_images_are_one_group():
    images = [photo(0)] * 30 + [photo(1), np.zeros((9, 9, 3), np.uint8)]
    assert list(map(len, selfsup.duplicates(WEIGHTS, images, cfg_options=QUICK))) == [
        30
    ]


def test_a_missing_split_is_made_saved_and_free_of_copies(planted, tmp_path, capsys):
    result = selfsup.evaluate('knn', WEIGHTS, data=planted, cfg_options=QUICK)
    (file,) = tmp_path.glob('work_dirs/split_*.csv')
    assert file.name in capsys.readouterr().err
    rows = list(csv.DictReader(file.read_text().splitlines()))
    train, val = (
        [x['path'] for x in rows if x['split'] == s] for s in ('train', 'val')
    )
    assert len(rows) == 52 and not stems(train) & stems(val)
    assert sorted(x.split('/')[-2] for x in val) == ['a'] * 5 + ['b'] * 5
    assert result['val_data']['images'] == 10
    save(planted / 'a/later.png', photo(99))  # The saved split stays as it is.
    again = selfsup.evaluate('knn', WEIGHTS, data=file, cfg_options=QUICK)
    assert (again['top1'], again['data']['images']) == (result['top1'], 42)


@given(
    st.lists(
        st.tuples(st.integers(-1, 3), st.integers(0, 60)), min_size=1, max_size=200
    )
)
def test_a_split_keeps_groups_whole_and_every_class_in_training(rows):
    strata, groups = np.array(rows).T
    chosen = choose_held_out(strata, groups, 0.2)
    assert not set(groups[chosen]) & set(groups[~chosen])
    assert set(strata[~chosen]) == set(strata)
    alone = choose_held_out(strata, np.arange(len(rows)), 0.2)
    for size, stratum in ((sum(strata == s), s) for s in set(strata)):
        assert sum(strata[alone] == stratum) == min(size - 1, max(1, round(size / 5)))


@pytest.mark.parametrize(
    'names', [('train', 'val'), ('Training', 'TEST'), ('train', 'valid')]
)
def test_a_folder_with_splits_is_enough(names, hard, tmp_path):
    for name, folder in zip(names, hard.values(), strict=True):
        shutil.copytree(folder, tmp_path / name)
    apart, whole = (
        selfsup.evaluate('knn', WEIGHTS, cfg_options=QUICK, **x)
        for x in (hard, dict(data=tmp_path))
    )
    assert whole['top1'] == apart['top1'] and whole['val_data']['images'] == 35


def test_check_needs_no_config_and_finds_each_problem(planted, tmp_path, capsys):
    root = tmp_path / 'root'
    shutil.copytree(planted, root / 'train')
    for name in 'abc':
        save(root / f'val/{name}/fine.png', photo(ord(name)))
    save_near_copy(planted / 'a/9.png', root / 'val/a/near.jpg', 0)
    save(root / 'val/b/blank.png', np.full((20, 20, 3), 7, np.uint8))
    (root / 'val/b/cut.png').write_bytes(b'\x89PNG')
    shutil.copy(planted / 'a/10.png', root / 'train/b/twice.png')
    main(['check', '--data', str(root)])
    found, printed = selfsup.check(data=root), capsys.readouterr().out
    train, val = found['splits'].values()
    assert (train['counts'], val['counts']) == (dict(a=26, b=27), dict(a=2, b=3, c=1))
    assert train['doubly_labelled'] == [
        f'{root}/train/{x}.png' for x in ('a/10', 'b/twice')
    ]
    assert (
        val['blank'] == [f'{root}/val/b/blank.png']
        and 'cut.png' in val['unreadable'][0]
    )
    assert found['crossing'] == [(f'{root}/val/a/near.jpg', f'{root}/train/a/9.png')]
    assert len(found['problems']) == 5 and all(x in printed for x in found['problems'])
    assert not selfsup.check(data=planted)['problems']
    with pytest.raises(UserError, match='CONFIG'):
        selfsup.check(data=root, epochs=3)


@pytest.mark.slow
def test_a_report_tells_of_near_copies_across_the_split(planted, tmp_path):
    for name in 'ab':
        for n in range(4):
            save(tmp_path / f'val/{name}/{n}.png', picture([ord(name), n]))
    save_near_copy(planted / 'a/9.png', tmp_path / 'val/a/near.jpg', 1)
    page = selfsup.report(
        WEIGHTS, data=planted, val_data='val', cfg_options=QUICK
    ).read_text()
    assert '1 of 9 validation images have a copy or near-copy' in page
    assert 'Balanced accuracy' in page
