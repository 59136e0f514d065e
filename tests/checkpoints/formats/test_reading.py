"""Each source's layout, built around a network from another library."""

import argparse
import json
import lzma
import os
import pickle
from collections import defaultdict

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from foreign_weights import IMAGES, VIT, check, openmmlab, resnet, under, vit
from helpers import ROOT, SMALL_VIT, assert_same_features, picture, scrambled
from mmpretrain import models as mm
from PIL import Image
from safetensors.torch import save_file

import selfsup
from selfsup import UserError
from selfsup.models.backbones import MaskedViT, ResNet


def test_simsiam_in_torchs_old_format(saved):
    network = resnet()
    state = under('module.encoder.', network, 'fc.0.weight', 'fc.6.bias')
    state['module.predictor.0.weight'] = torch.zeros(3)
    contents = dict(epoch=100, arch='resnet50', state_dict=state, optimizer={})
    check(saved(contents, _use_new_zipfile_serialization=False), network)


def test_pic(saved):
    network = resnet()
    state = under('module.encoder.', network, 'fc1.weight', 'fc2.bias')
    state['module.sim_matrix'] = torch.zeros(9, 4)
    scheduler = defaultdict(list, milestones={1, 2})
    check(
        saved(dict(opt=argparse.Namespace(lr=1), model=state, scheduler=scheduler)),
        network,
    )


def test_msn_gives_the_target_unless_asked_otherwise(saved):
    target, online = vit(), vit()
    states = [under('module.', each, 'fc.fc1.weight') for each in (target, online)]
    path = saved(dict(target_encoder=states[0], encoder=states[1], prototypes=IMAGES))
    assert check(path, target).backbone.maskable
    check(path, online, 'online')
    with pytest.raises(UserError, match="Unknown branch 'online'"):
        selfsup.load(saved(dict(target_encoder=states[0])), branch='online')


def test_solo_learn_with_its_cifar_stem(saved, capsys):
    networks = resnet(), resnet()
    for network in networks:
        network.conv1 = torch.nn.Conv2d(3, 64, 3, 1, 2, bias=False)
        network.maxpool = torch.nn.Identity()
    state = under('backbone.', networks[0]) | under('momentum_backbone.', networks[1])
    state['classifier.weight'] = IMAGES
    path = saved({'state_dict': state, 'pytorch-lightning_version': '2.1.0'})
    assert check(path, networks[0]).preprocessing.crop == 32
    check(path, networks[1], 'teacher')
    assert 'does not say how images are normalised' in capsys.readouterr().err
    path.with_name('args.json').write_text('{"data": {"dataset": "cifar100"}}')
    assert selfsup.load(path).preprocessing.mean[0] == 0.5071
    with pytest.raises(UserError, match='#stem_padding='):
        selfsup.load(path := saved(networks[0].state_dict()))
    check(f'{path}#stem_padding=2', networks[0])


def test_torchvision_with_the_names_that_it_published(saved):
    network = resnet()
    state = under('', network, 'fc.weight')
    check(saved({k: v for k, v in state.items() if 'num_batches' not in k}), network)
    network = scrambled(torchvision.models.VisionTransformer(64, 16, 2, 3, 192, 768))
    state = network.state_dict()
    network.heads = torch.nn.Identity()
    check(f'{saved(state)}#num_heads=3', network)
    older = {
        k.replace('mlp.0', 'mlp.linear_1').replace('mlp.3', 'mlp.linear_2'): v
        for k, v in state.items()
    }
    check(f'{saved(older)}#num_heads=3', network)


def test_timm_as_a_file_and_as_a_folder(tmp_path):
    network = vit()
    save_file(under('', network, 'head.weight'), tmp_path / 'vit.safetensors')
    check(f'{tmp_path}/vit.safetensors#num_heads=3', network)
    # The second has a ResNet's names and shapes, and other features.
    for name, options, native in [
        ('test_vit', dict(img_size=64, num_heads=4), True),
        ('resnet18', dict(layers=(1, 1, 1, 1), act_layer='silu'), False),
    ]:
        network = scrambled(timm.create_model(name, **options))
        timm.models._hub.save_for_hf(network, tmp_path / name, model_args=options)
        network.reset_classifier(0)
        encoder = check(tmp_path / name, network)
        assert isinstance(encoder.backbone, MaskedViT | ResNet) == native
        assert tuple(encoder.preprocessing.std) == network.pretrained_cfg['std']


