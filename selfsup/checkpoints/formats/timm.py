"""Read timm models: `timm:NAME`, a model folder, or a run of its train.py."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from selfsup.checkpoints.formats.builtin_backbones import (
    BuiltinBackbone,
    builtin_equivalent,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    load_strict,
    vit_blocks,
    without,
)
from selfsup.checkpoints.formats.trust import check_backbone_config, check_timm_name
from selfsup.errors import UserError, check_choice, construct, one_line
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# MSN's and detectron2's ViTs use the same keys.
VIT = Renaming(
    {
        'patch_embed.projection.': 'patch_embed.proj.',
        'register_tokens': 'reg_token',
        'ln1.': 'norm.',
        'layers.#.attn.gamma1.weight': 'blocks.#.ls1.gamma',
        'layers.#.ffn.gamma2.weight': 'blocks.#.ls2.gamma',
        **vit_blocks(
            'blocks.#.',
            ln1='norm1.',
            qkv='attn.qkv.',
            proj='attn.proj.',
            ln2='norm2.',
            fc1='mlp.fc1.',
            fc2='mlp.fc2.',
        ),
    }
)
# `Eva`, the class of timm's DINOv3, has other keys for the layer scales.
EVA_SCALES = Renaming(
    {
        'layers.#.attn.gamma1.weight': 'blocks.#.gamma_1',
        'layers.#.ffn.gamma2.weight': 'blocks.#.gamma_2',
    }
)


def read_published(name: str) -> Encoder:
    """Load timm's pretrained model `name`, from the Hugging Face Hub or its cache."""
    import timm  # slow to import

    known = timm.list_pretrained()
    check_choice('timm model', name, {*known, *(n.split('.')[0] for n in known)})
    try:
        # Keep the classifier: without it, timm would load the weights non-strictly.
        model: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # The Hub's errors have no common base class.
        raise UserError(f'Cannot get timm:{name}: {one_line(error)}') from error
    pretrained_cfg = model.pretrained_cfg
    source = '.'.join(
        filter(
            None, [f'timm:{pretrained_cfg["architecture"]}', pretrained_cfg.get('tag')]
        )
    )
    return _to_encoder(model, dict(type=f'timm.{name}'), pretrained_cfg, source)


def read_folder(model_config: Mapping[str, Any], state: State, source: str) -> Encoder:
    """Build the encoder from a folder written by `timm.models.save_for_hf`.

    Args:
        model_config: The contents of the folder's config.json.
    """
    import timm

    config = dict(
        model_config.get('model_args', {}), type=f'timm.{model_config["architecture"]}'
    )
    if 'global_pool' in model_config:
        config.setdefault('global_pool', model_config['global_pool'])
    config = check_backbone_config(config, [])
    config.pop('num_classes', None)
    options = {key: value for key, value in config.items() if key != 'type'}
    options |= dict(
        model_name=model_config['architecture'], num_classes=model_config['num_classes']
    )
    model = construct(timm.create_model, options, source)
    load_strict(model, state, source)
    pretrained_cfg = dict(
        model_config['pretrained_cfg'], value_range=model_config.get('value_range')
    )
    return _to_encoder(model, config, pretrained_cfg, source)


def read_run(
    name: str, options: Mapping[str, Any], state: State, source: str
) -> Encoder:
    """Build the encoder from weights that were trained with timm's train.py.

    Args:
        name: The timm model name.
        options: The command-line arguments of train.py.
    """
    import timm

    check_timm_name(name)
    defaults = timm.models.get_pretrained_cfg(name)
    pretrained_cfg = asdict(defaults) if defaults else {}
    keys = ('mean', 'std', 'interpolation', 'crop_pct', 'input_size')
    pretrained_cfg |= {key: options[key] for key in keys if options.get(key)}
    channels, *sides = pretrained_cfg['input_size']
    channels = options.get('in_chans') or channels
    # The tensor is right even if the checkpoint was saved without the arguments.
    first = state.get(f'{pretrained_cfg.get("first_conv")}.weight')
    if first is not None and first.ndim == 4 and first.shape[1] == 1:
        channels = 1
    if not options.get('input_size') and (size := options.get('img_size')):
        sides = [size, size]
    pretrained_cfg['input_size'] = (channels, *sides)
    for key in ('mean', 'std'):  # A single value applies to all channels.
        pretrained_cfg[key] = list(pretrained_cfg[key]) * (
            channels if len(pretrained_cfg[key]) == 1 else 1
        )
        # Average, as timm's loader does for a grey model.
        if len(pretrained_cfg[key]) != channels:
            pretrained_cfg[key] = [float(np.mean(pretrained_cfg[key]))] * channels
    classes = len(state.get(f'{_classifiers(pretrained_cfg)[0]}weight', ()))
    model_config: dict[str, Any] = dict(architecture=name, num_classes=classes)
    model_config |= dict(
        pretrained_cfg=pretrained_cfg,
        model_args=dict(options.get('model_kwargs') or {}),
    )
    if options.get('bn_eps'):
        model_config['model_args']['bn_eps'] = options['bn_eps']
    if channels != 3:
        model_config['model_args']['in_chans'] = channels
    if options.get('gp'):
        model_config['global_pool'] = options['gp']
    return read_folder(model_config, state, source)


