"""A backbone with its preprocessing, for use in downstream tasks."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from selfsup.datasets import ImageSource
from selfsup.datasets.io.bands import as_image
from selfsup.datasets.io.decode import (
    MaxDownscale,
    from_pillow,
    has_alpha_band,
    read_image,
)
from selfsup.errors import InvalidPixels, UserError
from selfsup.models.backbones import Backbone
from selfsup.transforms import Preprocess


class Encoder(nn.Module):
    """Maps normalised (N, C, H, W) images to (N, D) features, after the final norm.

    Attributes:
        config: The config that rebuilds the backbone.
        preprocessing: The sizes and statistics that `preprocess` applies.
        out_channels: D, the width of the features.
        source: The file or model name that the weights came from.
        branch: Which network of the method this is, such as 'online' or 'teacher'.
        imports: The modules that register the backbone, if it is a custom one.
        picked_on: For the best checkpoint of a run, describes the validation images
            that were used to select it.
        trained_on: The folders of the training images, if they are known.
        run_checkpoint: The checkpoint file, if it contains the full training state and
            not only a backbone.
        model_file: The file, if it also contains a trained head.
        collapse: The signs of collapse that the run showed when it was saved.
    """

    trained_on: Sequence[str] = ()
    run_checkpoint: Path | None = None
    model_file: Path | None = None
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
        """Convert a path, a PIL image or an H×W×C array to a (C, H, W) input."""
        view = self.preprocessing
        pixels = self.read(image, view.test_view, view.max_downscale)
        return view.normalize(torch.from_numpy(pixels.copy()))

    def read[T](
        self,
        image: Any,
        view: Callable[[np.ndarray], T],
        max_downscale: MaxDownscale | None = None,
    ) -> T:
        """Decode a path, a PIL image or an H×W×C array, and apply `view` to it."""
        keep_alpha, name = has_alpha_band(len(self.preprocessing.mean)), 'The image'
        try:
            if isinstance(image, str | Path):
                return view(read_image(name := str(image), max_downscale, keep_alpha))
            if isinstance(image, Image.Image):
                return view(from_pillow(image, keep_alpha))
            if isinstance(image, np.ndarray) and image.ndim in (2, 3):
                return view(as_image(image, band_axis=2))
        except InvalidPixels as reason:
            raise UserError(f'{name} {reason}') from reason
        raise UserError('Pass a path, a PIL image or an H×W×C array.')

    def set_image_size(self, size: Any) -> None:
        """Give the test view this size: 224, (256, 128) or '256x128'."""
        resized = self.preprocessing.resized(size)
        self.backbone.check_size(*resized.shape)
        self.preprocessing = resized

    def config_with_drop_path(self, drop_path_rate: float | None) -> dict[str, Any]:
        """Return a copy of `config` with a new drop path rate. None removes it."""
        # A `ModuleBackbone` config contains a module.
        config = copy.deepcopy(self.config)
        config.pop('drop_path_rate', None)
        return dict(config, drop_path_rate=drop_path_rate) if drop_path_rate else config

    @property
    def library(self) -> str | None:
        """'timm' or 'mmpretrain' for a backbone of that library, or else None."""
        return getattr(self.backbone, 'library', None)

    def was_picked_on(self, images: ImageSource) -> bool:
        """Return whether `images` were used to select this best checkpoint."""
        return (self.picked_on or {}).get('identity') == images.identity()

    def was_trained_on(self, path: object) -> bool:
        """Return whether `path` is inside a folder of the training images."""
        if not isinstance(path, str | Path):
            return False
        path = Path(path).expanduser().resolve()
        return any(
            path.is_relative_to(Path(each).resolve()) for each in self.trained_on
        )

    def cache_fingerprint(self) -> None:
        """Cache the fingerprint, so that later weight changes do not affect it."""
        self._fingerprint = self.fingerprint()

    def fingerprint(self) -> str:
        """Return a hash of the weights that does not depend on their source file."""
        if self._fingerprint:
            return self._fingerprint
        digest = hashlib.sha256()
        for value in self.backbone.state_dict().values():
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]
