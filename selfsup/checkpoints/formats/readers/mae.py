"""Read MAE's official releases and pretraining checkpoints."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import deit_heads
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import without
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read the encoder of a model with MAE's decoder, or with its released name."""
    network = checkpoint.network
    is_release = checkpoint.path.name.startswith('mae_pretrain_vit_')
    if not is_release and 'decoder_pos_embed' not in network.state:
        return None
    state = without(
        network.state, 'decoder_', 'mask_token'
    )  # The token is the decoder's.
    network = network._replace(state=state)
    return read_standard(checkpoint, network, num_heads=deit_heads(state))
