"""The faster kernels against torch's and torchvision's own."""

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import scrambled
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import MultiScaleRoIAlign

from selfsup.evaluation.transfer.models.roi_pooler import RoIPooler
from selfsup.models.backbones import ResNet
from selfsup.models.layers import fast_kernels
from selfsup.ops import winograd
from selfsup.ops.precision import autocast

CPU = torch.device('cpu')


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = function(*inputs).relu_()
    return output, torch.autograd.grad(output.sin().sum(), inputs)


@given(st.integers(1, 70), st.integers(1, 11), st.integers(1, 11))
def test_winograd_is_a_convolution(count, height, width):
    inputs = (
        torch.randn(count, 130, height, width).double(),
        torch.randn(3, 130, 3, 3).double(),
    )
    expected = with_gradients(lambda x, w: F.conv2d(x, w, padding=1), *inputs)
    torch.testing.assert_close(with_gradients(winograd.conv3x3, *inputs), expected)


@pytest.fixture
def always(monkeypatch):
    for name in ('_MIN_CHANNELS', '_MIN_TILES'):
        monkeypatch.setattr(fast_kernels, name, 1)


def shared_convolution():
    conv = nn.Conv2d(3, 3, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(3), nn.ReLU(), conv, nn.Linear(40, 5))


NETWORKS = [
    lambda: ResNet(50, width=1 / 8, style='haiku'),
    lambda: timm.create_model('test_resnet'),
    lambda: timm.create_model('test_efficientnet'),
    shared_convolution,
]


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('build', NETWORKS)
@torch.no_grad()
def test_inference_gives_the_same_features_and_leaves_no_trace(
    build, precision, always
):
    network, images = scrambled(build()), torch.randn(1, 3, 52, 40)
    expected = network(images)
    with (
        fast_kernels.inference_kernels(network, CPU, precision),
        autocast(CPU, precision),
    ):
        found = network(images)
    assert not torch.equal(found, expected)
    assert (found - expected).norm() < dict(fp32=1e-4, bf16=0.03)[
        precision
    ] * expected.norm()
    assert torch.equal(network(images), expected)


@torch.no_grad()
def test_an_inner_context_may_fold_less():
    network = scrambled(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))).eval()
    expected = network(images := torch.randn(2, 3, 9, 9))
    with fast_kernels.inference_kernels(network, CPU, 'fp32'):
        network[0].register_forward_hook(lambda *_: None)
        with fast_kernels.inference_kernels(network, CPU, 'fp32'):
            torch.testing.assert_close(network(images), expected)


def test_training_gives_the_same_gradients(always):
    network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Linear(9, 4))
    images = torch.randn(5, 3, 7, 9)

    def gradients():
        return torch.autograd.grad(
            network(images).square().mean(), network.parameters()
        )

    expected = gradients()
    with fast_kernels.training_kernels(network, CPU, 'fp32'):
        assert '_Convolution' in str(network[0](images).grad_fn.next_functions)
        torch.testing.assert_close(gradients(), expected)


def test_roi_pooling_is_torchvisions():
    maps = [torch.randn(2, 5, 320 // n, 448 // n).double() for n in (8, 16, 32)]
    corners = torch.rand(90, 2).double() * 440 - 20
    boxes = torch.cat([corners, corners + 500 * torch.rand(90, 2) ** 2], 1).split(
        [60, 30]
    )

    def pooled(pooler):
        return with_gradients(
            lambda *x: pooler(
                dict(zip('012', x, strict=True)), list(boxes), [(320, 448)]
            ),
            *maps,
        )

    theirs = pooled(MultiScaleRoIAlign(list('012'), 7, 2))
    torch.testing.assert_close(pooled(RoIPooler((8, 16, 32), 7, 2)), theirs)
