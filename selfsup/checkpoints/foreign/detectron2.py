"""detectron2: a pickle of NumPy arrays, which it matches by their names' endings."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from selfsup.checkpoints.encoder import Encoder
from selfsup.checkpoints.foreign import timm
from selfsup.checkpoints.foreign.export import (
    Export,
    call,
    last_map,
    pixel_statistics,
    plain,
    refuse,
    state_of,
)
from selfsup.checkpoints.foreign.renaming import Renaming, without
from selfsup.models.backbones import MaskedViT, ResNet


def _resnet_names() -> dict[str, str]:
    pairs = {'conv1.': 'stem.conv1.', 'bn1.': 'stem.conv1.norm.'}
    for stage in (1, 2, 3, 4):
        ours, theirs = f'layer{stage}.#.', f'res{stage + 1}.#.'
        pairs[f'{ours}conv#.'] = f'{theirs}conv#.'
        pairs[f'{ours}bn#.'] = f'{theirs}conv#.norm.'
        pairs[f'{ours}downsample.0.'] = f'{theirs}shortcut.'
        pairs[f'{ours}downsample.1.'] = f'{theirs}shortcut.norm.'
    return pairs


def write(encoder: Encoder, path: Path) -> Export:
    backbone, statistics = plain(encoder, 'detectron2'), pixel_statistics(encoder)
    # Its defaults are BGR, a deviation of 1, and the stride on the 1×1.
    options = {
        'INPUT.FORMAT': 'RGB',
        'MODEL.PIXEL_MEAN': statistics['mean'],
        'MODEL.PIXEL_STD': statistics['std'],
    }
    if isinstance(backbone, ResNet):
        options |= _resnet_options(backbone)
        state = Renaming(_resnet_names()).theirs(state_of(backbone))
        expected, output = last_map(backbone), 'res5'
        build = [
            'cfg = detectron2.config.get_cfg()',
            'cfg.merge_from_list([part for pair in options.items() for part in pair])',
            "cfg.MODEL.RESNETS.OUT_FEATURES = ['res5']",
            'model = detectron2.modeling.build_backbone(cfg)',
        ]
    else:
        state = timm.VIT.theirs(without(state_of(backbone), 'cls_token', 'ln1.'))
        expected, output = partial(_patches_alone, backbone), 'last_feat'
        build = [
            '# Its ViT has no CLS token and no final norm, so those are left out.',
            f'model = {_vit(backbone)}',
        ]
    arrays = {k: v.numpy() for k, v in state.items() if 'num_batches' not in k}
    contents = dict(
        model=arrays, __author__='selfsup', matching_heuristics=True, options=options
    )
    path.write_bytes(pickle.dumps(contents, protocol=4))
    lines = [
        'import pickle, torch, detectron2.config, detectron2.modeling',
        f'options = {options!r}',
        *build,
        "arrays = pickle.load(open(path, 'rb'))['model']",
        'model.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})',
        f'features = model.eval()(images)[{output!r}]',
    ]
    return Export(lines, expected)


def _resnet_options(resnet: ResNet) -> dict[str, Any]:
    usual = resnet.depth in (50, 101, 152) or (
        resnet.depth in (18, 34) and resnet.width == 1
    )
    refuse('detectron2', 'ResNet of this size', unless=usual)
    refuse('detectron2', 'ResNet with a 3×3 stem', unless=not resnet.cifar_stem)
    options = dict(
        DEPTH=resnet.depth,
        STEM_OUT_CHANNELS=resnet.conv1.out_channels,
        WIDTH_PER_GROUP=resnet.conv1.out_channels,
        RES2_OUT_CHANNELS=resnet.out_channels // 8,
        STRIDE_IN_1X1=resnet.style == 'caffe',
    )
    return {f'MODEL.RESNETS.{key}': value for key, value in options.items()}


def _vit(vit: MaskedViT) -> str:
    width, depth, heads, hidden = vit.arch
    return call(
        'detectron2.modeling.ViT',
        f'norm_layer=lambda width: torch.nn.LayerNorm(width, {vit.norm_eps!r})',
        pretrain_img_size=vit.img_size,
        patch_size=vit.patch_size,
        in_chans=vit.in_channels,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=hidden / width,
    )


def _patches_alone(vit: MaskedViT, images: Tensor) -> Tensor:
    tokens = vit.tokens(images)[:, 1:]
    for block in vit.blocks():
        tokens = block(tokens)
    return tokens.mT.unflatten(2, (images.shape[2] // vit.patch_size, -1))
