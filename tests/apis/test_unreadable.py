"""Files that cannot be used, in each verb."""

import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, log_of, on_ranks, quick_train, train_small
from mmengine.dist import get_rank
from mmengine.hooks import Hook

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.datasets import ImageFolder
from selfsup.registry import HOOKS

BAD = ('blue/0.png', 'green/3.png', 'red/7.png')


def damaged(source, copy, remove=False):
    root = shutil.copytree(source, copy)
    for number, name in enumerate(BAD):
        whole = (root / name).read_bytes()
        (root / name).unlink()
        if not remove:
            (root / name).write_bytes([b'', whole[:500], b'<html>'][number])
    return root


@pytest.fixture
def dirty(images, tmp_path):
    return damaged(images, tmp_path / 'dirty')


@HOOKS.register_module()
class OwnIds(Hook):
    """Checks PIC's classes against the batch, and may damage a file on rank 1."""

    def __init__(self, damage=None):
        self.damage = damage

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        index = data_batch['index']
        assert torch.isin(index, runner.algorithm.head.recent[-8:]).all()
        if self.damage and runner.iter == 1 and get_rank() == 1:
            open(self.damage, 'w').close()  # noqa: PTH123
        if not self.damage:
            assert not any(runner.samples.dataset.path(i).endswith(BAD) for i in index)


def test_they_are_named_once_and_replaced_alike_on_any_ranks(dirty, tmp_path, float64):
    def train(name):
        options = {'custom_hooks': [dict(type='OwnIds')]}
        return train_small('pic/tiny', dirty, tmp_path / name, options, epochs=4)

    on_ranks(2, tmp_path, train, 'two')
    assert_same_weights(train('one'), tmp_path / 'two', atol=1e-7)
    for name in BAD:
        assert log_of(tmp_path / 'two').count(name) == 1


def test_a_file_damaged_during_a_run_does_not_end_it(images, tmp_path):
    root = shutil.copytree(images, tmp_path / 'copy')
    options = {
        'custom_hooks': [dict(type='OwnIds', damage=str(root / 'red/1.png'))],
        'train_dataloader': dict(cache_gb=0, num_workers=1),
        'train_dataloader.num_workers': 1,
    }
    job = ('pic/tiny', root, tmp_path / 'run', options)
    on_ranks(2, tmp_path, lambda: train_small(*job, epochs=8))
    assert log_of(tmp_path / 'run').count('red/1.png') == 1


def test_past_the_stated_share_the_run_stops(dirty, tmp_path):
    with pytest.raises(UserError, match=r'max_unreadable \(0%\).*\.png is empty'):
        quick_train(dirty, tmp_path / 'strict', {'train_dataloader.max_unreadable': 0})
    for path in dirty.glob('green/*'):
        path.write_bytes(b'')
    with pytest.raises(UserError, match=r'max_unreadable \(5%\)'):
        quick_train(dirty, tmp_path / 'usual')


def test_embed_makes_up_no_row(trained, images, dirty, tmp_path, capsys):
    how = ['--precision', 'fp32', '--cfg-options', 'batch_size=5']
    command = [
        'embed',
        str(trained),
        str(dirty),
        '--out',
        str(tmp_path / 'f.npz'),
        *how,
    ]
    clean = damaged(images, tmp_path / 'clean', remove=True)
    expected = selfsup.embed(trained, clean, precision='fp32')
    for run in (lambda: on_ranks(2, tmp_path, main, command), lambda: main(command)):
        run()
        saved = np.load(tmp_path / 'f.npz')
        assert saved['unreadable'].tolist() == [str(dirty / name) for name in BAD]
        assert [p.replace('dirty/', 'clean/') for p in saved['paths']] == [
            *expected['paths']
        ]
        np.testing.assert_allclose(saved['features'], expected['features'], atol=1e-5)
    assert capsys.readouterr().err.count('Left out: ') == 3
    with pytest.raises(UserError, match=r'0\.png is empty'):
        selfsup.embed(trained, dirty / BAD[0])


@pytest.mark.parametrize('protocol', ['knn', 'lowshot', 'linear'])
def test_a_score_is_that_of_the_sets_without_them(protocol, trained, hard, tmp_path):
    def score(name, remove):
        sets = {k: damaged(v, tmp_path / name / k, remove) for k, v in hard.items()}
        if protocol == 'linear':
            sets |= dict(work_dir=tmp_path / name / 'run', epochs=2, batch_size=12)
        return selfsup.evaluate(protocol, trained, **sets, precision='fp32')

    ours, expected = score('dirty', False), score('clean', True)
    for key in ('top1', 'mean_per_class'):
        assert ours[key] == expected[key]
    for key in ('data', 'val_data'):
        assert ours[key]['images'] == expected[key]['images']
        assert (len(ours[key]['unreadable']), expected[key]['unreadable']) == (3, [])


def test_the_curve_and_the_report_go_on(images, hard, dirty, tmp_path):
    val = damaged(hard['val_data'], tmp_path / 'val')
    run = quick_train(dirty, tmp_path / 'run', val_data=val)
    assert log_of(run).count(str(val / BAD[1])) == 1 and 'knn_top1' in log_of(run)
    assert f'Left out: {val / BAD[1]}' in selfsup.report(run).read_text()


def test_check_names_them_and_foretells_the_run(dirty, tmp_path, capsys):
    how = dict(data=dirty, batch_size=16, epochs=3, seconds=4, out=tmp_path / 'v.jpg')
    found = selfsup.check('byol/tiny', **how)
    assert found['unreadable'] == [str(dirty / name) for name in BAD]
    assert (found['images'], found['images_read'], found['steps']) == (24, 24, 3)
    assert found['lr'] == pytest.approx(0.012 * (16 / 128) ** 0.5)
    assert found['hours'] > 0 and found['needed_gb'] > 0 and not found['problems']
    assert 'median 64×48' in capsys.readouterr().out
    assert ImageFolder(tmp_path / 'v.jpg').read(0).shape[1] > 256
    strict = {'train_dataloader.max_unreadable': 0}
    (problem,) = selfsup.check('pic/tiny', **how, cfg_options=strict)['problems']
    assert 'max_unreadable' in problem
