"""MMPreTrain, MMSelfSup, mmdet and mmseg: a `state_dict`, and the config in `meta`."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from selfsup.checkpoints.formats.builtin_backbones import (
    BuiltinBackbone,
    builtin_equivalent,
)
from selfsup.checkpoints.formats.export import (
    Export,
    last_map,
    plain,
    pooling,
    refuse,
    state_of,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    load_strict,
    vit_blocks,
    with_prefix,
)
from selfsup.checkpoints.formats.trust import check_backbone_config
from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError
from selfsup.models.backbones import MaskedViT, ResNet, build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess
from selfsup.transforms.geometry import INTERPOLATIONS

_MMSEG_VIT = Renaming(
    vit_blocks('layers.#.attn.attn.', qkv='in_proj_', proj='out_proj.')
)
_NOT_GEOMETRIC = ('Load', 'Pack', 'Normalize', 'Collect', 'ImageToTensor', 'ToTensor')
# How a backbone was used in its run, as opposed to what it computes.
_OF_THE_RUN = ('out_indices', 'frozen_stages', 'norm_eval', 'with_cp', '_scope_')


def stored_config(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain values in a checkpoint's config. It is parsed, never run."""
    meta = contents.get('meta')
    text = meta.get('cfg') or meta.get('config') if isinstance(meta, dict) else None
    values = {}
    with suppress(SyntaxError, TypeError, ValueError):
        for line in ast.parse(text or '').body:
            if isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Name):
                with suppress(ValueError):
                    values[line.targets[0].id] = _literal(line.value)
    return values


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    return ast.literal_eval(node)


def twin(adapter: Any) -> BuiltinBackbone | None:
    """Return our backbone that equals an mmpretrain one. We share its names."""
    return builtin_equivalent(
        adapter.network.state_dict(), adapter.network, adapter.eval()
    )


def read_backbone(
    config: Mapping[str, Any], state: State, source: object
) -> BuiltinBackbone:
    """Build the backbone that the stored config names, as mmpretrain has it."""
    options = {
        k: v for k, v in config['model']['backbone'].items() if k not in _OF_THE_RUN
    }
    options['type'] = 'mmpretrain.' + options['type'].rpartition('.')[2]
    if 'SyncBN' in options.get('norm_cfg', {}).get('type', ''):
        options['norm_cfg'] = dict(options['norm_cfg'], type='BN')
    options = check_backbone_config(options, [])
    adapter: Any = build_backbone(options)
    load_strict(adapter.network, state, source)
    if _takes_bgr(config):
        first = next(p for p in adapter.parameters() if p.ndim == 4 and p.shape[1] == 3)
        first.data = first.data.flip(1)
    return twin(adapter) or (adapter, options)


