"""Batch norm over ranks, against torch's own layer on the whole batch."""

import copy

import pytest
import torch
from helpers import on_ranks, random_view
from mmengine.dist import get_rank
from timm.layers import BatchNormAct2d
from torch import nn

from selfsup import UserError
from selfsup.models.backbones import ResNet
from selfsup.models.branch import Branch
from selfsup.models.layers.sync_batch_norm import synchronize_batch_norms
from selfsup.models.necks import MLPNeck
from selfsup.ops.collectives import sum_over_ranks

LAYERS = (
    lambda: nn.BatchNorm2d(3),
    lambda: BatchNormAct2d(3),
    lambda: nn.BatchNorm2d(3, affine=False),
    lambda: nn.BatchNorm2d(3, momentum=None),
    lambda: nn.BatchNorm2d(3, track_running_stats=False),
)


def network(layer):
    whole = nn.Sequential(nn.Conv2d(2, 3, 1), layer, nn.Conv2d(3, 2, 1))
    return randomised(whole)


def randomised(module):
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.5)
    return module.double()


def synchronised(module):
    synchronize_batch_norms(shared := copy.deepcopy(module))
    return shared


def assert_same_state_and_gradients(shared, whole):
    torch.testing.assert_close(shared.state_dict(), whole.state_dict())
    for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(sum_over_ranks(ours.grad), theirs.grad)


def check_against_the_whole_batch(whole, first_rank_has, prepare=lambda shared: None):
    prepare(shared := synchronised(whole))
    own = [slice(first_rank_has), slice(first_rank_has, None)][get_rank()]
    for _ in range(2):
        images = torch.randn(6, 2, 4, 4).double() + 5
        expected, output = whole(images), shared(images[own])
        (expected.sin().sum() + output.sin().sum()).backward()
        torch.testing.assert_close(output, expected[own])
    assert_same_state_and_gradients(shared, whole)
    return shared, images


@pytest.mark.parametrize('first_rank_has', [3, 1, 0])
def test_outputs_statistics_and_gradients_are_the_whole_batchs(
    first_rank_has, tmp_path
):
    def check():
        for make in LAYERS:
            whole = network(make())
            shared, images = check_against_the_whole_batch(whole, first_rank_has)
            torch.testing.assert_close(shared.eval()(images), whole.eval()(images))

    on_ranks(2, tmp_path, check)


@pytest.mark.slow
def test_inductor_compiles_it_to_one_graph_with_the_same_gradients(tmp_path):
    def check():
        whole = network(nn.BatchNorm2d(3))
        check_against_the_whole_batch(whole, 3, lambda n: n.compile(fullgraph=True))

    on_ranks(2, tmp_path, check)


def test_a_large_mean_does_not_hide_a_small_variance(tmp_path):
    def check():
        values = 1000 + 0.1 * torch.randn(64, 3)
        shared = synchronised(nn.Sequential(nn.BatchNorm1d(3)))
        expected = nn.BatchNorm1d(3).double()(values.double())[get_rank() :: 2].float()
        output = shared(values[get_rank() :: 2])
        torch.testing.assert_close(output, expected, atol=5e-3, rtol=0)

    on_ranks(2, tmp_path, check)


def test_views_that_share_a_pass_keep_their_own_statistics(tmp_path):
    def check():
        backbone = ResNet(depth=10, width=1 / 16)
        whole = randomised(Branch(backbone, MLPNeck(backbone.out_channels, [8], 4)))
        shared, passes = synchronised(whole), []
        shared.backbone.register_forward_hook(lambda *_: passes.append(1))
        views = [random_view(1, 6, 32, torch.float64) for _ in range(2)]
        own = slice(3 * get_rank(), 3 * get_rank() + 3)
        expected = torch.stack([whole(view) for view in views])
        output = torch.stack(shared.each([view.part(own) for view in views]))
        (expected.sin().sum() + output.sin().sum()).backward()
        assert len(passes) == 1
        torch.testing.assert_close(output, expected[:, own])
        assert_same_state_and_gradients(shared, whole)

    on_ranks(2, tmp_path, check)


def test_a_layer_with_its_own_forward_is_refused():
    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(UserError, match='Doubling has a forward of its own'):
        synchronize_batch_norms(nn.Sequential(Doubling(3)))
