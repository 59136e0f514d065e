"""Telling whose checkpoint a file or a folder is, and finding its backbone."""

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
from selfsup.checkpoints.formats.state_dict import State, with_prefix, without
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError, check_choice, one_line
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# Where each branch's backbone lies in a state dict.
_PREFIXES = dict(
    online=(
        'encoder.',  # SimSiam, PIC
        'backbone.',  # MMPreTrain, MMSelfSup, solo-learn
        '',  # torchvision, timm
    ),
    teacher=(
        'target_net.module.0.',  # MMPreTrain's and MMSelfSup's BYOL
        'target_net.0.',
        'encoder_k.module.0.',  # and their MoCo
        'momentum_backbone.',  # solo-learn
    ),
)
_FIRST_TENSORS = ('conv1.weight', 'cls_token', 'class_token')
_HEADS = ('fc.', 'fc1.', 'fc2.', 'head.', 'heads.')
_CIFAR_VIEW = dict(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
WEIGHT_FILES = ('model.safetensors', 'pytorch_model.bin')
_KNOWN = (
    'selfsup, SimSiam, MSN, PIC, BYOL, MMSelfSup, MMPreTrain and solo-learn '
    "checkpoints, and torchvision's and timm's ResNets and ViTs"
)


def read_file(
    contents: Any, path: Path, branch: str | None, options: Mapping[str, Any]
) -> Encoder:
    """Return the encoder in what `safe_load` found in a file.

    Args:
        options: What the user says of the weights; see `declared.split_options`.
    """
    if not isinstance(contents, dict):
        raise UserError(f'{path} holds no state dict. We read {_KNOWN}.')
    if {'arch', 'version', 'state_dict'} <= contents.keys():
        return _read_timm_run(contents, path, branch, options)
    stored = openmmlab.stored_config(contents)
    described = isinstance(stored.get('model'), dict) and 'backbone' in stored['model']
    known = {**declared.by_file(contents, path), **options}
    if 'experiment_state' in contents:
        branches = haiku.read_branches(contents['experiment_state'], path)
    elif 'target_encoder' in contents:  # MSN, which evaluates its teacher
        keys = dict(teacher='target_encoder', online='encoder')
        branches = {b: _tensors(contents[k]) for b, k in keys.items() if k in contents}
    else:
        state = _tensors(declared.state_dict_in(contents))
        if 'arch' in known:
            check_choice('branch', branch or 'online', ['online'])
            encoder = timm.read_run(known['arch'], known, state, str(path))
            return _with_view(encoder, options)
        branches = _find_branches(state, described)
    if not branches:
        raise UserError(f'{path} holds no backbone that we know. We read {_KNOWN}.')
    branch = branch or next(iter(branches))
    check_choice('branch', branch, branches)

    view = dict(known.get('preprocess', {}))
    if described:
        backbone, config = openmmlab.read_backbone(stored, branches[branch], path)
        view |= openmmlab.read_statistics(stored)
        view |= {} if 'crop' in options else openmmlab.read_test_view(stored, path)
    else:
        state = without(branches[branch], *_HEADS)
        if 'conv1.weight' in state:
            declared.check_plain_resnet(contents, path)
        elif 'cls_token' in state:  # timm's names, which DeiT, DINO and MAE have too
            view.setdefault('interpolation', 'bicubic')
        state = timm.VIT.ours(torchvision.our_names(state))
        backbone, config = build_builtin(
            state, path, **declared.for_backbone(known, state)
        )
    usual = _usual_view(config, backbone.in_channels or 3).changed(view)
    if 'mean' not in view and not known.get('imagenet_statistics'):
        _tell_assumption(path, usual)
    return _with_view(Encoder(backbone, config, usual, str(path), branch), options)


def _with_view(encoder: Encoder, options: Mapping[str, Any]) -> Encoder:
    given = {key: options[key] for key in declared.VIEW_OPTIONS if key in options}
    encoder.preprocessing = encoder.preprocessing.changed(given)
    return encoder


def _read_timm_run(
    contents: dict[str, Any], path: Path, branch: str | None, options: Mapping[str, Any]
) -> Encoder:
    """Read what timm's train.py saves. Like timm, take the moving average first."""
    keys = dict(teacher='state_dict_ema', online='state_dict')
    branches = {name: key for name, key in keys.items() if contents.get(key)}
    check_choice('branch', branch := branch or next(iter(branches), 'online'), branches)
    arguments = getattr(contents.get('args'), 'state', None) or {}
    state = _tensors(contents[branches[branch]])
    encoder = timm.read_run(str(contents['arch']), arguments, state, str(path))
    encoder.branch = branch
    return _with_view(encoder, options)


def _tensors(state: Any) -> State:
    items = state.items() if isinstance(state, Mapping) else ()
    return {
        str(k).removeprefix('module.'): v for k, v in items if isinstance(v, Tensor)
    }


def _find_branches(state: State, described: bool) -> dict[str, State]:
    """Cut out each backbone. One with a config may be of any kind."""
    branches = {}
    for branch, prefixes in _PREFIXES.items():
        for prefix in prefixes:
            own = with_prefix(state, prefix)
            if own if described else any(name in own for name in _FIRST_TENSORS):
                branches[branch] = own
                break
    return branches if 'online' in branches else {}


def _usual_view(config: Mapping[str, Any], channels: int) -> Preprocess:
    crop = config.get('img_size', 224)
    crop = crop if isinstance(crop, int) else crop[0]
    view = Preprocess(crop * 256 // 224, crop)
    if config.get('cifar_stem'):
        view = Preprocess(32, 32, **_CIFAR_VIEW)  # type: ignore[arg-type]
    if channels == 3:
        return view
    mean, std = ([round(fmean(each), 4)] * channels for each in (view.mean, view.std))
    return view.changed(dict(mean=mean, std=std))


def _tell_assumption(source: object, view: Preprocess) -> None:
    print_notes(
        f'{source} does not say how images are normalised. Unless you set '
        f'preprocess.mean and preprocess.std, they are {view.mean} and {view.std}.'
    )


def read_folder(folder: Path, source: str) -> Encoder:
    """Read a model that transformers or timm has saved."""
    files = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not files:
        raise UserError(f'{source} has neither {" nor ".join(WEIGHT_FILES)}.')
    state = _tensors(safe_load(files[0]))
    processor = folder / 'preprocessor_config.json'
    try:
        about = json.loads((folder / 'config.json').read_bytes())
        if 'architecture' in about:
            return timm.read_folder(about, state, source)
        backbone, config = transformers.read_model(about, state, source)
        channels = config['in_channels']
        if processor.is_file():
            view = transformers.read_processor(
                json.loads(processor.read_bytes()), channels
            )
        else:
            _tell_assumption(source, view := _usual_view(config, channels))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'The configs in {source} cannot be read: {error!r}.'
        ) from error
    return Encoder(backbone, config, view, source, 'published')


def read_hub(name: str) -> Encoder:
    """Download a model's configs and weights, and none of its code."""
    from huggingface_hub import snapshot_download

    try:
        for weights in WEIGHT_FILES:
            wanted = ['config.json', 'preprocessor_config.json', weights]
            folder = Path(snapshot_download(name, allow_patterns=wanted))
            if (folder / weights).is_file():
                break
    except Exception as error:  # The hub's clients share no base class.
        raise UserError(f'Cannot get hf:{name}: {one_line(error)}') from error
    return read_folder(folder, f'hf:{name}')
