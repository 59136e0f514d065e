"""What tensors do not show comes from the file, a sidecar or the user."""

import argparse

import cv2
import numpy as np
import pytest
import timm
import torch
import transformers
from foreign_weights import IMAGES, VIT, check, openmmlab, under, vit
from helpers import SMALL_VIT, assert_same_features, picture, scrambled
from mmpretrain import models as mm
from mmpretrain.registry import TRANSFORMS
from PIL import Image

import selfsup
from selfsup import UserError
from selfsup.config import load_config
from selfsup.models.backbones import build_backbone


def test_a_run_of_timms_keeps_its_variant_and_normalisation(saved):
    model = scrambled(timm.create_model('resnetblur18', num_classes=5))
    args = argparse.Namespace(mean=[0.5] * 3, std=None, img_size=64)
    run = dict(arch='resnetblur18', version=2, state_dict=model.state_dict(), args=args)
    path, model.fc = saved(run), torch.nn.Identity()
    view = check(path, model).preprocessing
    assert (view.mean, view.crop) == ([0.5] * 3, 64)


def test_a_run_of_timms_gives_its_moving_average_and_keeps_its_options(saved):
    options = dict(num_classes=5, bn_eps=0.1)
    raw, average = (
        scrambled(timm.create_model('test_efficientnet', **options)) for _ in 'ab'
    )
    args = argparse.Namespace(mean=[0.5], std=[0.25], bn_eps=0.1)
    run = dict(
        arch='test_efficientnet', version=2, args=args, state_dict=raw.state_dict()
    )
    path = saved(dict(run, state_dict_ema=average.state_dict()))
    for network in (raw, average):
        network.reset_classifier(0)
    assert check(path, average).preprocessing.mean == [0.5] * 3
    check(path, raw, 'online')


@pytest.mark.parametrize(
    ('name', 'file'), [('resnetblur18', 'w.pth'), ('resnetaa50', 'resnetaa50_a1h.pth')]
)
def test_timms_anti_aliased_resnets_are_not_taken_for_plain_ones(name, file, tmp_path):
    network = scrambled(timm.create_model(name, num_classes=0))
    torch.save(network.state_dict(), path := tmp_path / file)
    with pytest.raises(UserError, match='#arch='):
        selfsup.load(path)
    check(f'{path}#arch={name}', network)
    (tmp_path / 'args.yaml').write_text(f'model: {name}\ngp: null\nmodel_ema: false\n')
    check(path, network)


def test_a_vits_heads_come_from_the_release_or_the_user(tmp_path):
    network = vit(embed_dim=384, num_heads=12)  # as MoCo v3's ViT-S
    torch.save(network.state_dict(), path := tmp_path / 'w.pth')
    with pytest.raises(UserError, match='#num_heads='):
        selfsup.load(path)
    check(f'{path}#num_heads=12', network)
    with pytest.raises(UserError, match="Did you mean 'num_heads'"):
        selfsup.load(f'{path}#heads=12')
    network = vit(embed_dim=384, num_heads=6)
    torch.save(network.state_dict(), path := tmp_path / 'dino_deitsmall16_pretrain.pth')
    assert check(path, network).preprocessing.interpolation == 'bicubic'


def test_a_first_layer_of_seven_bands_takes_seven(saved):
    network = scrambled(timm.create_model('resnet18', in_chans=7, num_classes=0))
    encoder = check(
        saved(network.state_dict()), network, images=torch.randn(2, 7, 32, 32)
    )
    assert encoder.preprocess(np.zeros((40, 40, 7), np.uint8)).shape == (7, 224, 224)


@torch.no_grad()
def test_mmpretrains_mae_encoder_gives_features_and_masks_nothing():
    options = dict(arch=SMALL_VIT, img_size=64, out_type='cls_token')
    ours = build_backbone(dict(options, type='mmpretrain.MAEViT')).eval()
    theirs = mm.VisionTransformer(**options)
    theirs.load_state_dict(ours.network.state_dict())
    assert_same_features(ours(IMAGES), theirs(IMAGES)[-1])


