"""The variables are those that srun's and mpirun's manuals list."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import QUICK, ROOT, assert_same_weights, free_port, quick_train

from selfsup import UserError
from selfsup.config import load_config
from selfsup.distributed.launchers import LAUNCHER, adopt_launcher
from selfsup.errors import LoaderFailed, is_transient

PLACE = ('RANK', 'WORLD_SIZE', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE', 'MASTER_ADDR')


def srun(task, tasks=2, **more):
    variables = dict(JOB_ID=7, STEP_ID=0, NODEID=0, PROCID=task, LOCALID=task)
    variables |= dict(NTASKS=tasks, STEP_NUM_TASKS=tasks, STEP_TASKS_PER_NODE=tasks)
    return {f'SLURM_{name}': str(value) for name, value in (variables | more).items()}


def mpirun(rank):
    variables = dict(RANK=rank, SIZE=2, LOCAL_RANK=rank, LOCAL_SIZE=2)
    return {f'OMPI_COMM_WORLD_{name}': str(value) for name, value in variables.items()}


@pytest.fixture
def place(monkeypatch):
    """Return the place that a process with these variables takes."""

    def adopt(variables):
        monkeypatch.setattr(os, 'environ', variables)
        adopt_launcher()
        return [variables.get(name) for name in PLACE]

    return adopt


def test_a_task_finds_its_place_among_nodes_of_unequal_size(place, monkeypatch):
    monkeypatch.setattr(subprocess, 'check_output', lambda *_, **__: 'n1\nn2\nn3\n')
    step = dict(NODEID=2, LOCALID=1, STEP_TASKS_PER_NODE='4(x2),3')
    variables = srun(9, 11, STEP_NODELIST='n[1-3]', **step)
    assert place(variables) == ['9', '11', '1', '3', 'n1']
    assert place(mpirun(1)) == ['1', '2', '1', '2', '127.0.0.1']


@pytest.mark.parametrize(
    'variables',
    [
        dict(SLURM_NTASKS='8', SLURM_PROCID='0', SLURM_JOB_ID='7'),
        srun(0, PTY_PORT=1234),
        srun(1) | {LAUNCHER: 'none'},
    ],
    ids=['a batch script', 'srun --pty', '--launcher none'],
)
def test_a_process_that_is_alone_waits_for_no_other(variables, place):
    assert place(variables) == [None] * len(PLACE)


@pytest.mark.parametrize(
    ('variables', 'message'),
    [
        ({LAUNCHER: 'slurm'}, 'srun did not start'),
        ({LAUNCHER: 'pytorch'}, 'torchrun did not start'),
        (srun(1) | dict(RANK='0', GROUP_WORLD_SIZE='1'), 'each has started a run'),
    ],
)
def test_a_launch_that_would_train_copies_is_refused(variables, message, place):
    with pytest.raises(UserError, match=message):
        place(variables)


@pytest.fixture
def arguments(images, tmp_path):
    load_config('msn/tiny', QUICK).dump(tmp_path / 'config.py')
    options = ['--data', images, '--work-dir', tmp_path / 'run', '--precision', 'fp32']
    return [tmp_path / 'config.py', *options, '--batch-size', 8, '--epochs', 1]


def run_tasks(*tasks):
    """Run commands side by side, each with its variables, and return their output."""
    port = dict(MASTER_PORT=free_port())
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    started = [
        subprocess.Popen([*map(str, command)], env=os.environ | port | env, **pipes)
        for command, env in tasks
    ]
    return ''.join(task.communicate(timeout=200)[0] for task in started)


@pytest.mark.slow
@pytest.mark.parametrize('launcher', ['srun', 'mpirun', 'launch'])
def test_the_ranks_of_each_launcher_train_one_run(
    launcher, arguments, images, tmp_path
):
    script = [ROOT / 'tools/train.py', *arguments]
    if launcher == 'launch':
        launch = ['-m', 'torch.distributed.launch', '--nproc-per-node', 2]
        launch += ['--master-port', free_port()]
        tasks = [([sys.executable, *launch, *script, '--launcher', 'pytorch'], {})]
    else:
        variables = srun if launcher == 'srun' else mpirun
        tasks = [([sys.executable, *script], variables(rank)) for rank in range(2)]
    output = run_tasks(*tasks)
    assert output.count('Hardware: 2 × cpu') == 1, output
    alone = quick_train(images, tmp_path / 'alone', epochs=1)
    assert_same_weights(alone, tmp_path / 'run', atol=1e-4)


@pytest.mark.slow
def test_tasks_with_different_arguments_do_not_join(arguments, tmp_path):
    command = [sys.executable, ROOT / 'tools/train.py', *arguments, '--seed']
    output = run_tasks(*(([*command, task], srun(task)) for task in range(2)))
    assert 'pass --launcher none' in output and not (tmp_path / 'run').exists()


def test_dockers_shared_memory_is_named_before_nccl_starts(simulated, monkeypatch):
    size = SimpleNamespace(total=64 * 2**20)
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: size)
    monkeypatch.setattr(
        torch.distributed, 'rendezvous', None
    )  # It must not get that far.
    with pytest.raises(Exception, match='--shm-size'):
        simulated.run(lambda: None, ranks=2)


@pytest.mark.parametrize(
    ('error', 'restarted'),
    [
        (LoaderFailed('no images'), True),
        (torch.distributed.DistBackendError('watchdog caught a collective'), True),
        (RuntimeError('[gloo/tcp/pair.cc:534] Connection closed by peer'), True),
        (RuntimeError('CUDA error: uncorrectable ECC error encountered'), True),
        (RuntimeError('DataLoader worker (pid 7) is killed by signal: Killed.'), True),
        (RuntimeError('CUDA error: device-side assert triggered'), False),
        (RuntimeError('mat1 and mat2 shapes cannot be multiplied'), False),
        (torch.utils.checkpoint.CheckpointError('other metadata'), False),
        (UserError('The device ran out of memory.'), False),
        (KeyError('view1'), False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_faults_of_the_machines_are_restarted(error, restarted):
    assert is_transient(error) == restarted
