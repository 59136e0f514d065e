"""MMEngine's stock hooks, and ours that take their names."""

import re
import shutil

import pytest
import torch
from helpers import (
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    quick_train,
    with_hook,
)
from mmengine import hooks

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.engine import SelfSupRunner
from selfsup.engine.hooks.message_hub import HISTORY

KEEP_ALL = {'default_hooks.checkpoint.max_keep_ckpts': -1}


def resumed(first, step, train):
    """Copy a run as it was at `step`, and train the rest."""
    (rest := first.with_name(f'from_{step}')).mkdir()
    shutil.copy(first / f'step_{step}.pth', rest)
    return train(rest, resume=True)


@pytest.fixture
def scored_as(images, hard, monkeypatch):
    """Return a function that trains with the given kNN score after each epoch."""

    def with_scores(scores, options):
        def measure(loop):
            loop.prepare()
            return dict(knn_top1=float([0, *scores][loop.runner.epoch]))

        monkeypatch.setattr('selfsup.engine.val_loop.ValLoop.measure', measure)
        options = options | KEEP_ALL | {'train_cfg.val_interval': 1}
        how = dict(val_data=hard['val_data'], epochs=len(scores))
        return lambda work_dir, **more: quick_train(
            images, work_dir, options, **how, **more
        )

    return with_scores


@pytest.mark.parametrize('kind', ['EarlyStoppingHook', hooks.EarlyStoppingHook])
def test_early_stopping_ends_the_run_also_across_a_resume(kind, scored_as, tmp_path):
    hook = dict(type=kind, monitor='knn_top1', patience=2, min_delta=1)
    train = scored_as([50, 60, 60.5, 59, 90, 95], {'custom_hooks': [hook]})
    first = train(tmp_path / 'first')
    assert last_checkpoint(first)['step'] == 12
    for step in (6, 9, 12):
        assert_same_weights(first, resumed(first, step, train), atol=0)


def test_early_stopping_on_real_scores_stops_all_ranks(images, hard, tmp_path):
    hook = dict(type='EarlyStoppingHook', monitor='knn_top1', patience=1, min_delta=100)
    options = {'custom_hooks': [hook], 'train_cfg.val_interval': 1}
    how = dict(val_data=hard['val_data'], epochs=9)
    on_ranks(2, tmp_path, lambda: quick_train(images, tmp_path / 'run', options, **how))
    assert last_checkpoint(tmp_path / 'run')['step'] == 6
    hook['monitor'] = 'knn_top5'
    with pytest.raises(UserError, match='knn_top1'):
        quick_train(images, tmp_path / 'typo', options, **how)


def test_one_rank_may_set_stop_training(images, tmp_path):
    def stop(self, runner, **step):
        runner.train_loop.stop_training = runner.rank == 1 and runner.iter == 1

    on_ranks(
        2, tmp_path, quick_train, images, tmp_path, with_hook(after_train_iter=stop)
    )
    assert last_checkpoint(tmp_path)['step'] == 2


@pytest.mark.parametrize(('rule', 'epoch'), [(None, 2), ('less', 3)])
def test_save_best_keeps_one_file_also_across_a_resume(
    rule, epoch, scored_as, tmp_path
):
    options = {'default_hooks.checkpoint': dict(save_best='knn_top1', rule=rule)}
    train = scored_as([50, 70, 40, 60], options)
    first = train(tmp_path / 'first')
    (first / 'step_12.pth').unlink()
    train(first, resume=True)
    (best,) = first.glob('best_*.pth')
    assert best.name == f'best_knn_top1_epoch_{epoch}.pth'
    expected = read_checkpoint(first / f'step_{3 * epoch}.pth')['state_dict']
    torch.testing.assert_close(
        read_checkpoint(best)['state_dict'], expected, atol=0, rtol=0
    )


def test_checkpoints_by_iteration(images, tmp_path):
    options = {
        'default_hooks.checkpoint': dict(
            type=hooks.CheckpointHook, by_epoch=False, interval=2, max_keep_ckpts=-1
        )
    }
    quick_train(images, tmp_path, options)
    assert {path.stem for path in tmp_path.glob('*.pth')} == {
        'step_2',
        'step_4',
        'step_6',
    }


def test_mmengines_logger_prints_our_scalars(images, hard, tmp_path):
    losses = []
    options = with_hook(
        after_train_iter=lambda *_, **step: losses.append(step['outputs']['loss'])
    )
    options['default_hooks.logger'] = dict(type='mmengine.LoggerHook', interval=1)
    options['log_processor'] = dict(window_size=2)
    log = log_of(quick_train(images, tmp_path, options, val_data=hard['val_data']))
    line = re.search(
        r'Epoch\(train\) \[2\]\[3/3\].* lr: .* eta: .* loss: ([\d.]+)', log
    )
    assert float(line[1]) == pytest.approx(sum(losses[-2:]) / 2, abs=1e-4)
    assert re.search(r'Epoch\(val\) \[2\].*knn_top1: ', log)


