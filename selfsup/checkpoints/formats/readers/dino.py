"""Read DINO's official releases and training checkpoints."""

import re

from selfsup.checkpoints.formats.checkpoint import Checkpoint, Network
from selfsup.checkpoints.formats.declared import deit_heads
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.models.encoder import Encoder

_RELEASE = re.compile(r'dino_(deitsmall|vitbase|resnet)\d+(_300ep)?_pretrain')
_ARCHS = re.compile(r'(vit|deit)_(tiny|small|base|large)')


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a run's `teacher` or `student`, or a backbone with its released name."""
    contents = checkpoint.contents
    is_run = 'teacher' in contents and (
        'dino_loss' in contents or 'arch' in checkpoint.args
    )
    if not is_run and not _RELEASE.match(checkpoint.path.name):
        return None
    return read_network(checkpoint, checkpoint.network)


def read_network(checkpoint: Checkpoint, network: Network) -> Encoder:
    """Build a backbone that was trained with DINO's code, or iBOT's copy of it."""
    arch = checkpoint.args.get('arch')
    is_official = arch is None or _ARCHS.fullmatch(str(arch))
    return read_standard(
        checkpoint,
        network,
        dict(interpolation='bicubic'),
        num_heads=deit_heads(network.state) if is_official else None,
        position_resize='offset',
    )
