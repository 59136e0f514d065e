"""Every self-supervised model of mmpretrain, built by its own code."""

import copy

import pytest
import torch
from foreign_weights import IMAGES, OTHER_IMAGES, check, check_sizes, openmmlab, under
from helpers import assert_same_features, scrambled
from mmengine.registry import DefaultScope
from mmpretrain import models as mm
from mmpretrain.models.utils import SparseHelper
from mmpretrain.registry import MODELS
from torch import nn

import selfsup
from selfsup import UserError
from selfsup.models.backbones import MaskedViT, ResNet

ARCH = dict(embed_dims=32, num_layers=2, num_heads=4, feedforward_channels=48)
VIT = dict(arch=ARCH, img_size=64, patch_size=16)
HIVIT = dict(arch=dict(embed_dims=32, depths=[1, 1, 7], num_heads=2), img_size=64)
STAGES = dict(embed_dims=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 2, 2])
RESNET = dict(type='ResNet', depth=18, stem_channels=8, base_channels=8)


@pytest.fixture(autouse=True)
def mmpretrain_scope():
    """An earlier run in this process leaves selfsup as the default scope."""
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        yield


def cls_token(outputs):
    return outputs[-1][:, 0]


def all_tokens(outputs):
    return outputs[-1].mean(1)


def last_map(outputs):
    return outputs[-1].mean((2, 3))


def last(outputs):
    return outputs[-1]


# For each method: its backbone, how its output is pooled, and our equivalent class.
METHODS = [
    ('MAE', dict(VIT, type='MAEViT', mask_ratio=0.75), cls_token, MaskedViT),
    ('MAE', dict(HIVIT, type='MAEHiViT'), last_map, None),
    ('EVA', dict(VIT, type='MAEViT'), cls_token, MaskedViT),
    ('MFF', dict(VIT, type='MFFViT', out_indices=[0, 1]), cls_token, MaskedViT),
    ('MILAN', dict(VIT, type='MILANViT'), cls_token, MaskedViT),
    ('MaskFeat', dict(VIT, type='MaskFeatViT'), all_tokens, MaskedViT),
    ('MoCoV3', dict(VIT, type='MoCoV3ViT', stop_grad_conv1=True), last, MaskedViT),
    ('BEiT', dict(VIT, type='BEiTPretrainViT'), all_tokens, None),
    (
        'BEiT',
        dict(VIT, type='BEiTPretrainViT', final_norm=False, out_indices=[0, 1]),
        all_tokens,
        None,
    ),
    (
        'CAE',
        dict(VIT, type='CAEPretrainViT', layer_scale_init_value=0.1),
        all_tokens,
        None,
    ),
    ('iTPN', dict(HIVIT, type='iTPNHiViT'), last_map, None),
    (
        'iTPN',
        dict(HIVIT, type='iTPNHiViT', reconstruction_type='clip', rpe=True),
        last_map,
        None,
    ),
    (
        'SimMIM',
        dict(
            type='SimMIMSwinTransformer', arch=STAGES, img_size=64, pad_small_map=True
        ),
        last_map,
        None,
    ),
    (
        'MixMIM',
        dict(
            type='MixMIMPretrainTransformer',
            arch=STAGES,
            img_size=64,
            window_size=[4, 4, 4, 2],
        ),
        last,
        None,
    ),
    *[
        (name, RESNET, last_map, ResNet)
        for name in (
            'BarlowTwins',
            'BYOL',
            'DenseCL',
            'MoCo',
            'SimCLR',
            'SimSiam',
            'SwAV',
        )
    ],
]
TEACHERS = dict(
    BYOL='target_net',
    DenseCL='encoder_k',
    MoCo='encoder_k',
    MoCoV3='momentum_encoder',
    CAE='teacher',
)


