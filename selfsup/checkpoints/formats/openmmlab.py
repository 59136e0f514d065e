"""Read and write checkpoints of MMPreTrain, MMSelfSup, mmdet and mmseg.

They contain a `state_dict`, and the text of the config in `meta`.
"""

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
    last_feature_map,
    pooling_code,
    refuse,
    standard_backbone,
    state_of,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    load_strict,
    strip_prefix,
    vit_blocks,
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
# Options that describe how a run used the backbone, not what the backbone computes.
_RUN_OPTIONS = ('out_indices', 'frozen_stages', 'norm_eval', 'with_cp', '_scope_')


def stored_config(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the literal values in a checkpoint's config, without executing it."""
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
    """Evaluate a literal, like `ast.literal_eval`, but also accept `dict(...)`."""
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    return ast.literal_eval(node)


def as_builtin(adapter: Any) -> BuiltinBackbone | None:
    """Return the built-in equivalent of a wrapped mmpretrain backbone, if any.

    The built-in backbones use mmpretrain's keys, so no renaming is needed.
    """
    return builtin_equivalent(
        adapter.network.state_dict(), adapter.network, adapter.eval()
    )


def read_backbone(
    config: Mapping[str, Any], state: State, source: object
) -> BuiltinBackbone:
    """Build the mmpretrain backbone in the stored config, and load `state`.

    Weights for BGR input are converted to RGB. The built-in equivalent is returned if
    there is one.
    """
    options = {
        k: v for k, v in config['model']['backbone'].items() if k not in _RUN_OPTIONS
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
    return as_builtin(adapter) or (adapter, options)


def _data_preprocessor(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config['model'].get('data_preprocessor') or config.get(
        'data_preprocessor', {}
    )


def _takes_bgr(config: Mapping[str, Any]) -> bool:
    """Return whether the network was trained on BGR images."""
    preprocessor = _data_preprocessor(config)
    converts = preprocessor.get('to_rgb') or preprocessor.get('bgr_to_rgb')
    # Image files are decoded as BGR, so swapping the channels gives RGB. CIFAR's arrays
    # are RGB, so swapping gives BGR.
    cifar = 'CIFAR' in str(config.get('train_dataloader'))
    return len(preprocessor.get('mean') or ()) == 3 and bool(converts) == cifar


def read_statistics(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Preprocess` fields for the stored normalisation, if there is one."""
    preprocessor = _data_preprocessor(config)
    if not preprocessor.get('mean'):
        return {}
    step = -1 if _takes_bgr(config) else 1
    values = {key: preprocessor[key][::step] for key in ('mean', 'std')}
    preprocess = Preprocess.from_file_units(
        config.get('value_range', (0, 255)), **values
    )
    return dict(
        mean=preprocess.mean, std=preprocess.std, value_range=preprocess.value_range
    )


def read_test_view(config: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return the `Preprocess` fields for the stored test pipeline, if there is one."""
    loader = config.get('val_dataloader') or config.get('test_dataloader') or {}
    pipeline = loader.get('dataset', {}).get('pipeline', [])
    steps = [dict(step, type=step['type'].rpartition('.')[2]) for step in pipeline]
    steps = [step for step in steps if not step['type'].startswith(_NOT_GEOMETRIC)]
    if not steps:
        return {}
    fields = _resize_fields(first := steps[0])
    if fields and [step['type'] for step in steps[1:]] == ['CenterCrop']:
        fields['crop'] = _square_side(steps[1]['crop_size'])
    elif len(steps) > 1:
        fields = {}
    if (
        not fields
        or None in fields.values()
        or fields['interpolation'] not in INTERPOLATIONS
    ):
        raise UserError(
            f'{source} has a test pipeline that selfsup does not support '
            f'({first["type"]}, ...). Set the sizes by appending options to the path, '
            'as in #resize=256,crop=224.'
        )
    return fields


def _resize_fields(step: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Preprocess` fields for a resize step, or {} if it is unsupported."""
    fields = dict(interpolation=step.get('interpolation', 'bilinear'), squash=False)
    if step['type'] == 'ResizeEdge' and step.get('edge', 'short') == 'short':
        return dict(fields, resize=step['scale'], crop=step['scale'])
    if step['type'] == 'Resize' and not step.get('keep_ratio'):
        side = _square_side(step.get('scale'))
        return dict(fields, resize=side, crop=side, squash=True)
    if step['type'] == 'EfficientNetCenterCrop':
        crop, interpolation = step['crop_size'], step.get('interpolation', 'bicubic')
        resize = crop + step.get('crop_padding', 32)
        return dict(fields, resize=resize, crop=crop, interpolation=interpolation)
    return {}


def _square_side(size: Any) -> int | None:
    sides = set(size) if isinstance(size, list | tuple) else {size}
    return sides.pop() if len(sides) == 1 else None


def write(library: str, encoder: Encoder, path: Path) -> Export:
    """Write a checkpoint for `library`: 'mmpretrain', 'mmdet' or 'mmseg'."""
    prepare_mmpretrain()  # The export check imports mmpretrain.
    state, for_mmpretrain = state_of(encoder.backbone), library == 'mmpretrain'
    expected, output = last_feature_map(encoder.backbone), ''
    if for_mmpretrain and encoder.library == 'mmpretrain':
        config = dict(encoder.config_with_drop_path(None))
        config['type'] = config['type'].removeprefix('mmpretrain.')
        state = strip_prefix(state, 'network.')
        expected = partial(_last_output, encoder.backbone)
    elif isinstance(backbone := standard_backbone(encoder, library), ResNet):
        config = _resnet_config(backbone, library)
    elif library == 'mmseg':
        config, state = _mmseg_vit_config(backbone), _MMSEG_VIT.theirs(state)
    elif for_mmpretrain:
        config, expected, output = _vit_config(backbone), backbone, ''
        if backbone.pool != 'cls':
            config['out_type'], output = 'raw', pooling_code(backbone)
    else:
        config = dict(_vit_config(backbone), out_type='featmap')
        config['type'] = 'mmpretrain.VisionTransformer'

    # mmpretrain's tools expect the keys of a full classifier.
    prefix = 'backbone.' if for_mmpretrain else ''
    to_rgb_key = 'to_rgb' if for_mmpretrain else 'bgr_to_rgb'
    preprocess = encoder.preprocessing
    normalisation = {
        **preprocess.in_file_units(),
        to_rgb_key: len(preprocess.mean) == 3,
    }
    torch.save(
        dict(
            state_dict={prefix + key: value for key, value in state.items()},
            meta=dict(cfg=_config_text(config, normalisation, preprocess)),
        ),
        path,
    )
    weights = "torch.load(path, weights_only=True)['state_dict']"
    load_target = (
        'torch.nn.ModuleDict(dict(backbone=model))' if for_mmpretrain else 'model'
    )
    lines = [
        f'import torch, {library}.models',
        f'from {library}.registry import MODELS',
        f'backbone = {config!r}',
        f'data_preprocessor = {normalisation!r}',
        f'model = MODELS.build(dict(backbone, _scope_={library!r}))',
        f'{load_target}.load_state_dict({weights})',
        'model.eval()',
        f'features = model(images)[-1]{output}',
    ]
    return Export(
        lines, expected, any_size=type(encoder.backbone) in (ResNet, MaskedViT)
    )


def _last_output(adapter: Any, images: torch.Tensor) -> torch.Tensor:
    return adapter.network(images)[-1]


def _config_text(backbone: dict, normalisation: dict, preprocess: Preprocess) -> str:
    """Return the text of the config that is stored in the checkpoint's `meta`."""
    resize = dict(type='ResizeEdge', scale=preprocess.resize)
    if preprocess.squash:
        resize = dict(type='Resize', scale=(preprocess.resize, preprocess.resize))
    pipeline = [
        dict(resize, interpolation=preprocess.interpolation),
        dict(type='CenterCrop', crop_size=preprocess.crop),
    ]
    values = dict(
        model=dict(backbone=backbone),
        data_preprocessor=normalisation,
        value_range=preprocess.value_range,
        val_dataloader=dict(dataset=dict(pipeline=pipeline)),
    )
    return ''.join(f'{key} = {value!r}\n' for key, value in values.items())


def _resnet_config(resnet: ResNet, library: str) -> dict[str, Any]:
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


def _common_vit_config(vit: MaskedViT) -> dict[str, Any]:
    return dict(
        type='VisionTransformer',
        img_size=vit.img_size,
        patch_size=vit.patch_size,
        in_channels=vit.in_channels,
        norm_cfg=dict(type='LN', eps=vit.norm_eps),
    )


def _vit_config(vit: MaskedViT) -> dict[str, Any]:
    return dict(_common_vit_config(vit), arch=vit.arch._asdict())


def _mmseg_vit_config(vit: MaskedViT) -> dict[str, Any]:
    width, depth, heads, hidden = vit.arch
    refuse('mmseg', 'ViT with this MLP width', unless=hidden % width == 0)
    arch = dict(embed_dims=width, num_layers=depth, num_heads=heads)
    norms = dict(patch_bias=True, final_norm=True)  # Both are off by default in mmseg.
    return dict(_common_vit_config(vit), **arch, mlp_ratio=hidden // width, **norms)
