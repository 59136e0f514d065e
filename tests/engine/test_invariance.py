"""How a run is carried out must not change what it computes."""

import os
import shutil

import pytest
import torch
from helpers import assert_same_weights, last_checkpoint, on_ranks, quick_train

from selfsup import UserError
from selfsup.checkpoints.work_dir import lock

NO_STEM = {'model.backbone.stem_channels': [], 'model.backbone.drop_path_rate': 0.3}


@pytest.mark.parametrize(
    'options',
    [{}, {'micro_batch': 2}, {'accumulate': 2}],
    ids=['whole', 'chunks', 'parts'],
)
def test_one_and_two_ranks_give_the_same_weights(images, tmp_path, options):
    # micro_batch counts a rank's images, and the stem's BN sees those of all ranks.
    alone = {'micro_batch': 4} if 'micro_batch' in options else options
    one = quick_train(images, tmp_path / 'one', alone)
    on_ranks(2, tmp_path, quick_train, images, tmp_path / 'two', options)
    assert_same_weights(one, tmp_path / 'two', atol=5e-5)


def test_micro_batch_gives_the_same_weights(images, tmp_path):
    whole = quick_train(images, tmp_path / 'whole', NO_STEM)
    chunked = quick_train(images, tmp_path / 'chunked', NO_STEM | {'micro_batch': 3})
    assert_same_weights(whole, chunked, atol=5e-5)
    other = quick_train(images, tmp_path / 'other', NO_STEM | {'accumulate': 2})
    with pytest.raises(AssertionError):
        assert_same_weights(whole, other, atol=1e-3)


@pytest.mark.parametrize('workers', [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(images, trained, tmp_path, workers):
    shutil.copy(trained / 'step_6.pth', tmp_path)
    moved = shutil.copytree(images, tmp_path / 'moved')
    options = {'train_dataloader.num_workers': workers}
    quick_train(moved, tmp_path, options, epochs=4, resume=True)
    assert_same_weights(trained, tmp_path, atol=0)
    states = (last_checkpoint(run)['optimizer']['state'] for run in (trained, tmp_path))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    # The first start kept all its checkpoints.
    assert {p.stem for p in tmp_path.glob('*.pth')} == {'step_6', 'step_9', 'step_12'}


def test_a_run_is_neither_overwritten_nor_resumed_as_another(images, trained, tmp_path):
    work_dir = shutil.copytree(trained, tmp_path / 'run')
    fewer = shutil.copytree(images, tmp_path / 'fewer')
    (fewer / 'red/0.png').unlink()
    before = {path: path.stat().st_mtime_ns for path in work_dir.rglob('*')}
    with pytest.raises(UserError, match='--resume'):
        quick_train(images, work_dir, epochs=4)
    with pytest.raises(UserError, match='max_epochs was 4 and is 5'):
        quick_train(images, work_dir, epochs=5, resume=True)
    with pytest.raises(UserError, match='images was 24 and is 23'):
        quick_train(fewer, work_dir, epochs=4, resume=True)
    with pytest.raises(UserError, match='norm_group was 8 and is 4'):
        quick_train(images, work_dir, {'micro_batch': 4}, epochs=4, resume=True)
    for path in fewer.rglob('*.png'):
        shutil.copy(images / 'red/0.png', path)
    shutil.copy(images / 'red/0.png', fewer / 'red')
    with pytest.raises(UserError, match='different contents'):
        quick_train(fewer, work_dir, epochs=4, resume=True)
    assert {path: path.stat().st_mtime_ns for path in work_dir.rglob('*')} == before


@pytest.mark.parametrize('by', ['torchrun', 'slurm'])
def test_only_the_same_job_resumes_unasked(by, images, tmp_path, monkeypatch):
    def start(job, restarts):
        if by == 'slurm':
            monkeypatch.setenv('SLURM_JOB_ID', str(job))
            monkeypatch.setenv('SLURM_RESTART_COUNT', str(restarts))
        else:
            monkeypatch.setenv('TORCHELASTIC_ERROR_FILE', f'/{job}/{restarts}/0/e.json')
            monkeypatch.setenv('TORCHELASTIC_RESTART_COUNT', str(restarts))
        monkeypatch.setattr(os, 'getpid', lambda: 100 * job + restarts)
        quick_train(images, tmp_path)

    start(1, 0)
    for job, restarts in [(1, 0), (2, 0), (2, 1)]:
        with pytest.raises(UserError, match='already holds a run'):
            start(job, restarts)
    (tmp_path / 'step_6.pth').unlink()
    start(1, 1)
    assert last_checkpoint(tmp_path)['step'] == 6


def test_a_live_run_keeps_others_out_and_the_users_config_is_safe(images, tmp_path):
    mine = tmp_path / 'config.py'
    mine.write_text('# my notes')

    def intrude():
        with pytest.raises(UserError, match='Another run'):
            quick_train(images, tmp_path, resume=True)

    with lock(tmp_path, None):
        on_ranks(1, tmp_path, intrude)
    on_ranks(1, tmp_path, quick_train, images, tmp_path)
    assert mine.read_text() == '# my notes'
    with pytest.raises(UserError, match='Another run'):
        lock(tmp_path, None)  # set up before that run saved
