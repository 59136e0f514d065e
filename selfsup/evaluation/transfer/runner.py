"""The runner and sample maker for training on annotated images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.sources.skip_unreadable import read_as
from selfsup.engine import SelfSupRunner
from selfsup.evaluation.transfer.data.base import VOID
from selfsup.evaluation.transfer.pipeline import Pipeline


class AnnotatedSampleMaker(SampleMaker):
    """Makes batches with one view, 'image', and a list of `targets`.

    Images and target maps are padded to the largest size in this rank's batch.
    """

    make_views: Pipeline
    dataset: Any
    # Shapes vary, and cuDNN benchmarking for each one would cost more than it saves.
    fixed_size = False

    def sample(self, index: int) -> Any:
        image = read_as(self.reader, index, self.preprocess.conform)
        return self.make_views(image, self.dataset.target(index, image.shape[:2]))

    def collate(self, samples: Sequence[Any]) -> dict[str, Any]:
        images, targets = zip(*samples, strict=True)
        height, width, channels = np.max([image.shape for image in images], 0)
        stacked = np.empty((1, len(images), height, width, channels), images[0].dtype)
        stacked[0, :, :] = np.tile(self.make_views.mean_colour, (width, 1))
        for slot, image, target in zip(stacked[0], images, targets, strict=True):
            rows, columns = image.shape[:2]
            slot[:rows, :columns] = image
            if 'map' in target:
                margins = ((0, height - rows), (0, width - columns))
                target['map'] = np.pad(target['map'], margins, constant_values=VOID)
        return dict(images={'image': torch.from_numpy(stacked)}, targets=list(targets))


class TransferRunner(SelfSupRunner):
    """Trains a `DenseTask` on annotated images, with the config's `pipeline`."""

    def build_sample_maker(self, images: ImageSource) -> SampleMaker:
        masks = bool(self.cfg.model.get('masks'))
        pipeline = Pipeline(self.cfg.pipeline, self.preprocess, masks)
        return AnnotatedSampleMaker(images, pipeline, self.preprocess)
