"""Read and write model folders of Hugging Face transformers.

A folder contains config.json, preprocessor_config.json and model.safetensors.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from selfsup.checkpoints.formats.builtin_backbones import BuiltinBackbone, build_builtin
from selfsup.checkpoints.formats.export import (
    Export,
    pooling_code,
    refuse,
    standard_backbone,
    state_of,
)
from selfsup.checkpoints.formats.state_dict import Renaming, State, vit_blocks, without
from selfsup.errors import UserError, check_choice
from selfsup.models.backbones import MaskedViT, ResNet
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess


def _resnet_names() -> dict[str, str]:
    pairs = {
        'conv1.': 'embedder.embedder.convolution.',
        'bn1.': 'embedder.embedder.normalization.',
    }
    for stage in range(4):
        ours, theirs = f'layer{stage + 1}.#.', f'encoder.stages.{stage}.layers.#.'
        pairs[f'{ours}downsample.0.'] = f'{theirs}shortcut.convolution.'
        pairs[f'{ours}downsample.1.'] = f'{theirs}shortcut.normalization.'
        for n in range(3):
            pairs[f'{ours}conv{n + 1}.'] = f'{theirs}layer.{n}.convolution.'
            pairs[f'{ours}bn{n + 1}.'] = f'{theirs}layer.{n}.normalization.'
    return pairs


_BLOCK = 'encoder.layer.#.'
_RESNET = Renaming(_resnet_names())
_VIT = Renaming(
    {
        'cls_token': 'embeddings.cls_token',
        'pos_embed': 'embeddings.position_embeddings',
        'patch_embed.': 'embeddings.patch_embeddings.',
        'ln1.': 'layernorm.',
        **vit_blocks(
            _BLOCK,
            ln1='layernorm_before.',
            qkv='attention.attention.',  # followed by query, key or value
            proj='attention.output.dense.',
            ln2='layernorm_after.',
            fc1='intermediate.dense.',
            fc2='output.dense.',
        ),
    }
)
_DINOV2 = Renaming(
    vit_blocks(_BLOCK, ln1='norm1.', ln2='norm2.', fc1='mlp.fc1.', fc2='mlp.fc2.')
)
_QKV = ('query', 'key', 'value')
_RESAMPLE = {2: 'bilinear', 3: 'bicubic'}  # PIL's resampling codes
_MODEL_TYPES = ('resnet', 'vit', 'vit_msn', 'vit_mae', 'dinov2')
# Settings that change the output but no tensor shape, with their only supported value.
_FIXED = dict(downsample_in_first_stage=False, use_swiglu_ffn=False, qkv_bias=True)


def read_model(
    model_config: Mapping[str, Any], state: State, source: str
) -> BuiltinBackbone:
    """Build the built-in backbone that matches a transformers model, and load it.

    Args:
        model_config: The contents of config.json.
        source: The name of the weights, for error messages.
    """
    model_type = model_config['model_type']
    check_choice(f'model type, in {source},', model_type, _MODEL_TYPES)
    fixed = dict(_FIXED, hidden_act='relu' if model_type == 'resnet' else 'gelu')
    for key, value in fixed.items():
        if model_config.get(key, value) != value:
            raise UserError(
                f'{source} has {key}={model_config[key]!r}, but only {value!r} is '
                'supported.'
            )
    prefix = model_type.split('_')[0] + '.'
    state = {key.removeprefix(prefix): value for key, value in state.items()}
    state = without(
        state, 'classifier.', 'pooler.', 'decoder.', 'embeddings.mask_token'
    )
    if model_type == 'resnet':
        caffe = (
            model_config.get('downsample_in_bottleneck')
            and model_config['layer_type'] != 'basic'
        )
        style = 'caffe' if caffe else 'pytorch'
        return build_builtin(_RESNET.ours(state), source, style=style)
    state = _DINOV2.ours(_VIT.ours(state))
    for layer in range(model_config['num_hidden_layers']):
        _join_qkv(state, f'layers.{layer}.attn.qkv.')
        _fold_layer_scales(state, layer)
    known = dict(
        num_heads=model_config['num_attention_heads'],
        norm_eps=model_config['layer_norm_eps'],
    )
    return build_builtin(state, source, **known)


def _join_qkv(state: State, prefix: str) -> None:
    """Concatenate the query, key and value tensors under `prefix`, in place."""
    for part in ('weight', 'bias'):
        names = [f'{prefix}{role}.{part}' for role in _QKV]
        # Otherwise, strict loading reports the missing keys.
        if all(name in state for name in names):
            state[prefix + part] = torch.cat([state.pop(name) for name in names])


def _fold_layer_scales(state: State, layer: int) -> None:
    """Fold DINOv2's LayerScale factors into the linear layers before them."""
    for number, name in enumerate(['attn.proj', 'ffn.layers.1'], 1):
        scale = f'encoder.layer.{layer}.layer_scale{number}.lambda1'
        weight, bias = (f'layers.{layer}.{name}.{part}' for part in ('weight', 'bias'))
        if {scale, weight, bias} <= state.keys():
            factors = state.pop(scale).float()
            state[weight] = factors[:, None] * state[weight]
            state[bias] = factors * state[bias]


