"""Faults that our code works around. When one of these fails, its workaround can go."""

import pickle
import sys

import mmengine
import pytest
import torch
from helpers import on_ranks, run, train_small, with_hook
from mmengine.logging import MessageHub
from mmengine.optim import AmpOptimWrapper, build_optim_wrapper
from mmengine.registry import MODELS
from torch import nn


def test_mmengines_mixed_precision_needs_an_accelerator():
    with pytest.raises(AssertionError):
        AmpOptimWrapper(optimizer=torch.optim.SGD([torch.zeros(1)]))


def test_mmengines_checkpoints_hold_pickled_objects(tmp_path):
    hub = MessageHub('workaround')
    hub.update_scalar('loss', 1)
    torch.save(hub.state_dict(), tmp_path / 'hub.pth')
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'hub.pth', weights_only=True)


@pytest.mark.skipif(mmengine.__version__ != '0.10.7', reason='The fork has fixed it.')
def test_mmengines_paramwise_cfg_crashes():
    options = dict(optimizer=dict(type='SGD', lr=1), paramwise_cfg=dict(bias_lr_mult=2))
    with pytest.raises(AttributeError, match='find_loader'):
        build_optim_wrapper(nn.Linear(1, 1), options)


def test_mmengines_registries_resolve_any_dotted_name():
    assert MODELS.get('pickle.loads') is pickle.loads


def test_torchs_sync_batch_norm_needs_a_gpu(tmp_path):
    def check():
        with pytest.raises(ValueError, match='GPU'):
            nn.SyncBatchNorm(2)(torch.ones(2, 2))

    on_ranks(2, tmp_path, check)


@pytest.mark.slow
def test_mmpretrain_still_crashes_beside_transformers():
    done = run(sys.executable, '-c', 'import mmpretrain.models')
    assert 'multimodal' in done.stderr and done.returncode


def test_narrow_strided_convolutions_get_the_right_gradients(images, tmp_path):
    """oneDNN gives wrong ones, or crashes. In float64 torch does not use it."""

    def compare(self, runner, **step):
        layer = runner.algorithm.online.backbone.layer2[0].downsample[0]
        x = torch.randn(8, 4, 32, 32).contiguous(memory_format=torch.channels_last)
        weight = layer.weight.detach().double().requires_grad_()
        outputs = layer(x), nn.functional.conv2d(x.double(), weight, stride=2)
        total = sum(output.sin().sum() for output in outputs)
        ours, exact = torch.autograd.grad(total, (layer.weight, weight))
        torch.testing.assert_close(ours, exact.float(), atol=1e-3, rtol=1e-4)

    hook = with_hook(before_train_iter=compare)
    train_small('byol/resnet18_cifar', images, tmp_path, hook, epochs=0.5)
