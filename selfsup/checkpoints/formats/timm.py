"""Read and write timm models: `timm:NAME`, a model folder, or a state dict."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from selfsup.checkpoints.formats.builtin_backbones import (
    BuiltinBackbone,
    builtin_equivalent,
)
from selfsup.checkpoints.formats.export import (
    Export,
    format_call,
    refuse,
    save_state_dict,
    standard_backbone,
    state_of,
    stem_code,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    load_strict,
    strip_prefix,
    vit_blocks,
)
from selfsup.checkpoints.formats.trust import check_backbone_config, check_timm_name
from selfsup.errors import UserError, check_choice, construct, one_line
from selfsup.models.backbones import MaskedViT, ResNet, build_backbone
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# MSN's and detectron2's ViTs use the same keys.
VIT = Renaming(
    {
        'patch_embed.projection.': 'patch_embed.proj.',
        'ln1.': 'norm.',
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
_VIT_NAMES = {192: 'tiny', 384: 'small', 768: 'base', 1024: 'large'}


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
    classes = len(state.get(f'{pretrained_cfg["classifier"]}.weight', ()))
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


def as_builtin(model: Any) -> BuiltinBackbone | None:
    """Return the built-in equivalent of a timm model without its classifier, if any."""
    classifier = model.pretrained_cfg.get('classifier')
    state = {
        k: v
        for k, v in model.state_dict().items()
        if not k.startswith(f'{classifier}.')
    }

    def pooled(images: torch.Tensor) -> torch.Tensor:
        return model.forward_head(model.forward_features(images), pre_logits=True)

    return builtin_equivalent(VIT.ours(state), model.eval(), pooled)


def preprocess_of(pretrained_cfg: Mapping[str, Any], source: str) -> Preprocess:
    """Convert a timm model's `pretrained_cfg` to a `Preprocess`."""
    _, height, width = pretrained_cfg['input_size']
    if (
        height != width
        or pretrained_cfg['crop_pct'] > 1
        or pretrained_cfg.get('crop_mode') == 'border'
    ):
        raise UserError(
            f'{source} needs a padded or non-square test crop, which selfsup does not '
            'support.'
        )
    return Preprocess.from_hubs(
        pretrained_cfg.get('value_range'),
        resize=int(height / pretrained_cfg['crop_pct']),
        crop=height,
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


def write(encoder: Encoder, path: Path) -> Export:
    """Write a state dict if `path` has a suffix, or else a model folder."""
    changes: list[str] = []
    state = state_of(encoder.backbone)
    library, _, name = str(encoder.config['type']).partition('.')
    if library == 'timm':
        options = {
            k: v for k, v in encoder.config_with_drop_path(None).items() if k != 'type'
        }
        state = strip_prefix(state, 'network.')
    elif isinstance(backbone := standard_backbone(encoder, 'timm'), MaskedViT):
        name, options, changes = _vit_spec(backbone)
        state = VIT.theirs(state)
    else:
        name, options, changes = _resnet_spec(backbone)

    if path.suffix:
        save_state_dict(state, encoder, path)
        model = format_call('timm.create_model', repr(name), num_classes=0, **options)
        changes.append('model.load_state_dict(torch.load(path, weights_only=True))')
    else:
        path.mkdir()
        save_file(state, path / 'model.safetensors', dict(format='pt'))
        model_config = _folder_config(encoder, name, options)
        (path / 'config.json').write_text(json.dumps(model_config, indent=2) + '\n')
        if changes:
            raise UserError(
                "timm's config.json cannot describe this model's stem or norm layers. "
                'Pass an --out path that ends in .pth to write a state dict instead.'
            )
        model = "timm.create_model(f'local-dir:{path}', pretrained=True)"
    lines = [
        'import timm, torch',
        f'model = {model}',
        *changes,
        'features = model.eval()(images)',
    ]
    return Export(lines, any_size=isinstance(encoder.backbone, ResNet))


# A timm model's name, its options, and code that modifies it after it is created.
_ModelSpec = tuple[str, dict[str, Any], list[str]]


def _resnet_spec(resnet: ResNet) -> _ModelSpec:
    refuse('timm', 'ResNet of this width', unless=resnet.width == 1)
    refuse(
        'timm',
        'ResNet with the stride on the 1×1 convolution',
        unless=resnet.style == 'pytorch',
    )
    name, options = f'resnet{resnet.depth}', dict[str, Any]()
    if resnet.depth == 10:
        name, options['layers'] = 'resnet18', BLOCKS_PER_STAGE[10]
    if resnet.in_channels != 3:
        options['in_chans'] = resnet.in_channels
    custom_stem = resnet.stem_padding != 3 or resnet.cifar_stem
    return name, options, stem_code(resnet) if custom_stem else []


def _vit_spec(vit: MaskedViT) -> _ModelSpec:
    width, depth, heads, hidden = vit.arch
    options: dict[str, Any] = dict(
        img_size=vit.img_size,
        patch_size=vit.patch_size,
        in_chans=vit.in_channels,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=hidden / width,
    )
    if vit.pool != 'cls':
        options |= dict(global_pool='avg', fc_norm=False, pool_include_prefix=True)
    set_eps = [
        'for layer in model.modules():',
        f'    if isinstance(layer, torch.nn.LayerNorm): layer.eps = {vit.norm_eps!r}',
    ]
    name = f'vit_{_VIT_NAMES.get(width, "base")}_patch16_224'
    return name, options, set_eps if vit.norm_eps != 1e-6 else []


def _folder_config(encoder: Encoder, name: str, options: dict[str, Any]) -> dict:
    """Return the contents of config.json for a model folder."""
    preprocess = encoder.preprocessing
    values = preprocess.for_hubs()
    pretrained = dict(
        input_size=[len(preprocess.mean), preprocess.crop, preprocess.crop],
        # timm rounds the quotient down
        crop_pct=preprocess.crop / (preprocess.resize + 1e-6),
        crop_mode='squash' if preprocess.squash else 'center',
        interpolation=preprocess.interpolation,
        mean=values.pop('mean'),
        std=values.pop('std'),
        num_classes=0,
    )
    architecture = name.split('.')[0]
    return dict(
        architecture=architecture,
        num_classes=0,
        model_args=options,
        pretrained_cfg=pretrained,
        **values,
    )
