"""Faults that our code works around. When one of these fails, its workaround can go."""

import pickle
import sys

import pytest
import torch
from helpers import on_ranks, run
from mmengine.logging import MessageHub
from mmengine.optim import AmpOptimWrapper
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


def test_mmengines_registries_resolve_any_dotted_name():
    assert MODELS.get('pickle.loads') is pickle.loads


def test_torchs_sync_batch_norm_needs_a_gpu(tmp_path):
    def check():
        with pytest.raises(ValueError, match='GPU'):
            nn.SyncBatchNorm(2)(torch.ones(2, 2))

    on_ranks(2, tmp_path, check)


def test_mmpretrain_still_crashes_beside_transformers():
    done = run(sys.executable, '-c', 'import mmpretrain.models')
    assert 'multimodal' in done.stderr and done.returncode
