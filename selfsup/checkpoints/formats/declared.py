"""What a state dict's tensors do not show: from its layout, a sidecar, or the user."""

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
# solo-learn's statistics by data set. It uses ImageNet's for any other.
_SOLO_STATISTICS = dict(
    cifar10=((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    cifar100=((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    stl10=((0.4914, 0.4823, 0.4466), (0.247, 0.243, 0.261)),
)


def split_options(weights: str) -> tuple[Path, dict[str, Any]]:
    """Read `FILE#key=value,key=value`. A file of that very name comes first."""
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
    """Return the weights that the file's own code evaluates."""
    keys = ('state_dict', 'model')
    return next((contents[key] for key in keys if contents.get(key)), contents)


def by_file(contents: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return options like `split_options`, any `preprocess`, and timm's arguments."""
    state = state_dict_in(contents)
    names = set(map(str, state)) if isinstance(state, Mapping) else set()
    if isinstance(ours := _modules(contents).get(METADATA_KEY), dict):
        return ours
    if 'experiment_state' in contents:  # BYOL
        view = dict(interpolation='bicubic')
        return dict(style='haiku', preprocess=view, imagenet_statistics=True)
    if 'target_encoder' in contents:  # MSN
        view = dict(interpolation='bilinear')
        return dict(deit_heads=True, preprocess=view, imagenet_statistics=True)
    if 'opt' in contents or (  # PIC, SimSiam
        'arch' in contents
        and any(name.startswith('module.predictor.') for name in names)
    ):
        return dict(imagenet_statistics=True)
    if _DINO_RELEASE.match(path.name):
        view = dict(interpolation='bicubic')
        return dict(deit_heads=True, preprocess=view, imagenet_statistics=True)
    if 'pytorch-lightning_version' in contents and 'classifier.weight' in names:
        return _by_solo_learn(_sidecar(path, 'args.json'), state)
    arguments = _sidecar(path, 'args.yaml')  # timm's train.py
    if {'model', 'gp', 'model_ema'} <= arguments.keys():
        return dict(arguments, arch=arguments['model'])
    return {}


def _by_solo_learn(arguments: Mapping[str, Any], state: State) -> dict[str, Any]:
    known: dict[str, Any] = {}
    if (stem := state.get('backbone.conv1.weight')) is not None and stem.shape[-1] == 3:
        known['stem_padding'] = 2
    if arguments.get('method') not in (None, 'mocov3', 'mae'):  # Those have own ViTs.
        known['deit_heads'] = True
    dataset = arguments.get('data', arguments).get('dataset')
    if dataset in _SOLO_STATISTICS:
        mean, std = _SOLO_STATISTICS[dataset]
        side = 96 if dataset == 'stl10' else 32
        known['preprocess'] = dict(mean=mean, std=std, resize=side, crop=side)
    known.setdefault('preprocess', {})['interpolation'] = 'bilinear'
    return known


def _sidecar(path: Path, name: str) -> dict[str, Any]:
    if not (file := path.with_name(name)).is_file():
        return {}
    parse: Any = json.loads if file.suffix == '.json' else yaml.safe_load
    try:
        contents = parse(file.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f'{file}, which describes {path.name}, is damaged.') from error
    return contents if isinstance(contents, dict) else {}


def for_backbone(known: Mapping[str, Any], state: State) -> dict[str, Any]:
    """Return the options of `build_native`, for a state dict with our names."""
    options = {key: known[key] for key in _BACKBONE_OPTIONS if key in known}
    if known.get('deit_heads') and (token := state.get('cls_token')) is not None:
        width = token.shape[-1]
        if width <= 1024 and width % _DEIT_HEAD_WIDTH == 0:
            options.setdefault('num_heads', width // _DEIT_HEAD_WIDTH)
    return options


def check_plain_resnet(contents: Mapping[str, Any], path: Path) -> None:
    """Refuse timm's anti-aliased ResNets, which have a plain one's tensors."""
    named = re.search(r'resnet(aa|blur)\d+[a-z]?', path.name)
    if named or any(name.endswith('maxpool.0') for name in _modules(contents)):
        raise UserError(
            f'{path} seems to be an anti-aliased ResNet, and its tensors do not tell '
            "which. End its name with timm's name for it, as in "
            f'#arch={named[0] if named else "resnetblur50"}.'
        )


def _modules(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what torch notes beside a state dict's tensors, for each module."""
    noted = getattr(state_dict_in(contents), '_metadata', None)
    return noted if isinstance(noted, Mapping) else {}
