"""Real processes and real signals."""

import json
import math
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product

import numpy as np
import psutil
import pytest
from helpers import (
    QUICK,
    ROOT,
    assert_same_weights,
    free_port,
    import_before_forking,
    last_checkpoint,
    log_of,
    on_ranks,
    quick_train,
    train_small,
    with_hook,
)

from selfsup.config import load_config


@pytest.fixture
def start(hard, tmp_path):
    """Start dist_train.sh as a process group of its own; with no ranks, selfsup."""
    started = []
    load_config('msn/tiny', QUICK | {'train_dataloader.num_workers': 1}).dump(
        tmp_path / 'quick.py'
    )

    def begin(name, ranks, *options, config=tmp_path / 'quick.py', **env):
        command = ['bash', ROOT / 'tools/dist_train.sh', config, ranks]
        if not ranks:
            command = [sys.executable, '-m', 'selfsup', 'train', config]
        command += [
            '--data',
            hard['data'],
            '--work-dir',
            tmp_path / name,
            '--batch-size',
            16,
        ]
        command += [*options, '--cfg-options', 'default_hooks.logger.interval=1']
        env = os.environ | dict(PYTHON=sys.executable, PYTHONUNBUFFERED='1') | env
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        started.append(
            psutil.Popen([*map(str, command)], env=env, start_new_session=True, **pipes)
        )
        return started[-1]

    yield begin
    for job in started:
        if job.poll() is None:
            job.kill()


def reach(job, pattern):
    seen = []
    for line in job.stdout:
        seen.append(line)
        if re.search(pattern, line):
            return
    raise AssertionError(''.join(seen))


def finish(job, status=0):
    output = job.communicate(timeout=200)[0]
    assert job.returncode == status, output
    return output


@pytest.mark.parametrize(
    ('ranks', 'number'),
    [(2, signal.SIGTERM), *product((0, 2), (signal.SIGINT, signal.SIGUSR1))],
)
@pytest.mark.slow
def test_a_signal_to_the_group_saves_and_leaves(ranks, number, start, tmp_path):
    job = start(
        'run',
        ranks,
        '--epochs',
        9999,
        '--cfg-options',
        'default_hooks.checkpoint.interval=None',
    )
    reach(job, 'step 3/')
    family = job.children(recursive=True)
    os.killpg(job.pid, number)
    output = finish(job, 128 + number)
    step = last_checkpoint(tmp_path / 'run')['step']
    assert f'Stopped by a signal after step {step} of' in output
    assert 'Traceback' not in output and 'Warning' not in output
    alive = psutil.wait_procs(family, 10)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.slow
@pytest.mark.parametrize('victim', [0, 1])
def test_two_nodes_equal_one_even_if_a_rank_is_killed(victim, start, tmp_path):
    options = ('--epochs', 40, '--precision', 'fp32')
    finish(start('one', 2, *options, OMP_NUM_THREADS='1'))
    env = dict(NNODES='2', PORT=free_port(), OMP_NUM_THREADS='1')
    nodes = [start('two', 1, *options, **env, NODE_RANK=n) for n in '01']
    while not (tmp_path / 'two/step_10.pth').exists():
        assert all(node.poll() is None for node in nodes), finish(nodes[0], None)
        time.sleep(0.005)
    nodes[victim].children()[0].kill()
    assert 'Resumed at step' in ''.join(map(finish, nodes))
    assert_same_weights(tmp_path / 'one', tmp_path / 'two', atol=0)


