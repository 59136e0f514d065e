import numpy as np
import pytest
import timm
import torch
from helpers import picture
from PIL import Image

import selfsup
from selfsup import UserError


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
