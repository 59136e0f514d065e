"""`selfsup.load`: from any WEIGHTS to an encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.checkpoints.encoder import restore_backbone
from selfsup.checkpoints.format import read_checkpoint
from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.config import import_modules, load_config
from selfsup.datasets.decode import read_image
from selfsup.errors import UserError, construct
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.transforms import Preprocess


class Encoder(nn.Module):
    """Maps normalised (N, C, H, W) images to (N, D) features, after the final norm.

    Attributes:
        preprocessing: The sizes and statistics that `preprocess` applies.
        source: The file, or the `random:` name, that the weights came from.
        branch: Which of the method's networks this is.
    """

    def __init__(
        self, backbone: Backbone, preprocessing: Preprocess, source: str, branch: str
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.preprocessing = preprocessing
        self.source = source
        self.branch = branch
        self.out_channels = backbone.out_channels

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point() or images.ndim != 4:
            raise UserError(
                f'The encoder takes normalised (N, C, H, W) floats, not {images.dtype} '
                f'{tuple(images.shape)}. Stack the results of encoder.preprocess().'
            )
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """Turn a path, a PIL image or an H×W×3 uint8 RGB array into (C, H, W) input."""
        if isinstance(image, str | Path):
            image = read_image(image)
        elif hasattr(image, 'convert'):
            image = np.asarray(image.convert('RGB'))
        if getattr(image, 'dtype', None) != np.uint8 or image.shape[2:] != (3,):
            raise UserError('Pass a path, a PIL image or an H×W×3 uint8 RGB array.')
        view = self.preprocessing.test_view(image)
        return self.preprocessing.normalize(torch.from_numpy(view.copy()))


def load(
    weights: str | Path,
    *,
    branch: str | None = None,
    seed: int | None = None,
    imports: Sequence[str] = (),
) -> Encoder:
    """Return the encoder in `weights`, on the CPU and in eval mode.

    Args:
        weights: A work dir (its last checkpoint), a checkpoint, or `random:CONFIG`.
        branch: 'online' or 'teacher'. By default the one that the method evaluates.
        seed: For `random:`. By default the config's, which gives the weights that a
            run of it starts from.
        imports: Modules that register a backbone of your own.
    """
    import_modules(imports)
    source = str(weights)
    with torch.random.fork_rng(devices=[]):  # Building draws initial weights.
        if source.startswith('random:'):
            cfg = load_config(source.removeprefix('random:')).to_dict()
            seed = cfg['randomness']['seed'] if seed is None else seed
            torch.default_generator.manual_seed(seed)
            backbone, branch = build_backbone(cfg['model']['backbone']), 'untrained'
            options = cfg['preprocess']
        else:
            path = find_checkpoint(Path(weights).expanduser())
            checkpoint = read_checkpoint(path)
            backbone, branch = restore_backbone(checkpoint, branch, path)
            source, options = str(path), checkpoint['encoder']['preprocess']
    preprocessing = construct(Preprocess, options, 'preprocess')
    return Encoder(backbone, preprocessing, source, branch).eval()


def find_checkpoint(path: Path) -> Path:
    """Return `path` if it is a file, or else its run's last checkpoint."""
    if path.is_file():
        return path
    if newest := newest_checkpoint(path):
        return newest
    fault = 'holds no checkpoint' if path.is_dir() else 'does not exist'
    raise UserError(f'{path} {fault}. Pass a work dir, a checkpoint or random:CONFIG.')
