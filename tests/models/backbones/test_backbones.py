import sys

import pytest
import timm
import torch
import torchvision
from helpers import (
    SMALL_VIT,
    assert_same_weights,
    on_ranks,
    pooled_from,
    run,
    scrambled,
    train_small,
)

import selfsup
from selfsup import UserError
from selfsup.models.backbones import ResNet, build_backbone

TIMM_VIT = dict(
    type='timm.vit_tiny_patch16_224',
    img_size=32,
    patch_size=8,
    embed_dim=12,
    depth=2,
    drop_path_rate=0.3,
)
MMPRETRAIN_VIT = dict(
    type='mmpretrain.VisionTransformer',
    arch=SMALL_VIT,
    img_size=32,
    patch_size=8,
    drop_path_rate=0.3,
)
NARROW = dict(depths=[1, 1, 1, 1])
FOREIGN = [
    dict(type='timm.test_efficientnet'),  # activations folded into BN
    dict(type='timm.mobilenetv3_small_050'),  # a layer after the pooling
    dict(type='mmpretrain.ResNet_CIFAR', depth=18, stem_channels=4, base_channels=4),
    dict(  # norms for outputs that are not used
        type='mmpretrain.ConvNeXt',
        arch=dict(NARROW, channels=[4] * 4),
        out_indices=(2, 3),
    ),
    dict(
        type='mmpretrain.SwinTransformer',
        arch=dict(NARROW, embed_dims=4, num_heads=[1] * 4),
        img_size=32,
        pad_small_map=True,
    ),
    TIMM_VIT,
    MMPRETRAIN_VIT,
]


@pytest.mark.parametrize('depth', [18, 50])
def test_resnets_are_torchvisions(depth):
    theirs = getattr(torchvision.models, f'resnet{depth}')().double()
    theirs.fc = torch.nn.Identity()
    ours = ResNet(depth).double()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 64, 64).double()
    outputs = [model(images) for model in (ours, theirs)]
    for output in outputs:
        output.square().sum().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(ours.conv1.weight.grad, theirs.conv1.weight.grad)
    sides = {stride: x.shape[-1] for stride, x in ours.feature_maps(images).items()}
    assert sides == {4: 16, 8: 8, 16: 4, 32: 2}


@pytest.mark.parametrize(('depth', 'width', 'millions'), [(50, 4, 375), (200, 2, 250)])
def test_wide_and_deep_resnets_have_the_sizes_in_byols_paper(depth, width, millions):
    with torch.device('meta'):
        count = sum(p.numel() for p in ResNet(depth, width).parameters())
    assert round(count / 1e6) == millions


def test_initialisations():
    usual, byols = (ResNet(10, init=name).layer4[0] for name in ('fan_out', 'fan_in'))
    assert usual.conv1.weight.std().item() == pytest.approx(
        (2 / 9 / 512) ** 0.5, rel=0.01
    )
    # Cutting a normal off at two deviations leaves 0.88 of its deviation.
    assert byols.conv1.weight.std().item() == pytest.approx(0.88 / 48, rel=0.01)
    assert usual.bn1.weight.all()
    assert not usual.bn2.weight.any()


@pytest.mark.parametrize('backbone', FOREIGN, ids=lambda cfg: cfg['type'])
@pytest.mark.slow
def test_a_foreign_backbone_trains_alike_on_two_ranks_and_loads(
    backbone, images, tmp_path, float64
):
    config = 'msn/tiny' if backbone in (TIMM_VIT, MMPRETRAIN_VIT) else 'byol/tiny'
    sizes = {f'views.{name}.transforms.0.size': 32 for name in ('view1', 'view2')}
    options = {'model.backbone': backbone, 'preprocess': dict(resize=32, crop=32)}
    options |= sizes if config == 'byol/tiny' else {}
    one = train_small(config, images, tmp_path / 'one', options, epochs=1)
    two = tmp_path / 'two'
    on_ranks(2, tmp_path, lambda: train_small(config, images, two, options, epochs=1))
    assert_same_weights(one, two, atol=1e-6)
    features = selfsup.embed(two, images / 'red', precision='fp32')['features']
    assert features.shape == (8, selfsup.load(one).out_channels)


