"""Find the model settings that the tensors in a state dict do not show.

Examples are the number of attention heads and the normalisation. They come from the
conventions of a format, from a sidecar file, or from the user.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from selfsup.checkpoints.formats.state_dict import State
from selfsup.errors import UserError, check_choice

VIEW_OPTIONS = ('resize', 'crop', 'interpolation', 'squash')
BACKBONE_OPTIONS = (
    'num_heads',
    'norm_eps',
    'pool',
    'position_resize',
    'stem_padding',
    'style',
)
STATISTICS = dict(
    imagenet=dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    sat493m=dict(mean=(0.430, 0.411, 0.296), std=(0.213, 0.156, 0.143)),
)
_OPTIONS = ('arch', 'prefix', 'statistics', *BACKBONE_OPTIONS, *VIEW_OPTIONS)
# YAML would read 1e-5 as text, and the prefix '0.' as a number.
_PARSERS: dict[str, Callable[[str], Any]] = dict(
    norm_eps=float,
    statistics=str,
    prefix=lambda text: text and text.removesuffix('.') + '.',
)
_DEIT_HEAD_WIDTH = 64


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
        try:
            options[key] = _PARSERS.get(key, yaml.safe_load)(value)
        except (ValueError, yaml.YAMLError) as error:
            raise UserError(f'{value!r} is not a valid value for #{key}.') from error
    if 'statistics' in options:
        check_choice('statistics', options['statistics'], STATISTICS)
    return Path(name).expanduser(), options


def read_sidecar(file: Path) -> dict[str, Any]:
    """Parse a JSON or YAML file that describes a checkpoint, if it exists."""
    if not file.is_file():
        return {}
    parse: Any = json.loads if file.suffix == '.json' else yaml.safe_load
    try:
        contents = parse(file.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f'{file}, which describes the weights, is damaged.') from error
    return contents if isinstance(contents, dict) else {}


def deit_heads(state: State, max_width: int = 1024) -> int | None:
    """Return the number of heads of a ViT whose heads are 64 wide, as DeiT's are.

    Args:
        max_width: The widest ViT that follows this rule. ViT-H usually has wider heads.
    """
    width = state['cls_token'].shape[-1] if 'cls_token' in state else 0
    if 0 < width <= max_width and width % _DEIT_HEAD_WIDTH == 0:
        return width // _DEIT_HEAD_WIDTH
    return None
