"""Several sources in one dataset, and several labels for one image."""

import numpy as np
import pandas
import pytest
from helpers import log_of, quick_train, write_classes

import selfsup
from selfsup import UserError
from selfsup.cli.arguments import parse_arguments
from selfsup.datasets.declared_splits import open_declared_splits
from selfsup.datasets.loader.samplers import build_sampler
from selfsup.datasets.sources.build import open_dataset
from selfsup.ops.schedules import RunLength


@pytest.fixture
def other(tmp_path):
    return write_classes(tmp_path / 'other', 3, seed=9, names=('green', 'red'))


def test_sources_are_joined_and_their_classes_matched_by_name(images, other):
    spellings = [
        [images, other],
        dict(type='ImageFolder', root=[images, other]),
        dict(
            type='ConcatDataset',
            datasets=[dict(type='ImageFolder', root=images), other],
        ),
    ]
    for both in map(open_dataset, spellings):
        assert len(both) == 30 and both.classes == ['blue', 'green', 'red']
        assert all(f'/{both.label_text(n)}/' in both.path(n) for n in range(30))
        assert (both.read(24) == open_dataset(other).read(0)).all()
    assert parse_arguments(['train', 'x', '--data', 'a', '--data', 'b'])['data'] == [
        'a',
        'b',
    ]


def test_a_run_trains_on_all_sources(images, other, tmp_path):
    run = quick_train([images, other], tmp_path / 'run', epochs=0.4)
    assert 'Data: 30 images' in log_of(run)
    assert selfsup.load(run).was_trained_on(other)
    with pytest.raises(UserError, match=r'no data at .*misspelt'):
        quick_train([images, tmp_path / 'misspelt'], tmp_path / 'other_run')


def test_weights_set_each_sources_fraction_and_every_image_has_its_turn(images, other):
    def sampler(weights, cfg=None):
        dataset = open_dataset(dict(root=[images, other], weights=weights))
        return build_sampler(cfg, dataset, 5, 0, RunLength(8))

    drawn = np.concatenate([*map(sampler([1, 1]).batch, range(48))])
    assert np.bincount(drawn).tolist() == [5] * 24 + [20] * 6
    assert (sampler([1, 1]).batch(31) == drawn[155:160]).all()
    for weights, message in [
        ([1], 'that many'),
        ([1, 0], 'above 0'),
        ([1, 1e-4], 'never'),
    ]:
        with pytest.raises(UserError, match=message):
            sampler(weights)
    with pytest.raises(UserError, match='ignores'):
        sampler([1, 1], dict(type='SlidingWindowSampler'))


FLAGS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1]])
NAMES = np.array(['Crops', 'forest', 'water'])


@pytest.mark.parametrize('form', ['0/1', 'floats', 'booleans', '|', ' ', ', ', 'lists'])
def test_several_labels_as_pandas_writes_them(form, images, tmp_path):
    columns = {'path': [str(images / f'red/{n}.png') for n in range(4)]}
    tags = [NAMES[row == 1].tolist() for row in FLAGS]
    if kind := {'0/1': int, 'floats': float, 'booleans': bool}.get(form):
        columns |= dict(zip(NAMES, FLAGS.T.astype(kind), strict=True))
    else:
        cells = tags if form == 'lists' else map(form.join, tags)
        columns['label' if form == '|' else 'tags'] = list(cells)
    pandas.DataFrame(columns).to_csv(tmp_path / 'a.csv')
    listed = open_dataset(tmp_path / 'a.csv')
    assert listed.classes == NAMES.tolist() and (listed.labels == FLAGS).all()


def test_a_gap_in_a_flag_column_is_not_taken_for_0(images, tmp_path):
    rows = [f'{images}/red/0.png,1,0', f'{images}/red/1.png,,1']
    (tmp_path / 'a.csv').write_text('\n'.join(['path,a,b', *rows]))
    listed = open_dataset(tmp_path / 'a.csv')
    assert (
        not listed.classes
        and 'red/1.png has another value' in listed.unlabelled_because
    )


def test_a_row_in_no_known_split_is_not_dropped(images, tmp_path):
    cells = ['Train', 'train', 'valid', 'trian']
    rows = [f'{images}/red/{n}.png,{n % 2},{cell}' for n, cell in enumerate(cells)]
    (file := tmp_path / 'a.csv').write_text('\n'.join(['path,label,split', *rows[:3]]))
    assert [len(each.images) for each in open_declared_splits(file)] == [2, 1]
    file.write_text('\n'.join(['path,label,split', *rows]))
    with pytest.raises(UserError, match=r'red/3\.png is not train'):
        open_declared_splits(file)
