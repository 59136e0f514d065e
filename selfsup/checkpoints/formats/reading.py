"""Detect the format of a third-party checkpoint, and load its backbone."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from selfsup.checkpoints.formats import (
    declared,
    haiku,
    openmmlab,
    timm,
    torchvision,
    transformers,
)
from selfsup.checkpoints.formats.builtin_backbones import build_builtin
from selfsup.checkpoints.formats.safe_load import safe_load
from selfsup.checkpoints.formats.state_dict import State, strip_prefix, without
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError, check_choice, one_line
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# The possible key prefixes of each branch's backbone in a state dict.
_PREFIXES = dict(
    online=(
        'encoder.',  # SimSiam, PIC
        'backbone.',  # MMPreTrain, MMSelfSup, solo-learn
        '',  # torchvision, timm
    ),
    teacher=(
        'target_net.module.0.',  # MMPreTrain's and MMSelfSup's BYOL
        'target_net.0.',
        'encoder_k.module.0.',  # MMPreTrain's and MMSelfSup's MoCo
        'momentum_backbone.',  # solo-learn
    ),
)
_FIRST_TENSORS = ('conv1.weight', 'cls_token', 'class_token')
_HEADS = ('fc.', 'fc1.', 'fc2.', 'head.', 'heads.')
_CIFAR_VIEW = dict(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
WEIGHT_FILES = ('model.safetensors', 'pytorch_model.bin')
_SUPPORTED_FORMATS = (
    'selfsup, SimSiam, MSN, PIC, BYOL, MMSelfSup, MMPreTrain and solo-learn '
    "checkpoints, and torchvision's and timm's ResNets and ViTs"
)


def read_file(
    contents: Any, path: Path, branch: str | None, options: Mapping[str, Any]
) -> Encoder:
    """Build the encoder from the contents of a checkpoint file.

    Args:
        contents: The result of `safe_load(path)`.
        branch: 'online' or 'teacher'. None selects the format's default.
        options: The user's options for the weights. See `declared.split_options`.
    """
    if not isinstance(contents, dict):
        raise UserError(
            f'{path} contains no state dict. selfsup reads {_SUPPORTED_FORMATS}.'
        )
    if {'arch', 'version', 'state_dict'} <= contents.keys():
        return _read_timm_run(contents, path, branch, options)
    stored_config = openmmlab.stored_config(contents)
    has_config = (
        isinstance(stored_config.get('model'), dict)
        and 'backbone' in stored_config['model']
    )
    settings = {**declared.infer_options(contents, path), **options}
    if 'experiment_state' in contents:
        branches = haiku.read_branches(contents['experiment_state'], path)
    elif 'target_encoder' in contents:  # MSN, which evaluates its teacher
        keys = dict(teacher='target_encoder', online='encoder')
        branches = {b: _tensors(contents[k]) for b, k in keys.items() if k in contents}
    else:
        state = _tensors(declared.state_dict_in(contents))
        if 'arch' in settings:
            check_choice('branch', branch or 'online', ['online'])
            encoder = timm.read_run(settings['arch'], settings, state, str(path))
            return _apply_view_options(encoder, options)
        branches = _find_branches(state, has_config)
    if not branches:
        raise UserError(
            f'{path} contains no backbone that we know. selfsup reads '
            f'{_SUPPORTED_FORMATS}.'
        )
    branch = branch or next(iter(branches))
    check_choice('branch', branch, branches)

    preprocess_options = dict(settings.get('preprocess', {}))
    if has_config:
        backbone, config = openmmlab.read_backbone(
            stored_config, branches[branch], path
        )
        preprocess_options |= openmmlab.read_statistics(stored_config)
        if 'crop' not in options:
            preprocess_options |= openmmlab.read_test_view(stored_config, path)
    else:
        state = without(branches[branch], *_HEADS)
        if 'conv1.weight' in state:
            declared.check_plain_resnet(contents, path)
        elif 'cls_token' in state:  # timm's keys, also used by DeiT, DINO and MAE
            preprocess_options.setdefault('interpolation', 'bicubic')
        state = timm.VIT.ours(torchvision.our_names(state))
        backbone, config = build_builtin(
            state, path, **declared.backbone_options(settings, state)
        )
    preprocess = _default_preprocess(config, backbone.in_channels or 3).changed(
        preprocess_options
    )
    if 'mean' not in preprocess_options and not settings.get('imagenet_statistics'):
        _print_assumed_statistics(path, preprocess)
    return _apply_view_options(
        Encoder(backbone, config, preprocess, str(path), branch), options
    )


def _apply_view_options(encoder: Encoder, options: Mapping[str, Any]) -> Encoder:
    """Apply the user's resize and crop options to the encoder's preprocessing."""
    given = {key: options[key] for key in declared.VIEW_OPTIONS if key in options}
    encoder.preprocessing = encoder.preprocessing.changed(given)
    return encoder


def _read_timm_run(
    contents: dict[str, Any], path: Path, branch: str | None, options: Mapping[str, Any]
) -> Encoder:
    """Read a checkpoint of timm's train.py. Like timm, prefer the EMA weights."""
    keys = dict(teacher='state_dict_ema', online='state_dict')
    branches = {name: key for name, key in keys.items() if contents.get(key)}
    check_choice('branch', branch := branch or next(iter(branches), 'online'), branches)
    arguments = getattr(contents.get('args'), 'state', None) or {}
    state = _tensors(contents[branches[branch]])
    encoder = timm.read_run(str(contents['arch']), arguments, state, str(path))
    encoder.branch = branch
    return _apply_view_options(encoder, options)