def test_mmselfsups_byol_with_the_stride_where_its_config_says(saved):
    options = dict(depth=50, stem_channels=8, base_channels=8, style='caffe')
    online, target = (
        scrambled(torch.nn.Sequential(mm.ResNet(**options))) for _ in 'ab'
    )
    state = under('backbone.', online[0]) | under('target_net.module.0.', target[0])
    backbone = dict(
        options, type='ResNet', out_indices=[4], norm_cfg=dict(type='SyncBN')
    )
    path = saved(
        openmmlab(state | {'neck.fc0.weight': IMAGES}, backbone, bgr_to_rgb=True)
    )
    encoder = check(path, lambda x: online(x)[-1].mean((2, 3)))
    check(path, lambda x: target(x)[-1].mean((2, 3)), 'teacher')
    assert encoder.config['style'] == 'caffe'
    assert encoder.preprocessing.mean == [100 / 255, 110 / 255, 120 / 255]


def test_an_mmpretrain_model_that_took_bgr_now_takes_rgb(saved):
    options = dict(arch=SMALL_VIT, img_size=64)
    network = scrambled(torch.nn.Sequential(mm.VisionTransformer(**options)))
    path = saved(
        openmmlab(
            under('backbone.', network[0]),
            dict(options, type='VisionTransformer'),
            to_rgb=False,
        )
    )
    encoder = check(path, lambda x: network(x.flip(1))[-1])
    assert isinstance(encoder.backbone, MaskedViT)
    assert encoder.preprocessing.std == [70 / 255, 60 / 255, 50 / 255]


def test_mmpretrains_other_backbones_are_read_as_they_are(saved):
    network = scrambled(torch.nn.Sequential(mm.MobileNetV2(widen_factor=0.25)))
    backbone = dict(type='MobileNetV2', widen_factor=0.25)
    path = saved(openmmlab(under('backbone.', network[0]), backbone, to_rgb=True))
    check(path, lambda x: network(x)[-1].mean((2, 3)))


RESNET = dict(
    embedding_size=8, hidden_sizes=[32, 64, 128, 256], downsample_in_bottleneck=True
)


@pytest.mark.parametrize(
    ('kind', 'options', 'processor'),
    [
        ('ViT', dict(VIT, intermediate_size=24), dict(size=32)),
        (
            'ViTMSN',
            dict(VIT, intermediate_size=24),
            dict(size=dict(height=32, width=32)),
        ),
        ('Dinov2', VIT, dict(size=dict(shortest_edge=40), crop_size=32)),
        ('ResNet', RESNET, dict(size=dict(shortest_edge=32))),
    ],
)
@torch.no_grad()
def test_transformers_with_its_processor(kind, options, processor, tmp_path):
    config = getattr(transformers, f'{kind}Config')(**options)
    model = scrambled(getattr(transformers, f'{kind}ForImageClassification')(config))
    family = dict(Dinov2='Bit', ResNet='ConvNext').get(kind, 'ViT')
    processor = getattr(transformers, f'{family}ImageProcessor')(**processor)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    def pooled(images):
        if kind == 'ResNet':
            return model.base_model(images).pooler_output.flatten(1)
        sizes = {} if kind == 'Dinov2' else dict(interpolate_pos_encoding=True)
        return model.base_model(images, **sizes).last_hidden_state[:, 0]

    encoder = check(tmp_path, pooled)  # at twice the size of its positions
    theirs = processor(Image.fromarray(picture(0, 80, 120)), return_tensors='pt')
    ours = encoder.preprocess(picture(0, 80, 120))
    assert (ours - theirs['pixel_values'][0]).abs().mean() < 0.02
    about = json.loads((tmp_path / 'config.json').read_text())
    (tmp_path / 'config.json').write_text(json.dumps(dict(about, hidden_act='silu')))
    with pytest.raises(UserError, match="hidden_act='silu'"):
        selfsup.load(tmp_path)


def check_against_haiku(path, features):
    arrays = {
        name: torch.from_numpy(x).float() for name, x in np.load(features).items()
    }
    for branch in ('online', 'teacher'):
        for size in (48, 33):
            images = arrays[f'images_{size}'].permute(0, 3, 1, 2)
            check(path, lambda _: arrays[f'{branch}_{size}'], branch, images)  # noqa: B023


def test_byol_against_features_that_haiku_computed(tmp_path, images):
    stored, path = ROOT / 'tests/assets/byol', tmp_path / 'byol.pkl'
    path.write_bytes(whole := lzma.decompress((stored / 'byol.pkl.xz').read_bytes()))
    check_against_haiku(path, stored / 'features.npz')
    with pytest.raises(UserError, match='SAME padding'):
        selfsup.convert(path, 'torchvision', tmp_path / 'out.pth')
    # The padding survives pretraining and our own checkpoint.
    options = {'train_dataloader.num_workers': 0, 'optim_wrapper.optimizer.lr': 0}
    how = dict(data=images, batch_size=8, epochs=0.4, cfg_options=options)
    run = selfsup.train('byol/tiny', init=path, work_dir=tmp_path / 'run', **how)
    teacher = selfsup.load(run, branch='teacher').backbone
    assert teacher.style == 'haiku'
    assert torch.equal(teacher.conv1.weight, selfsup.load(path).backbone.conv1.weight)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match='truncated'):
        selfsup.load(path)


