"""What may happen to a run, and what it costs."""

import errno
import math
import multiprocessing
import os
import random
import shutil
import signal
import time

import pytest
import torch
from helpers import (
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    quick_train,
    train_small,
    with_hook,
)
from mmengine.dist import get_rank
from torch.multiprocessing import ProcessExitedException

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats import selfsup as checkpoint_format
from selfsup.distributed.host_group import on_rank0
from selfsup.errors import Stopped

EVERY_STEP = {'default_hooks.checkpoint': dict(interval=None, minutes=0)}


# The slow tests kill each method both ways.
@pytest.mark.parametrize(
    ('method', 'ranks'), [('byol', 1), ('simsiam', 1), ('pic', 2), ('msn', 2)]
)
@pytest.mark.slow
def test_kills_in_steps_and_in_saves_change_no_bit(method, ranks, images, tmp_path):
    rng = random.Random(f'{method} {ranks}')

    def train(name, fatal_step=None, in_save=False):
        def die(*_, **__):
            os.kill(os.getpid(), signal.SIGKILL)

        def arm(self, runner, **step):
            if runner.iter == fatal_step and get_rank() == 0 and in_save:
                torch.save = lambda contents, path: die(path.write_bytes(b'PK\3\4'))
            elif runner.iter == fatal_step and get_rank() == ranks - 1 and not in_save:
                runner.optim_wrapper.optimizer.register_step_post_hook(die)

        options = EVERY_STEP | with_hook(before_train_iter=arm)
        job = (f'{method}/tiny', images, tmp_path / name, options)
        train_small(
            *job, epochs=4, resume=True, precision='fp16' if method == 'msn' else 'fp32'
        )

    on_ranks(ranks, tmp_path, train, 'whole')
    for number, step in enumerate(sorted(rng.sample(range(1, 12), 2))):
        with pytest.raises(
            (ProcessExitedException, torch.multiprocessing.ProcessRaisedException)
        ):
            on_ranks(ranks, tmp_path, train, 'broken', step, number == 0)
    on_ranks(ranks, tmp_path, train, 'broken')
    assert_same_weights(tmp_path / 'whole', tmp_path / 'broken', atol=0)
    assert not list(tmp_path.glob('broken/.*partial'))


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_and_its_workers_saves_on_all(number, images, tmp_path):
    def send(self, runner, **step):
        if runner.iter == 3 and get_rank() == 1:
            if (pid := os.fork()) == 0:  # from outside: workers obey their parent
                for victim in (*workers(), os.getppid()):
                    os.kill(victim, number)
                os._exit(0)
            os.waitpid(pid, 0)

    def workers():
        return [child.pid for child in multiprocessing.process._children]

    def train():
        options = {'train_dataloader.num_workers': 1} | with_hook(
            before_train_iter=send
        )
        with pytest.raises(Stopped) as stop:
            quick_train(images, tmp_path, options, epochs=4)
        assert stop.value.code == 128 + number

    on_ranks(2, tmp_path, train)
    assert last_checkpoint(tmp_path)['step'] == 4
    assert 'Stopped by a signal after step 4 of 12' in log_of(tmp_path)


@pytest.mark.slow
def test_more_ranks_keep_batch_norms_group(images, tmp_path, float64):
    whole = quick_train(images, tmp_path / 'whole', {'micro_batch': 4})
    moved = shutil.copytree(whole, tmp_path / 'moved')
    (moved / 'step_6.pth').unlink()
    on_ranks(
        2, tmp_path, lambda: quick_train(images, moved, {'micro_batch': 4}, resume=True)
    )
    assert_same_weights(whole, moved, atol=1e-7)


@pytest.mark.parametrize('damage', ['cut', 'one bit'])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(
    damage, images, trained, tmp_path, capsys
):
    run = shutil.copytree(trained, tmp_path / 'run')
    contents = bytearray((last := run / 'step_12.pth').read_bytes())
    token = last_checkpoint(run)['state_dict']['online.backbone.cls_token']
    contents[contents.index(token.numpy().tobytes())] ^= 1
    del token
    last.write_bytes(contents[:-100] if damage == 'cut' else contents)
    with pytest.raises(UserError, match=r'step_12\.pth is .*damaged'):
        selfsup.load(run)
    quick_train(images, run, epochs=4, resume=True)
    assert 'step_12.pth.damaged. Resuming from step_9.pth' in capsys.readouterr().err
    assert_same_weights(trained, run, atol=0)