@pytest.mark.parametrize('cfg', [TIMM_VIT, MMPRETRAIN_VIT], ids=lambda cfg: cfg['type'])
def test_a_foreign_vit_sees_only_the_kept_patches(cfg):
    vit, images = build_backbone(cfg).eval(), torch.randn(1, 3, 16, 32)
    assert vit.patch_grid(16, 32) == (2, 4)
    torch.testing.assert_close(
        pooled_from(vit, images, torch.randperm(8)[None]), vit(images)
    )
    changed = images.clone()
    changed[..., 8:, 8:16] += 1  # patch 5
    for keep, same in (([4, 6, 0], True), ([4, 5, 0], False)):
        features = (
            pooled_from(vit, x, torch.tensor([keep])) for x in (images, changed)
        )
        assert torch.equal(*features) == same


@pytest.mark.parametrize(
    'name',
    [
        'vit_tiny_patch16_224',
        'deit_tiny_distilled_patch16_224',
        'eva02_tiny_patch14_224',
        'vit_tiny_r_s16_p8_224',
        'vitamin_small_224',
    ],
)
@torch.no_grad()
def test_timms_vits_take_any_size_and_keep_their_features(name):
    options = dict(img_size=64, depth=1, embed_dim=24, num_heads=2)
    if name.startswith('vitamin'):
        options = dict(img_size=64, depth=1)  # Its stem fixes the width.
    ours = scrambled(build_backbone(dict(options, type=f'timm.{name}')))
    assert ours.to_config() == dict(options, type=f'timm.{name}')
    for size, more in [((64, 64), {}), ((224, 448), dict(dynamic_img_size=True))]:
        theirs = timm.create_model(name, num_classes=0, **options, **more).eval()
        theirs.load_state_dict(ours.network.state_dict())
        images = torch.randn(1, 3, *size)
        assert torch.equal(ours(images), theirs(images))
    features = ours.extract(torch.randn(1, 3, 70, 45), ['pooled', 'maps'])
    assert list(features['maps']) == [ours.patch_stride()]


@pytest.mark.parametrize(
    ('backbone', 'message'),
    [
        (FOREIGN[2], 'cannot drop patches'),
        (dict(TIMM_VIT, dynamic_img_size=False), 'cannot take a 16×16 view'),
        (dict(FOREIGN[2], with_cp=True), 'Use micro_batch'),
        (dict(TIMM_VIT, img_size=16, dynamic_img_size=False), 'cannot take a 32×32'),
        (dict(type='timm.resnet_18'), "Did you mean 'resnet18'"),
        (
            dict(FOREIGN[2], init_cfg=dict(type='Pretrained', checkpoint='x')),
            'init_cfg',
        ),
    ],
)
def test_an_unfit_backbone_is_refused(backbone, message, images, tmp_path):
    with pytest.raises(UserError, match=message):
        train_small('msn/tiny', images, tmp_path, {'model.backbone': backbone})


def test_loading_downloads_nothing(images, tmp_path):
    train_small('byol/tiny', images, tmp_path, {'model.backbone': FOREIGN[0]}, epochs=1)
    contents = torch.load(tmp_path / 'step_3.pth')
    missing = str(tmp_path / 'missing.pth')
    overlay = dict(pretrained=True, pretrained_cfg_overlay=dict(file=missing))
    contents['encoder']['backbone'].update(overlay, checkpoint_path=missing)
    torch.save(contents, tmp_path / 'edited.pth')
    states = (
        selfsup.load(tmp_path / name).state_dict() for name in ('edited.pth', '.')
    )
    torch.testing.assert_close(*states)


@pytest.mark.slow
def test_mmpretrains_parts_are_found_by_a_fresh_process(images, tmp_path):
    options = {'model.backbone': dict(FOREIGN[2], norm_cfg=dict(type='BN'))}
    train_small('byol/tiny', images, tmp_path, options, epochs=1)
    out = tmp_path / 'features.npz'
    done = run(sys.executable, '-m', 'selfsup', 'embed', tmp_path, images, '--out', out)
    assert out.exists(), done.stderr
