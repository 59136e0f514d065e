"""`selfsup.load`."""

from collections.abc import Sequence

from torch import nn

from selfsup.checkpoints.weights import Weights, read_weights
from selfsup.config import import_modules
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder


def load(
    weights: Weights,
    *,
    branch: str | None = None,
    seed: int | None = None,
    imports: Sequence[str] = (),
    backbone: nn.Module | None = None,
) -> Encoder:
    """Return the encoder in `weights`, on the CPU and in eval mode.

    Args:
        weights: A work dir (its last checkpoint), a checkpoint of ours or of a known
            library, `timm:NAME`, `hf:NAME` or `random:CONFIG`.
        branch: 'online' or 'teacher'. By default the one that the method evaluates.
        seed: For `random:`. By default the config's, which gives the weights that a
            run of it starts from.
        imports: Modules that register a backbone of your own.
        backbone: For a run whose backbone was a Python object: a module like it, which
            gets the weights.
    """
    import_modules(imports)
    encoder = read_weights(weights, branch, seed, backbone=backbone)
    if backbone is not None and backbone not in encoder.modules():
        raise UserError('Only a checkpoint of selfsup can be loaded into a backbone.')
    return encoder
