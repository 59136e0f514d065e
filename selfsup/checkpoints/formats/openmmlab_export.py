"""Write checkpoints for MMPreTrain, mmdet and mmseg.

They contain a `state_dict`, and the text of the config in `meta`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from selfsup.checkpoints.formats.export import (
    Export,
    check_classic_vit,
    fit_positions,
    last_feature_map,
    pooling_code,
    refuse,
    resizes_like,
    standard_backbone,
    state_of,
    vit_state,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    strip_prefix,
    vit_blocks,
)
from selfsup.environment import prepare_mmpretrain
from selfsup.models.backbones import MaskedViT, ResNet
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

_MMSEG_VIT = Renaming(
    vit_blocks('layers.#.attn.attn.', qkv='in_proj_', proj='out_proj.')
)


def write(library: str, encoder: Encoder, path: Path) -> Export:
    """Write a checkpoint for `library`: 'mmpretrain', 'mmdet' or 'mmseg'."""
    prepare_mmpretrain()  # The export check imports mmpretrain.
    state, for_mmpretrain = state_of(encoder.backbone), library == 'mmpretrain'
    expected, output = (
        last_feature_map(encoder.backbone),
        ['features = model(images)[-1]'],
    )
    only_size = None
    if for_mmpretrain and encoder.library == 'mmpretrain':
        config = dict(encoder.config_with_drop_path(None))
        config['type'] = config['type'].removeprefix('mmpretrain.')
        state = strip_prefix(state, 'network.')
        expected = partial(_last_output, encoder.backbone)
    elif isinstance(backbone := standard_backbone(encoder, library), ResNet):
        config = _resnet_config(backbone, library)
    else:
        if not resizes_like(backbone, 'bicubic'):
            # Dense tasks have larger images than the test view, so keep the finer grid.
            if for_mmpretrain:
                fit_positions(encoder)
            only_size = _native_size(backbone)
        config, state = _vit_spec(backbone, library)
        if for_mmpretrain:
            expected = backbone
            if backbone.pool != 'cls':
                config['out_type'] = 'raw'
                output = [
                    'tokens = model(images)[-1]',
                    f'features = {pooling_code(backbone)}',
                ]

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
        *output,
    ]
    any_size = type(encoder.backbone) in (ResNet, MaskedViT)
    return Export(lines, expected, any_size, only_size)


def _last_output(adapter: Any, images: torch.Tensor) -> torch.Tensor:
    return adapter.network(images)[-1]


def _config_text(backbone: dict, normalisation: dict, preprocess: Preprocess) -> str:
    """Return the text of the config that is stored in the checkpoint's `meta`."""
    preprocess.square_side('An OpenMMLab config')
    resize: dict = dict(type='ResizeEdge', scale=preprocess.resize)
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


def _native_size(vit: MaskedViT) -> int:
    """Return `img_size` without a partial patch, which these libraries would pad."""
    return vit.grid[0] * vit.patch_size


def _vit_spec(vit: MaskedViT, library: str) -> tuple[dict[str, Any], State]:
    """Return the config and the state dict of the library's ViT."""
    check_classic_vit(vit, f'The export to {library}')
    config: dict[str, Any] = dict(
        type='VisionTransformer',
        img_size=_native_size(vit),
        patch_size=vit.patch_size,
        in_channels=vit.in_channels,
        norm_cfg=dict(type='LN', eps=vit.norm_eps),
    )
    if library == 'mmseg':
        width, depth, heads, hidden = vit.arch
        refuse('mmseg', 'ViT with this MLP width', unless=hidden % width == 0)
        config |= dict(embed_dims=width, num_layers=depth, num_heads=heads)
        # The last two are off by default in mmseg.
        config |= dict(mlp_ratio=hidden // width, patch_bias=True, final_norm=True)
        return config, _MMSEG_VIT.theirs(vit_state(vit, layer_scale=False))
    config['arch'] = vit.arch._asdict()
    if vit.layer_scale:
        config['layer_scale_init_value'] = vit.layer_scale
    if library == 'mmdet':
        config |= dict(type='mmpretrain.VisionTransformer', out_type='featmap')
    return config, vit_state(vit, layer_scale=bool(vit.layer_scale))
