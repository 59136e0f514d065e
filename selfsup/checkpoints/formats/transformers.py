"""Read model folders of Hugging Face transformers.

A folder contains config.json, preprocessor_config.json and model.safetensors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from selfsup.checkpoints.formats.builtin_backbones import BuiltinBackbone, build_builtin
from selfsup.checkpoints.formats.state_dict import Renaming, State, vit_blocks, without
from selfsup.errors import UserError, check_choice
from selfsup.models.backbones.vit import rope_periods
from selfsup.models.layers.transformer import Arch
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


# transformers has one layer for each of these roles, where we have one fused layer.
# While renaming, a role follows the fused layer's key, as in `attn.qkv.query.weight`.
QKV = ('query', 'key', 'value')
GATED = ('gate', 'up')


def _layer_scale_names(block: str) -> dict[str, str]:
    return {
        'layers.#.attn.gamma1.weight': f'{block}layer_scale1.lambda1',
        'layers.#.ffn.gamma2.weight': f'{block}layer_scale2.lambda1',
    }


def _projection_names(block: str) -> dict[str, str]:
    """Return the pairs for the `*_proj` layers, which all models have in version 5."""
    return {
        **{f'layers.#.attn.qkv.{r}.': f'{block}attention.{r[0]}_proj.' for r in QKV},
        **{f'layers.#.ffn.layers.0.0.{r}.': f'{block}mlp.{r}_proj.' for r in GATED},
        **vit_blocks(block, proj='attention.o_proj.', fc2='mlp.down_proj.'),
    }


_BLOCK = 'encoder.layer.#.'
_TOKENS = {
    name: f'embeddings.{name}'
    for name in ('cls_token', 'mask_token', 'register_tokens')
}
_VIT_AND_DINOV2 = {
    **_TOKENS,
    'pos_embed': 'embeddings.position_embeddings',
    'patch_embed.projection.': 'embeddings.patch_embeddings.projection.',
    'ln1.': 'layernorm.',
    **vit_blocks(_BLOCK, qkv='attention.attention.', proj='attention.output.dense.'),
}
RESNET = Renaming(_resnet_names())
VIT = Renaming(
    {
        **_VIT_AND_DINOV2,
        **vit_blocks(
            _BLOCK,
            ln1='layernorm_before.',
            ln2='layernorm_after.',
            fc1='intermediate.dense.',
            fc2='output.dense.',
        ),
    }
)
DINOV2 = Renaming(
    {
        **_VIT_AND_DINOV2,
        **_layer_scale_names(_BLOCK),
        **vit_blocks(
            _BLOCK, ln1='norm1.', ln2='norm2.', fc1='mlp.fc1.', fc2='mlp.fc2.'
        ),
    }
)
DINOV2_SWIGLU = Renaming(
    vit_blocks(_BLOCK, fc1='mlp.weights_in.', fc2='mlp.weights_out.')
)
DINOV3 = Renaming(
    {
        **_TOKENS,
        'patch_embed.projection.': 'embeddings.patch_embeddings.',
        'ln1.': 'norm.',
        **_layer_scale_names('layer.#.'),
        **_projection_names('layer.#.'),
        **vit_blocks('layer.#.', ln1='norm1.', ln2='norm2.'),
    }
)
# The keys above are the published ones. Version 5 has other keys in memory, and saves
# them if `save_original_format=False`.
_VERSION_5_BLOCKS = Renaming({_BLOCK: 'layers.#.', 'layer.#.': 'model.layer.#.'})
_VERSION_5_LAYERS = Renaming(_projection_names(_BLOCK))

POSITION_RESIZE = dict(dinov2_with_registers='antialias')  # The others are 'bicubic'.
RESAMPLE = {2: 'bilinear', 3: 'bicubic'}  # PIL's resampling codes
_MODEL_TYPES = (
    'resnet',
    'vit',
    'vit_msn',
    'vit_mae',
    'dinov2',
    'dinov2_with_registers',
    'dinov3_vit',
)
# The layers that have no bias if the setting is false.
_OPTIONAL_BIASES = dict(
    qkv_bias='.attn.qkv.',
    **{f'{role}_bias': f'.attn.qkv.{role}.' for role in QKV},
    proj_bias='.attn.proj.',
    mlp_bias='.ffn.layers.',
)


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
    _check_settings(model_config, source)
    for prefix in (model_type, model_type.split('_')[0]):  # of a model with a head
        state = {k.removeprefix(f'{prefix}.'): v for k, v in state.items()}
    state = without(state, 'classifier.', 'pooler.', 'decoder.')
    if model_type == 'resnet':
        caffe = (
            model_config.get('downsample_in_bottleneck')
            and model_config['layer_type'] != 'basic'
        )
        style = 'caffe' if caffe else 'pytorch'
        return build_builtin(RESNET.ours(state), source, style=style)
    state = _vit_state(model_config, state)
    known = dict(
        num_heads=model_config['num_attention_heads'],
        norm_eps=model_config['layer_norm_eps'],
        position_resize=POSITION_RESIZE.get(model_type, 'bicubic'),
    )
    if model_type == 'dinov3_vit':
        sizes = ('hidden_size', 'num_hidden_layers', 'num_attention_heads')
        arch = Arch(*(model_config[key] for key in (*sizes, 'intermediate_size')))
        known['rope_base'] = model_config['rope_theta']
        state['rope_periods'] = rope_periods(arch, known['rope_base'])
    return build_builtin(state, source, **known)


def _check_settings(model_config: Mapping[str, Any], source: str) -> None:
    """Reject the unsupported settings that change the output but no tensor shape."""
    fixed: dict[str, Any] = dict(downsample_in_first_stage=False)
    if model_config['model_type'] == 'resnet':
        fixed['hidden_act'] = 'relu'
    elif not model_config.get('use_swiglu_ffn'):  # DINOv2's SwiGLU ignores hidden_act.
        fixed['hidden_act'] = 'silu' if model_config.get('use_gated_mlp') else 'gelu'
    for key, value in fixed.items():
        if model_config.get(key, value) != value:
            raise UserError(
                f'{source} has {key}={model_config[key]!r}, but only {value!r} is '
                'supported.'
            )


def _vit_state(model_config: Mapping[str, Any], state: State) -> State:
    """Convert the state dict of any of transformers' ViTs to our layout."""
    state = _VERSION_5_BLOCKS.ours(state)
    for names in (VIT, DINOV2, DINOV2_SWIGLU, DINOV3, _VERSION_5_LAYERS):
        state = names.ours(state)
    if 'register_tokens' in state and not state['register_tokens'].numel():
        del state['register_tokens']
    for setting, layer in _OPTIONAL_BIASES.items():
        if not model_config.get(setting, True):
            for name in [n for n in state if layer in n and n.endswith('.weight')]:
                bias = state[name].new_zeros(len(state[name]))
                state.setdefault(name.removesuffix('weight') + 'bias', bias)
    gated = model_config.get('use_gated_mlp') or model_config.get('use_swiglu_ffn')
    for block in range(model_config['num_hidden_layers']):
        _join(state, f'layers.{block}.attn.qkv.', QKV)
        _join(state, f'layers.{block}.ffn.layers.0.0.', GATED if gated else GATED[1:])
    return state


def _join(state: State, layer: str, roles: Sequence[str]) -> None:
    """Concatenate the tensors of the `roles` into the fused `layer`, in place."""
    for part in ('weight', 'bias'):
        names = [f'{layer}{role}.{part}' for role in roles]
        # Otherwise, strict loading reports the missing keys.
        if all(name in state for name in names):
            state[layer + part] = torch.cat([state.pop(name) for name in names])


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
    if (resample := processor.get('resample', 2)) not in RESAMPLE:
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
        resize=resize, crop=crop, interpolation=RESAMPLE[resample], squash=squash
    )
    return Preprocess.from_hubs(
        processor.get('value_range'), **sizes, mean=mean, std=std
    )
