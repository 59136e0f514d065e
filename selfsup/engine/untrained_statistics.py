"""Fits the batch norm statistics of an untrained backbone, to make a fair baseline.

Every run fits these statistics, even with a learning rate of 0, and that alone can add
ten points of accuracy.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.samples import stack_images
from selfsup.datasets.sources.skip_unreadable import read_test_view
from selfsup.distributed.host_group import on_rank0
from selfsup.errors import Unreadable
from selfsup.models.backbones import Backbone
from selfsup.models.encoder import Encoder
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.transforms import Preprocess

_IMAGES, _BATCH = 256, 32


def statistics_of(backbone: Backbone) -> list[Tensor]:
    """List the running mean and then the running variance of each batch norm layer."""
    pairs = ((each.running_mean, each.running_var) for each in batch_norms(backbone))
    return [tensor for pair in pairs for tensor in pair if tensor is not None]


def has_unfitted_statistics(backbone: Backbone) -> bool:
    """Return whether the backbone has batch norm that has never seen an image."""
    found = statistics_of(backbone)
    return bool(found) and all(
        bool((mean == 0).all() & (variance == 1).all())
        for mean, variance in zip(found[::2], found[1::2], strict=True)
    )


def fit_statistics(
    backbone: Backbone, images: ImageSource, view: Preprocess, device: torch.device
) -> None:
    """Recompute the batch norm statistics on a sample of `images`, in fp32.

    All ranks must call it.

    Args:
        view: The test-time preprocessing to apply to the images.
    """
    backbone.to(device)
    fitted = on_rank0(lambda: _measure(backbone, images, view, device))
    for buffer, value in zip(statistics_of(backbone), fitted, strict=True):
        buffer.copy_(value)


def fit_if_untrained(
    encoder: Encoder, images: ImageSource, view: Preprocess, device: torch.device
) -> None:
    """Fit the batch norm statistics if they have never been fitted.

    The encoder keeps its fingerprint.
    """
    if has_unfitted_statistics(encoder.backbone):
        encoder.cache_fingerprint()  # The statistics' rounding depends on the machine.
        fit_statistics(encoder.backbone, images, view, device)


@torch.no_grad()
def _measure(
    backbone: Backbone, images: ImageSource, view: Preprocess, device: torch.device
) -> list[Tensor]:
    views = []
    # Shuffle, because single-class batches would miss the variance between classes.
    rng = np.random.default_rng(0)
    for index in rng.choice(len(images), min(_IMAGES, len(images)), False).tolist():
        with suppress(Unreadable):
            views.append(read_test_view(images, index, view))
    layers = batch_norms(backbone)
    momenta = [layer.momentum for layer in layers]
    if len(views) > 1:
        backbone.check_size(*view.shape)
        backbone.check_channels(len(view.mean))
        with backbone.evaluating():
            for layer in layers:
                layer.train().reset_running_stats()
                layer.momentum = None  # Use the cumulative average over the batches.
            batches = np.array_split(stack_images(views), max(1, len(views) // _BATCH))
            for batch in batches:
                backbone(view.normalize(torch.from_numpy(batch).to(device)))
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.eval().momentum = momentum
    return [tensor.to('cpu', copy=True) for tensor in statistics_of(backbone)]
