"""timm: `timm:NAME`, a folder with a config and weights, or a state dict."""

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
    call,
    plain,
    refuse,
    save_state_dict,
    small_stem,
    state_of,
)
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    load_strict,
    vit_blocks,
    with_prefix,
)
from selfsup.checkpoints.formats.trust import check_backbone_config, check_timm_name
from selfsup.errors import UserError, check_choice, construct, one_line
from selfsup.models.backbones import MaskedViT, ResNet, build_backbone
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# MSN's and detectron2's ViTs have these names too.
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
    """Download the weights, or take them from Hugging Face's cache."""
    import timm  # slow to import

    known = timm.list_pretrained()
    check_choice('timm model', name, {*known, *(n.split('.')[0] for n in known)})
    try:
        # With its classifier: to leave that out, timm would load without checking.
        model: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub's clients share no base class.
        raise UserError(f'Cannot get timm:{name}: {one_line(error)}') from error
    view = model.pretrained_cfg
    source = '.'.join(filter(None, [f'timm:{view["architecture"]}', view.get('tag')]))
    return _adopt(model, dict(type=f'timm.{name}'), view, source)


def read_folder(about: Mapping[str, Any], state: State, source: str) -> Encoder:
    """Read what `timm.models.save_for_hf` writes."""
    import timm

    config = dict(about.get('model_args', {}), type=f'timm.{about["architecture"]}')
    if 'global_pool' in about:
        config.setdefault('global_pool', about['global_pool'])
    config = check_backbone_config(config, [])
    config.pop('num_classes', None)
    options = {key: value for key, value in config.items() if key != 'type'}
    options |= dict(model_name=about['architecture'], num_classes=about['num_classes'])
    model = construct(timm.create_model, options, source)
    load_strict(model, state, source)
    view = dict(about['pretrained_cfg'], value_range=about.get('value_range'))
    return _adopt(model, config, view, source)


def read_run(
    name: str, options: Mapping[str, Any], state: State, source: str
) -> Encoder:
    """Read the weights of the model `name`, from a train.py that ran with `options`."""
    import timm

    check_timm_name(name)
    usual = timm.models.get_pretrained_cfg(name)
    view = asdict(usual) if usual else {}
    keys = ('mean', 'std', 'interpolation', 'crop_pct', 'input_size')
    view |= {key: options[key] for key in keys if options.get(key)}
    channels, *sides = view['input_size']
    channels = options.get('in_chans') or channels
    if not options.get('input_size') and (size := options.get('img_size')):
        sides = [size, size]
    view['input_size'] = (channels, *sides)
    for key in ('mean', 'std'):  # One value stands for all channels.
        view[key] = list(view[key]) * (channels if len(view[key]) == 1 else 1)
        if len(view[key]) != channels:  # as timm's loader has it for a grey model
            view[key] = [float(np.mean(view[key]))] * channels
    classes = len(state.get(f'{view["classifier"]}.weight', ()))
    about: dict[str, Any] = dict(architecture=name, num_classes=classes)
    about |= dict(
        pretrained_cfg=view, model_args=dict(options.get('model_kwargs') or {})
    )
    if options.get('bn_eps'):
        about['model_args']['bn_eps'] = options['bn_eps']
    if channels != 3:
        about['model_args']['in_chans'] = channels
    if options.get('gp'):
        about['global_pool'] = options['gp']
    return read_folder(about, state, source)


def twin(model: Any) -> BuiltinBackbone | None:
    """Return our backbone that equals a timm model without its classifier."""
    classifier = model.pretrained_cfg.get('classifier')
    state = {
        k: v
        for k, v in model.state_dict().items()
        if not k.startswith(f'{classifier}.')
    }

    def pooled(images: torch.Tensor) -> torch.Tensor:
        return model.forward_head(model.forward_features(images), pre_logits=True)

    return builtin_equivalent(VIT.ours(state), model.eval(), pooled)


