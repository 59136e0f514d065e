"""MAE beside transformers' `ViTMAEForPreTraining`."""

import math

import pytest
import torch
from helpers import (
    SMALL_VIT,
    assert_same_weights,
    log_of,
    random_view,
    scrambled,
    train_small,
)

import selfsup
from selfsup import UserError
from selfsup.config import load_config
from selfsup.models.algorithms import MAE
from selfsup.models.algorithms.base import build_algorithm
from selfsup.ops.positions import sincos_positions
from selfsup.structures import ViewShape


def small_mae(channels=3, norm_pix=True):
    vit = dict(type='MaskedViT', arch=SMALL_VIT, img_size=16, patch_size=4, init='mae')
    head = dict(
        type='MAEHead', embed_dims=8, num_layers=2, num_heads=2, norm_pix=norm_pix
    )
    mae = MAE(dict(vit, in_channels=channels), head)
    mae.prepare({'image': ViewShape(1, 16, 16)}, 9)
    return mae


def their_mae(channels, norm_pix):
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    sizes = dict(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    sizes |= {f'decoder_{key}': value for key, value in sizes.items()}
    sizes |= dict(decoder_hidden_size=8)
    how = dict(image_size=16, patch_size=4, layer_norm_eps=1e-6, norm_pix_loss=norm_pix)
    model = ViTMAEForPreTraining(ViTMAEConfig(**sizes, **how, num_channels=channels))
    # Its constructor leaves the positions at 0. These are its own sine-cosine ones.
    model.vit.embeddings.patch_embeddings.projection._is_hf_initialized = False
    model.vit.embeddings.initialize_weights()
    model.decoder.initialize_weights(16)
    return model.double()


def matching_layers(ours, theirs):
    """Yield each of our layers or weights with those of theirs that it concatenates."""
    vit, head, decoder = ours.online.backbone, ours.head, theirs.decoder
    yield (
        vit.patch_embed.projection,
        [theirs.vit.embeddings.patch_embeddings.projection],
    )
    yield vit.cls_token, [theirs.vit.embeddings.cls_token]
    yield vit.ln1, [theirs.vit.layernorm]
    yield head.embed, [decoder.decoder_embed]
    yield head.mask_token, [decoder.mask_token]
    yield head.norm, [decoder.decoder_norm]
    yield head.predict, [decoder.decoder_pred]
    blocks = [*theirs.vit.layers, *decoder.decoder_layers]
    for own, other in zip([*vit.layers, *head.layers], blocks, strict=True):
        attention = other.attention
        yield own.attn.qkv, [attention.q_proj, attention.k_proj, attention.v_proj]
        yield own.attn.proj, [attention.o_proj]
        yield own.ln1, [other.layernorm_before]
        yield own.ln2, [other.layernorm_after]
        yield own.ffn.layers[0][0], [other.mlp.fc1]
        yield own.ffn.layers[1], [other.mlp.fc2]


def matching_weights(ours, theirs):
    for own, others in matching_layers(ours, theirs):
        if isinstance(own, torch.Tensor):
            yield own, others
        else:
            yield own.weight, [each.weight for each in others]
            yield own.bias, [each.bias for each in others]


@pytest.mark.parametrize(
    ('channels', 'norm_pix', 'micro_batch'), [(3, True, None), (5, False, 2)]
)
def test_loss_and_gradients_equal_transformers(channels, norm_pix, micro_batch):
    ours, theirs = small_mae(channels, norm_pix).double(), their_mae(channels, norm_pix)
    positions = ours.online.backbone.pos_embed.clone()  # Each side keeps its own.
    scrambled(ours).online.backbone.pos_embed.copy_(positions)
    ours.train().online.micro_batch = micro_batch
    pairs = list(matching_weights(ours, theirs))
    assert {own for own, _ in pairs} == {
        p for p in ours.parameters() if p.requires_grad
    }
    for own, others in pairs:
        for other, part in zip(others, own.data.chunk(len(others)), strict=True):
            other.data.copy_(part)
    view = random_view(1, 5, 16)._replace(
        images=torch.randn(1, 5, channels, 16, 16).double()
    )
    hidden = ours.online.draw_mask(ours.mask, view).hidden[0]

    loss = ours.loss({'views': {'image': view}})['loss']
    expected = theirs(view.images[0], noise=hidden.double())
    assert torch.equal(expected.mask.bool(), hidden)
    torch.testing.assert_close(loss, expected.loss, atol=1e-6, rtol=0)
    (loss + expected.loss).backward()
    for own, others in pairs:
        gradient = torch.cat([each.grad for each in others])
        torch.testing.assert_close(own.grad, gradient, atol=1e-6, rtol=1e-5)


def test_the_recipe_is_the_papers():
    cfg = load_config('mae/vit_b')
    mae = build_algorithm(cfg.to_dict()['model'])
    mae.prepare({'image': ViewShape(1, 224, 224)}, 9)
    # The released code reports 111.66 M trained parameters.
    trained = sum(p.numel() for p in mae.parameters() if p.requires_grad)
    assert round(trained / 1e6, 2) == 111.66
    assert mae.mask.count_kept((14, 14)) == 49
    vit = mae.online.backbone
    for layer in (vit.patch_embed.projection, vit.layers[3].attn.qkv, mae.head.predict):
        bound = math.sqrt(6 / sum(layer.weight.flatten(1).shape))
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=1e-3)


def test_chunks_give_the_same_weights_and_the_positions_stay(images, tmp_path, float64):
    whole = train_small('mae/tiny', images, tmp_path / 'whole')
    chunked = train_small('mae/tiny', images, tmp_path / 'chunked', {'micro_batch': 3})
    assert_same_weights(whole, chunked, atol=1e-7)
    positions = selfsup.load(whole).backbone.pos_embed
    assert torch.equal(positions[0, 1:], sincos_positions((8, 8), 16))
    assert positions.requires_grad and 'COLLAPSE' not in log_of(whole)


def test_timms_vit_works_and_other_networks_and_sizes_are_refused(images, tmp_path):
    vit = dict(type='timm.vit_tiny_patch16_224', img_size=32, depth=1, embed_dim=12)
    train_small(
        'mae/tiny', images, tmp_path / 'timm', {'model.backbone': vit}, epochs=0.3
    )
    assert selfsup.load(tmp_path / 'timm').out_channels == 12
    for options, words in (
        ({'model.backbone': dict(type='ResNet', depth=10)}, 'plain ViT'),
        ({'views.image.transforms.0.size': 30}, '4 px patches'),
    ):
        with pytest.raises(UserError, match=words):
            train_small('mae/tiny', images, tmp_path / 'refused', options)