def _classifiers(pretrained_cfg: Mapping[str, Any]) -> list[str]:
    """Return the key prefix of each classifier. A distilled model has two."""
    names = pretrained_cfg.get('classifier')
    return [
        f'{name}.' for name in (names if isinstance(names, list | tuple) else [names])
    ]


def as_builtin(model: Any) -> BuiltinBackbone | None:
    """Return the built-in equivalent of a timm model without its classifier, if any."""
    state = without(model.state_dict(), *_classifiers(model.pretrained_cfg))
    known: dict[str, Any] = {}
    if 'cls_token' in state and hasattr(model, 'no_embed_class'):
        state, known = _vit_state(model, state), _vit_settings(model)

    def pooled(images: torch.Tensor) -> torch.Tensor:
        return model.forward_head(model.forward_features(images), pre_logits=True)

    try:
        return builtin_equivalent(state, model.eval(), pooled, **known)
    except AssertionError:  # The model takes one size, and ours implies another.
        return None


def _vit_settings(vit: Any) -> dict[str, Any]:
    """Return the `build_builtin` settings of a `VisionTransformer` or an `Eva`."""
    pool = 'mean' if getattr(vit, 'pool_include_prefix', False) else 'patches'
    return dict(
        pool=pool if vit.global_pool == 'avg' else 'cls',
        position_resize='antialias',
        rope_base=getattr(getattr(vit, 'rope', None), 'temperature', None),
    )


def _vit_state(vit: Any, state: State) -> State:
    """Convert the state dict of a `VisionTransformer` or an `Eva` to our layout."""
    for block in range(len(vit.blocks)):
        _fuse_block(state, f'blocks.{block}.')
    if (periods := getattr(getattr(vit, 'rope', None), 'periods', None)) is not None:
        state['rope_periods'] = periods
    # Our CLS token has a position embedding, and our registers have none.
    if (positions := state.get('pos_embed')) is not None:
        if vit.no_embed_class:
            state['pos_embed'] = F.pad(positions, (0, 0, 1, 0))
        elif 'reg_token' in state:
            end = vit.num_prefix_tokens
            state['reg_token'] = state['reg_token'] + positions[:, 1:end]
            state['pos_embed'] = torch.cat([positions[:, :1], positions[:, end:]], 1)
    return VIT.ours(EVA_SCALES.ours(state))


def _fuse_block(state: State, block: str) -> None:
    """Give a block one qkv bias, and one first layer in its MLP, in place."""
    if (weight := state.get(f'{block}attn.qkv.weight')) is not None:
        zeros = weight.new_zeros(len(weight) // 3)
        biases = [state.pop(f'{block}attn.{role}_bias', zeros) for role in 'qkv']
        state.setdefault(f'{block}attn.qkv.bias', torch.cat(biases))
    for part in ('weight', 'bias'):
        names = [f'{block}mlp.fc1_{role}.{part}' for role in 'gx']  # gate, value
        if all(name in state for name in names):
            state[f'{block}mlp.fc1.{part}'] = torch.cat([state.pop(n) for n in names])


def preprocess_of(pretrained_cfg: Mapping[str, Any], source: str) -> Preprocess:
    """Convert a timm model's `pretrained_cfg` to a `Preprocess`."""
    _, height, width = pretrained_cfg['input_size']
    fraction = pretrained_cfg['crop_pct']
    if fraction > 1 or pretrained_cfg.get('crop_mode') == 'border':
        raise UserError(
            f'{source} needs a padded test crop, which selfsup does not support.'
        )
    return Preprocess.from_hubs(
        pretrained_cfg.get('value_range'),
        resize=(int(height / fraction), int(width / fraction)),
        crop=(height, width),
        interpolation=pretrained_cfg['interpolation'],
        mean=pretrained_cfg['mean'],
        std=pretrained_cfg['std'],
        squash=pretrained_cfg.get('crop_mode') == 'squash',
    )


def _to_encoder(
    model: nn.Module,
    config: dict[str, Any],
    pretrained_cfg: Mapping[str, Any],
    source: str,
) -> Encoder:
    """Wrap a timm model as an `Encoder`, with a built-in backbone if possible."""
    preprocessing = preprocess_of(pretrained_cfg, source)
    if builtin := as_builtin(model):
        return Encoder(*builtin, preprocessing, source, 'published')
    backbone = build_backbone(config)
    backbone_keys = backbone.state_dict()
    state = {f'network.{key}': value for key, value in model.state_dict().items()}
    load_strict(
        backbone, {k: v for k, v in state.items() if k in backbone_keys}, source
    )
    return Encoder(backbone, config, preprocessing, source, 'published')
