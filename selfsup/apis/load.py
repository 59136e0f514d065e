"""`selfsup.load`: load a pretrained encoder."""

from collections.abc import Sequence

from torch import nn

from selfsup.checkpoints.weights import Weights, read_weights
from selfsup.config import import_modules
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder
from selfsup.prediction.model_file import with_head
from selfsup.sizes import Size


def load(
    weights: Weights,
    *,
    image_size: Size | str | None = None,
    branch: str | None = None,
    seed: int | None = None,
    imports: Sequence[str] = (),
    backbone: nn.Module | None = None,
) -> Encoder:
    """Return the encoder in `weights`, on the CPU and in eval mode.

    For a model from `eval` or `transfer` it is a `Predictor`, which also has `classes`
    and `predict`.

    Args:
        weights: A work dir (for its last checkpoint), a checkpoint from selfsup or a
            supported library, `timm:NAME`, `hf:NAME` or `random:CONFIG`.
        image_size: The size of the test view in pixels, as 224, (256, 128) or
            '256x128'. Defaults to the one stored with the weights.
        branch: 'online' or 'teacher'. Defaults to the one that the method evaluates.
        seed: The seed for `random:CONFIG`. Defaults to the config's seed, which gives
            the initial weights of a run of that config.
        imports: Modules that register a custom backbone.
        backbone: For a run whose backbone was passed as a Python object: a module with
            the same architecture, to load the weights into.
    """
    import_modules(imports)
    encoder = read_weights(weights, branch, seed, backbone=backbone)
    if backbone is not None and backbone not in encoder.modules():
        raise UserError('Only a checkpoint of selfsup can be loaded into a backbone.')
    encoder = with_head(encoder)
    if image_size is not None:
        encoder.set_image_size(image_size)
    return encoder
