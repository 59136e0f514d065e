"""Read the state dicts that `convert` writes for torchvision and timm."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import BACKBONE_OPTIONS
from selfsup.checkpoints.formats.export import METADATA_KEY
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a state dict that has our settings in its `_metadata`."""
    if not isinstance(saved := checkpoint.module_metadata.get(METADATA_KEY), dict):
        return None
    known = {key: saved[key] for key in BACKBONE_OPTIONS if key in saved}
    return read_standard(
        checkpoint, checkpoint.network, saved.get('preprocess'), **known
    )
