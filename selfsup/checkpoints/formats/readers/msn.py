"""Read MSN's official checkpoints."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import deit_heads
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read `target_encoder`, which MSN evaluates, or `encoder`."""
    if 'target_encoder' not in checkpoint.contents:
        return None
    prefixes = dict(teacher='target_encoder.', online='encoder.')
    network = checkpoint.select(
        {branch: [p] for branch, p in prefixes.items() if p in checkpoint.backbones}
    )
    view = dict(interpolation='bilinear')
    return read_standard(checkpoint, network, view, num_heads=deit_heads(network.state))
