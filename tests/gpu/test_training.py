"""Training gives on a GPU what it gives on a CPU, however it is carried out."""

import os
import signal

import numpy as np
import pytest
import torch
from helpers import (
    METHODS,
    ROOT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    quick_train,
    run,
    small_options,
    train_small,
    with_hook,
)
from torch.multiprocessing import ProcessExitedException

import selfsup
from selfsup.config import load_config

# Adam and Muon would turn the rounding noise in zero gradients into whole steps.
SGD = {'optim_wrapper.optimizer': dict(type='SGD', lr=0.01, momentum=0.9)}
WORKERS = {'train_dataloader.num_workers': 2}


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.slow
def test_each_method_matches_the_cpu_with_and_without_chunks(
    method, gpus, images, tmp_path
):
    def train(device):
        for chunk in ('auto', 2):
            options = SGD | {'micro_batch': chunk, 'compile': False}
            work_dir = tmp_path / f'{device}_{chunk}'
            train_small(f'{method}/tiny', images, work_dir, options, epochs=1)

    gpus.run(lambda: train('gpu'))
    assert 'Hardware: 1 × cuda' in log_of(tmp_path / 'gpu_2')
    gpus.on_cpu(lambda: train('cpu'))
    for chunk in ('auto', 2):
        runs = (tmp_path / f'{device}_{chunk}' for device in ('cpu', 'gpu'))
        assert_same_weights(*runs, atol=2e-3)


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
@pytest.mark.slow
def test_mixed_precision_trains_compiled_in_chunks_and_embeds(
    precision, gpus, images, tmp_path
):
    def check():
        torch.set_num_threads(1 if gpus.simulated else 2)  # unlike autograd's thread
        options = WORKERS | {
            'micro_batch': 4,
            'default_hooks.checkpoint.interval': None,
        }
        epochs = 10 if precision == 'fp16' and not gpus.simulated else 1
        quick_train(images, tmp_path, options, precision=precision, epochs=epochs)
        exact, rough = (
            selfsup.embed(tmp_path, images, precision=p)['features']
            for p in ('fp32', precision)
        )
        np.testing.assert_allclose(rough, exact, atol=0.1)
        assert last_checkpoint(tmp_path)['updates'] >= 2 * epochs

    gpus.run(check)
    assert 'blocks compiled' in log_of(tmp_path)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits_and_opens_on_a_cpu(
    gpus, images, tmp_path
):
    def train(name, fatal_step=None):
        def die(self, runner, **step):
            if runner.iter == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

        options = {'randomness.deterministic': True, 'compile': False, 'micro_batch': 4}
        options |= with_hook(after_train_iter=die)
        quick_train(images, tmp_path / name, options, resume=True)

    gpus.run(lambda: train('unbroken'))
    with pytest.raises(ProcessExitedException, match='SIGKILL'):
        gpus.run(lambda: train('killed', fatal_step=4))
    gpus.run(lambda: train('killed'))
    assert 'Resumed at step 3' in log_of(tmp_path / 'killed')
    assert_same_weights(tmp_path / 'unbroken', tmp_path / 'killed', atol=0)

    places = set()
    torch.load(tmp_path / 'killed/step_6.pth', lambda data, place: places.add(place))
    assert places == {'cpu'}


@pytest.mark.slow
@pytest.mark.parametrize('method', METHODS)
def test_each_method_repeats_exactly_when_asked(method, gpus, images, tmp_path):
    def train():
        options = {'randomness.deterministic': True, 'compile': False}
        runs = (
            train_small(f'{method}/tiny', images, tmp_path / n, options, epochs=0.7)
            for n in (method, f'{method}_again')
        )
        assert_same_weights(*runs, atol=0)

    gpus.run(train)


def test_pics_table_may_stay_on_the_host(gpus, images, tmp_path):
    def train():
        for on_host in (True, False):
            options = SGD | {'model.head.in_host_memory': on_host}
            train_small('pic/tiny', images, tmp_path / str(on_host), options)

    gpus.run(train)
    assert_same_weights(tmp_path / 'True', tmp_path / 'False', atol=1e-3)


@pytest.mark.slow
def test_dist_train_on_two_gpus_matches_one(gpus, images, tmp_path):
    gpus.need(2)
    name, config = 'byol/resnet18_cifar', tmp_path / 'config.py'
    options = SGD | WORKERS | {'model.backbone.zero_init_residual': False}
    load_config(name, small_options(name), options).dump(config)
    command = ['bash', ROOT / 'tools/dist_train.sh', config, 2, '--data', images]
    command += ['--work-dir', tmp_path / 'two', '--precision', 'fp32']
    done = run(*command, '--batch-size=8', '--epochs=1', env=gpus.env)
    assert done.returncode == 0, done.stderr
    assert 'Hardware: 2 × cuda' in done.stdout and 'blocks compiled' in done.stdout
    eager = options | {'compile': False}
    gpus.run(lambda: train_small(name, images, tmp_path / 'one', eager, epochs=1))
    assert_same_weights(tmp_path / 'one', tmp_path / 'two', atol=1e-3)


@pytest.mark.gpu
def test_fsdp_on_two_gpus_matches_ddp(real, images, tmp_path):
    def train():
        for fsdp in (False, True):
            quick_train(images, tmp_path / str(fsdp), {'fsdp': fsdp})

    real.run(train, ranks=2)
    assert_same_weights(tmp_path / 'False', tmp_path / 'True', atol=1e-3)