def test_a_full_disk_stops_all_ranks_and_leaves_the_last_checkpoint(images, tmp_path):
    def fill(self, runner, **step):
        if runner.iter == 4:
            real = torch.save
            checkpoint_format.torch.save = lambda contents, path: real(
                contents, '/dev/full'
            )

    def train():
        with pytest.raises(OSError, match=r'step_6\.pth') as fault:
            quick_train(images, tmp_path, with_hook(before_train_iter=fill))
        assert fault.value.errno == errno.ENOSPC

    on_ranks(2, tmp_path, train)
    assert [path.name for path in tmp_path.glob('*.pth*')] == ['step_3.pth']
    assert checkpoint_format.is_intact(tmp_path / 'step_3.pth')


@pytest.mark.slow
def test_work_on_one_rank_outlasts_the_timeout_and_a_silent_rank_does_not(
    tmp_path, monkeypatch
):
    def work():
        on_rank0(lambda: None)  # This connects them.
        assert on_rank0(lambda: time.sleep(3) or 7) == 7
        if get_rank() == 0:
            with pytest.raises(RuntimeError, match=r'(?i)timed out'):
                on_rank0(lambda: None)
        torch.distributed.barrier()

    monkeypatch.setenv('SELFSUP_TIMEOUT', '2')
    on_ranks(2, tmp_path, work)


@pytest.mark.slow
def test_one_ranks_nan_is_named_and_a_lasting_one_saves_the_good_state(
    images, tmp_path
):
    def poison(self, runner, batch_idx, data_batch):
        if runner.iter == 4:
            torch.save(runner.algorithm.state_dict(), tmp_path / f'good{get_rank()}.pt')
        if runner.iter >= 4 and get_rank() == 1:
            data_batch['views']['target'].images[0, 2] = math.nan
            path = runner.samples.dataset.path(data_batch['index'][2])
            (tmp_path / f'name{runner.iter + 1}').write_text(path)

    def train(resume=False):
        with pytest.raises(UserError, match='not finite for 25 step'):
            quick_train(
                images,
                tmp_path,
                with_hook(before_train_iter=poison),
                epochs=20,
                resume=resume,
            )

    on_ranks(2, tmp_path, train)
    saved = last_checkpoint(tmp_path)
    good = torch.load(tmp_path / 'good0.pt')
    torch.testing.assert_close(saved['state_dict'], good, atol=0, rtol=0)
    assert (saved['step'], saved['updates']) == (29, 4)
    on_ranks(2, tmp_path, train, True)
    assert {path.name for path in tmp_path.glob('*.pth')} == {
        'step_3.pth',
        'step_29.pth',
    }
    assert f'views of {(tmp_path / "name5").read_text()}. ' in log_of(tmp_path)
    assert (
        len(min(tmp_path.glob('*/skipped_steps.txt')).read_text().splitlines()) >= 200
    )


def test_statistics_that_overflow_alone_are_undone(images, tmp_path):
    def poison(self, runner, **step):
        layer = runner.algorithm.online.backbone.layers[1]
        if runner.iter == 1:
            self.once = layer.register_forward_hook(
                lambda *_: layer.running_var.data.fill_(math.inf) is None or None
            )
        if runner.iter == 2:
            self.once.remove()

    train_small('simsiam/tiny', images, tmp_path, with_hook(before_train_iter=poison))
    assert last_checkpoint(tmp_path)['updates'] == 5


def test_weights_that_are_not_finite_are_never_saved(images, tmp_path):
    def poison(self, runner, **step):
        if runner.iter == 5:
            runner.algorithm.head.prototypes.data[0] = math.nan

    with pytest.raises(UserError, match=r'step_6\.pth was not written'):
        quick_train(images, tmp_path, with_hook(after_train_iter=poison))
    assert last_checkpoint(tmp_path)['step'] == 3


@pytest.mark.parametrize(
    ('config', 'options', 'advice'),
    [
        ('simsiam/tiny', {'model.stop_gradient': False}, 'stop_gradient=True'),
        (
            'msn/tiny',
            {'model.head.me_max_weight': 0, 'model.head.sinkhorn_rounds': 0},
            'sinkhorn',
        ),
        ('simsiam/tiny', {}, None),
    ],
)
@pytest.mark.slow
def test_the_alarm_speaks_of_a_collapse_and_only_then(
    config, options, advice, hard, tmp_path
):
    how = dict(data=hard['data'], batch_size=32, epochs=150, work_dir=tmp_path)
    quiet = {
        'train_dataloader.num_workers': 0,
        'default_hooks.checkpoint.interval': None,
    }
    selfsup.train(config, **how, cfg_options=options | quiet)
    log = log_of(tmp_path)
    assert (
        ('COLLAPSE at the end of the run: ' in log)
        == ('COLLAPSE' in log)
        == bool(advice)
    )
    assert (advice or '') in log