@pytest.mark.slow
@pytest.mark.parametrize('number', [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_restarts_the_job(number, start, tmp_path):
    job = start('run', 2, '--epochs', 30, SELFSUP_TIMEOUT='10')
    reach(job, 'step 9/')
    job.children()[1].send_signal(number)
    assert 'Resumed at step' in finish(job)
    assert last_checkpoint(tmp_path / 'run')['step'] == 60
    assert finish(start('run', 2), 1).count('already holds a run') == 1


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize('method', ['byol', 'simsiam', 'pic', 'msn', 'mae'])
def test_ten_kills_change_no_bit(method, ranks, hard, tmp_path):
    """The jobs are forked, since starting Python takes longer than their steps."""

    waiting = tmp_path / 'waiting'

    def job(name, last_step=math.inf, in_a_save=False):
        def wait_for_the_kill(*_):
            waiting.touch()
            time.sleep(600)

        def arm(self, runner):
            if runner.iter == last_step - 1 and in_a_save:
                os.fsync = wait_for_the_kill  # The next file is then not yet renamed.
            elif runner.iter == last_step + 4:
                wait_for_the_kill()

        def train():
            options = with_hook(between_steps=arm) | {'default_hooks.monitor': None}
            how = dict(batch_size=8, epochs=11, resume=True)
            train_small(f'{method}/tiny', hard['data'], tmp_path / name, options, **how)

        os.setsid()
        on_ranks(ranks, tmp_path, train)

    import_before_forking()
    fork, rng = multiprocessing.get_context('fork'), random.Random(method)
    for epoch in range(1, 11):
        in_a_save, checkpoint = not epoch % 2, tmp_path / f'broken/step_{5 * epoch}.pth'
        arguments = ('broken', 5 * epoch, in_a_save)
        (process := fork.Process(target=job, args=arguments)).start()
        while not (waiting if in_a_save else checkpoint).exists():
            assert process.is_alive()
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.03))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        while any(map(is_running, family)):
            time.sleep(0.01)
        waiting.unlink(missing_ok=True)
        assert any(tmp_path.glob('broken/.*.partial')) == in_a_save
    for name in ('broken', 'unbroken'):
        (process := fork.Process(target=job, args=(name,))).start()
        process.join()
        assert process.exitcode == 0
    assert log_of(tmp_path / 'broken').count('Resumed at step') == 10
    assert_same_weights(tmp_path / 'unbroken', tmp_path / 'broken', atol=0)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_killing_the_launcher_changes_no_bit(start, tmp_path):
    def run(name):
        clock = (
            'default_hooks.checkpoint.interval=None',
            'default_hooks.checkpoint.minutes=0.002',
        )
        options = ('--epochs', 30, '--resume', '--cfg-options', *clock)
        return start(name, 2, *options, config='msn/tiny')

    finish(run('unbroken'))
    rng = random.Random(0)
    for number in range(2):
        reach(job := run('broken'), r'step \d+/')
        while not any(tmp_path.glob('broken/step_*.pth')):
            assert job.poll() is None
        time.sleep(rng.uniform(0, 0.3))
        # Every other kill waits for a save, and then goes to all processes at once.
        family = [*job.children(), job] if number % 2 else []
        while family and not any(tmp_path.glob('broken/.*.partial')):
            assert job.poll() is None
        for process in family:
            process.kill()
        if not family:
            os.killpg(job.pid, signal.SIGKILL)
        finish(job, -signal.SIGKILL)
    finish(run('broken'))
    assert log_of(tmp_path / 'broken').count('Resumed at step') == 2
    assert_same_weights(tmp_path / 'unbroken', tmp_path / 'broken', atol=0)


@pytest.mark.slow
def test_a_soak_stays_flat(hard, tmp_path):
    marks = []

    def note(self, runner, **step):
        if runner.iter % 300 == 299:
            me = psutil.Process()
            # Less the libraries' pages, which come and go with other processes.
            each = [p.memory_info() for p in (me, *me.children())]
            memory = sum(own.rss - own.shared for own in each)
            size = max(path.stat().st_size for path in tmp_path.glob('step_*.pth'))
            marks.append((memory / 1e6, size, me.num_fds()))

    def poison(self, runner, batch_idx, data_batch):
        if runner.iter % 1000 == 500:
            data_batch['views']['anchor'].images[0, 0] = np.nan

    options = {
        'train_dataloader.num_workers': 1,
        'default_hooks.checkpoint.interval': 20,
    }
    hook = with_hook(before_train_iter=poison, after_train_iter=note)
    quick_train(hard['data'], tmp_path, options | hook, epochs=600)
    assert last_checkpoint(tmp_path)['updates'] == 3000 - 3
    rows = map(json.loads, next(tmp_path.glob('*/vis_data/scalars.json')).open())
    speeds = np.array_split(
        [r['images_per_s'] for r in rows if 'images_per_s' in r], 10
    )
    memory, sizes, files = np.array(marks).T
    print(
        'MB',
        memory.round(),
        'bytes',
        sizes,
        'ms',
        np.round([8e3 / np.median(s) for s in speeds], 1),
    )
    assert (
        memory[-1] < 1.03 * memory[1]
        and np.ptp(sizes) < 1024
        and files[-1] < files[0] + 9
    )
