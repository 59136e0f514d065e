import shutil

import pytest
import torch
from helpers import (
    assert_same_weights,
    last_checkpoint,
    on_ranks,
    train_small,
    with_hook,
)

from selfsup.distributed.fsdp import is_sharded

RESNET = {
    'model.backbone': dict(type='ResNet', depth=10, width=1 / 16, cifar_stem=True)
}


def all_are_sharded(self, runner):
    assert all(map(is_sharded, runner.algorithm.parameters()))


@pytest.mark.parametrize(
    ('config', 'options'),
    [
        ('msn/tiny', {'micro_batch': 2, 'optim_wrapper.max_grad_norm': 0.1}),
        ('msn/tiny', {'accumulate': 2, 'default_hooks.monitor.probe': True}),
        (
            'dino/tiny',
            {'optim_wrapper.clip_each': True, 'optim_wrapper.max_grad_norm': 0.1},
        ),
        (
            'byol/resnet18_cifar',
            {'optim_wrapper.optimizer': dict(type='LARS', lr=9, weight_decay=0.1)},
        ),
        ('pic/resnet18_cifar', {}),
        ('simsiam/tiny', RESNET),
        ('swav/tiny', {'model.queue_size': 11}),
        ('dinov2/tiny', {}),
        ('ibot/tiny', {'model.patch_neck': None, 'model.neck.hidden_norm': False}),
    ],
)
@pytest.mark.slow
def test_fsdp_computes_and_saves_what_ddp_does(
    config, options, images, hard, tmp_path, float64
):
    def train(name, fsdp):
        more = {'fsdp': fsdp} | (with_hook(after_train=all_are_sharded) if fsdp else {})
        job = (config, images, tmp_path / name, options | more)
        train_small(*job, resume=True, val_data=hard['val_data'])

    def all_ways():
        train('ddp', False), train('fsdp', True)
        for source, fsdp in [('ddp', True), ('fsdp', False)]:
            if torch.distributed.get_rank() == 0:
                (tmp_path / f'from_{source}').mkdir()
                shutil.copy(
                    tmp_path / source / 'step_3.pth', tmp_path / f'from_{source}'
                )
            train(f'from_{source}', fsdp)

    on_ranks(2, tmp_path, all_ways)
    for name in ('fsdp', 'from_ddp', 'from_fsdp'):
        assert_same_weights(tmp_path / 'ddp', tmp_path / name, atol=1e-6)
    states = (
        last_checkpoint(tmp_path / n)['optimizer']['state'] for n in ('ddp', 'fsdp')
    )
    torch.testing.assert_close(*states, atol=1e-6, rtol=1e-6)
