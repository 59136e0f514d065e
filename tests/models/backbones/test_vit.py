import pytest
import torch
from helpers import SMALL_VIT, pooled_from
from mmpretrain.models import VisionTransformer
from torch.utils.flop_counter import FlopCounterMode

from selfsup.models.backbones import MaskedViT
from selfsup.models.backbones.vit import ARCHS


@pytest.fixture
def pair():
    ours = MaskedViT(SMALL_VIT, img_size=28, patch_size=7).double()
    for parameter in ours.parameters():
        parameter.data.normal_(std=0.3)
    theirs = VisionTransformer(
        SMALL_VIT, img_size=28, patch_size=7, out_type='raw', patch_cfg=dict(padding=0)
    )
    theirs.double().load_state_dict(ours.state_dict())
    return ours, theirs


def gradients(model, output):
    weights = torch.arange(output.numel()).sin().view_as(output)
    values = torch.autograd.grad((output * weights).sum(), list(model.parameters()))
    return dict(zip(dict(model.named_parameters()), values, strict=True))


@pytest.mark.parametrize('size', [(28, 28), (14, 14), (24, 45)])
def test_features_and_gradients_are_mmpretrains(pair, size):
    ours, theirs = pair
    images = torch.randn(3, 3, *size, dtype=torch.float64)
    (tokens,) = theirs(images)
    close = dict(atol=1e-5, rtol=1e-5)  # mmpretrain resizes positions in float32
    torch.testing.assert_close(ours(images), tokens[:, 0], **close)
    torch.testing.assert_close(
        gradients(ours, ours(images)), gradients(theirs, tokens[:, 0]), **close
    )
    ours.pool = 'mean'
    torch.testing.assert_close(ours(images), tokens.mean(1), **close)
    patches = ours.feature_maps(images)[7]
    assert patches.shape[2:] == (size[0] // 7, size[1] // 7)
    torch.testing.assert_close(patches.flatten(2).mT, tokens[:, 1:], **close)


def test_masking_equals_dropping_tokens_after_the_positions(pair):
    ours, theirs = pair
    images = torch.randn(2, 3, 28, 35, dtype=torch.float64)
    keep = torch.tensor([[19, 0, 7], [3, 5, 11]])
    rows = torch.cat([torch.zeros(2, 1, dtype=int), keep + 1], dim=1)
    theirs.drop_after_pos.register_forward_hook(
        lambda module, inputs, tokens: tokens.take_along_dim(rows[..., None], dim=1)
    )
    expected = theirs(images)[0][:, 0]
    torch.testing.assert_close(
        pooled_from(ours, images, keep), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize('stem', [(), (4, 8)])
def test_keeping_every_patch_in_any_order_changes_nothing(stem):
    vit = MaskedViT(SMALL_VIT, 16, 4, stem_channels=stem)
    images, keep = torch.randn(2, 3, 18, 13), torch.rand(2, 12).argsort()
    torch.testing.assert_close(pooled_from(vit, images, keep), vit(images))


def test_dropped_patches_cost_nothing():
    vit = MaskedViT(SMALL_VIT, 64, 8)

    def flops(function, *inputs):
        with FlopCounterMode(display=False) as counter:
            function(*inputs)
        return counter.get_total_flops()

    masked = flops(pooled_from, vit, torch.randn(1, 3, 64, 64), torch.arange(16)[None])
    assert masked == flops(MaskedViT(SMALL_VIT, 32, 8), torch.randn(1, 3, 32, 32))


@pytest.mark.parametrize('name', ARCHS)
def test_named_sizes_are_mmpretrains(name):
    assert ARCHS[name]._asdict() == VisionTransformer.arch_zoo[name]


def test_initialisation_is_msns():
    vit = MaskedViT('deit-tiny')
    block = vit.layers[3]
    for weights in (vit.pos_embed, block.attn.qkv.weight, block.ffn.layers[1].weight):
        assert weights.std().item() == pytest.approx(0.02, rel=0.02)
    conv = vit.patch_embed.projection.weight
    assert conv.std().item() == pytest.approx((2 / 768) ** 0.5, rel=0.02)
    assert not block.attn.qkv.bias.any()
