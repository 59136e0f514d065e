"""lightly's backbones, in modules like those of its examples."""

import copy

import pytest
import torch
import torchvision
from foreign_weights import IMAGES, check, check_sizes, vit
from helpers import assert_same_features, scrambled
from lightly.models import ResNetGenerator, modules
from torch import nn

import selfsup
from selfsup import UserError

SMALL = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    'options',
    [{}, dict(reg_tokens=2), dict(reg_tokens=2, no_embed_class=True, init_values=1.0)],
    ids=['plain', 'registers', 'dinov2'],
)
def test_a_masked_timm_vit(options, saved):
    network = vit(dynamic_img_size=True, **options)
    backbone = modules.MaskedVisionTransformerTIMM(
        vit=network, pos_embed_initialization='skip'
    )
    model = scrambled(nn.ModuleDict(dict(backbone=backbone, decoder=nn.Linear(2, 2))))
    path = f'{saved(model.state_dict())}#num_heads=3'
    encoder = check_sizes(path, backbone, other=SMALL)
    assert torch.equal(encoder.backbone.mask_token, backbone.mask_token[0])


def test_a_masked_torchvision_vit_gives_msns_target(saved):
    network = torchvision.models.VisionTransformer(64, 16, 2, 3, 48, 96)
    target = scrambled(modules.MaskedVisionTransformerTorchvision(vit=network))
    anchor = scrambled(copy.deepcopy(target))
    model = nn.ModuleDict(dict(backbone=target, anchor_backbone=anchor))
    path = f'{saved(model.state_dict())}#num_heads=3'
    check_sizes(path, target, other=SMALL)
    check(path, anchor, 'online')


@pytest.mark.parametrize('num_splits', [0, 2])
def test_the_cifar_resnet(num_splits, saved):
    network = scrambled(
        ResNetGenerator('resnet-9', 0.25, num_splits=num_splits).train()
    )
    if num_splits:  # Training leaves other statistics in each split.
        network.train()(IMAGES[:, :, :32, :32].repeat(2, 1, 1, 1))
    path = saved(network.state_dict())
    network.linear = nn.Identity()
    network.eval()
    assert check(path, network, images=SMALL).preprocessing.mean[0] == 0.485

    def pooled(images):  # lightly returns a 2×2 grid of means at this size.
        return network(images).unflatten(1, (-1, 4)).mean(2)

    check(path, pooled)


@torch.no_grad()
def test_a_sequential_of_the_cifar_resnets_children_has_no_relu(saved, tmp_path):
    children = list(ResNetGenerator('resnet-9', 0.25).children())[:-1]
    backbone = scrambled(
        nn.Sequential(*children, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    )
    path = saved(nn.ModuleDict(dict(backbone=backbone)).state_dict())
    check_sizes(path, backbone)
    selfsup.convert(path, 'selfsup', tmp_path / 'ours.pth')
    assert_same_features(selfsup.load(tmp_path / 'ours.pth')(SMALL), backbone(SMALL))
    with pytest.raises(UserError, match='has no LinearStemResNet'):
        selfsup.convert(path, 'timm', tmp_path / 'timm.pth')
