"""Build an encoder from a ResNet or ViT with torchvision's or timm's keys."""

import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch.nn.functional as F

from selfsup.checkpoints.formats import timm, torchvision
from selfsup.checkpoints.formats.builtin_backbones import (
    BuiltinBackbone,
    MissingOption,
    build_builtin,
)
from selfsup.checkpoints.formats.checkpoint import (
    OTHER_NETWORKS_HINT,
    Checkpoint,
    Network,
)
from selfsup.checkpoints.formats.declared import BACKBONE_OPTIONS
from selfsup.checkpoints.formats.locate import first_stage_index
from selfsup.checkpoints.formats.state_dict import Renaming, State, sample_keys, without
from selfsup.checkpoints.formats.wrappers import unwrap_name
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

_HEADS = ('fc.', 'fc1.', 'fc2.', 'head.', 'heads.', 'projection_head.')
_CIFAR_VIEW = dict(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))


def read_standard(
    checkpoint: Checkpoint,
    network: Network,
    view: Mapping[str, Any] | None = None,
    assumed: bool = False,
    **known: Any,
) -> Encoder:
    """Build the encoder of a standard ResNet or ViT, and leave out its head.

    Args:
        view, assumed: See `to_encoder`.
        known: The format's settings for `build_builtin`. The user's options override
            them.
    """
    state, view = without(named_resnet(network.state), *_HEADS), dict(view or {})
    if 'conv1.weight' in state:
        _check_plain_resnet(checkpoint, network)
    elif 'cls_token' in state:  # timm's keys, also used by DeiT, DINO and MAE
        view.setdefault('interpolation', 'bicubic')
    state = timm.VIT.ours(torchvision.our_names(state))
    known |= checkpoint.options
    options = {key: known[key] for key in BACKBONE_OPTIONS if key in known}
    try:
        backbone = build_builtin(_our_positions(state), checkpoint.path, **options)
    except UserError as error:
        if isinstance(error.__cause__, MissingOption):
            raise
        raise UserError(
            f'{str(error).rstrip(". ")}. It has {sample_keys(network.state)}. '
            f'{OTHER_NETWORKS_HINT}'
        ) from error
    return to_encoder(checkpoint, network, backbone, view, assumed)


def named_resnet(state: State) -> State:
    """Restore the keys of a ResNet whose children were put in an `nn.Sequential`."""
    if (first := first_stage_index(state)) is None:
        return state
    names = {f'layer{n + 1}.': f'{first + n}.' for n in range(4)}
    return Renaming({'conv1.': '0.', 'bn1.': '1.', **names}).ours(state)


def _our_positions(state: State) -> State:
    """Give CLS a position and the registers none. timm's ViTs have all or neither."""
    positions, registers = state.get('pos_embed'), state.get('register_tokens')
    if positions is None or positions.ndim != 3 or _is_square(positions.shape[1] - 1):
        return state
    # Only ViTs with these parts leave out CLS. Another may have a 14×16 grid and CLS.
    is_recent = registers is not None or 'layers.0.attn.gamma1.weight' in state
    if is_recent and _is_square(positions.shape[1]):
        return dict(state, pos_embed=F.pad(positions, (0, 0, 1, 0)))
    if registers is None or registers.ndim != 3:
        return state
    end = 1 + registers.shape[1]
    return dict(
        state,
        register_tokens=registers + positions[:, 1:end],
        pos_embed=positions[:, [0, *range(end, positions.shape[1])]],
    )


def _is_square(number: int) -> bool:
    return number > 0 and math.isqrt(number) ** 2 == number


def _check_plain_resnet(checkpoint: Checkpoint, network: Network) -> None:
    """Reject timm's anti-aliased ResNets, whose tensors match a standard ResNet's."""
    match = re.search(r'resnet(aa|blur)\d+[a-z]?', checkpoint.path.name)
    pool = '3' if first_stage_index(network.state) == 4 else 'maxpool'
    modules = {unwrap_name(str(name)) for name in checkpoint.module_metadata}
    if match or f'{network.prefix}{pool}.0' in modules:
        raise UserError(
            f'{checkpoint.path} seems to be an anti-aliased ResNet, but its tensors do '
            'not show which one. Append the timm model name to the path, as in '
            f'#arch={match[0] if match else "resnetblur50"}.'
        )


def to_encoder(
    checkpoint: Checkpoint,
    network: Network,
    built: BuiltinBackbone,
    view: Mapping[str, Any],
    assumed: bool,
) -> Encoder:
    """Combine the backbone that was built from `network` with its preprocessing.

    Args:
        view: The `Preprocess` fields that differ from `default_preprocess`.
        assumed: The format does not define the normalisation, so print a note.
    """
    (backbone, config), source = built, str(checkpoint.path)
    preprocess = default_preprocess(config, backbone.in_channels or 3).changed(view)
    if assumed and 'statistics' not in checkpoint.options:
        print_assumed_statistics(source, preprocess)
    return Encoder(backbone, config, preprocess, source, network.branch)


def default_preprocess(config: Mapping[str, Any], channels: int) -> Preprocess:
    """Return the preprocessing to assume when a checkpoint does not describe it."""
    crop = config.get('img_size', 224)
    crop = crop if isinstance(crop, int) else crop[0]
    preprocess = Preprocess(crop * 256 // 224, crop)
    if config.get('cifar_stem'):
        preprocess = Preprocess(32, 32, **_CIFAR_VIEW)  # type: ignore[arg-type]
    if channels == 3:
        return preprocess
    mean, std = (
        [round(fmean(each), 4)] * channels for each in (preprocess.mean, preprocess.std)
    )
    return preprocess.changed(dict(mean=mean, std=std))


def print_assumed_statistics(source: object, preprocess: Preprocess) -> None:
    """Tell the user that the normalisation in `preprocess` is an assumption."""
    print_notes(
        f'{source} does not say how images are normalised. Assuming mean '
        f'{preprocess.mean} and std {preprocess.std}, unless you set preprocess.mean '
        'and preprocess.std.'
    )