def build(method, backbone):
    """Build a method with stand-ins for its neck and head, which are never read."""
    parts = dict(neck=nn.Linear(2, 2), head=nn.Linear(2, 2))
    if method == 'MixMIM':  # It edits the configs of these parts.
        parts = dict(
            neck=dict(
                type='MixMIMPretrainDecoder',
                embed_dim=8,
                decoder_embed_dim=16,
                decoder_depth=1,
                encoder_stride=32,
            ),
            head=dict(
                type='MixMIMPretrainHead',
                loss=dict(type='PixelReconstructionLoss', criterion='L2'),
            ),
        )
    elif method in ('DenseCL', 'MoCo'):
        parts['queue_len'] = 4
    return scrambled(getattr(mm, method)(copy.deepcopy(backbone), **parts))


def test_every_method_is_covered():
    methods = {
        name
        for name, kind in MODELS.module_dict.items()
        if isinstance(kind, type) and issubclass(kind, mm.BaseSelfSupervisor)
    }
    assert methods == {'SparK', *(row[0] for row in METHODS)}


@pytest.mark.parametrize(
    ('method', 'backbone', 'pool', 'builtin'),
    METHODS,
    ids=[f'{row[0]}-{row[1]["type"]}' for row in METHODS],
)
@torch.no_grad()
def test_a_self_supervised_model(method, backbone, pool, builtin, saved):
    model = build(method, backbone)
    if method == 'MFF':  # Its own `extract_feat` masks patches, by mistake.
        model.extract_feat = lambda x: mm.MAEViT.forward(model.backbone, x, None)
    path = saved(openmmlab(model.state_dict(), backbone, to_rgb=True))
    encoder = check(path, lambda x: pool(model.extract_feat(x)))
    assert isinstance(encoder.backbone, builtin) if builtin else encoder.library
    # These have relative positions for one size, in mmpretrain too.
    if method not in ('BEiT', 'MixMIM') and not backbone.get('rpe'):
        expected = pool(model.extract_feat(OTHER_IMAGES))
        assert_same_features(encoder(OTHER_IMAGES), expected)
    if method == 'CAE':
        check(path, lambda x: pool(model.teacher(x, None)), 'teacher')
    elif method in TEACHERS:
        teacher = getattr(model, TEACHERS[method]).module[0]
        check(path, lambda x: pool(teacher(x)), 'teacher')


@pytest.mark.parametrize(
    'backbone',
    [
        dict(RESNET, type='SparseResNet', norm_cfg=dict(type='SparseBatchNorm2d')),
        dict(
            type='SparseConvNeXt',
            arch=dict(depths=[1] * 4, channels=[8, 8, 16, 16]),
            gap_before_output=False,
            use_grn=True,
        ),
    ],
    ids=lambda backbone: backbone['type'],
)
def test_spark_gives_the_features_of_an_unmasked_image(backbone, saved, monkeypatch):
    backbone = dict(backbone, out_indices=(0, 1, 2, 3))
    network = MODELS.build(dict(copy.deepcopy(backbone), _scope_='mmpretrain'))
    scrambled(network)
    state = under('backbone.', network) | {'mask_tokens.0': IMAGES}

    def features(images):
        side = images.shape[-1] // 32
        visible = torch.ones(len(images), 1, side, side, dtype=torch.bool)
        monkeypatch.setattr(SparseHelper, '_cur_active', visible)
        pooled = last_map(network(images))
        if 'arch' in backbone:  # the untrained final norm of the dense ConvNeXt
            return nn.functional.layer_norm(pooled, pooled.shape[1:], eps=1e-6)
        return pooled

    path = saved(openmmlab(state, backbone, to_rgb=True))
    check_sizes(path, features, other=torch.randn(2, 3, 96, 96))


@pytest.mark.parametrize('name', ['CLIPGenerator', 'MAE', 'os.system'])
def test_only_backbones_are_built_from_a_stored_config(name, saved):
    path = saved(openmmlab({'backbone.weight': IMAGES}, dict(type=name)))
    with pytest.raises(UserError, match='not registered'):
        selfsup.load(path)