def stored_run(network, pipeline, dataset='ImageNet', **normalisation):
    contents = openmmlab(
        under('backbone.', network), dict(type='ResNet', depth=18), **normalisation
    )
    loader = dict(
        dataset=dict(type=dataset, pipeline=[*pipeline, dict(type='PackInputs')])
    )
    contents['meta']['cfg'] += (
        f'\ntrain_dataloader = {loader}\nval_dataloader = {loader}'
    )
    return contents


@pytest.mark.parametrize('to_rgb', [False, True])
def test_cifars_arrays_are_rgb_before_any_conversion(to_rgb, saved):
    network = scrambled(torch.nn.Sequential(mm.ResNet(18)))
    path = saved(stored_run(network[0], [], 'CIFAR10', to_rgb=to_rgb))
    theirs = mm.ClsDataPreprocessor([100, 110, 120], [50, 60, 70], to_rgb=to_rgb)
    image = picture(0, 224, 224)
    inputs = theirs(dict(inputs=torch.from_numpy(image).permute(2, 0, 1)[None]))[
        'inputs'
    ]
    view = selfsup.load(path).preprocessing
    ours = view.normalize(torch.from_numpy(image))[None]
    check(path, lambda _: network(inputs)[-1].mean((2, 3)), images=ours)


@pytest.mark.parametrize(
    'pipeline',
    [
        [dict(type='Resize', scale=(96, 96))],
        [
            dict(type='Resize', scale=80, interpolation='bicubic'),
            dict(type='CenterCrop', crop_size=64),
        ],
        [
            dict(type='ResizeEdge', scale=72, edge='short'),
            dict(type='CenterCrop', crop_size=(64, 64)),
        ],
        [dict(type='EfficientNetCenterCrop', crop_size=64)],
    ],
    ids=lambda pipeline: pipeline[0]['type'],
)
def test_a_stored_test_view_shows_what_mmpretrains_does(pipeline, saved):
    image = cv2.GaussianBlur(picture(0, 120, 200), (0, 0), 3)
    results = dict(img=image)
    for step in pipeline:
        results = TRANSFORMS.build(dict(step, _scope_='mmpretrain'))(results)
    path = saved(stored_run(mm.ResNet(18), pipeline, to_rgb=True))
    ours = selfsup.load(path).preprocessing.test_view(image)
    assert np.abs(ours - results['img'].astype(int)).mean() < 2


def test_a_stored_test_view_that_we_lack_is_not_replaced_in_silence(saved):
    path = saved(
        stored_run(mm.ResNet(18), [dict(type='Resize', scale=(96, 64))], to_rgb=True)
    )
    with pytest.raises(UserError, match='#resize='):
        selfsup.load(path)
    assert selfsup.load(f'{path}#resize=80,crop=64').preprocessing.crop == 64


@pytest.mark.parametrize(
    'scaling',
    [
        dict(rescale_factor=1 / 127.5, image_mean=[1.0] * 3, image_std=[1.0] * 3),
        dict(do_rescale=False, image_mean=[120.0] * 3, image_std=[60.0] * 3),
    ],
)
def test_a_processors_own_scaling_is_kept(scaling, tmp_path):
    config = transformers.ViTConfig(**VIT, intermediate_size=24)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size=32, **scaling)
    processor.save_pretrained(tmp_path)
    image = picture(0, 32, 32)
    theirs = processor(Image.fromarray(image), return_tensors='pt')['pixel_values'][0]
    torch.testing.assert_close(selfsup.load(tmp_path).preprocess(image), theirs)


@pytest.mark.parametrize(
    ('to', 'name'),
    [('torchvision', 'w.pth'), ('timm', 'w.pth'), ('mmpretrain', 'w.pth')],
)
def test_an_export_reads_back_with_its_heads_and_view(to, name, tmp_path):
    options = {
        'model.backbone': dict(arch=SMALL_VIT, img_size=32),
        'preprocess.squash': True,
    }
    sizes = {'preprocess.resize': 40, 'preprocess.crop': 32}
    load_config('msn/vit_s', options, sizes).dump(config := tmp_path / 'config.py')
    selfsup.convert(f'random:{config}', to, tmp_path / name)
    before, after = (
        selfsup.load(each) for each in (f'random:{config}', tmp_path / name)
    )
    assert_same_features(*(e(e.preprocess(picture(0))[None]) for e in (after, before)))
