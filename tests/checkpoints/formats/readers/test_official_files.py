"""The files of MAE, MoCo, SwAV, VICReg and Barlow Twins, as their code saves them."""

import argparse

import pytest
import torch
from foreign_weights import IMAGES, check, check_sizes, resizing, resnet, under, vit


@pytest.fixture(autouse=True)
def nothing_is_assumed(capsys):
    yield
    assert 'Assuming' not in capsys.readouterr().err


def test_mae_with_and_without_its_decoder(saved, tmp_path):
    network = vit()
    decoder = ('mask_token', 'decoder_pos_embed', 'decoder_blocks.0.norm1.weight')
    args = argparse.Namespace(model='mae_vit_base_patch16')
    path = saved(dict(model=under('', network, *decoder), epoch=9, args=args))
    assert 'mask_token' not in check_sizes(path, resizing(network)).config
    path = tmp_path / 'mae_pretrain_vit_base.pth'
    torch.save(dict(model=network.state_dict()), path)
    check(path, network)


def test_moco_v2(saved):
    query, key = resnet(), resnet()
    state = under('module.encoder_q.', query, 'fc.0.weight', 'fc.2.weight')
    state |= under('module.encoder_k.', key) | {'module.queue': IMAGES}
    path = saved(dict(epoch=200, arch='resnet50', state_dict=state))
    check_sizes(path, query)
    check(path, key, 'teacher')


def test_moco_v3s_vit_s_has_12_heads(saved):
    base, momentum = (vit(embed_dim=384, num_heads=12, depth=1) for _ in 'ab')
    state = under('module.base_encoder.', base, 'head.0.weight')
    state |= under('module.momentum_encoder.', momentum, 'head.0.weight')
    state['module.predictor.0.weight'] = IMAGES
    path = saved(dict(epoch=300, arch='vit_small', state_dict=state))
    check_sizes(path, resizing(base))
    check(path, momentum, 'teacher')


@pytest.mark.parametrize('is_run', [False, True])
def test_swav_with_its_padding_layer_and_std(is_run, saved):
    network = resnet()
    state = under('module.', network, 'projection_head.0.weight', 'prototypes.weight')
    network.conv1.padding = (2, 2)
    padded = torch.nn.Sequential(torch.nn.ConstantPad2d(1, 0.0), network)
    path = saved(dict(epoch=9, state_dict=state, optimizer={}) if is_run else state)
    assert check_sizes(path, padded).preprocessing.std[0] == 0.228


@pytest.mark.parametrize('extra', [{}, {'module.bn.running_mean': IMAGES}])
def test_vicreg_and_barlow_twins(extra, saved):
    network = resnet()
    state = under('module.backbone.', network) | {'module.projector.0.weight': IMAGES}
    check_sizes(saved(dict(epoch=9, model=state | extra, optimizer={})), network)
