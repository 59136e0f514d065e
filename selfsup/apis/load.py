"""`selfsup.load`."""

from collections.abc import Sequence
from pathlib import Path

from selfsup.checkpoints.weights import read_weights
from selfsup.config.load import import_modules
from selfsup.models.encoder import Encoder


def load(
    weights: str | Path,
    *,
    branch: str | None = None,
    seed: int | None = None,
    imports: Sequence[str] = (),
) -> Encoder:
    """Return the encoder in `weights`, on the CPU and in eval mode.

    Args:
        weights: A work dir (its last checkpoint), a checkpoint of ours or of a known
            library, `timm:NAME`, `hf:NAME` or `random:CONFIG`.
        branch: 'online' or 'teacher'. By default the one that the method evaluates.
        seed: For `random:`. By default the config's, which gives the weights that a
            run of it starts from.
        imports: Modules that register a backbone of your own.
    """
    import_modules(imports)
    return read_weights(weights, branch, seed)
