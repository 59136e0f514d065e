import json
from dataclasses import asdict

import pytest
import timm
import torch
import transformers
from helpers import SMALL_VIT, assert_same_features, picture, scrambled
from PIL import Image

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats import torchvision, writing
from selfsup.checkpoints.formats.selfsup import write_encoder
from selfsup.cli.main import main
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

VIEW = Preprocess(40, 32, 'bicubic', [0.3, 0.4, 0.5], [0.2, 0.25, 0.3])
VIT = dict(type='MaskedViT', arch=SMALL_VIT, img_size=32, patch_size=8)
DINOV2 = dict(VIT, layer_scale=1.0, mask_token=True)
DINOV3 = dict(DINOV2, rope_base=100, num_registers=4, norm_eps=1e-5)
SMALL_TIMM = dict(img_size=32, patch_size=8, embed_dim=24, depth=1, num_heads=3)
BACKBONES = {
    'resnet18': dict(type='ResNet', depth=18),
    'cifar': dict(type='ResNet', depth=10, cifar_stem=True),
    'narrow': dict(type='ResNet', depth=50, width=1 / 8, style='caffe'),
    'vit': VIT,
    'mean': dict(VIT, pool='mean', norm_eps=1e-2),
    'stem': dict(VIT, stem_channels=[4, 8, 8]),
    'ibot': dict(VIT, mask_token=True),
    'dinov2': DINOV2,
    'official': dict(DINOV2, position_resize='offset', img_size=48),
    'registers': dict(DINOV2, num_registers=2, position_resize='antialias'),
    'giant': dict(VIT, arch=dict(SMALL_VIT, feedforward_channels=48), swiglu=True),
    'dinov3': DINOV3,
    'gated': dict(
        DINOV3, swiglu=True, pool='patches', layer_scale=None, num_registers=0
    ),
    'all_tokens': dict(DINOV2, num_registers=2, pool='mean'),
    'odd_mlp': dict(VIT, arch=dict(SMALL_VIT, feedforward_channels=20), swiglu=True),
    'eva': dict(type='timm.eva02_tiny_patch14_224', **SMALL_TIMM),
    'beit': dict(type='timm.beit_base_patch16_224', **SMALL_TIMM),
    'timm': dict(type='timm.test_vit', img_size=32),
    'other': dict(type='timm.test_efficientnet'),
    'mmpretrain': dict(
        type='mmpretrain.VisionTransformer', arch=SMALL_VIT, img_size=32
    ),
}
ENDINGS = dict(transformers='', detectron2='.pkl', onnx='.onnx')


@pytest.fixture
def weights(tmp_path):
    def write(name, period_factor=1):
        backbone = build_backbone(BACKBONES[name])
        periods = getattr(backbone, 'rope_periods', torch.ones(1))
        kept = periods * period_factor
        scrambled(backbone)
        periods.copy_(kept)
        write_encoder(
            Encoder(backbone, BACKBONES[name], VIEW, '', 'online'), tmp_path / 'in.pth'
        )
        return tmp_path / 'in.pth'

    return write


@pytest.mark.parametrize(
    ('to', 'name'),
    [
        (to, name)
        for to, names in dict(
            torchvision='resnet18 cifar vit timm mmpretrain ibot dinov2 official',
            timm='resnet18 cifar vit mean other mmpretrain',
            transformers='resnet18 narrow vit mean timm',
            mmpretrain='resnet18 narrow vit mean timm mmpretrain ibot dinov2 official',
            onnx='cifar',
            selfsup='stem other',
        ).items()
        for name in names.split()
    ],
)
@torch.no_grad()
def test_the_printed_lines_give_our_features(to, name, weights, tmp_path, capsys):
    source, out = weights(name), tmp_path / f"it's out{ENDINGS.get(to, '.pth')}"
    main(['convert', str(source), '--to', to, '--out', str(out)])
    summary, lines = capsys.readouterr().out.rsplit('\n\n', 1)
    assert f'Checked in {to}' in summary
    names = dict(images=torch.randn(1, 3, 32, 32))
    exec(lines, names)
    features = torch.as_tensor(names['features'])
    pooled = features.mean((2, 3)) if features.ndim == 4 else features
    assert_same_features(pooled, selfsup.load(source)(names['images']))
    assert sorted(tmp_path.iterdir()) == [source, out]


