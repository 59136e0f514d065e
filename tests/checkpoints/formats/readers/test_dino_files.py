"""The files of DINO, iBOT, DINOv2 and DINOv3, laid out as their code saves them."""

import argparse
import re

import pytest
import timm
import torch
import yaml
from foreign_weights import IMAGES, check, check_sizes, resizing, resnet, under, vit
from helpers import scrambled
from timm.layers import SwiGLUPacked
from timm.models import eva

import selfsup
from selfsup import UserError


def dino_run(teacher, student, arch, loss='dino_loss'):
    head = {'head.mlp.0.weight': IMAGES, 'head.last_layer.weight_g': IMAGES}
    online = under('backbone.', student) | head
    return {
        'student': {f'module.{key}': value for key, value in online.items()},
        'teacher': under('backbone.', teacher) | head,
        'optimizer': dict(state={0: dict(exp_avg=IMAGES)}),
        'args': argparse.Namespace(arch=arch),
        loss: dict(center=IMAGES),
    }


def test_a_dino_run_gives_its_teacher_unless_asked_otherwise(saved, capsys):
    teacher, student = vit(), vit()
    path = saved(dino_run(teacher, student, 'vit_tiny'))
    assert check_sizes(path, resizing(teacher, offset=0.1)).branch == 'teacher'
    check(path, student, 'online')
    assert 'Assuming' not in capsys.readouterr().err
    with pytest.raises(UserError, match='#num_heads='):
        selfsup.load(saved(dino_run(teacher, student, 'vit_of_a_fork')))


def test_a_dino_run_with_a_resnet(saved):
    teacher = resnet()
    check_sizes(saved(dino_run(teacher, teacher, 'resnet50')), teacher)


def test_a_dino_release(tmp_path):
    network = vit()
    torch.save(network.state_dict(), path := tmp_path / 'dino_deitsmall8_pretrain.pth')
    check_sizes(path, resizing(network, offset=0.1))


def test_an_ibot_run_and_its_extracted_backbone(saved, tmp_path):
    teacher, student = vit(), vit()
    contents = dino_run(teacher, student, 'vit_tiny', 'ibot_loss')
    contents['student']['module.backbone.masked_embed'] = token = torch.randn(1, 192)
    check_sizes(path := saved(contents), resizing(teacher, offset=0.1))
    assert torch.equal(check(path, student, 'online').backbone.mask_token, token)
    path = tmp_path / 'checkpoint_teacher.pth'
    torch.save(dict(state_dict=teacher.state_dict()), path)
    check_sizes(path, resizing(teacher, offset=0.1))


def dinov2(registers=False, swiglu=False, chunked=False):
    """Return a timm ViT, and its weights with DINOv2's keys."""
    mlp = dict(mlp_layer=SwiGLUPacked, act_layer=torch.nn.SiLU) if swiglu else {}
    network = vit(embed_dim=128, num_heads=2, depth=4, init_values=1.0, **mlp)
    state = dict(network.state_dict(), mask_token=torch.randn(1, 128))
    if registers:
        network.registers = [
            state.setdefault('register_tokens', torch.randn(1, 4, 128))
        ]
    if swiglu:
        state = {k.replace('fc1', 'w12').replace('fc2', 'w3'): state[k] for k in state}
    if chunked:
        state = {
            re.sub(r'^blocks\.(\d)', lambda m: f'blocks.{int(m[1]) // 2}.{m[1]}', k): v
            for k, v in state.items()
        }
    return network, state


@pytest.mark.parametrize('swiglu', [False, True])
@pytest.mark.parametrize('registers', [False, True])
def test_a_dinov2_release(registers, swiglu, saved):
    network, state = dinov2(registers, swiglu)
    how = dict(antialias=True) if registers else dict(offset=0.1)
    encoder = check_sizes(saved(state), resizing(network, **how))
    assert torch.equal(encoder.backbone.mask_token, state['mask_token'])
    assert encoder.preprocessing.crop == 224


def save_teacher(state, run):
    (folder := run / 'eval' / 'training_9').mkdir(parents=True)
    teacher = {f'backbone.{key}': value for key, value in state.items()}
    teacher['dino_head.mlp.0.weight'] = IMAGES
    torch.save(dict(teacher=teacher), path := folder / 'teacher_checkpoint.pth')
    return path


