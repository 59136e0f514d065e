"""Read the official training checkpoints of VICReg and Barlow Twins.

Their released backbones are plain torchvision state dicts.
"""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import has_prefix
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read the `backbone` of either method. Both use ImageNet's normalisation."""
    is_run = checkpoint.contents.keys() == {'epoch', 'model', 'optimizer'}
    if not is_run or not has_prefix(checkpoint.state, 'projector.'):
        return None
    return read_standard(checkpoint, checkpoint.network)
