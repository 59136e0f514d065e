"""Write a backbone for timm, as a model folder or a state dict."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from selfsup.checkpoints.formats.export import (
    Export,
    LinearClassifier,
    fit_positions,
    format_call,
    has_default_periods,
    refuse,
    resizes_like,
    save_state_dict,
    standard_backbone,
    state_of,
    stem_code,
    vit_patch_size,
    vit_state,
)
from selfsup.checkpoints.formats.state_dict import State, strip_prefix
from selfsup.checkpoints.formats.timm import EVA_SCALES, VIT
from selfsup.errors import UserError
from selfsup.models.backbones import MaskedViT, ResNet
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder
from selfsup.sizes import as_pair

_VIT_NAMES = {192: 'tiny', 384: 'small', 768: 'base', 1024: 'large'}


def write(encoder: Encoder, path: Path, head: LinearClassifier | None = None) -> Export:
    """Write a state dict if `path` has a suffix, or else a model folder."""
    changes: list[str] = []
    # timm's ViTs resize their positions only for multiples of the patch size.
    patch, only_size = vit_patch_size(encoder.backbone), None
    any_size = patch is not None and all(
        side % patch == 0 for side in encoder.preprocessing.shape
    )
    library, _, name = str(encoder.config['type']).partition('.')
    if library == 'timm':
        options = {
            k: v for k, v in encoder.config_with_drop_path(None).items() if k != 'type'
        }
        state = strip_prefix(state_of(encoder.backbone), 'network.')
    elif isinstance(backbone := standard_backbone(encoder, 'timm'), MaskedViT):
        if not (any_size and resizes_like(backbone, 'antialias')):
            any_size, only_size = False, fit_positions(encoder)
        name, options, changes = _vit_spec(backbone)
        state = _vit_state(backbone)
    else:
        name, options, changes = _resnet_spec(backbone)
        state = state_of(backbone)
    if any_size:
        options['dynamic_img_size'] = True
    elif only_size and 'rope_temperature' in options:
        options['dynamic_img_size'] = False  # It is on by default for DINOv3.
    classes, output = (head.classes, 'logits') if head else ([], 'features')
    if head:
        state |= _head_state(name, options, head)

    if path.suffix:
        save_state_dict(state, encoder, path)
        model = format_call(
            'timm.create_model', repr(name), num_classes=len(classes), **options
        )
        changes.append('model.load_state_dict(torch.load(path, weights_only=True))')
    else:
        path.mkdir()
        save_file(state, path / 'model.safetensors', dict(format='pt'))
        model_config = _folder_config(encoder, name, options, classes)
        (path / 'config.json').write_text(json.dumps(model_config, indent=2) + '\n')
        if changes:
            raise UserError(
                "timm's config.json cannot describe this model's stem, norm layers "
                'or rotary periods. '
                'Pass an --out path that ends in .pth to write a state dict instead.'
            )
        model = "timm.create_model(f'local-dir:{path}', pretrained=True)"
    lines = [
        'import timm, torch',
        f'model = {model}',
        *changes,
        f'{output} = model.eval()(images)',
    ]
    any_size = any_size or isinstance(encoder.backbone, ResNet)
    return Export(lines, any_size=any_size, only_size=only_size, output=output)


def _head_state(name: str, options: dict[str, Any], head: LinearClassifier) -> State:
    """Return the head's weights under the name that this timm model gives them."""
    import timm

    with torch.device('meta'):
        model: Any = timm.create_model(name, num_classes=len(head.classes), **options)
    layer = model.get_classifier()
    paths = [path for path, module in model.named_modules() if module is layer]
    if not paths or layer.weight.numel() != head.weight.numel():
        raise UserError(
            f'In timm, {name} has a classifier of another form. Export the model to '
            'onnx, or pass --cfg-options head=False.'
        )
    weight = head.weight.view(layer.weight.shape)  # It may be a 1×1 convolution.
    return {f'{paths[0]}.weight': weight, f'{paths[0]}.bias': head.bias}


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
    is_rotary = vit.rope_base is not None
    if vit.swiglu and not is_rotary:
        hidden *= 2  # Unlike `Eva`, `VisionTransformer` counts the gate's channels.
    ratio = hidden / width
    options: dict[str, Any] = dict(
        img_size=vit.img_size,
        patch_size=vit.patch_size,
        in_chans=vit.in_channels,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        # timm rounds the product down.
        mlp_ratio=ratio if int(width * ratio) == hidden else (hidden + 0.5) / width,
    )
    refuse(
        'timm',
        'ViT with registers or rotary positions that averages CLS and the patches',
        unless=vit.pool != 'mean' or not (is_rotary or vit.num_registers),
    )
    name, family_options = _dinov3_options(vit) if is_rotary else _vit_options(vit)
    changes = []
    if vit.norm_eps != (1e-5 if is_rotary else 1e-6):
        changes += [
            'for layer in model.modules():',
            '    if isinstance(layer, torch.nn.LayerNorm):',
            f'        layer.eps = {vit.norm_eps!r}',
        ]
    if not has_default_periods(vit):
        changes.append(
            f'model.rope.periods = torch.tensor({vit.rope_periods.tolist()})'
        )
    return name, options | family_options, changes


