"""Find the model settings that the tensors in a state dict do not show.

Examples are the number of attention heads and the normalisation. They come from the
layout of the checkpoint, from a sidecar file, or from the user.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from selfsup.checkpoints.formats.export import METADATA_KEY
from selfsup.checkpoints.formats.state_dict import State
from selfsup.errors import UserError, check_choice

VIEW_OPTIONS = ('resize', 'crop', 'interpolation', 'squash')
_BACKBONE_OPTIONS = ('num_heads', 'norm_eps', 'pool', 'stem_padding', 'style')
_OPTIONS = ('arch', *_BACKBONE_OPTIONS, *VIEW_OPTIONS)
_DINO_RELEASE = re.compile(r'dino_(deitsmall|vitbase|resnet)\d+(_300ep)?_pretrain')
_DEIT_HEAD_WIDTH = 64
# solo-learn's mean and std by dataset. It uses ImageNet's for all other datasets.
_SOLO_STATISTICS = dict(
    cifar10=((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    cifar100=((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    stl10=((0.4914, 0.4823, 0.4466), (0.247, 0.243, 0.261)),
)


def split_options(weights: str) -> tuple[Path, dict[str, Any]]:
    """Split `FILE#key=value,key=value` into the path and the options.

    If a file with the full name exists, the name is not split.
    """
    name, _, text = weights.rpartition('#')
    if '=' not in text or not name or Path(weights).expanduser().exists():
        return Path(weights).expanduser(), {}
    options = {}
    for pair in text.split(','):
        key, _, value = pair.partition('=')
        check_choice('option of weights', key, _OPTIONS)
        options[key] = float(value) if key == 'norm_eps' else yaml.safe_load(value)
    return Path(name).expanduser(), options


def state_dict_in(contents: Mapping[str, Any]) -> Any:
    """Return the state dict that the checkpoint's own code base evaluates."""
    keys = ('state_dict', 'model')
    return next((contents[key] for key in keys if contents.get(key)), contents)


def infer_options(contents: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Infer settings from a checkpoint's layout, file name and sidecar files.

    The result may contain the options of `split_options`, a `preprocess` dict, the
    arguments of timm's train.py, and the flags `deit_heads` (attention heads are 64
    wide) and `imagenet_statistics` (ImageNet's mean and std are known to apply).
    """
    state = state_dict_in(contents)
    names = set(map(str, state)) if isinstance(state, Mapping) else set()
    if isinstance(saved_options := _module_metadata(contents).get(METADATA_KEY), dict):
        return saved_options
    if 'experiment_state' in contents:  # BYOL
        preprocess = dict(interpolation='bicubic')
        return dict(style='haiku', preprocess=preprocess, imagenet_statistics=True)
    if 'target_encoder' in contents:  # MSN
        preprocess = dict(interpolation='bilinear')
        return dict(deit_heads=True, preprocess=preprocess, imagenet_statistics=True)
    if 'opt' in contents or (  # PIC, SimSiam
        'arch' in contents
        and any(name.startswith('module.predictor.') for name in names)
    ):
        return dict(imagenet_statistics=True)
    if _DINO_RELEASE.match(path.name):
        preprocess = dict(interpolation='bicubic')
        return dict(deit_heads=True, preprocess=preprocess, imagenet_statistics=True)
    if 'pytorch-lightning_version' in contents and 'classifier.weight' in names:
        return _solo_learn_options(_read_sidecar(path, 'args.json'), state)
    arguments = _read_sidecar(path, 'args.yaml')  # timm's train.py
    if {'model', 'gp', 'model_ema'} <= arguments.keys():
        return dict(arguments, arch=arguments['model'])
    return {}


def _solo_learn_options(arguments: Mapping[str, Any], state: State) -> dict[str, Any]:
    """Infer the settings of a solo-learn checkpoint from its args.json."""
    known: dict[str, Any] = {}
    if (stem := state.get('backbone.conv1.weight')) is not None and stem.shape[-1] == 3:
        known['stem_padding'] = 2
    # MoCo v3 and MAE define their own ViTs.
    if arguments.get('method') not in (None, 'mocov3', 'mae'):
        known['deit_heads'] = True
    dataset = arguments.get('data', arguments).get('dataset')
    if dataset in _SOLO_STATISTICS:
        mean, std = _SOLO_STATISTICS[dataset]
        side = 96 if dataset == 'stl10' else 32
        known['preprocess'] = dict(mean=mean, std=std, resize=side, crop=side)
    known.setdefault('preprocess', {})['interpolation'] = 'bilinear'
    return known


def _read_sidecar(path: Path, name: str) -> dict[str, Any]:
    """Parse the JSON or YAML file `name` next to `path`. Return {} if it is missing."""
    if not (file := path.with_name(name)).is_file():
        return {}
    parse: Any = json.loads if file.suffix == '.json' else yaml.safe_load
    try:
        contents = parse(file.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f'{file}, which describes {path.name}, is damaged.') from error
    return contents if isinstance(contents, dict) else {}


def backbone_options(known: Mapping[str, Any], state: State) -> dict[str, Any]:
    """Return the options for `build_builtin`. `state` must have our keys."""
    options = {key: known[key] for key in _BACKBONE_OPTIONS if key in known}
    if known.get('deit_heads') and (token := state.get('cls_token')) is not None:
        width = token.shape[-1]
        if width <= 1024 and width % _DEIT_HEAD_WIDTH == 0:
            options.setdefault('num_heads', width // _DEIT_HEAD_WIDTH)
    return options


def check_plain_resnet(contents: Mapping[str, Any], path: Path) -> None:
    """Reject timm's anti-aliased ResNets, whose tensors match a standard ResNet's."""
    match = re.search(r'resnet(aa|blur)\d+[a-z]?', path.name)
    if match or any(name.endswith('maxpool.0') for name in _module_metadata(contents)):
        raise UserError(
            f'{path} seems to be an anti-aliased ResNet, but its tensors do not show '
            'which one. Append the timm model name to the path, as in '
            f'#arch={match[0] if match else "resnetblur50"}.'
        )


def _module_metadata(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the per-module `_metadata` that torch saves with a state dict."""
    metadata = getattr(state_dict_in(contents), '_metadata', None)
    return metadata if isinstance(metadata, Mapping) else {}
