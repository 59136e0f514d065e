"""Read iBOT's official releases and training checkpoints."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.readers import dino
from selfsup.checkpoints.formats.state_dict import Renaming, has_prefix
from selfsup.models.encoder import Encoder

_RELEASES = ('checkpoint_teacher.pth', 'checkpoint_student.pth')


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a run's `teacher` or `student`, or a backbone that was extracted from it."""
    contents, network = checkpoint.contents, checkpoint.network
    if not (
        'ibot_loss' in contents
        or has_prefix(network.state, 'masked_embed', 'head.last_layer2.')
        or (checkpoint.path.name in _RELEASES and contents.keys() == {'state_dict'})
    ):
        return None
    state = Renaming({'mask_token': 'masked_embed'}).ours(network.state)
    return dino.read_network(checkpoint, network._replace(state=state))
