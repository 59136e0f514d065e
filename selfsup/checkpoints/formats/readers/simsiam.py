"""Read the official checkpoints of SimSiam and PIC."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import has_prefix
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read the `encoder` of either method. Both use ImageNet's normalisation."""
    contents = checkpoint.contents
    is_simsiam = 'arch' in contents and has_prefix(checkpoint.state, 'predictor.')
    if not is_simsiam and 'opt' not in contents:  # PIC stores its options as `opt`.
        return None
    return read_standard(checkpoint, checkpoint.network)
