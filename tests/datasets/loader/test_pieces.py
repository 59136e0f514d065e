"""What the loader holds, and what it does when a worker hangs."""

import os
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import METHODS, QUICK, run, stream_of
from hypothesis import given
from hypothesis import strategies as st

from selfsup.config import load_config, shipped_configs
from selfsup.datasets.loader import pieces
from selfsup.datasets.loader.workers import map_in_workers
from selfsup.errors import LoaderFailed


def recipe_stream(name, root, **options):
    return stream_of(load_config(name).views, root, **options)


@pytest.mark.parametrize('method', METHODS)
def test_a_nodes_loaders_hold_at_most_12_gb(method, images, monkeypatch):
    monkeypatch.setattr(pieces, 'memory_limit', lambda: 2 * 10**12)
    for name in (each for each in shipped_configs() if each.startswith(f'{method}/')):
        image_bytes = recipe_stream(
            name, images, batch_size=2, cache_gb=0
        ).samples.view_bytes
        batch_size = load_config(name).train_dataloader.batch_size
        for ranks in (1, 2, 4, 8):
            monkeypatch.setenv('LOCAL_WORLD_SIZE', str(ranks))
            plan = pieces.plan_loader(batch_size // ranks, image_bytes, workers=16)
            assert plan.workers == 16 and plan.node_bytes < 12e9, (name, ranks)
            assert plan.workers * plan.prefetch >= 2 * plan.pieces  # two batches ahead


@given(st.integers(1, 5000), st.integers(1, 10**8), st.integers(0, 32))
def test_pieces_cover_a_batch_once(batch_size, image_bytes, workers):
    plan = pieces.plan_loader(batch_size, image_bytes, workers)
    parts = [range(batch_size)[rows] for rows in plan.slices(batch_size)]
    assert [image for part in parts for image in part] == list(range(batch_size))
    assert len(parts) == plan.pieces and bool(plan.workers) == bool(workers)


def test_pieces_make_up_the_batches_of_one_process(images, monkeypatch):
    def batches(workers):
        stream = recipe_stream('msn/tiny', images, batch_size=7, num_workers=workers)
        return stream.loader.pieces, [*map(vars, stream.batches(range(8)))]

    monkeypatch.setattr(pieces, '_MAX_PIECE_BYTES', 15_000)
    (one, whole), (several, joined) = batches(0), batches(2)
    assert one == 1 < several
    torch.testing.assert_close(joined, whole, atol=0, rtol=0)


def test_results_that_are_kept_are_not_overwritten():
    results = list(map_in_workers(lambda job: np.full(1000, job), range(40), workers=2))
    assert [set(each) for each in results] == [{job} for job in range(40)]


def test_a_worker_that_hangs_ends_the_run_and_is_killed(monkeypatch):
    def load(job):
        return time.sleep(600) if job == 3 else os.getpid()

    monkeypatch.setenv('SELFSUP_TIMEOUT', '4')
    workers = []
    with pytest.raises(LoaderFailed, match='no images for 2 s'):
        workers.extend(map_in_workers(load, range(9), workers=2))
    assert len(workers) == 3 and not any(map(psutil.pid_exists, workers))


@pytest.mark.slow
def test_training_and_its_knn_need_no_shared_memory(hard, tmp_path):
    mount = 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$@"'
    confined = ('unshare', '--mount', '--map-root-user', 'sh', '-c', mount, 'sh')
    if run(*confined, 'true').returncode:
        pytest.skip('needs a mount namespace')
    options = QUICK | {'train_dataloader.num_workers': 2}
    options |= {'preprocess.resize': 96, 'preprocess.crop': 96}
    load_config('msn/tiny', options).dump(tmp_path / 'config.py')
    command = [sys.executable, '-m', 'selfsup', 'train', 'config.py', '--epochs', 1]
    command += ['--data', hard['data'], '--val-data', hard['val_data']]
    done = run(*confined, *command, '--batch-size', 40, cwd=tmp_path)
    assert done.returncode == 0 and 'kNN' in done.stdout, done.stderr