@pytest.mark.parametrize(
    ('to', 'ending'),
    [('timm', ''), ('transformers', ''), ('mmpretrain', '.pth'), ('selfsup', '.pt')],
)
@pytest.mark.parametrize('name', ['resnet18', 'vit'])
@torch.no_grad()
def test_an_export_carries_its_preprocessing(to, ending, name, weights, tmp_path):
    source, image = selfsup.load(weights(name)), picture(0, 60, 90)
    path = selfsup.convert(source.source, to, tmp_path / f'out{ending}')['path']
    again, inputs = selfsup.load(path), source.preprocess(image)
    torch.testing.assert_close(again.preprocess(image), inputs)
    assert_same_features(again(inputs[None]), source(inputs[None]))
    if to == 'timm':
        config = timm.data.resolve_model_data_config(
            timm.create_model(f'local-dir:{path}')
        )
        theirs = timm.data.create_transform(**config)(Image.fromarray(image))
    elif to == 'transformers':
        processor = transformers.AutoImageProcessor.from_pretrained(path)
        theirs = processor(Image.fromarray(image), return_tensors='pt')['pixel_values'][
            0
        ]
    else:
        return
    assert (theirs - inputs).abs().mean() < 0.02


@pytest.mark.parametrize(
    ('to', 'name', 'model', 'any_size'),
    [
        ('transformers', 'ibot', 'ViTModel', True),
        ('transformers', 'timm', 'ViTModel', False),
        ('transformers', 'dinov2', 'Dinov2Model', True),
        ('transformers', 'official', 'Dinov2Model', False),
        ('transformers', 'giant', 'Dinov2Model', True),
        ('transformers', 'registers', 'Dinov2WithRegistersModel', True),
        ('transformers', 'all_tokens', 'Dinov2WithRegistersModel', False),
        ('transformers', 'dinov3', 'DINOv3ViTModel', True),
        ('transformers', 'gated', 'DINOv3ViTModel', True),
        ('timm', 'ibot', 'VisionTransformer', False),
        ('timm', 'dinov2', 'VisionTransformer', False),
        ('timm', 'official', 'VisionTransformer', False),
        ('timm', 'giant', 'VisionTransformer', False),
        ('timm', 'odd_mlp', 'VisionTransformer', False),
        ('timm', 'registers', 'VisionTransformer', True),
        ('timm', 'dinov3', 'Eva', True),
        ('timm', 'gated', 'Eva', True),
        ('timm', 'eva', 'Eva', True),
    ],
)
@torch.no_grad()
def test_a_modern_vit_as_a_folder(to, name, model, any_size, weights, tmp_path, capsys):
    source = selfsup.load(weights(name))
    result = selfsup.convert(source.source, to, tmp_path / 'out')
    assert len(result['errors']) == 1 + any_size
    assert ('only at 32×32 px' in capsys.readouterr().out) != any_size
    images = torch.randn(2, 3, *((24, 56) if any_size else (32, 32)))
    exec(result['lines'], names := dict(images=images))
    assert type(names['model']).__name__ == model
    assert_same_features(names['features'], source(images))
    # transformers' config has no setting for the pooling.
    if to == 'timm' or 'pool' not in BACKBONES[name]:
        assert_same_features(selfsup.load(result['path'])(images), source(images))


@pytest.mark.parametrize('to', ['timm', 'torchvision', 'mmpretrain'])
@torch.no_grad()
def test_a_dinov2_is_read_back_from_a_file(to, weights, tmp_path):
    source, images = weights('dinov2'), torch.randn(2, 3, 32, 32)
    path = selfsup.convert(source, to, tmp_path / 'out.pth')['path']
    assert_same_features(selfsup.load(path)(images), selfsup.load(source)(images))


def test_stored_rotary_periods_are_exported_or_refused(weights, tmp_path):
    source = weights('dinov3', period_factor=1.003)
    assert len(selfsup.convert(source, 'timm', tmp_path / 'out.pth')['errors']) == 2
    for to in ('timm', 'transformers'):
        with pytest.raises(UserError, match='rotary periods'):
            selfsup.convert(source, to, tmp_path / 'out')


@pytest.mark.parametrize(
    'name', ['stem', 'official', 'registers', 'gated', 'timm', 'eva', 'mmpretrain']
)
@pytest.mark.slow
@torch.no_grad()
def test_a_vit_in_onnx_takes_any_size(name, weights, tmp_path):
    source = selfsup.load(weights(name))
    lines = selfsup.convert(source.source, 'onnx', tmp_path / 'out.onnx')['lines']
    for size in [(32, 32), (48, 48), (16, 24), (50, 71)]:
        exec(lines, names := dict(images=torch.randn(1, 3, *size)))
        features = torch.as_tensor(names['features'])
        assert_same_features(features, source(names['images']))


@pytest.mark.slow
def test_an_onnx_graph_of_one_size_says_so(weights, tmp_path, capsys):
    selfsup.convert(weights('beit'), 'onnx', tmp_path / 'out.onnx')
    assert 'only at 32×32 px' in capsys.readouterr().out


