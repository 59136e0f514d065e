"""Run with `bash tools/run_tests.sh -m gpu`."""

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    assert_same_weights,
    last_checkpoint,
    quick_train,
    run,
    train_small,
    write_classes,
)

import selfsup
from selfsup.config import load_config

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_gpu():
    assert torch.cuda.is_available(), 'These tests need a GPU.'


def launch(images, work_dir, ranks, env=None, fsdp=False):
    config = work_dir.with_suffix('.py')
    load_config('msn/tiny', QUICK, dict(fsdp=fsdp)).dump(config)
    options = ['--data', images, '--work-dir', work_dir, '--precision', 'fp32']
    script = ROOT / 'tools/dist_train.sh'
    done = run(
        'bash', script, config, ranks, *options, '--batch-size=8', '--epochs=2', env=env
    )
    assert done.returncode == 0, done.stderr
    return work_dir


def test_compiled_gpu_training_matches_the_cpu(images, tmp_path):
    cpu = launch(images, tmp_path / 'cpu', 1, env={'CUDA_VISIBLE_DEVICES': ''})
    assert_same_weights(cpu, launch(images, tmp_path / 'gpu', 1), atol=1e-3)


@pytest.mark.skipif('torch.cuda.device_count() < 2')
@pytest.mark.parametrize('fsdp', [False, True])
def test_two_gpus_match_one(fsdp, images, tmp_path):
    runs = (launch(images, tmp_path / f'ranks{n}', n, fsdp=fsdp) for n in (1, 2))
    assert_same_weights(*runs, atol=1e-3)


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
def test_mixed_precision_trains_in_chunks_and_embeds(images, tmp_path, precision):
    options = {'micro_batch': 4, 'train_dataloader.num_workers': 2}
    quick_train(images, tmp_path, options, precision=precision, epochs=10)
    assert last_checkpoint(tmp_path)['updates'] >= 20
    exact, rough = (
        selfsup.embed(tmp_path, images, precision=p)['features']
        for p in ('fp32', precision)
    )
    np.testing.assert_allclose(rough, exact, atol=0.1)


@pytest.mark.parametrize(
    'name', ['vit_s', 'vit_b', 'vit_b8', 'vit_b4', 'vit_l', 'vit_l7']
)
def test_a_full_micro_batch_fits_in_80_gb(tmp_path, name):
    if torch.cuda.get_device_properties(0).total_memory < 80e9:
        pytest.skip('needs an 80 GB GPU')
    batch = load_config(f'msn/{name}').micro_batch
    data = write_classes(tmp_path / 'data', batch)
    torch.cuda.reset_peak_memory_stats()
    selfsup.train(
        f'msn/{name}', data=data, work_dir=tmp_path, batch_size=batch, epochs=1
    )
    assert torch.cuda.max_memory_allocated() < 76e9


@pytest.mark.parametrize(
    'method', ['byol', 'simsiam', 'pic', 'msn', 'simclr', 'moco', 'dino']
)
def test_each_method_repeats_exactly_when_asked(method, images, tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    options = {'randomness.deterministic': True, 'compile': False}
    runs = (train_small(f'{method}/tiny', images, tmp_path / n, options) for n in 'ab')
    assert_same_weights(*runs, atol=0)


def test_pics_table_may_stay_on_the_host(images, tmp_path):
    runs = (
        train_small(
            'pic/tiny', images, tmp_path / str(on), {'model.head.in_host_memory': on}
        )
        for on in (True, False)
    )
    assert_same_weights(*runs, atol=1e-3)
