"""Read the official checkpoints of MoCo v1, v2 and v3."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read the query encoder, which MoCo evaluates, or the momentum encoder."""
    # Other code bases copy MoCo's attribute names, but do not store `arch`.
    arch = checkpoint.contents.get('arch')
    if not arch or not {'encoder_q.', 'base_encoder.'} & {*checkpoint.backbones}:
        return None
    is_v3_small = arch == 'vit_small' and 'base_encoder.' in checkpoint.backbones
    return read_standard(
        checkpoint,
        checkpoint.network,
        dict(interpolation='bilinear'),
        num_heads=12 if is_v3_small else None,
    )
