"""What must hold for every method."""

import shutil

import pytest
import torch
from helpers import METHODS, assert_same_weights, last_checkpoint, on_ranks, train_small

from selfsup.models.layers import Teacher

SMALL_TABLE = {
    'model.head.negatives': 10,
    'model.head.catch_up_every': 5,
    'train_dataloader.sampler': dict(window=12 * 2, stride=8),
}
SMALL_CROPS = {
    'views.small': dict(transforms=[dict(type='RandomResizedCrop', size=16)], count=2)
}
CASES = {method: (f'{method}/tiny', {}) for method in METHODS} | {
    'byol': ('byol/resnet18_cifar', {}),
    'byol-negatives': (
        'byol/tiny',
        {
            'model.head': dict(negatives_weight=1, normalization='batch'),
            'model.target': 'online',
        },
    ),
    'byol-closed-form': (
        'byol/tiny',
        {'model.head.predictor': 'closed_form', 'model.neck.out_channels': 2},
    ),
    'simsiam': ('simsiam/resnet18_cifar', {}),
    'simsiam-targets': (
        'simsiam/tiny',
        {'model.bank_momentum': 0.8, 'model.target_interval': 2},
    ),
    'pic': ('pic/tiny', SMALL_TABLE | SMALL_CROPS),
    'simclr': ('simclr/resnet18_cifar', {}),
    'moco': ('moco/tiny', {'model.queue_size': 20}),
}


@pytest.mark.parametrize('accumulate', [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize('case', CASES)
def test_one_and_two_ranks_give_the_same_state(
    case, accumulate, images, tmp_path, float64
):
    config, options = CASES[case]
    options = options | {'accumulate': accumulate}
    one = train_small(config, images, tmp_path / 'one', options)
    on_ranks(2, tmp_path, train_small, config, images, tmp_path / 'two', options)
    assert_same_weights(one, tmp_path / 'two', atol=1e-7)


@pytest.mark.parametrize('case', CASES)
def test_a_resumed_run_equals_an_unbroken_one_that_never_saved(case, images, tmp_path):
    config, options = CASES[case]
    saving = options | {'default_hooks.checkpoint.max_keep_ckpts': None}
    first = train_small(config, images, tmp_path / 'first', saving, epochs=3)
    (tmp_path / 'resumed').mkdir()
    shutil.copy(first / 'step_3.pth', tmp_path / 'resumed')
    train_small(config, images, tmp_path / 'resumed', options, epochs=3, resume=True)
    never = options | {'default_hooks.checkpoint.interval': 99}
    unbroken = train_small(config, images, tmp_path / 'unbroken', never, epochs=3)
    assert_same_weights(unbroken, tmp_path / 'resumed', atol=0)


def test_pics_sharded_table_resumes_on_another_number_of_ranks(
    images, tmp_path, float64
):
    config, options = CASES['pic']
    whole = train_small(config, images, tmp_path / 'whole', options)
    (tmp_path / 'rest').mkdir()
    shutil.copy(whole / 'step_3.pth', tmp_path / 'rest')
    rest = tmp_path / 'rest'
    on_ranks(
        4, tmp_path, lambda: train_small(config, images, rest, options, resume=True)
    )
    assert_same_weights(whole, rest, atol=1e-7)


@pytest.mark.parametrize('case', ['byol', 'moco', 'dino', 'msn', 'pic'])
def test_state_moves_once_for_each_update_under_accumulation(
    case, images, tmp_path, monkeypatch
):
    moves, update = {}, Teacher.update

    def note(teacher, progress):
        moves.setdefault(teacher, []).append((progress.updates, progress.total))
        update(teacher, progress)

    monkeypatch.setattr(Teacher, 'update', note)
    config, options = CASES[case]
    train_small(config, images, tmp_path, options | {'accumulate': 2})
    assert len(moves) == {'dino': 2, 'pic': 0}.get(case, 1)
    assert all(seen == [(k, 6) for k in range(6)] for seen in moves.values())
    if case == 'pic':  # six updates, and all rows caught up after the fifth
        table = last_checkpoint(tmp_path)['state_dict']['head.table._extra_state']
        assert len(table['products']) == 2


def test_fp16s_loss_scale_does_not_reach_pics_table(images, tmp_path, monkeypatch):
    config, options = CASES['pic']
    plain = train_small(config, images, tmp_path / 'plain', options)
    # The loss is scaled, but the products stay fp32.
    monkeypatch.setattr(
        'selfsup.models.branch.autocast',
        lambda *_: torch.autocast('cpu', enabled=False),
    )
    scaled = train_small(config, images, tmp_path / 'scaled', options, precision='fp16')
    assert_same_weights(plain, scaled, atol=1e-6)
