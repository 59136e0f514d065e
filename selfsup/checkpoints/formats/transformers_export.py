"""Write a model folder for Hugging Face transformers, with its published keys."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from selfsup.checkpoints.formats.export import (
    Export,
    LinearClassifier,
    fit_positions,
    has_default_periods,
    pooling_code,
    refuse,
    resizes_like,
    standard_backbone,
    state_of,
    vit_state,
)
from selfsup.checkpoints.formats.state_dict import State
from selfsup.checkpoints.formats.transformers import (
    DINOV2,
    DINOV2_SWIGLU,
    DINOV3,
    GATED,
    POSITION_RESIZE,
    QKV,
    RESAMPLE,
    RESNET,
    VIT,
)
from selfsup.errors import UserError
from selfsup.models.backbones import MaskedViT, ResNet
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

_VIT_CLASSES = dict(
    vit='ViTModel',
    dinov2='Dinov2Model',
    dinov2_with_registers='Dinov2WithRegistersModel',
    dinov3_vit='DINOv3ViTModel',
)


def write(encoder: Encoder, path: Path, head: LinearClassifier | None = None) -> Export:
    """Write a folder that transformers' `from_pretrained` can load."""
    backbone = standard_backbone(encoder, 'transformers')
    options, arguments, only_size, loader = '', '', None, 'AutoModel'
    if isinstance(backbone, MaskedViT):
        model_type = _vit_type(backbone)
        # Pipelines give a classifier no option to resize the positions.
        is_fixed = head is not None and model_type == 'vit'
        if is_fixed or not resizes_like(
            backbone, POSITION_RESIZE.get(model_type, 'bicubic')
        ):
            only_size = fit_positions(encoder)
        if model_type == 'vit':
            options = ', add_pooling_layer=False'
            arguments = '' if only_size else ', interpolate_pos_encoding=True'
        config = _vit_config(backbone, model_type)
        state = _vit_state(backbone, model_type)
        output = [
            f'tokens = model(images{arguments}).last_hidden_state',
            f'features = {pooling_code(backbone)}',
        ]
    else:
        config, state = _resnet_config(backbone), RESNET.theirs(state_of(backbone))
        output = ['features = model(images).pooler_output.flatten(1)']
    if head:
        state = _with_head(state, config, backbone, head)
        options, loader = '', 'AutoModelForImageClassification'
        output = [f'logits = model(images{arguments}).logits']
    path.mkdir()
    save_file(state, path / 'model.safetensors', dict(format='pt'))
    config['num_channels'] = backbone.in_channels
    files = dict(
        config=config, preprocessor_config=_processor_config(encoder.preprocessing)
    )
    for name, contents in files.items():
        (path / f'{name}.json').write_text(json.dumps(contents, indent=2) + '\n')
    lines = [
        'import torch',
        f'from transformers import {loader}',
        f'model, info = {loader}.from_pretrained('
        f'path, output_loading_info=True{options})',
        'assert not any(info.values()), info',
        *output,
    ]
    return Export(lines, only_size=only_size, output='logits' if head else 'features')


def _with_head(
    state: State, config: dict[str, Any], backbone: Any, head: LinearClassifier
) -> State:
    """Add the classes to `config`, and return the state dict of the classifier."""
    model_type, pool, weight = (
        config['model_type'],
        getattr(backbone, 'pool', 'cls'),
        head.weight,
    )
    if model_type.startswith('dinov2') and pool != 'mean':
        # Its classifier takes CLS next to the mean of the patches.
        halves = [weight, torch.zeros_like(weight)]
        weight = torch.cat(halves if pool == 'cls' else halves[::-1], 1)
    elif pool != 'cls' or model_type == 'dinov3_vit':
        raise UserError(
            'transformers has no classifier for this ViT and its pooling. Export the '
            'model to onnx or timm, or pass --cfg-options head=False.'
        )
    labels = 'multi' if head.multi_label else 'single'
    config.update(
        architectures=[
            config['architectures'][0].replace('Model', 'ForImageClassification')
        ],
        id2label=dict(enumerate(head.classes)),
        label2id={name: index for index, name in enumerate(head.classes)},
        problem_type=f'{labels}_label_classification',
    )
    layer = 'classifier.1' if model_type == 'resnet' else 'classifier'
    state = {f'{model_type}.{key}': value for key, value in state.items()}
    return state | {f'{layer}.weight': weight, f'{layer}.bias': head.bias}


