"""The part of a checkpoint that goes downstream: a backbone and its preprocessing."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from selfsup.checkpoints.foreign.renaming import below
from selfsup.checkpoints.format import load_whole, read_checkpoint, write_checkpoint
from selfsup.checkpoints.trust import vet_backbone
from selfsup.datasets import ImageSource
from selfsup.datasets.bands import as_image
from selfsup.datasets.decode import from_pillow, has_alpha_band, read_image
from selfsup.errors import Unfit, UserError, check_choice, construct
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.transforms import Preprocess


class Encoder(nn.Module):
    """Maps normalised (N, C, H, W) images to (N, D) features, after the final norm.

    Attributes:
        config: What builds the backbone again.
        preprocessing: The sizes and statistics that `preprocess` applies.
        source: The file or the name that the weights came from.
        branch: Which of the method's networks this is.
        imports: The modules that register the backbone, if it is a user's own.
        picked_on: For a run's best checkpoint, the images whose score picked it.
        trained_on: The folder of its run's images, if that is known.
        collapse: The signs of a collapse that its run showed when it was saved.
    """

    trained_on: str | None = None
    collapse: Sequence[str] = ()
    _fingerprint: str | None = None

    def __init__(
        self,
        backbone: Backbone,
        config: dict[str, Any],
        preprocessing: Preprocess,
        source: str,
        branch: str,
        imports: Sequence[str] = (),
        picked_on: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.config = backbone, config
        self.preprocessing = preprocessing
        self.source, self.branch = source, branch
        self.imports, self.picked_on = imports, picked_on
        self.out_channels = backbone.out_channels
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point() or images.ndim != 4:
            raise UserError(
                f'The encoder takes normalised (N, C, H, W) floats, not {images.dtype} '
                f'{tuple(images.shape)}. Stack the results of encoder.preprocess().'
            )
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """Turn a path, a PIL image or an H×W×C array into (C, H, W) input."""
        view, name = self.preprocessing, 'The image'
        keep_alpha = has_alpha_band(len(view.mean))
        try:
            if isinstance(image, str | Path):
                image = read_image(name := str(image), view.leeway, keep_alpha)
            elif isinstance(image, Image.Image):
                image = from_pillow(image, keep_alpha)
            elif isinstance(image, np.ndarray) and image.ndim in (2, 3):
                image = as_image(image, band_axis=2)
            else:
                raise UserError('Pass a path, a PIL image or an H×W×C array.')
            return view.normalize(torch.from_numpy(view.test_view(image).copy()))
        except Unfit as reason:
            raise UserError(f'{name} {reason}') from reason

    def config_with(self, drop_path_rate: float | None) -> dict[str, Any]:
        """Return `config` for more training, whose recipe sets the drop path anew."""
        config = {k: v for k, v in self.config.items() if k != 'drop_path_rate'}
        return dict(config, drop_path_rate=drop_path_rate) if drop_path_rate else config

    def was_picked_on(self, images: ImageSource) -> bool:
        """Tell whether a score on `images` made these weights their run's best."""
        return (self.picked_on or {}).get('identity') == images.identity()

    def was_trained_on(self, path: str | Path | None) -> bool:
        """Tell whether `path` lies in the folder of its run's images."""
        if not (path and self.trained_on):
            return False
        folder = Path(self.trained_on).resolve()
        return Path(path).expanduser().resolve().is_relative_to(folder)

    def keep_fingerprint(self) -> None:
        """Let `fingerprint` go on naming the weights as they are now."""
        self._fingerprint = self.fingerprint()

    def fingerprint(self) -> str:
        """Identify the weights, whatever file they came from."""
        if self._fingerprint:
            return self._fingerprint
        digest = hashlib.sha256()
        for value in self.backbone.state_dict().values():
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def describe_branches(
    model: nn.Module, backbones: dict[str, Backbone]
) -> dict[str, str]:
    """Return the state dict prefix of each of `model`'s named backbones."""
    paths = {module: path for path, module in model.named_modules()}
    return {name: f'{paths[backbone]}.' for name, backbone in backbones.items()}


def restore_encoder(
    checkpoint: dict[str, Any], branch: str | None, source: Path
) -> Encoder:
    """Build and load one branch's backbone; by default the method's own choice."""
    stored = checkpoint['encoder']
    branch = branch or stored['default_branch']
    check_choice('branch', branch, stored['branches'])
    config = vet_backbone(stored['backbone'], stored['imports'])
    backbone, prefix = build_backbone(config), stored['branches'][branch]
    load_whole(backbone, below(checkpoint['state_dict'], prefix), source)
    preprocessing = construct(Preprocess, stored['preprocess'], 'preprocess')
    about = (str(source), branch, stored['imports'], checkpoint.get('picked_on'))
    encoder = Encoder(backbone, config, preprocessing, *about)
    encoder.collapse = checkpoint.get('collapse', ())
    loader = checkpoint.get('config', {}).get('train_dataloader', {})
    encoder.trained_on = loader.get('dataset', {}).get('root')
    return encoder


def write_encoder(encoder: Encoder, path: Path) -> None:
    """Write a checkpoint that holds the backbone alone."""
    stored = dict(
        backbone=encoder.config,
        branches={encoder.branch: ''},
        default_branch=encoder.branch,
        preprocess=asdict(encoder.preprocessing),
        imports=list(encoder.imports),
    )
    state = {key: value.cpu() for key, value in encoder.backbone.state_dict().items()}
    contents: dict[str, Any] = dict(
        encoder=stored, state_dict=state, picked_on=encoder.picked_on
    )
    if encoder.collapse:
        contents['collapse'] = list(encoder.collapse)
    write_checkpoint(contents, path)


def keep_start(start: Encoder, path: Path) -> None:
    """Write the weights that a run starts from, but never over another file."""
    if not path.exists():
        write_encoder(start, path)
        return
    with suppress(UserError):  # A start that died before its first checkpoint left it.
        with torch.random.fork_rng(devices=[]):
            kept = restore_encoder(read_checkpoint(path), None, path)
        pairs = zip(kept.parameters(), start.parameters(), strict=False)
        if all(torch.equal(old, new.cpu()) for old, new in pairs):
            return
    raise UserError(
        f'The run would replace {path} with the weights that it starts from. Move that '
        'file, or pass another --work-dir.'
    )
