import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    last_checkpoint,
    on_ranks,
    quick_train,
    train_small,
)

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.evaluation.report.run import Run
from selfsup.visualization.pictures import hide_patches

WATCH = {
    'default_hooks.monitor': dict(interval=1, probe=True),
    'default_hooks.checkpoint.max_keep_ckpts': None,
}


def watch(hard, work_dir, **arguments):
    sets = dict(data=hard['data'], val_data=hard['val_data'])
    return quick_train(**sets, work_dir=work_dir, options=WATCH, epochs=4, **arguments)


def knn(weights, **sets):
    return selfsup.evaluate('knn', weights, **sets, precision='fp32')


def curve(work_dir, key='knn_top1'):
    return Run(work_dir, None).curves[key]


@pytest.fixture(scope='module')
def watched(hard, tmp_path_factory):
    return watch(hard, tmp_path_factory.mktemp('watched'))


def test_watching_does_not_change_the_run(watched, hard, tmp_path):
    quick_train(hard['data'], tmp_path, {'default_hooks.monitor': None}, epochs=4)
    assert_same_weights(watched, tmp_path, atol=0)


def test_the_curve_is_eval_knn_and_its_peak_is_kept(watched, hard, images, capsys):
    points = curve(watched)
    assert list(points) == [0, 5, 10, 15, 20]
    for step in (5, 20):
        assert points[step] == knn(watched / f'step_{step}.pth', **hard)['top1']
    peak = max(list(points)[1:], key=points.get)
    assert read_checkpoint(watched / 'best.pth')['step'] == peak
    assert 'optimistic' not in capsys.readouterr().out
    best = knn(watched / 'best.pth', **hard)
    assert best['top1'] == points[peak] and best['picked_on_val_data']
    assert 'optimistic' in capsys.readouterr().out
    other = knn(watched / 'best.pth', data=hard['data'], val_data=images)
    assert not other['picked_on_val_data']


def test_a_resumed_run_keeps_its_probe_and_a_better_checkpoint(watched, hard, tmp_path):
    shutil.copytree(watched, tmp_path, dirs_exist_ok=True)
    for step in (15, 20):
        (tmp_path / f'step_{step}.pth').unlink()
    best = torch.load(tmp_path / 'best.pth')
    best['picked_on']['top1'] = 100
    torch.save(best, tmp_path / 'best.pth')
    watch(hard, tmp_path, resume=True)
    probes = (
        last_checkpoint(run)['online_probe']['head'] for run in (watched, tmp_path)
    )
    torch.testing.assert_close(*probes, atol=0, rtol=0)
    assert read_checkpoint(tmp_path / 'best.pth')['picked_on']['top1'] == 100


@pytest.mark.parametrize('data', ['flat', 'the same'])
def test_without_other_labelled_images_each_is_left_out(data, hard, tmp_path):
    val = hard['val_data']
    folder = val if data == 'the same' else hard['data'] / 'red'
    options = {'train_dataloader.dataset.short_side': 32}
    quick_train(folder, tmp_path / 'a', options, val_data=val)
    expected = knn(tmp_path / 'a', data=val, val_data=val)['top1']
    assert list(curve(tmp_path / 'a').values())[-1] == expected
    with pytest.raises(UserError, match='The online probe needs'):
        quick_train(folder, tmp_path / 'b', WATCH, val_data=val)


@pytest.mark.parametrize('config', ['byol/tiny', 'moco/tiny'])
@pytest.mark.slow
def test_two_ranks_score_the_weights_that_they_save(config, hard, tmp_path):
    def train():
        options = WATCH | {'default_hooks.monitor': dict(interval=20, probe=True)}
        sets = dict(data=hard['data'], val_data=hard['val_data'])
        train_small(
            config, **sets, work_dir=tmp_path / 'run', options=options, epochs=20
        )

    on_ranks(2, tmp_path, train)
    assert curve(tmp_path / 'run')[100] == knn(tmp_path / 'run', **hard)['top1']
    # With labels matched to the wrong crops, the probe would stay at a third.
    assert curve(tmp_path / 'run', 'probe_top1')[100] > 55


def test_the_first_views_are_saved_with_their_masks(trained):
    (file,) = trained.glob('*/views.jpg')
    assert cv2.imread(str(file)).shape[1] == 4 * 132  # target, anchor and two focal
    hidden = np.array([[[1, 0, 1], [1, 1, 0]]], bool)
    shown = hide_patches(np.full((1, 4, 6, 3), 80), hidden)
    assert shown[0, ::2, ::2, 0].tolist() == [[10, 80, 10], [10, 10, 80]]