def _vit_options(vit: MaskedViT) -> tuple[str, dict[str, Any]]:
    """Return the name and the other options of a timm `VisionTransformer`."""
    options: dict[str, Any] = {}
    if vit.pool != 'cls':
        options |= dict(global_pool='avg', fc_norm=False)
    if vit.pool == 'mean':
        options['pool_include_prefix'] = True
    if vit.layer_scale:
        options['init_values'] = vit.layer_scale
    if vit.num_registers:
        options |= dict(reg_tokens=vit.num_registers, no_embed_class=True)
    if vit.swiglu:  # A config.json cannot name the MLP's class, but a model name can.
        return 'vit_giant_patch14_dinov2', options
    return f'vit_{_VIT_NAMES.get(vit.out_channels, "base")}_patch16_224', options


def _dinov3_options(vit: MaskedViT) -> tuple[str, dict[str, Any]]:
    """Return the name and the other options of timm's DINOv3, which is an `Eva`."""
    return 'vit_small_patch16_dinov3_qkvb', dict(
        attn_type='rope',  # The default attention has no key bias.
        rope_temperature=vit.rope_base,
        num_reg_tokens=vit.num_registers,
        swiglu_mlp=vit.swiglu,
        global_pool='token' if vit.pool == 'cls' else 'avg',
    )


def _vit_state(vit: MaskedViT) -> State:
    """Return the state dict for the model that `_vit_spec` describes."""
    if vit.rope_base is not None:
        return VIT.theirs(EVA_SCALES.theirs(vit_state(vit, layer_scale=True)))
    state = vit_state(vit, layer_scale=bool(vit.layer_scale or vit.swiglu))
    if vit.num_registers:  # With `no_embed_class`, only patches have a position.
        state['cls_token'] += state['pos_embed'][:, :1]
        state['pos_embed'] = state['pos_embed'][:, 1:].clone()
    return VIT.theirs(state)


def _folder_config(
    encoder: Encoder, name: str, options: dict[str, Any], classes: list[str]
) -> dict:
    """Return the contents of config.json for a model folder."""
    preprocess = encoder.preprocessing
    values = preprocess.for_hubs()
    pretrained = dict(
        input_size=[len(preprocess.mean), *preprocess.shape],
        # timm rounds the quotient down
        crop_pct=max(preprocess.shape) / (max(as_pair(preprocess.resize)) + 1e-6),
        crop_mode='squash' if preprocess.squash else 'center',
        interpolation=preprocess.interpolation,
        mean=values.pop('mean'),
        std=values.pop('std'),
        num_classes=len(classes),
    )
    architecture = name.split('.')[0]
    return dict(
        architecture=architecture,
        num_classes=len(classes),
        **(dict(label_names=classes) if classes else {}),
        model_args=options,
        pretrained_cfg=pretrained,
        **values,
    )
