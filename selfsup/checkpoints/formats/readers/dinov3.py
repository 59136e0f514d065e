"""Read DINOv3's official ViT releases, and the teacher checkpoints of its runs."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from selfsup.checkpoints.formats.checkpoint import Checkpoint, Network
from selfsup.checkpoints.formats.declared import STATISTICS
from selfsup.checkpoints.formats.readers import dinov2
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    State,
    has_prefix,
    without,
)
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder

_NAMES = Renaming(
    {'register_tokens': 'storage_tokens', 'rope_periods': 'rope_embed.periods'}
)
# The released files are named after their data set, and end in a hash.
_RELEASES = dict(imagenet='lvd1689m', sat493m='sat493m|eadcf0ff|a6675841')
_LOCAL_NORM = 'local_cls_norm.'  # It is used only for small crops in training.


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a ViT that has DINOv3's rotary positions."""
    network = checkpoint.network
    if 'rope_embed.periods' not in network.state:
        return None
    student = dinov2.run_config(checkpoint, 'student') if dinov2.is_run(network) else {}
    coordinates = student.get('pos_embed_rope_normalize_coords', 'separate')
    if coordinates != 'separate':
        raise UserError(
            f'{checkpoint.path} has pos_embed_rope_normalize_coords={coordinates!r}, '
            "but only 'separate' is supported."
        )
    view = _statistics(checkpoint, network)
    return read_standard(
        checkpoint,
        network._replace(state=_convert(network.state)),
        view,
        assumed=not view,
        norm_eps=1e-6 if student.get('norm_layer') == 'layernorm' else 1e-5,
    )


def _statistics(checkpoint: Checkpoint, network: Network) -> Mapping[str, Any]:
    """Return the mean and std that the run or the file name declares, or {}."""
    if dinov2.is_run(network):
        return dinov2.run_view(checkpoint)
    for name, pattern in _RELEASES.items():
        if re.search(pattern, checkpoint.path.name):
            return STATISTICS[name]
    # Both satellite releases have this norm. Of the others, only the 7B has it.
    if (
        has_prefix(network.state, _LOCAL_NORM)
        and 'statistics' not in checkpoint.options
    ):
        raise UserError(
            f'{checkpoint.path} does not say whether it was trained on satellite '
            'images, which are normalised differently. Append #statistics=sat493m or '
            '#statistics=imagenet to the path.'
        )
    return {}


def _convert(state: State) -> State:
    """Join the SwiGLU layers, and give each attention the bias that it really uses."""
    state = without(state, _LOCAL_NORM)
    for key, value in list(state.items()):
        if '.mlp.w1.' in key and (second := key.replace('.w1.', '.w2.')) in state:
            parts = [state.pop(key), state.pop(second)]
            state[key.replace('.w1.', '.w12.')] = torch.cat(parts)
        elif key.endswith('.qkv.weight'):
            name = key.removesuffix('weight') + 'bias'
            bias = state.get(name, value.new_zeros(len(value)))  # The 7B has none.
            state[name] = bias * state.pop(f'{name}_mask', 1)
    return _NAMES.ours(dinov2.SWIGLU.ours(state))
