"""What must hold for every method."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    METHODS,
    SMALL_VIT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    save,
    train_small,
)

from selfsup.config import load_config
from selfsup.models.layers import Teacher

SMALL_TABLE = {
    'model.head.negatives': 10,
    'model.head.catch_up_every': 5,
    'train_dataloader.sampler': dict(window=12 * 2, stride=8),
}
SMALL_CROPS = {
    'views.small': dict(transforms=[dict(type='RandomResizedCrop', size=16)], count=2)
}
SMALL_VIEWS = {
    **{f'views.{name}.transforms.0.size': 56 for name in ('view1', 'view2')},
    'views.local': SMALL_CROPS['views.small'],
    'model.mask.min_patches': 1,
    'model.backbone.layer_scale': 0.5,
    'optim_wrapper.optimizer.eps': 1e-3,
    'preprocess': dict(resize=56, crop=56),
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
    'swav': (
        'swav/tiny',
        {'model.queue_size': 11, 'views.local': SMALL_CROPS['views.small']},
    ),
    'distill': ('distill/tiny', {}),
    'distill-patches': ('distill/resnet18', {'image_size': 64, 'views.image.fixed': 2}),
    'ibot-shared-head': ('ibot/vit_s', SMALL_VIEWS),
    'dinov2-long': ('dinov2/vit_l14_long', SMALL_VIEWS | {'model.koleo_group': 4}),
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


@pytest.mark.parametrize('method', METHODS[METHODS.index('swav') :])
@pytest.mark.slow
def test_chunks_give_the_same_state(method, images, tmp_path, float64):
    vit = dict(type='MaskedViT', arch=SMALL_VIT, img_size=24, patch_size=8)
    no_batch_norm = dict(stem_channels=None, dct_stem=False)
    options = {'model.backbone': dict(vit, drop_path_rate=0.3, **no_batch_norm)}
    runs = (
        train_small(
            f'{method}/tiny', images, tmp_path / str(n), options | {'micro_batch': n}
        )
        for n in (None, 3)
    )
    assert_same_weights(*runs, atol=1e-7)


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.slow
def test_identical_images_raise_the_collapse_alarm(method, tmp_path):
    for number in range(16):
        save(
            tmp_path / f'data/{number % 2}/{number}.png',
            np.full((32, 32, 3), 90, np.uint8),
        )
    options = {'default_hooks.collapse.interval': 5, 'default_hooks.monitor': None}
    for name, view in load_config(f'{method}/tiny').views.items():
        options[f'views.{name}.transforms'] = view.transforms[:1]  # only the crop
    run = train_small(
        f'{method}/tiny',
        tmp_path / 'data',
        tmp_path / 'run',
        options,
        batch_size=16,
        epochs=10,
    )
    assert 'COLLAPSE' in log_of(run)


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
