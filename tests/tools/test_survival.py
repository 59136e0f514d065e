"""Real processes and real signals. The slow ones take about ten minutes."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from helpers import (
    QUICK,
    ROOT,
    assert_same_weights,
    free_port,
    last_checkpoint,
    log_of,
    quick_train,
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
    [
        (2, signal.SIGTERM),
        *(
            pytest.param(ranks, number, marks=pytest.mark.slow)
            for ranks in (0, 2)
            for number in (signal.SIGINT, signal.SIGUSR1)
        ),
    ],
)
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
@pytest.mark.parametrize('ranks', [0, 2])
@pytest.mark.parametrize('method', ['byol', 'simsiam', 'pic', 'msn'])
def test_ten_kills_change_no_bit(method, ranks, start, tmp_path):
    def run(name):
        clock = (
            'default_hooks.checkpoint.interval=None',
            'default_hooks.checkpoint.minutes=0.002',
        )
        options = ('--epochs', 100, '--resume', '--cfg-options', *clock)
        return start(name, ranks, *options, config=f'{method}/tiny')

    finish(run('whole'))
    rng, in_saves = random.Random(method), 0
    for number in range(10):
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
        in_saves += any(tmp_path.glob('broken/.*.partial'))
    finish(run('broken'))
    assert in_saves and log_of(tmp_path / 'broken').count('Resumed at step') > 5
    assert_same_weights(tmp_path / 'whole', tmp_path / 'broken', atol=0)


@pytest.mark.slow
def test_a_soak_stays_flat(hard, tmp_path):
    marks = []

    def note(self, runner, **step):
        if runner.iter % 2000 == 1999:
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
        'default_hooks.checkpoint.interval': 100,
    }
    hook = with_hook(before_train_iter=poison, after_train_iter=note)
    quick_train(hard['data'], tmp_path, options | hook, epochs=4000)
    assert last_checkpoint(tmp_path)['updates'] == 20_000 - 20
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
