from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
from helpers import assert_same_features, picture, scrambled
from PIL import Image

import selfsup
from selfsup import UserError
from selfsup.models.backbones import MaskedViT

SMALL = dict(img_size=32, patch_size=8, embed_dim=24, depth=2, num_heads=3)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub, with the weights that are put under 'state'."""
    served = {}
    monkeypatch.setattr(
        timm.models._builder,
        'load_state_dict_from_hf',
        lambda *_, **__: dict(served['state']),
    )
    return served


@pytest.mark.parametrize(
    'name', ['test_resnet.r160_in1k', 'test_vit', 'xcit_nano_12_p16_224']
)
def test_features_are_those_of_timms_own_pipeline(name, hub):
    hub['state'] = timm.create_model(name).state_dict()
    theirs = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(theirs)
    )
    encoder, image = selfsup.load(f'timm:{name}'), picture(0, 300, 411)
    inputs = encoder.preprocess(image), transform(Image.fromarray(image))
    assert np.abs((inputs[0] - inputs[1]).numpy()).mean() < 0.01
    torch.testing.assert_close(
        encoder(inputs[1][None]), theirs(inputs[1][None]), atol=1e-4, rtol=1e-4
    )


def test_a_squashed_view_keeps_the_whole_image(hub):
    name = 'convnextv2_nano.fcmae_ft_in22k_in1k_384'
    theirs = timm.create_model(name)
    hub['state'] = theirs.state_dict()
    config = timm.data.resolve_model_data_config(theirs)
    assert config['crop_mode'] == 'squash'
    image = picture(0, 300, 511)
    expected = timm.data.create_transform(**config)(Image.fromarray(image))
    assert (
        selfsup.load(f'timm:{name}').preprocess(image) - expected
    ).abs().mean() < 0.01


def test_mistakes_are_named(hub):
    with pytest.raises(UserError, match=r"Did you mean 'resnet50\.a1_in1k'"):
        selfsup.load('timm:resnet50.a1_in1')
    hub['state'] = timm.create_model('test_vit').state_dict()
    with pytest.raises(UserError, match=r'timm:test_resnet.*Missing key'):
        selfsup.load('timm:test_resnet')


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('vit_small_patch14_dinov2', {}),
        ('vit_small_patch14_reg4_dinov2', {}),
        ('vit_giant_patch14_reg4_dinov2', {}),
        ('vit_tiny_patch16_224', dict(reg_tokens=2, qkv_bias=False)),
        ('deit3_small_patch16_224', {}),
        ('vit_small_patch16_dinov3', {}),
        ('vit_small_plus_patch16_dinov3_qkvb', dict(global_pool='token')),
    ],
)
@torch.no_grad()
def test_a_modern_vit_becomes_ours(name, options, tmp_path):
    options = SMALL | options
    theirs = scrambled(timm.create_model(name, dynamic_img_size=True, **options))
    timm.models.save_for_hf(theirs, tmp_path, model_args=options)
    ours = selfsup.load(tmp_path).backbone
    assert isinstance(ours, MaskedViT)
    for size in [(32, 32), (24, 56)]:
        tokens = theirs.forward_features(images := torch.randn(2, 3, *size))
        assert_same_features(ours(images), theirs.forward_head(tokens, pre_logits=True))
        patches = ours.extract(images, ['patches'])['patches']
        assert_same_features(patches, tokens[:, theirs.num_prefix_tokens :])


@pytest.mark.parametrize(
    ('name', 'options', 'arguments'),
    [
        ('test_resnet', {}, dict(in_chans=1)),
        ('test_resnet', {}, {}),
        ('test_resnet', {}, dict(input_size=[1, 32, 32], mean=[0.4], std=[0.2])),
        ('vit_tiny_patch16_224', SMALL, dict(in_chans=1, img_size=32)),
        ('deit_tiny_distilled_patch16_224', SMALL, dict(img_size=32)),
        ('deit_tiny_distilled_patch16_224', SMALL, dict(input_size=[1, 32, 32])),
    ],
)
@torch.no_grad()
def test_a_run_with_one_channel_or_two_classifiers(name, options, arguments, tmp_path):
    channels = 3 if arguments == dict(img_size=32) else 1
    theirs = timm.create_model(name, in_chans=channels, num_classes=5, **options)
    arguments = Namespace(model=name, model_kwargs=options, **arguments)
    state = scrambled(theirs).state_dict()
    contents = dict(arch=name, version=2, state_dict=state, args=arguments)
    torch.save(contents, tmp_path / 'last.pth.tar')
    encoder = selfsup.load(tmp_path / 'last.pth.tar')
    images = encoder.preprocess(picture(0)[..., :channels])[None]
    expected = theirs.forward_head(theirs.forward_features(images), pre_logits=True)
    assert_same_features(encoder(images), expected)