def write_config(run, crops=None, **student):
    config = dict(student=student, ibot={}, crops=crops)
    (run / 'config.yaml').write_text(yaml.safe_dump(config))


def test_a_dinov2_run_resizes_positions_as_its_config_says(tmp_path):
    network, state = dinov2(registers=True, chunked=True)
    path = save_teacher(state, tmp_path)
    check_sizes(path, resizing(network, offset=0.1))
    write_config(tmp_path, interpolate_offset=0.0, interpolate_antialias=True)
    check_sizes(path, resizing(network, antialias=True))
    write_config(tmp_path, interpolate_antialias=True)
    with pytest.raises(UserError, match='#position_resize='):
        selfsup.load(path)
    check(f'{path}#position_resize=offset', resizing(network))


def test_one_ranks_part_of_a_dinov2_run_is_refused(saved):
    with pytest.raises(UserError, match=r'teacher_checkpoint\.pth'):
        selfsup.load(saved(dict(model={'teacher.backbone._flat_param': IMAGES})))


def dinov3(name):
    """Return timm's DINOv3, and its weights with the official keys."""
    sizes = dict(embed_dim=64, depth=2, num_heads=4)
    network = scrambled(timm.create_model(name, global_pool='token', **sizes))
    periods = network.rope.periods.bfloat16()  # as in the releases
    network.rope.periods = periods.float()
    names = dict(
        reg_token='storage_tokens', gamma_1='ls1.gamma', gamma_2='ls2.gamma',
        fc1_g='w1', fc1_x='w2',
    )  # fmt: skip
    if hasattr(network.blocks[0].mlp, 'fc1_g'):
        names['fc2'] = 'w3'
    state = {
        '.'.join(names.get(part, part) for part in key.split('.')): value
        for key, value in network.state_dict().items()
    }
    for block in ('blocks.0.attn.', 'blocks.1.attn.'):
        if (query := state.pop(f'{block}q_bias', None)) is not None:
            biases = [query, torch.randn(64), state.pop(f'{block}v_bias')]
            state[f'{block}qkv.bias'] = torch.cat(biases)
            mask = torch.tensor([1.0, 0, 1]).repeat_interleave(64)
            state[f'{block}qkv.bias_mask'] = mask
    state |= {'rope_embed.periods': periods, 'mask_token': torch.zeros(1, 64)}
    # timm's converter for the official files must accept these keys.
    network.load_state_dict(eva.checkpoint_filter_fn(dict(state), network))
    return network, state


@pytest.mark.parametrize(
    'name',
    [
        'vit_small_patch16_dinov3_qkvb',
        'vit_small_plus_patch16_dinov3_qkvb',
        'vit_7b_patch16_dinov3',
    ],
)
def test_a_dinov3_release(name, saved):
    network, state = dinov3(name)
    encoder = check_sizes(saved(state), network)
    assert encoder.config['rope_base'] == 100
    assert encoder.config['norm_eps'] == 1e-5
    assert torch.equal(encoder.backbone.rope_periods, network.rope.periods)


def test_dinov3s_satellite_weights_have_their_own_statistics(saved, tmp_path):
    network, state = dinov3('vit_small_patch16_dinov3_qkvb')
    state['local_cls_norm.weight'] = torch.ones(64)
    path = tmp_path / 'dinov3_vitl16_pretrain_sat493m-eadcf0ff.pth'
    torch.save(state, path)
    assert check(path, network).preprocessing.mean[2] == 0.296
    with pytest.raises(UserError, match='#statistics=sat493m'):
        selfsup.load(path := saved(state))
    assert check(f'{path}#statistics=sat493m', network).preprocessing.std[2] == 0.143


def test_a_dinov3_run_takes_its_settings_from_its_config(tmp_path):
    network, state = dinov3('vit_small_patch16_dinov3_qkvb')
    check(path := save_teacher(state, tmp_path), network)
    crops = dict(rgb_mean=[0.5] * 3, rgb_std=[0.2] * 3)
    write_config(tmp_path, crops, norm_layer='layernorm')
    encoder = selfsup.load(path)
    assert (encoder.config['norm_eps'], encoder.preprocessing.std[0]) == (1e-6, 0.2)
    write_config(tmp_path, pos_embed_rope_normalize_coords='max')
    with pytest.raises(UserError, match="only 'separate'"):
        selfsup.load(path)
