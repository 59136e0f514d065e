"""Read SwAV's official releases and training checkpoints."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import STATISTICS
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import has_prefix, without
from selfsup.models.encoder import Encoder

_STD = (0.228, 0.224, 0.225)  # SwAV's first value differs from ImageNet's 0.229.


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a ResNet that has SwAV's prototypes attached."""
    network = checkpoint.network
    if 'conv1.weight' not in network.state or not has_prefix(
        network.state, 'prototypes.'
    ):
        return None
    network = network._replace(state=without(network.state, 'prototypes.'))
    is_rgb = network.state['conv1.weight'].shape[1:2] == (3,)
    view = dict(STATISTICS['imagenet'], std=_STD) if is_rgb else {}
    return read_standard(checkpoint, network, view, assumed=not is_rgb)