def preprocess_of(view: Mapping[str, Any], source: str) -> Preprocess:
    """Translate a timm model's `pretrained_cfg`."""
    _, height, width = view['input_size']
    if height != width or view['crop_pct'] > 1 or view.get('crop_mode') == 'border':
        raise UserError(f'{source} needs a padded or oblong view, which we lack.')
    return Preprocess.from_hubs(
        view.get('value_range'),
        resize=int(height / view['crop_pct']),
        crop=height,
        interpolation=view['interpolation'],
        mean=view['mean'],
        std=view['std'],
        squash=view.get('crop_mode') == 'squash',
    )


def _adopt(
    model: nn.Module, config: dict[str, Any], view: Mapping[str, Any], source: str
) -> Encoder:
    preprocessing = preprocess_of(view, source)
    if native := twin(model):
        return Encoder(*native, preprocessing, source, 'published')
    backbone = build_backbone(config)
    wanted = backbone.state_dict()
    state = {f'network.{key}': value for key, value in model.state_dict().items()}
    load_strict(backbone, {k: v for k, v in state.items() if k in wanted}, source)
    return Encoder(backbone, config, preprocessing, source, 'published')


def write(encoder: Encoder, path: Path) -> Export:
    """Write a state dict if `path` has a suffix, and else a folder with its config."""
    changes: list[str] = []
    state = state_of(encoder.backbone)
    library, _, name = str(encoder.config['type']).partition('.')
    if library == 'timm':
        options = {k: v for k, v in encoder.config_with(None).items() if k != 'type'}
        state = with_prefix(state, 'network.')
    elif isinstance(backbone := plain(encoder, 'timm'), MaskedViT):
        name, options, changes = _vit(backbone)
        state = VIT.theirs(state)
    else:
        name, options, changes = _resnet(backbone)

    if path.suffix:
        save_state_dict(state, encoder, path)
        model = call('timm.create_model', repr(name), num_classes=0, **options)
        changes.append('model.load_state_dict(torch.load(path, weights_only=True))')
    else:
        path.mkdir()
        save_file(state, path / 'model.safetensors', dict(format='pt'))
        about = _folder_config(encoder, name, options)
        (path / 'config.json').write_text(json.dumps(about, indent=2) + '\n')
        if changes:
            raise UserError(
                "timm's config.json cannot describe this stem or norm. End --out with "
                '.pth for a state dict.'
            )
        model = "timm.create_model(f'local-dir:{path}', pretrained=True)"
    lines = [
        'import timm, torch',
        f'model = {model}',
        *changes,
        'features = model.eval()(images)',
    ]
    return Export(lines, any_size=isinstance(encoder.backbone, ResNet))


# Its name, its options, and lines that change it.
_Model = tuple[str, dict[str, Any], list[str]]


def _resnet(resnet: ResNet) -> _Model:
    refuse('timm', 'ResNet of this width', unless=resnet.width == 1)
    refuse('timm', 'stride on the 1×1', unless=resnet.style == 'pytorch')
    name, options = f'resnet{resnet.depth}', dict[str, Any]()
    if resnet.depth == 10:
        name, options['layers'] = 'resnet18', BLOCKS_PER_STAGE[10]
    if resnet.in_channels != 3:
        options['in_chans'] = resnet.in_channels
    return (
        name,
        options,
        small_stem(resnet) if resnet.stem_padding != 3 or resnet.cifar_stem else [],
    )


def _vit(vit: MaskedViT) -> _Model:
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
    eps = [
        'for layer in model.modules():',
        f'    if isinstance(layer, torch.nn.LayerNorm): layer.eps = {vit.norm_eps!r}',
    ]
    name = f'vit_{_VIT_NAMES.get(width, "base")}_patch16_224'
    return name, options, eps if vit.norm_eps != 1e-6 else []


def _folder_config(encoder: Encoder, name: str, options: dict[str, Any]) -> dict:
    view = encoder.preprocessing
    values = view.for_hubs()
    pretrained = dict(
        input_size=[len(view.mean), view.crop, view.crop],
        crop_pct=view.crop / (view.resize + 1e-6),  # timm rounds the quotient down
        crop_mode='squash' if view.squash else 'center',
        interpolation=view.interpolation,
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