def test_the_message_hubs_history_is_bounded(images, tmp_path, monkeypatch):
    assert HISTORY >= 100
    monkeypatch.setattr('selfsup.engine.hooks.message_hub.HISTORY', 4)
    sizes = []

    def note(self, runner):
        sizes.append(len(runner.message_hub.get_scalar('train/loss').data[0]))

    options = with_hook(between_steps=note) | {'log_processor.window_size': 2}
    options['default_hooks.logger'] = dict(type='mmengine.LoggerHook')
    quick_train(images, tmp_path, options)
    assert sizes == [1, 2, 3, 4, 4, 4]


@pytest.mark.parametrize('kind', ['EMAHook', hooks.EMAHook])
def test_ema_averages_each_update_and_leaves_the_run_alone(
    kind, images, hard, tmp_path
):
    name, weights = 'teacher.branch.backbone.pos_embed', []
    options = with_hook(
        after_train_iter=lambda _, runner, **step: weights.append(
            runner.algorithm.get_parameter(name).clone()
        )
    )
    options['custom_hooks'].append(dict(type=kind, momentum=0.25))
    options |= {'accumulate': 2, 'train_cfg.val_interval': 1}
    how = dict(val_data=hard['val_data'])
    run = quick_train(hard['data'], tmp_path / 'ema', options, **how)
    expected = weights[0]
    for each in weights[1:]:
        expected = 0.75 * expected + 0.25 * each
    torch.testing.assert_close(selfsup.load(run).backbone.pos_embed, expected)
    plain = quick_train(hard['data'], tmp_path / 'plain', {'accumulate': 2})
    assert (
        selfsup.load(run, branch='teacher').fingerprint()
        == selfsup.load(plain).fingerprint()
    )
    best = read_checkpoint(run / 'best.pth')['picked_on']['top1']
    assert (
        selfsup.evaluate('knn', run / 'best.pth', **hard, precision='fp32')['top1']
        == best
    )


def test_ema_resumes_exactly(images, hard, tmp_path):
    options = KEEP_ALL | {
        'custom_hooks': [dict(type='EMAHook', momentum=0.1, begin_iter=2)]
    }

    def train(work_dir, **how):
        return quick_train(
            images, work_dir, options, val_data=hard['val_data'], epochs=3, **how
        )

    first = train(tmp_path / 'first')
    assert any(key.startswith('_ema.') for key in last_checkpoint(first)['state_dict'])
    assert_same_weights(first, resumed(first, 3, train), atol=0)


def test_a_subclass_of_a_hook_that_breaks_resuming_is_refused(images, tmp_path):
    class Mine(hooks.EMAHook):
        pass

    with pytest.raises(UserError, match=r'selfsup\.engine\.hooks\.EMAHook'):
        quick_train(images, tmp_path, {'custom_hooks': [dict(type=Mine)]})


@pytest.mark.parametrize('kind', ['CheckpointHook', 'MonitorHook'])
def test_a_second_hook_that_would_fight_the_first_is_refused(kind, images, tmp_path):
    with pytest.raises(UserError, match=r'default_hooks\.'):
        quick_train(images, tmp_path, {'custom_hooks': [dict(type=kind)]})


def test_checkpoints_that_a_custom_hook_kept_survive_a_resume(images, tmp_path):
    keep_all = dict(type='CheckpointHook', max_keep_ckpts=-1)
    options = {'default_hooks.checkpoint': None, 'custom_hooks': [keep_all]}
    quick_train(images, tmp_path, options, epochs=4)
    (tmp_path / 'step_12.pth').unlink()
    quick_train(images, tmp_path, epochs=4, resume=True)
    assert len(list(tmp_path.glob('step_*.pth'))) == 4


def test_early_stopping_without_labels_resumes_exactly(images, tmp_path):
    hook = dict(type='EarlyStoppingHook', monitor='feature_rank', rule='greater')
    options = KEEP_ALL | {
        'custom_hooks': [dict(hook, patience=2, min_delta=100)],
        'train_cfg.val_interval': 1,
    }

    def train(work_dir, **how):
        return quick_train(images, work_dir, options, epochs=6, **how)

    assert last_checkpoint(first := train(tmp_path / 'first'))['step'] == 9
    assert last_checkpoint(resumed(first, 6, train))['step'] == 9


def test_scoring_before_or_during_training_changes_nothing(images, hard, tmp_path):
    ema = dict(type='EMAHook', momentum=0.1)
    how = dict(val_data=hard['val_data'], epochs=2)
    first = quick_train(images, tmp_path / 'first', {'custom_hooks': [ema]}, **how)

    def train(work_dir, resume):
        cfg = last_checkpoint(first)['config'] | dict(work_dir=work_dir, resume=resume)
        (hook,) = with_hook(between_steps=lambda _, run: run.val())['custom_hooks']
        runner = SelfSupRunner.from_cfg(cfg | dict(custom_hooks=[ema, hook]))
        runner.prepare_training()
        runner.val()
        runner.train()
        return work_dir

    assert_same_weights(first, resumed(first, 3, train), atol=0)
