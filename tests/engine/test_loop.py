import copy
import json
import math
import sys

import pytest
import torch
from helpers import last_checkpoint, quick_train, with_hook
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from selfsup import UserError


@pytest.fixture
def train_with(images, tmp_path):
    """Train with a hook made of the given methods."""

    def train(options=None, arguments=None, **methods):
        options = with_hook(**methods) | (options or {})
        return quick_train(images, tmp_path, options, **(arguments or {}))

    return train


def test_teacher_and_schedules_move_once_for_each_update(train_with):
    seen = []

    def note(self, runner, **step):
        backbones = runner.algorithm.backbones()
        tokens = [
            backbones[b].cls_token.detach().clone() for b in ('online', 'teacher')
        ]
        seen.append((*tokens, step.get('outputs')))

    options = {
        'accumulate': 2,
        'model.momentum.start': 0.5,
        'param_scheduler.lr.warmup_epochs': 1,
    }
    train_with(options, dict(epochs=10), before_train=note, after_train_iter=note)
    assert len(seen) == 31
    for k, (online, teacher, scalars) in enumerate(seen[1:]):
        tau = 0.5 + 0.5 * k / (1.25 * 30)
        torch.testing.assert_close(teacher, tau * seen[k][1] + (1 - tau) * online)
        assert scalars['teacher_momentum'] == pytest.approx(tau)
    peak = 2e-3 * math.sqrt(8 / 128)
    assert [seen[k][2]['lr'] for k in (1, 4)] == pytest.approx([0.1 * peak, peak])


def test_a_non_finite_step_changes_nothing_but_the_data_position(train_with):
    states, rates = [], []

    def poison(self, runner, batch_idx, data_batch):
        states.append(copy.deepcopy(runner.algorithm.state_dict()))
        if runner.iter == 2:
            for view in data_batch['views'].values():
                view.images[0, 0] = math.nan

    def note(self, runner, outputs, **step):
        rates.append(outputs['lr'])

    work_dir = train_with(before_train_iter=poison, after_train_iter=note)
    torch.testing.assert_close(states[3], states[2], atol=0, rtol=0)
    assert rates[1] != rates[2] == rates[3]
    checkpoint = last_checkpoint(work_dir)
    assert (checkpoint['step'], checkpoint['updates']) == (6, 5)


@pytest.mark.parametrize('epochs', [1, 20])
def test_a_run_that_stays_non_finite_stops_without_a_result(
    train_with, tmp_path, epochs
):
    def poison(self, runner, batch_idx, data_batch):
        data_batch['views']['anchor'].images[0, 0] = math.inf

    with pytest.raises(UserError, match='not finite'):
        train_with(arguments=dict(epochs=epochs), before_train_iter=poison)
    assert not list(tmp_path.glob('*.pth'))


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
def test_reduced_precision_follows_fp32_and_keeps_fp32_state(
    images, tmp_path, precision
):
    options = {'model.backbone.stem_channels': [], 'default_hooks.logger.interval': 1}
    first_losses = []
    for name in ('fp32', precision):
        work_dir = quick_train(
            images, tmp_path / name, options, precision=name, epochs=4
        )
        (log,) = work_dir.glob('*/vis_data/scalars.json')
        first_losses.append(json.loads(log.read_text().splitlines()[0])['loss'])
    assert 0 < abs(first_losses[0] - first_losses[1]) < 0.1
    dtypes = {value.dtype for value in last_checkpoint(work_dir)['state_dict'].values()}
    assert dtypes == {torch.float32, torch.int64}


def test_scalars_reach_tensorboard_and_plain_lines(images, tmp_path, capsys):
    options = {'visualizer.vis_backends': [dict(type='TensorboardVisBackend')]}
    quick_train(images, tmp_path, options | {'default_hooks.logger.interval': 2})
    (folder,) = tmp_path.glob('*/vis_data')
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars('loss')] == [1, 2, 4, 6]
    assert {'spread', 'lr', 'images_per_s', 'data_wait'} < set(events.Tags()['scalars'])
    output = capsys.readouterr().out
    assert 'step 6/6' in output
    assert '\x1b' not in output


def test_a_terminal_gets_a_bar_in_place_of_lines(images, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, 'isatty', lambda: True)
    monkeypatch.setenv('COLUMNS', '120')
    quick_train(images, tmp_path)
    output = capsys.readouterr().out
    assert all(part in output for part in ('━', 'img/s', 'data wait', 'left 0:00'))
    assert 'step 6/6' not in output
    assert 'step 6/6' in next(tmp_path.glob('*/*.log')).read_text()


def test_running_out_of_memory_names_the_option_to_lower(train_with):
    def exhaust(*hook, **step):
        assert not torch.backends.cudnn.allow_tf32  # and fp32 means fp32
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match='micro_batch=4, and keep the batch'):
        train_with(before_train_iter=exhaust)


def test_a_bad_batch_does_not_lower_fp16s_loss_scale(images, tmp_path, monkeypatch):
    def poison(self, runner, batch_idx, data_batch):
        if runner.iter % 2:
            data_batch['views']['anchor'].images.fill_(torch.nan)

    # The loss is scaled, but the products stay fp32, so nothing overflows.
    monkeypatch.setattr(
        'selfsup.models.branch.autocast',
        lambda *_: torch.autocast('cpu', enabled=False),
    )
    quick_train(images, tmp_path, with_hook(before_train_iter=poison), precision='fp16')
    saved = last_checkpoint(tmp_path)
    assert (saved['updates'], saved['optimizer']['loss_scale'][0]) == (3, 2**16)