def read_processor(processor: Mapping[str, Any], channels: int) -> Preprocess:
    """Convert the contents of preprocessor_config.json to a `Preprocess`."""

    def side(size: Any) -> int:
        if isinstance(size, int):
            return size
        return size.get('shortest_edge') or size['height']

    size = processor['size']
    resize = crop = side(size)
    if processor.get('crop_pct'):  # ConvNeXt's processor, which ResNets use
        squash = crop >= 384
        resize = crop if squash else int(crop / processor['crop_pct'])
    else:
        cropped = processor.get('do_center_crop', False)
        crop = side(processor['crop_size']) if cropped else crop
        squash = not cropped if isinstance(size, int) else not size.get('shortest_edge')
    # Early ViT processor configs have no `resample` key.
    if (resample := processor.get('resample', 2)) not in _RESAMPLE:
        raise UserError(
            "The image processor's interpolation is not supported. It must be "
            'bilinear or bicubic.'
        )
    mean, std = [0.0] * channels, [1.0] * channels
    if processor.get('do_normalize', True):
        mean, std = processor['image_mean'], processor['image_std']
    # Our mean and std apply to pixel values divided by 255.
    if not processor.get('value_range'):
        factor = (
            processor.get('rescale_factor', 1 / 255)
            if processor.get('do_rescale', True)
            else 1
        )
        mean, std = (
            [
                round(x / (255 * factor), 12)
                for x in np.broadcast_to(each, channels).tolist()
            ]
            for each in (mean, std)
        )
    sizes = dict(
        resize=resize, crop=crop, interpolation=_RESAMPLE[resample], squash=squash
    )
    return Preprocess.from_hubs(
        processor.get('value_range'), **sizes, mean=mean, std=std
    )


def write(encoder: Encoder, path: Path) -> Export:
    """Write a folder that `transformers.AutoModel.from_pretrained` can load."""
    backbone = standard_backbone(encoder, 'transformers')
    if isinstance(backbone, MaskedViT):
        config = _vit_config(backbone)
        state = _VIT.theirs(_split_qkv(state_of(backbone)))
        options = ', add_pooling_layer=False'
        output = 'interpolate_pos_encoding=True).last_hidden_state' + pooling_code(
            backbone
        )
    else:
        config, state = _resnet_config(backbone), _RESNET.theirs(state_of(backbone))
        options, output = '', 'return_dict=True).pooler_output.flatten(1)'
    path.mkdir()
    save_file(state, path / 'model.safetensors', dict(format='pt'))
    config['num_channels'] = backbone.in_channels
    files = dict(
        config=config, preprocessor_config=_processor_config(encoder.preprocessing)
    )
    for name, contents in files.items():
        (path / f'{name}.json').write_text(json.dumps(contents, indent=2) + '\n')
    return Export(
        [
            'from transformers import AutoModel',
            'model, info = AutoModel.from_pretrained('
            f'path, output_loading_info=True{options})',
            'assert not any(info.values()), info',
            f'features = model(images, {output}',
        ]
    )


def _split_qkv(state: State) -> State:
    """Split each fused qkv tensor into query, key and value, in place."""
    for name in [name for name in state if '.qkv.' in name]:
        for role, rows in zip(_QKV, state.pop(name).chunk(3), strict=True):
            state[name.replace('.qkv.', f'.qkv.{role}.')] = rows.clone()
    return state


def _vit_config(vit: MaskedViT) -> dict[str, Any]:
    return dict(
        model_type='vit',
        architectures=['ViTModel'],
        hidden_size=vit.arch.embed_dims,
        num_hidden_layers=vit.arch.num_layers,
        num_attention_heads=vit.arch.num_heads,
        intermediate_size=vit.arch.feedforward_channels,
        image_size=vit.img_size,
        patch_size=vit.patch_size,
        layer_norm_eps=vit.norm_eps,
    )


def _resnet_config(resnet: ResNet) -> dict[str, Any]:
    refuse('transformers', 'ResNet with a 3×3 stem', unless=not resnet.cifar_stem)
    return dict(
        model_type='resnet',
        architectures=['ResNetModel'],
        layer_type='bottleneck' if resnet.depth >= 50 else 'basic',
        embedding_size=resnet.conv1.out_channels,
        hidden_sizes=[resnet.out_channels // 2**n for n in (3, 2, 1, 0)],
        depths=BLOCKS_PER_STAGE[resnet.depth],
        downsample_in_bottleneck=resnet.style == 'caffe',
    )


def _processor_config(preprocess: Preprocess) -> dict[str, Any]:
    square, values = (
        dict(height=preprocess.resize, width=preprocess.resize),
        preprocess.for_hubs(),
    )
    return dict(
        image_processor_type='BitImageProcessor',  # It can both resize and crop.
        size=square if preprocess.squash else dict(shortest_edge=preprocess.resize),
        do_center_crop=True,
        crop_size=dict(height=preprocess.crop, width=preprocess.crop),
        resample={name: n for n, name in _RESAMPLE.items()}[preprocess.interpolation],
        do_convert_rgb=preprocess.is_rgb8,
        rescale_factor=1 / 255 if preprocess.eight_bit else 1,
        image_mean=values.pop('mean'),
        image_std=values.pop('std'),
        **values,
    )
