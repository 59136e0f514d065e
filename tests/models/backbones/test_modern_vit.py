"""The ViT's options for DINOv2 and DINOv3, against torch and plain formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_VIT, pooled_from, scrambled
from hypothesis import given
from hypothesis import strategies as st

from selfsup.models.backbones import MaskedViT
from selfsup.models.layers import DropPath, drop_path
from selfsup.models.layers.drop_path import draw_drop_paths
from selfsup.ops.positions import RESIZE_MODES, resize_positions

MODERN = dict(layer_scale=0.1, num_registers=2, swiglu=True, rope_base=100)
GRIDS = st.tuples(st.integers(2, 12), st.integers(2, 12))


@pytest.mark.parametrize('mode', RESIZE_MODES)
@given(old=GRIDS, new=GRIDS)
def test_positions_are_resized_as_torch_does(mode, old, new):
    positions = torch.randn(math.prod(old), 3, dtype=torch.float64)
    how = dict(size=new, antialias=mode == 'antialias')
    if mode == 'offset' and new != old:
        how = dict(scale_factor=[(n + 0.1) / o for n, o in zip(new, old, strict=True)])
    expected = F.interpolate(positions.T.view(1, 3, *old), mode='bicubic', **how)
    actual = resize_positions(positions, old, new, mode)
    torch.testing.assert_close(actual, expected[0].flatten(1).T)


def by_formula(vit, image, kept):
    """CLS and patches of one image, with rotations as complex multiplications."""
    patches = vit.patch_embed.projection(image)
    _, rows, columns = patches.shape
    x = torch.cat(
        [vit.cls_token[0], vit.register_tokens[0], patches.flatten(1).T[kept]]
    )
    y = (kept // columns + 0.5) / rows, (kept % columns + 0.5) / columns
    angles = [2 * math.pi * (2 * c - 1) / p for c in y for p in vit.rope_periods]
    turns = torch.exp(1j * F.pad(torch.stack(angles, dim=1).double(), (0, 0, 3, 0)))
    for block in vit.layers:
        q, k, v = block.attn.qkv(block.ln1(x)).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        q, k = (torch.complex(*each.chunk(2, -1)) * turns for each in (q, k))
        mixed = ((q @ k.conj().mT).real / 8**0.5).softmax(-1) @ v
        mixed = block.attn.proj(mixed.transpose(0, 1).flatten(1))
        x = x + block.attn.gamma1.weight * mixed
        gate, value = block.ffn.layers[0](block.ln2(x)).chunk(2, -1)
        gated = block.ffn.layers[1](gate * gate.sigmoid() * value)
        x = x + block.ffn.gamma2.weight * gated
    return vit.ln1(x[0]), vit.ln1(x[3:])


def test_rotary_positions_registers_swiglu_and_layer_scale_follow_their_formulas(
    float64,
):
    vit = MaskedViT(SMALL_VIT, 16, 4, **MODERN)
    torch.testing.assert_close(vit.rope_periods, torch.tensor([1.0, 10]))
    vit, images = scrambled(vit), torch.randn(1, 3, 12, 20)
    cls, patches = by_formula(vit, images[0], torch.arange(15))
    found = vit.extract(images, ['pooled', 'patches'])
    torch.testing.assert_close(
        (found['pooled'][0], found['patches'][0]), (cls, patches)
    )
    torch.testing.assert_close(vit(images)[0], cls)
    kept = torch.tensor([14, 3, 7])
    visible = pooled_from(vit, images, kept[None])
    torch.testing.assert_close(visible[0], by_formula(vit, images[0], kept)[0])


@pytest.mark.parametrize('options', [{}, MODERN])
@pytest.mark.parametrize('count', [1, 12])
def test_skipping_dropped_samples_changes_no_value_or_gradient(
    options, count, float64, monkeypatch
):
    vit = MaskedViT(
        SMALL_VIT, 8, 4, drop_path_rate=0.6, uniform_drop_path=True, **options
    )
    layers = [layer for layer in vit.modules() if isinstance(layer, DropPath)]
    assert [layer.rate for layer in layers] == [0.6] * 4
    draw_drop_paths(layers, torch.arange(count))
    vit, images, rows = scrambled(vit).train(), torch.randn(count, 3, 8, 8), []
    for block in vit.layers:
        for norm in (block.ln1, block.ln2):
            norm.register_forward_hook(lambda *call: rows.append(len(call[-1])))

    def run():
        output = vit(images)
        return output, torch.autograd.grad(output.sin().sum(), [*vit.parameters()])

    skipping = run()
    assert rows == [layer.scale.count_nonzero() for layer in layers]
    assert sum(rows) < 4 * count
    monkeypatch.setattr(drop_path, '_MIN_RATE_TO_SKIP', 1)
    torch.testing.assert_close(skipping, run())


def test_each_init_has_the_scale_of_its_source():
    def build(init):
        arch = dict(SMALL_VIT, embed_dims=128, num_layers=1)
        vit = MaskedViT(arch, init=init)
        weights = vit.patch_embed.projection.weight, vit.layers[0].attn.qkv.weight
        return pytest.approx([weight.std().item() for weight in weights], rel=0.02)

    assert build('normal') == [(2 / 768) ** 0.5, 0.02]
    assert build('dino') == [(1 / (3 * 768)) ** 0.5, 0.02]
    assert build('mocov3') == [(2 / (768 + 128)) ** 0.5, (1 / 128) ** 0.5]