def _tensors(state: Any) -> State:
    """Keep only the tensors, and remove DDP's 'module.' prefix from their keys."""
    items = state.items() if isinstance(state, Mapping) else ()
    return {
        str(k).removeprefix('module.'): v for k, v in items if isinstance(v, Tensor)
    }


def _find_branches(state: State, has_config: bool) -> dict[str, State]:
    """Return the state dict of each branch's backbone.

    Without a stored config, only ResNets and ViTs are recognised.
    """
    branches = {}
    for branch, prefixes in _PREFIXES.items():
        for prefix in prefixes:
            backbone_state = strip_prefix(state, prefix)
            if (
                backbone_state
                if has_config
                else any(name in backbone_state for name in _FIRST_TENSORS)
            ):
                branches[branch] = backbone_state
                break
    return branches if 'online' in branches else {}


def _default_preprocess(config: Mapping[str, Any], channels: int) -> Preprocess:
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


def _print_assumed_statistics(source: object, preprocess: Preprocess) -> None:
    print_notes(
        f'{source} does not say how images are normalised. Assuming mean '
        f'{preprocess.mean} and std {preprocess.std}, unless you set preprocess.mean '
        'and preprocess.std.'
    )


def read_folder(folder: Path, source: str) -> Encoder:
    """Read a model folder that was saved by transformers or timm."""
    files = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not files:
        raise UserError(f'{source} has neither {" nor ".join(WEIGHT_FILES)}.')
    state = _tensors(safe_load(files[0]))
    processor = folder / 'preprocessor_config.json'
    try:
        model_config = json.loads((folder / 'config.json').read_bytes())
        if 'architecture' in model_config:
            return timm.read_folder(model_config, state, source)
        backbone, config = transformers.read_model(model_config, state, source)
        channels = config['in_channels']
        if processor.is_file():
            preprocess = transformers.read_processor(
                json.loads(processor.read_bytes()), channels
            )
        else:
            preprocess = _default_preprocess(config, channels)
            _print_assumed_statistics(source, preprocess)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'The configs in {source} cannot be read: {error!r}.'
        ) from error
    return Encoder(backbone, config, preprocess, source, 'published')


def read_hub(name: str) -> Encoder:
    """Load a model from the Hugging Face Hub. Its code is never downloaded."""
    from huggingface_hub import snapshot_download

    try:
        for weights in WEIGHT_FILES:
            wanted = ['config.json', 'preprocessor_config.json', weights]
            folder = Path(snapshot_download(name, allow_patterns=wanted))
            if (folder / weights).is_file():
                break
    except Exception as error:  # The Hub's errors have no common base class.
        raise UserError(f'Cannot get hf:{name}: {one_line(error)}') from error
    return read_folder(folder, f'hf:{name}')
