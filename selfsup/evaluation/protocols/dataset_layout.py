"""Open the training and test sets, from folders or from a published dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import check_labelled, match_classes
from selfsup.datasets.sources.build import open_dataset
from selfsup.errors import UserError, check_choice
from selfsup.evaluation.protocols.base import Protocol
from selfsup.metrics.classification import MULTI_LABEL_METRICS, SINGLE_LABEL_METRICS


@dataclass(frozen=True)
class DatasetLayout:
    """A `--dataset` config: how a dataset is stored. The default is class folders.

    Attributes:
        train: The dataset config of the training split.
        test: The dataset config of the split to score.
        tuning: The config of the validation split, which must be a subset of `train`.
        metric: The dataset's standard metric, which also selects hyperparameters.
    """

    train: Mapping[str, Any] | None = None
    test: Mapping[str, Any] | None = None
    tuning: Mapping[str, Any] | None = None
    metric: str = 'top1'

    def open(self, protocol: Protocol, data: Any, val_data: Any) -> dict[str, Any]:
        """Open and check the image sets, and return them as `Task` arguments."""
        if not protocol.needs_labels and (root := val_data or data):
            images = _open(self.test, root)
            return dict(train=images, test=images, same_images=True)
        if not (data and (val_data or self.test)):
            raise UserError(
                'Pass --data with training images, and --val-data with different '
                'images to score.'
            )
        val_data = val_data or data
        train, test = _open(self.train, data), _open(self.test, val_data)
        check_labelled(train, data)
        check_labelled(test, val_data)
        multi_label = train.labels.ndim == 2
        if multi_label and not protocol.takes_multi_label:
            raise UserError(
                'These images are labelled with several classes each, which this '
                'protocol does not support. Use logistic, linear or finetune.'
            )
        known = MULTI_LABEL_METRICS if multi_label else SINGLE_LABEL_METRICS
        check_choice('metric', self.metric, known)
        same_images = train.identity() == test.identity()
        test = match_classes(test, train, data)
        tuning = self.tuning and _subset_indices(_open(self.tuning, data), train)
        return dict(
            train=train,
            test=test,
            tuning=tuning,
            metric=self.metric,
            same_images=same_images,
        )


def _open(cfg: Mapping[str, Any] | None, root: Any) -> ImageSource:
    if cfg is None:
        return open_dataset(root)
    if not isinstance(root, str | Path):
        raise UserError(
            "If `dataset` is set, `data` must be the dataset's folder path."
        )
    return open_dataset(dict(cfg, root=str(Path(root, cfg.get('root', '')))))


def _subset_indices(subset: ImageSource, images: ImageSource) -> np.ndarray:
    """Return the indices in `images` of the images of `subset`, matched by path."""
    paths = {subset.path(index) for index in range(len(subset))}
    indices = [index for index in range(len(images)) if images.path(index) in paths]
    if len(indices) < len(paths) or len(indices) == len(images):
        raise UserError(
            "The dataset's `tuning` split must be a strict subset of its `train` split."
        )
    return np.array(indices)