@pytest.mark.parametrize(
    'to', ['timm', 'torchvision', pytest.param('onnx', marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_vit_is_exported_for_another_size(to, weights, tmp_path):
    source, out = weights('vit'), tmp_path / f'out{ENDINGS.get(to, ".pth")}'
    options = dict(preprocess=dict(resize=56, crop=56))
    names = dict(images=torch.randn(2, 3, 56, 56))
    exec(selfsup.convert(source, to, out, cfg_options=options)['lines'], names)
    expected = selfsup.load(source)(names['images'])
    assert_same_features(torch.as_tensor(names['features']), expected)
    if to == 'onnx':
        stored = json.loads(
            names['session'].get_modelmeta().custom_metadata_map['preprocess']
        )
        assert asdict(Preprocess(**stored)) == asdict(
            VIEW.changed(options['preprocess'])
        )


def test_the_export_is_the_branch_that_the_method_evaluates(trained, tmp_path):
    for branch in (None, 'online'):
        path = selfsup.convert(
            trained, 'selfsup', tmp_path / f'{branch}.pth', branch=branch
        )['path']
        expected = selfsup.load(trained, branch=branch or 'teacher')
        assert selfsup.load(path).fingerprint() == expected.fingerprint()
    assert set(torch.load(path)) == {
        'format',
        'version',
        'encoder',
        'state_dict',
        'picked_on',
    }


@pytest.mark.parametrize(
    ('fault', 'message'), [('swap', 'other features'), ('drop', 'Missing key')]
)
def test_a_wrong_export_is_caught_and_not_kept(
    fault, message, weights, tmp_path, monkeypatch
):
    def faulty(backbone, layer_scale):
        state = backbone.state_dict()
        query, key, value = state.pop(name := 'layers.0.attn.qkv.weight').chunk(3)
        return state | (
            {name: torch.cat([key, query, value])} if fault == 'swap' else {}
        )

    monkeypatch.setattr(torchvision, 'vit_state', faulty)
    with pytest.raises(UserError, match=message):
        selfsup.convert(source := weights('vit'), 'torchvision', tmp_path / 'out.pth')
    assert list(tmp_path.iterdir()) == [source]


def test_an_unchecked_export_says_so(weights, tmp_path, capsys):
    result = selfsup.convert(weights('resnet18'), 'detectron2', tmp_path / 'out.pkl')
    assert (
        'errors' not in result
        and 'NOT checked in detectron2' in capsys.readouterr().out
    )


def test_mistakes_are_named(weights, tmp_path):
    out = tmp_path / 'out.pth'
    for name, to, message in [
        ('stem', 'timm', 'timm has no ViT with a convolutional stem'),
        ('registers', 'torchvision', 'has no ViT with registers'),
        ('giant', 'mmpretrain', 'has no ViT with a SwiGLU MLP'),
        ('dinov3', 'mmseg', 'has no ViT with rotary positions'),
        ('all_tokens', 'timm', 'that averages CLS and the patches'),
        ('narrow', 'torchvision', 'ResNet of this width'),
        ('other', 'mmdet', r'mmdet has no timm\.test_efficientnet'),
        ('vit', 'detectron2', r'must be a \.pkl file'),
        ('vit', 'torchvison', "Did you mean 'torchvision'"),
    ]:
        with pytest.raises(UserError, match=message):
            selfsup.convert(weights(name), to, out)
    with pytest.raises(UserError, match='SwiGLU and this MLP width'):
        selfsup.convert(weights('odd_mlp'), 'transformers', tmp_path / 'out')
    with pytest.raises(UserError, match='exists'):
        selfsup.convert(weights('vit'), 'selfsup', tmp_path / 'in.pth')


@pytest.mark.downstream
@pytest.mark.parametrize('to', writing.WRITERS)
@pytest.mark.parametrize(
    'name',
    [
        'our resnet',
        'our vit',
        'timm:resnet50.a1_in1k',
        'hf:google/vit-base-patch16-224',
    ],
)
def test_trained_weights_in_each_real_target(
    to, name, pretrained, environment, tmp_path
):
    home = dict(mmdet='openmmlab', mmseg='openmmlab', detectron2='detectron2').get(to)
    python, is_vit = home and environment(home).python, 'vit' in name
    out = tmp_path / f'out{ENDINGS.get(to, ".pth")}'
    if is_vit and to == 'detectron2':
        with pytest.raises(UserError, match='No release of detectron2 has a ViT'):
            selfsup.convert(pretrained(name), to, out)
        python = environment(home)
        assert (
            python('-c', 'import detectron2.modeling as m; print("ViT" in dir(m))')
            == 'False\n'
        )
        return
    errors = selfsup.convert(pretrained(name), to, out, python=python)['errors']
    if is_vit and len(errors) == 1:  # a target that takes one size
        options = dict(preprocess=dict(resize=288, crop=288))
        other = out.with_stem('larger')
        errors |= selfsup.convert(pretrained(name), to, other, cfg_options=options)[
            'errors'
        ]
    print(to, name, errors)
    assert max(errors.values()) < 1e-4 and len(errors) > is_vit