@pytest.mark.downstream
def test_byols_full_resnet50_against_haiku(tmp_path, environment):
    script = ROOT / 'tests/assets/make_byol_checkpoint.py'
    environment('haiku')(script, 64, tmp_path)
    check_against_haiku(tmp_path / 'byol.pkl', tmp_path / 'features.npz')


@pytest.mark.downstream
@pytest.mark.parametrize(
    'name',
    ['microsoft/resnet-50', 'google/vit-base-patch16-224', 'facebook/dinov2-small'],
)
@torch.no_grad()
def test_published_weights_against_transformers(name):
    model, encoder = (
        transformers.AutoModel.from_pretrained(name),
        selfsup.load(f'hf:{name}'),
    )
    processor, image = (
        transformers.AutoImageProcessor.from_pretrained(name),
        picture(0, 300, 400),
    )
    inputs = processor(Image.fromarray(image), return_tensors='pt')['pixel_values']
    output = model(inputs)
    pooled = (
        output.pooler_output.flatten(1)
        if 'resnet' in name
        else output.last_hidden_state[:, 0]
    )
    assert_same_features(encoder(inputs), pooled)
    assert (
        torch.cosine_similarity(encoder(encoder.preprocess(image)[None]), pooled)
        > 0.999
    )


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (lambda s: s.pop('layer2.0.bn1.bias'), r'Missing key.*layer2\.0\.bn1\.bias'),
        (
            lambda s: s.update({'layer1.0.se.weight': IMAGES}),
            r'Unexpected key.*se\.weight',
        ),
        (
            lambda s: s.update({'layer3.0.conv1.weight': IMAGES}),
            'size mismatch for layer3',
        ),
        (
            lambda s: [s.pop(k) for k in list(s) if 'layer4' in k],
            r'stages of \(1, 1, 1, 0\)',
        ),
        (lambda s: s.pop('conv1.weight'), 'no backbone that we know'),
    ],
)
def test_a_file_that_partly_matches_is_refused(edit, message, saved):
    edit(state := resnet().state_dict())
    with pytest.raises(UserError, match=message):
        selfsup.load(saved(state))


def test_a_vit_that_the_file_does_not_pin_down_is_refused(saved):
    with pytest.raises(UserError, match='how many heads'):
        selfsup.load(saved(vit(mlp_ratio=3).state_dict()))
    with pytest.raises(UserError, match=r'Unexpected key.*fc_norm'):
        selfsup.load(f'{saved(vit(global_pool="avg").state_dict())}#num_heads=3')
    with pytest.raises(UserError, match='size mismatch for pos_embed'):  # 3·5 + 1 = 4²
        selfsup.load(f'{saved(vit(img_size=(48, 80)).state_dict())}#num_heads=3')
    state = {k: v for k, v in vit().state_dict().items() if 'blocks.0' not in k}
    with pytest.raises(UserError, match='do not fit'):
        selfsup.load(f'{saved(state)}#num_heads=3')


@pytest.mark.parametrize('how', ['zip', 'old', 'pickle', 'config'])
def test_nothing_in_a_file_is_run(how, saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    network = resnet()
    contents = dict(state_dict=network.state_dict(), opt=MakesFolder())
    if how == 'config':
        contents['meta'] = dict(
            cfg=f'import os\nmodel = os.mkdir({str(tmp_path / "ran")!r})'
        )
    path = saved(contents, _use_new_zipfile_serialization=how != 'old')
    if how == 'pickle':
        path.write_bytes(pickle.dumps(dict(experiment_state=MakesFolder())))
        with pytest.raises(UserError, match='not laid out as BYOL'):
            selfsup.load(path)
    else:
        check(path, network)
    assert not (tmp_path / 'ran').exists()


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / 'x.pth'
    # torch no longer has a public way to write TorchScript.
    torch.jit._trace.trace(torch.nn.Linear(1, 1), torch.zeros(1))._c.save(str(path))
    with pytest.raises(UserError, match='TorchScript'):
        selfsup.load(path)
    path.write_text('version https://git-lfs.github.com/spec/v1')
    with pytest.raises(UserError, match='git lfs pull'):
        selfsup.load(path)
    path.write_text('<html>404</html>')
    with pytest.raises(UserError, match='not a checkpoint'):
        selfsup.load(path)