def _data_preprocessor(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config['model'].get('data_preprocessor') or config.get(
        'data_preprocessor', {}
    )


def _takes_bgr(config: Mapping[str, Any]) -> bool:
    given = _data_preprocessor(config)
    converts = given.get('to_rgb') or given.get('bgr_to_rgb')
    # Files are read as BGR, but CIFAR's arrays are RGB, so converting makes those BGR.
    cifar = 'CIFAR' in str(config.get('train_dataloader'))
    return len(given.get('mean') or ()) == 3 and bool(converts) == cifar


def read_statistics(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Preprocess` that the stored normalisation gives, if any."""
    given = _data_preprocessor(config)
    if not given.get('mean'):
        return {}
    step = -1 if _takes_bgr(config) else 1
    values = {key: given[key][::step] for key in ('mean', 'std')}
    view = Preprocess.from_file_units(config.get('value_range', (0, 255)), **values)
    return dict(mean=view.mean, std=view.std, value_range=view.value_range)


def read_test_view(config: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return the fields of `Preprocess` that the stored test pipeline gives, if any."""
    loader = config.get('val_dataloader') or config.get('test_dataloader') or {}
    pipeline = loader.get('dataset', {}).get('pipeline', [])
    steps = [dict(each, type=each['type'].rpartition('.')[2]) for each in pipeline]
    steps = [each for each in steps if not each['type'].startswith(_NOT_GEOMETRIC)]
    if not steps:
        return {}
    view = _resizing(first := steps[0])
    if view and [each['type'] for each in steps[1:]] == ['CenterCrop']:
        view['crop'] = _square_side(steps[1]['crop_size'])
    elif len(steps) > 1:
        view = {}
    if not view or None in view.values() or view['interpolation'] not in INTERPOLATIONS:
        raise UserError(
            f'{source} has a test view that we lack ({first["type"]}, ...). Give one '
            'by ending its name with #resize=256,crop=224.'
        )
    return view


def _resizing(step: Mapping[str, Any]) -> dict[str, Any]:
    view = dict(interpolation=step.get('interpolation', 'bilinear'), squash=False)
    if step['type'] == 'ResizeEdge' and step.get('edge', 'short') == 'short':
        return dict(view, resize=step['scale'], crop=step['scale'])
    if step['type'] == 'Resize' and not step.get('keep_ratio'):
        side = _square_side(step.get('scale'))
        return dict(view, resize=side, crop=side, squash=True)
    if step['type'] == 'EfficientNetCenterCrop':
        crop, kernel = step['crop_size'], step.get('interpolation', 'bicubic')
        resize = crop + step.get('crop_padding', 32)
        return dict(view, resize=resize, crop=crop, interpolation=kernel)
    return {}


def _square_side(size: Any) -> int | None:
    sides = set(size) if isinstance(size, list | tuple) else {size}
    return sides.pop() if len(sides) == 1 else None


def write(library: str, encoder: Encoder, path: Path) -> Export:
    prepare_mmpretrain()  # for the check
    state, classifies = state_of(encoder.backbone), library == 'mmpretrain'
    expected, output = last_map(encoder.backbone), ''
    if classifies and encoder.library == 'mmpretrain':
        config = dict(encoder.config_with(None))
        config['type'] = config['type'].removeprefix('mmpretrain.')
        state = with_prefix(state, 'network.')
        expected = partial(_last_output, encoder.backbone)
    elif isinstance(backbone := plain(encoder, library), ResNet):
        config = _resnet(backbone, library)
    elif library == 'mmseg':
        config, state = _mmseg_vit(backbone), _MMSEG_VIT.theirs(state)
    elif classifies:
        config, expected, output = _vit(backbone), backbone, ''
        if backbone.pool != 'cls':
            config['out_type'], output = 'raw', pooling(backbone)
    else:
        config = dict(_vit(backbone), out_type='featmap')
        config['type'] = 'mmpretrain.VisionTransformer'

    # A whole classifier's names for mmpretrain, whose tools expect them.
    prefix = 'backbone.' * classifies
    order = 'to_rgb' if classifies else 'bgr_to_rgb'
    view = encoder.preprocessing
    normalisation = {**view.in_file_units(), order: len(view.mean) == 3}
    torch.save(
        dict(
            state_dict={prefix + key: value for key, value in state.items()},
            meta=dict(cfg=_config_text(config, normalisation, view)),
        ),
        path,
    )
    weights = "torch.load(path, weights_only=True)['state_dict']"
    holder = 'torch.nn.ModuleDict(dict(backbone=model))' if classifies else 'model'
    lines = [
        f'import torch, {library}.models',
        f'from {library}.registry import MODELS',
        f'backbone = {config!r}',
        f'data_preprocessor = {normalisation!r}',
        f'model = MODELS.build(dict(backbone, _scope_={library!r}))',
        f'{holder}.load_state_dict({weights})',
        'model.eval()',
        f'features = model(images)[-1]{output}',
    ]
    return Export(
        lines, expected, any_size=type(encoder.backbone) in (ResNet, MaskedViT)
    )


def _last_output(adapter: Any, images: torch.Tensor) -> torch.Tensor:
    return adapter.network(images)[-1]


def _config_text(backbone: dict, normalisation: dict, view: Preprocess) -> str:
    resize = dict(type='ResizeEdge', scale=view.resize)
    if view.squash:
        resize = dict(type='Resize', scale=(view.resize, view.resize))
    pipeline = [
        dict(resize, interpolation=view.interpolation),
        dict(type='CenterCrop', crop_size=view.crop),
    ]
    values = dict(
        model=dict(backbone=backbone),
        data_preprocessor=normalisation,
        value_range=view.value_range,
        val_dataloader=dict(dataset=dict(pipeline=pipeline)),
    )
    return ''.join(f'{key} = {value!r}\n' for key, value in values.items())


def _resnet(resnet: ResNet, library: str) -> dict[str, Any]:
    refuse(library, f'ResNet-{resnet.depth}', unless=resnet.depth not in (10, 200))
    if library != 'mmpretrain':
        refuse(library, 'ResNet with a 3×3 stem', unless=not resnet.cifar_stem)
    return dict(
        type='ResNet_CIFAR' if resnet.cifar_stem else 'ResNet',
        depth=resnet.depth,
        in_channels=resnet.in_channels,
        stem_channels=resnet.conv1.out_channels,
        base_channels=resnet.conv1.out_channels,
        style=resnet.style,
    )


def _sizes(vit: MaskedViT) -> dict[str, Any]:
    return dict(
        type='VisionTransformer',
        img_size=vit.img_size,
        patch_size=vit.patch_size,
        in_channels=vit.in_channels,
        norm_cfg=dict(type='LN', eps=vit.norm_eps),
    )


def _vit(vit: MaskedViT) -> dict[str, Any]:
    return dict(_sizes(vit), arch=vit.arch._asdict())


def _mmseg_vit(vit: MaskedViT) -> dict[str, Any]:
    width, depth, heads, hidden = vit.arch
    refuse('mmseg', 'ViT with this MLP width', unless=hidden % width == 0)
    arch = dict(embed_dims=width, num_layers=depth, num_heads=heads)
    norms = dict(patch_bias=True, final_norm=True)  # It has neither by default.
    return dict(_sizes(vit), **arch, mlp_ratio=hidden // width, **norms)
