"""Read DINOv2's official releases, and the teacher checkpoints of its runs."""

import re
from collections.abc import Mapping
from typing import Any

from selfsup.checkpoints.formats.checkpoint import Checkpoint, Network
from selfsup.checkpoints.formats.declared import deit_heads, read_sidecar
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import (
    Renaming,
    has_prefix,
    vit_blocks,
)
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder

_CHUNK = re.compile(r'^blocks\.\d+\.(?=\d)')  # Blocks keep their number in a chunk.
SWIGLU = Renaming(vit_blocks('blocks.#.', fc1='mlp.w12.', fc2='mlp.w3.'))
# The releases store positions for 518 px, but are evaluated at 224 px.
_RELEASE_VIEW = dict(resize=256, crop=224)
_MAX_WIDTH = 1536  # All of DINOv2's ViTs have heads that are 64 wide.


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a ViT that has DINOv2's mask token, and its layer scales or chunks."""
    network = checkpoint.network
    if 'mask_token' not in network.state or not has_prefix(
        network.state, 'blocks.0.ls1.gamma', 'blocks.0.0.norm1.'
    ):
        return None
    state = SWIGLU.ours({_CHUNK.sub('blocks.', k): v for k, v in network.state.items()})
    if is_run(network):
        view, resize = run_view(checkpoint), _position_resize(checkpoint)
    else:
        view = _RELEASE_VIEW
        resize = 'antialias' if 'register_tokens' in state else 'offset'
    return read_standard(
        checkpoint,
        network._replace(state=state),
        view,
        num_heads=deit_heads(state, _MAX_WIDTH),
        position_resize=resize,
    )


def is_run(network: Network) -> bool:
    """Return whether DINOv2's or DINOv3's training code saved `network`."""
    return network.prefix in ('teacher.backbone.', 'student.backbone.')


def run_config(checkpoint: Checkpoint, section: str) -> Mapping[str, Any]:
    """Return a section of the run's config.yaml, or {} if there is none."""
    # The checkpoint is RUN/eval/ITERATION/teacher_checkpoint.pth, unless it was moved.
    folder = checkpoint.path.absolute().parent
    run = folder.parent.parent if folder.parent.name == 'eval' else folder
    config = read_sidecar(run / 'config.yaml')
    values = config.get(section) if {'student', 'ibot'} <= config.keys() else None
    return values if isinstance(values, dict) else {}


def run_view(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `Preprocess` fields for the normalisation in the run's config."""
    crops = run_config(checkpoint, 'crops')
    return {k: crops[f'rgb_{k}'] for k in ('mean', 'std') if f'rgb_{k}' in crops}


def _position_resize(checkpoint: Checkpoint) -> str:
    """Return a run's mode. Its default is 'offset', with or without registers."""
    student = run_config(checkpoint, 'student')
    offset = student.get('interpolate_offset', 0.1)
    antialias = student.get('interpolate_antialias', False)
    modes = {(0.1, False): 'offset', (0, False): 'bicubic', (0, True): 'antialias'}
    mode = checkpoint.options.get('position_resize', modes.get((offset, antialias)))
    if not mode:
        raise UserError(
            f'{checkpoint.path} resizes positions with interpolate_offset={offset} and '
            f'interpolate_antialias={antialias}, which selfsup does not support. '
            'Append #position_resize=antialias or #position_resize=offset to the path. '
            'The features are then exact only at the size of the training crops.'
        )
    return mode
