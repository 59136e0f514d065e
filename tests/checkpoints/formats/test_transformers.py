import pytest
import torch
import transformers
from helpers import assert_same_features, scrambled
from safetensors.torch import load_file, save_file

import selfsup
from selfsup import UserError

SMALL = dict(
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=32,
    patch_size=8,
)
GATED = dict(use_gated_mlp=True, hidden_act='silu')
NO_BIASES = {f'{name}_bias': False for name in ('query', 'value', 'proj', 'mlp')}


def network(kind, head='Model', **options):
    config = getattr(transformers, f'{kind}Config')(**SMALL, **options)
    return scrambled(getattr(transformers, kind + head)(config))


@pytest.mark.parametrize('published_keys', [True, False])
@pytest.mark.parametrize(
    ('kind', 'options'),
    [
        ('ViT', dict(intermediate_size=24, qkv_bias=False)),
        ('Dinov2', {}),
        ('Dinov2', dict(use_swiglu_ffn=True, use_mask_token=False)),
        ('Dinov2WithRegisters', dict(head='ForImageClassification')),
        ('Dinov2WithRegisters', dict(use_swiglu_ffn=True, num_register_tokens=1)),
        ('DINOv3ViT', dict(intermediate_size=24, rope_theta=123.0, key_bias=True)),
        ('DINOv3ViT', dict(intermediate_size=24, num_register_tokens=4, **GATED)),
        ('DINOv3ViT', dict(intermediate_size=24, **GATED, **NO_BIASES)),
    ],
)
@torch.no_grad()
def test_a_vit_has_the_same_tokens(kind, options, published_keys, tmp_path):
    theirs = network(kind, **options)
    theirs.save_pretrained(tmp_path, save_original_format=published_keys)
    ours = selfsup.load(tmp_path).backbone
    sizes = dict(interpolate_pos_encoding=True) if kind == 'ViT' else {}
    body = theirs.base_model if 'head' in options else theirs
    for size in [(32, 32), (24, 56)]:
        tokens = body(images := torch.randn(2, 3, *size), **sizes).last_hidden_state
        assert_same_features(ours(images), tokens[:, 0])
        patches = ours.extract(images, ['patches'])['patches']
        assert_same_features(patches, tokens[:, 1 + ours.num_registers :])


def test_layer_scales_and_the_mask_token_are_kept(tmp_path):
    theirs = network('Dinov2')
    theirs.save_pretrained(tmp_path)
    ours = selfsup.load(tmp_path).backbone
    assert torch.equal(ours.mask_token, theirs.embeddings.mask_token)
    scale = load_file(tmp_path / 'model.safetensors')
    scale = scale['encoder.layer.1.layer_scale2.lambda1']
    assert torch.equal(ours.layers[1].ffn.gamma2.weight, scale)


def test_only_a_bias_that_the_config_turns_off_may_be_missing(tmp_path):
    network('DINOv3ViT', intermediate_size=24).save_pretrained(tmp_path)
    state = load_file(tmp_path / 'model.safetensors')
    del state['layer.1.attention.v_proj.bias']
    save_file(state, tmp_path / 'model.safetensors')
    with pytest.raises(UserError, match=r'Missing key.*layers\.1\.attn\.qkv\.bias'):
        selfsup.load(tmp_path)


def test_a_gate_with_another_activation_is_refused(tmp_path):
    theirs = network('DINOv3ViT', intermediate_size=24, use_gated_mlp=True)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="hidden_act='gelu', but only 'silu'"):
        selfsup.load(tmp_path)
