"""The hook that finds each image's neighbours, for `from_neighbour` views."""

import numpy as np
import torch
from mmengine.hooks import Hook

from selfsup.datasets.loader.neighbours import NeighbourGraph
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count, check_range
from selfsup.metrics.neighbours import nearest_after_whitening
from selfsup.models import Encoder
from selfsup.registry import HOOKS

_IMAGES_PER_NEIGHBOUR = 50  # In a small set, `k` neighbours would span several classes.


@HOOKS.register_module()
class NeighbourHook(Hook):
    """Embeds the training images with the initial weights, and links similar ones.

    The runner adds it, with the config's `neighbours` as its options. Checkpoints store
    the links, so a resumed run has the same ones on any hardware. A run from scratch
    has no links, and makes all views from the sampled image.

    Args:
        k: The neighbours of each image. It is at most a fiftieth of the images.
        hops: The steps of the random walk from an image to its partner.
        whitening: From 0 to 1: how much the features are whitened before the search.
    """

    def __init__(self, k: int = 10, hops: int = 2, whitening: float = 0.3) -> None:
        check_count('k', k)
        check_count('hops', hops)
        check_range('whitening', whitening, 0, 1)
        self.k, self.hops, self.whitening = k, hops, whitening

    def before_train(self, runner: SelfSupRunner) -> None:
        if runner.samples.neighbours is None and (start := runner.initial_encoder):
            table = self._search(runner, start)
            runner.samples.neighbours = NeighbourGraph(table, self.hops)
        if runner.samples.neighbours:
            # The embeddings form clusters, and two clusters lie along one direction.
            runner.algorithm.expects_low_rank = True

    def _search(self, runner: SelfSupRunner, start: Encoder) -> np.ndarray:
        images, stream = runner.samples.dataset, runner.setup.stream
        extract = FeatureExtractor(
            start.backbone,
            runner.preprocess,
            runner.device,
            runner.precision,
            num_workers=stream.workers,
        )
        limit = stream.unreadable_limit.fraction
        features, errors = extract.extract_readable(images, limit)
        start.cpu()
        readable = np.delete(np.arange(len(images)), list(errors))
        k = min(self.k, max(1, len(readable) // _IMAGES_PER_NEIGHBOUR))
        rows = on_rank0_with_all_cores(
            lambda: nearest_after_whitening(features, k, self.whitening, runner.device)
        )
        runner.logger.info(f'Neighbours: {k} for each image, by the initial weights')
        # An unreadable image is its own neighbour, and nobody else's.
        table = np.arange(len(images), dtype=np.int32)[:, None].repeat(k, 1)
        table[readable] = readable[rows.numpy()]
        return table

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if graph := runner.samples.neighbours:
            checkpoint['neighbours'] = torch.from_numpy(graph.table)

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if 'neighbours' in checkpoint:
            table = checkpoint['neighbours'].numpy().copy()
            runner.samples.neighbours = NeighbourGraph(table, self.hops)