def _vit_type(vit: MaskedViT) -> str:
    """Return the `model_type` that can express `vit`."""
    if vit.rope_base is not None:
        refuse(
            'transformers',
            'ViT with stored rotary periods, such as the bf16 ones of the official '
            'DINOv3 files. It would compute slightly different ones',
            unless=has_default_periods(vit),
        )
        return 'dinov3_vit'
    if _dinov2_mlp_ratio(vit) is None:
        refuse(
            'transformers',
            'ViT with registers or SwiGLU and this MLP width',
            unless=not (vit.num_registers or vit.swiglu),
        )
        return 'vit'
    if vit.num_registers:
        return 'dinov2_with_registers'
    return 'dinov2' if vit.layer_scale or vit.swiglu else 'vit'


def _dinov2_mlp_ratio(vit: MaskedViT) -> int | None:
    """Return the integer `mlp_ratio` that gives DINOv2 this MLP width, if any."""
    width, _, _, hidden = vit.arch
    for ratio in range(1, 2 * hidden // width + 2):
        channels = ratio * width
        if vit.swiglu:  # two thirds of that, rounded up to a multiple of 8
            channels = 8 * math.ceil(2 * channels // 3 / 8)
        if channels == hidden:
            return ratio
    return None


def _vit_config(vit: MaskedViT, model_type: str) -> dict[str, Any]:
    config: dict[str, Any] = dict(
        model_type=model_type,
        architectures=[_VIT_CLASSES[model_type]],
        hidden_size=vit.arch.embed_dims,
        num_hidden_layers=vit.arch.num_layers,
        num_attention_heads=vit.arch.num_heads,
        image_size=vit.img_size,
        patch_size=vit.patch_size,
        layer_norm_eps=vit.norm_eps,
    )
    if vit.num_registers:
        config['num_register_tokens'] = vit.num_registers
    if model_type.startswith('dinov2'):
        return dict(config, mlp_ratio=_dinov2_mlp_ratio(vit), use_swiglu_ffn=vit.swiglu)
    config['intermediate_size'] = vit.arch.feedforward_channels
    if vit.rope_base is not None:
        config |= dict(
            rope_theta=float(vit.rope_base),
            key_bias=True,  # The released models have none, but we train it.
            use_gated_mlp=vit.swiglu,
            hidden_act='silu' if vit.swiglu else 'gelu',
        )
    return config


def _vit_state(vit: MaskedViT, model_type: str) -> State:
    state = vit_state(vit, layer_scale=model_type != 'vit')
    _split(state, '.qkv.', QKV)
    if model_type == 'vit':
        return VIT.theirs(state)
    width = vit.out_channels
    state['mask_token'] = vit.state_dict().get('mask_token', torch.zeros(1, width))
    if model_type != 'dinov3_vit':
        return DINOV2.theirs(DINOV2_SWIGLU.theirs(state) if vit.swiglu else state)
    state['mask_token'] = state['mask_token'][None]
    state.setdefault('register_tokens', torch.zeros(1, 0, width))
    _split(state, '.ffn.layers.0.0.', GATED if vit.swiglu else GATED[1:])
    return DINOV3.theirs(state)


def _split(state: State, layer: str, roles: Sequence[str]) -> None:
    """Split the rows of each fused `layer` into one layer for each role, in place."""
    for name in [name for name in state if layer in name]:
        for role, rows in zip(roles, state.pop(name).chunk(len(roles)), strict=True):
            state[name.replace(layer, f'{layer}{role}.')] = rows.clone()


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
    preprocess.square_side("transformers' image processor")
    square, values = (
        dict(height=preprocess.resize, width=preprocess.resize),
        preprocess.for_hubs(),
    )
    return dict(
        image_processor_type='BitImageProcessor',  # It can both resize and crop.
        size=square if preprocess.squash else dict(shortest_edge=preprocess.resize),
        do_center_crop=True,
        crop_size=dict(height=preprocess.crop, width=preprocess.crop),
        resample={name: n for n, name in RESAMPLE.items()}[preprocess.interpolation],
        do_convert_rgb=preprocess.is_rgb8,
        rescale_factor=1 / 255 if preprocess.eight_bit else 1,
        image_mean=values.pop('mean'),
        image_std=values.pop('std'),
        **values,
    )
