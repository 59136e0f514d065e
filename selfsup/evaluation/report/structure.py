"""Visualise an encoder's features: nearest neighbours, t-SNE and patch features."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.engine.features import FeatureExtractor
from selfsup.errors import UserError
from selfsup.metrics.knn import nearest
from selfsup.metrics.rank import effective_rank
from selfsup.visualization import charts
from selfsup.visualization.pictures import encode, overlay_heatmap, patch_colours

_QUERIES, _NEIGHBOURS = 6, 5


@dataclass
class Structure:
    """Extracts the features of some images, and visualises them.

    Attributes:
        images: At least two images.
        seed: The seed of t-SNE.
        features: The (N, D) features of `images`.
        rank: The effective rank of `features`.
        queries: The indices of the images whose neighbours and saliency are shown.
    """

    extract: FeatureExtractor
    images: ImageSource
    seed: int

    def __post_init__(self) -> None:
        self.features = self.extract(self.images)
        self.rank = effective_rank(self.features)
        count = min(_QUERIES, len(self.images))
        self.queries = np.linspace(0, len(self.images) - 1, count, dtype=int)

    def _thumbnail(self, index: int) -> np.ndarray:
        view = self.extract.preprocess
        return view.thumbnail(self.images.read_reduced(index, view.max_downscale))

    def _label(self, index: int) -> str:
        classes = self.images.classes
        return classes[self.images.labels[index]] if classes else ''

    def neighbours(self) -> list[list[dict[str, Any]]]:
        """Return one row per query: the query image, then its nearest neighbours."""
        k = min(_NEIGHBOURS + 1, len(self.images))
        cosines, rows = next(nearest(self.features, self.features[self.queries], k))
        table = []
        for query, near, values in zip(self.queries, rows, cosines, strict=True):
            pairs = zip(near.tolist(), values.tolist(), strict=True)
            others = [pair for pair in pairs if pair[0] != query][: k - 1]
            table.append([self._cell(*pair) for pair in [(query, None), *others]])
        return table

    def _cell(self, index: int, cosine: float | None) -> dict[str, Any]:
        return dict(
            picture=encode(self._thumbnail(index)),
            name=self.images.path(index).rpartition('/')[2],
            label=self._label(index),
            cosine=cosine,
        )

    def map(self) -> dict[str, Any]:
        """Return a t-SNE chart, and a legend of the most common classes."""
        labels = [self._label(index) for index in range(len(self.images))]
        common = sorted(n for n, _ in Counter(labels).most_common(len(charts.COLOURS)))
        legend = dict(zip(common, charts.COLOURS, strict=False))
        colours = [legend.get(label, charts.GREY) for label in labels]
        chart = charts.scatter(_tsne(self.features, self.seed), colours)
        others = len(set(labels)) - len(legend)
        return dict(
            chart=chart, legend=legend if self.images.classes else {}, others=others
        )

    def patch_pictures(self) -> dict[str, list[bytes]]:
        """Return JPEGs of the query images, their saliency and their patch features.

        The result is empty if the backbone has no feature map with several positions.
        """
        queries = Subset(self.images, self.queries)
        try:
            heats, maps = (
                self.extract.saliency(queries),
                self.extract.last_maps(queries),
            )
        except UserError:
            return {}
        images = [self._thumbnail(index) for index in self.queries]
        rows = {
            'An image': images,
            'Its saliency': map(overlay_heatmap, images, heats.numpy()),
            'Its patch features': patch_colours(maps.numpy(), *images[0].shape[:2]),
        }
        return {title: [*map(encode, row)] for title, row in rows.items()}


def _tsne(features: Tensor, seed: int) -> np.ndarray:
    """Project (N, D) features to (N, 2) with t-SNE."""
    from sklearn.manifold import TSNE  # slow to import

    perplexity = min(30, (len(features) - 1) / 3)
    # The default initialisation, PCA, divides by zero for a collapsed encoder.
    tsne = TSNE(perplexity=perplexity, init='random', random_state=seed)
    return tsne.fit_transform(F.normalize(features, dim=1).numpy())
