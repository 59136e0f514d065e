"""Read checkpoints of MMPreTrain, MMSelfSup, mmdet and mmseg.

They contain a `state_dict`, and the text of the config in `meta`.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from selfsup.checkpoints.formats.builtin_backbones import (
    BuiltinBackbone,
    builtin_equivalent,
)
from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.standard import to_encoder
from selfsup.checkpoints.formats.state_dict import (
    State,
    has_prefix,
    load_strict,
    without,
)
from selfsup.checkpoints.formats.trust import check_backbone_config
from selfsup.errors import UserError
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess
from selfsup.transforms.geometry import INTERPOLATIONS

# The possible prefixes of each branch's backbone, in the order that they are tried.
_PREFIXES = dict(
    online=('encoder.', 'backbone.', ''),
    # BYOL; MoCo and DenseCL; MoCo v3; CAE
    teacher=('target_net.0.', 'encoder_k.0.', 'momentum_encoder.0.', 'teacher.'),
)
_NOT_GEOMETRIC = ('Load', 'Pack', 'Normalize', 'Collect', 'ImageToTensor', 'ToTensor')
# Options that describe how a run used the backbone, not what the backbone computes.
_RUN_OPTIONS = ('out_indices', 'frozen_stages', 'norm_eval', 'with_cp', '_scope_')


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a checkpoint whose stored config describes a backbone."""
    config = _stored_config(checkpoint.contents)
    if not isinstance(config.get('model'), dict) or 'backbone' not in config['model']:
        return None
    prefixes = {
        branch: [p for p in options if has_prefix(checkpoint.state, p)][:1]
        for branch, options in _PREFIXES.items()
    }
    network = checkpoint.select(prefixes)
    backbone = _read_backbone(config, network.state, checkpoint.path)
    view = _read_statistics(config)
    if 'crop' not in checkpoint.options:
        view |= _read_test_view(config, checkpoint.path)
    return to_encoder(checkpoint, network, backbone, view, assumed='mean' not in view)


def _stored_config(contents: Mapping[str, Any]) -> dict[str, Any]:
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
    network = adapter.network
    pool = 'mean' if getattr(network, 'out_type', None) == 'raw' else 'cls'
    return builtin_equivalent(network.state_dict(), network, adapter.eval(), pool=pool)


def _read_backbone(
    config: Mapping[str, Any], state: State, source: object
) -> BuiltinBackbone:
    """Build the mmpretrain backbone in the stored config, and load `state`.

    Weights for BGR input are converted to RGB. The built-in equivalent is returned if
    there is one.
    """
    options = {
        k: v for k, v in config['model']['backbone'].items() if k not in _RUN_OPTIONS
    }
    options['type'] = str(options.get('type')).rpartition('.')[2]
    options, state = _for_evaluation(options, state)
    options['type'] = f'mmpretrain.{options["type"]}'
    if 'SyncBN' in options.get('norm_cfg', {}).get('type', ''):
        options['norm_cfg'] = dict(options['norm_cfg'], type='BN')
    options = check_backbone_config(options, [])
    adapter: Any = build_backbone(options)
    load_strict(adapter.network, state, source)
    if _takes_bgr(config):
        first = next(p for p in adapter.parameters() if p.ndim == 4 and p.shape[1] == 3)
        first.data = first.data.flip(1)
    return as_builtin(adapter) or (adapter, options)


def _for_evaluation(
    options: dict[str, Any], state: State
) -> tuple[dict[str, Any], State]:
    """Change a pretraining backbone to the one that mmpretrain's benchmarks use."""
    name = options['type']
    if name in ('MAEViT', 'MILANViT', 'MFFViT'):
        # They output all tokens for a decoder. MFF's `proj_` layers also serve only it.
        options = dict(options, type='MAEViT', out_type='cls_token')
        return options, without(state, 'proj_')
    if name in ('SparseResNet', 'SparseConvNeXt'):
        # SparK's layers cannot run without a mask. With nothing masked, they are dense.
        options = dict(options, type=name.removeprefix('Sparse'))
        options.pop('gap_before_output', None)
        if norm := options.get('norm_cfg'):
            kind = 'BN' if name == 'SparseResNet' else 'LN2d'
            options['norm_cfg'] = dict(norm, type=kind)
    bias = state.get('stages.3.0.depthwise_conv.bias')
    if name == 'SparseConvNeXt' and bias is not None:
        # It lacks ConvNeXt's final norm, which gets its initial values.
        state = state | {'norm3.weight': torch.ones_like(bias)}
        state['norm3.bias'] = torch.zeros_like(bias)
    return options, state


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


def _read_statistics(config: Mapping[str, Any]) -> dict[str, Any]:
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


def _read_test_view(config: Mapping[str, Any], source: object) -> dict[str, Any]:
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
