"""Telling whose checkpoint a file or a folder is, and finding its backbone."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from selfsup.checkpoints.encoder import Encoder
from selfsup.checkpoints.foreign import (
    haiku,
    openmmlab,
    timm,
    torchvision,
    transformers,
)
from selfsup.checkpoints.foreign.inert import read_inertly
from selfsup.checkpoints.foreign.native import build_native
from selfsup.checkpoints.foreign.renaming import State, below, without
from selfsup.errors import UserError, check_choice, one_line
from selfsup.ops.collectives import rank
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


def read_file(contents: Any, path: Path, branch: str | None) -> Encoder:
    """Return the encoder in what `read_inertly` found in a file."""
    if not isinstance(contents, dict):
        raise UserError(f'{path} holds no state dict. We read {_KNOWN}.')
    if {'arch', 'version', 'state_dict'} <= contents.keys():
        check_choice('branch', branch or 'online', ['online'])
        return _read_timm_run(contents, path)
    stored, known = openmmlab.stored_config(contents), {}
    described = isinstance(stored.get('model'), dict) and 'backbone' in stored['model']
    if 'experiment_state' in contents:
        branches = haiku.read_branches(contents['experiment_state'], path)
        known = dict(style='haiku')
    elif 'target_encoder' in contents:  # MSN, which evaluates its teacher
        keys = dict(teacher='target_encoder', online='encoder')
        branches = {b: _tensors(contents[k]) for b, k in keys.items() if k in contents}
    else:
        state = _tensors(
            contents.get('state_dict') or contents.get('model') or contents
        )
        branches = _find_branches(state, described)
    if not branches:
        raise UserError(f'{path} holds no backbone that we know. We read {_KNOWN}.')
    branch = branch or next(iter(branches))
    check_choice('branch', branch, branches)

    if described:
        backbone, config = openmmlab.read_backbone(stored, branches[branch], path)
    else:
        state = without(branches[branch], *_HEADS)
        state = timm.VIT.ours(torchvision.our_names(state))
        backbone, config = build_native(state, path, **known)
    usual = _usual_view(config, 'bicubic' if known else 'bilinear')
    view = openmmlab.read_preprocessing(stored, usual) if described else None
    official = {'experiment_state', 'target_encoder', 'opt'} & contents.keys() or (
        'arch' in contents and below(_tensors(contents.get('state_dict')), 'predictor.')
    )
    if view is None and not official:
        _tell_assumption(path, usual)
    return Encoder(backbone, config, view or usual, str(path), branch)


def _read_timm_run(contents: dict[str, Any], path: Path) -> Encoder:
    """Read what timm's train.py saves: its variants share names with plain networks."""
    options = getattr(contents.get('args'), 'state', None) or {}
    state = _tensors(contents['state_dict'])
    return timm.read_run(str(contents['arch']), options, state, str(path))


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
            own = below(state, prefix)
            if own if described else any(name in own for name in _FIRST_TENSORS):
                branches[branch] = own
                break
    return branches if 'online' in branches else {}


def _usual_view(config: Mapping[str, Any], interpolation: str) -> Preprocess:
    if config.get('cifar_stem'):
        return Preprocess(32, 32, interpolation, **_CIFAR_VIEW)  # type: ignore[arg-type]
    crop = config.get('img_size', 224)
    crop = crop if isinstance(crop, int) else crop[0]
    return Preprocess(crop * 256 // 224, crop, interpolation)


def _tell_assumption(source: object, view: Preprocess) -> None:
    if rank() == 0:
        print(
            f'{source} does not say how images are normalised. Unless you set '
            f'preprocess.mean and preprocess.std, they are {view.mean} and {view.std}.',
            file=sys.stderr,
        )


def read_folder(folder: Path, source: str) -> Encoder:
    """Read a model that transformers or timm has saved."""
    files = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not files:
        raise UserError(f'{source} has neither {" nor ".join(WEIGHT_FILES)}.')
    state = _tensors(read_inertly(files[0]))
    processor = folder / 'preprocessor_config.json'
    try:
        about = json.loads((folder / 'config.json').read_bytes())
        if 'architecture' in about:
            return timm.read_folder(about, state, source)
        backbone, config = transformers.read_model(about, state, source)
        if processor.is_file():
            view = transformers.read_processor(json.loads(processor.read_bytes()))
        else:
            _tell_assumption(source, view := _usual_view(config, 'bilinear'))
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
