"""Compute each image's feature once for all parts of a report."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.engine.features import FeatureExtractor


class RememberingExtractor(FeatureExtractor):
    """A `FeatureExtractor` for one process, which skips the images that it has seen.

    Attributes:
        known: The feature of each `pixel_id`. Share it among the extractors of an
            encoder and a view.
    """

    known: dict[int, Tensor]

    def __call__(
        self,
        images: ImageSource,
        before_norm: bool = False,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        if (
            before_norm
            or then
            or images.pixel_ids is None
            or not images.pixel_ids.all()
        ):
            return super().__call__(images, before_norm, then)
        ids = images.pixel_ids.tolist()
        if new := [row for row, each in enumerate(ids) if each not in self.known]:
            features = super().__call__(Subset(images, np.array(new)))
            self.known |= zip((ids[row] for row in new), features, strict=True)
        return torch.stack([self.known[each] for each in ids])
