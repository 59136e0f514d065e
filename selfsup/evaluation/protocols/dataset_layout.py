"""Opening the two sets of an evaluation, as folders or as a published data set."""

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
    """How a data set lies in its folder: a `--dataset` config. By default, as classes.

    Attributes:
        tuning: Its validation split, which must be part of `train`.
        metric: Its usual score, which also picks hyperparameters.
    """

    train: Mapping[str, Any] | None = None
    test: Mapping[str, Any] | None = None
    tuning: Mapping[str, Any] | None = None
    metric: str = 'top1'

    def open(self, protocol: Protocol, data: Any, val_data: Any) -> dict[str, Any]:
        """Return the `Task` fields that come from the data."""
        if not protocol.needs_labels and (root := val_data or data):
            images = _open(self.test, root)
            return dict(train=images, test=images, one_set=True)
        if not (data and (val_data or self.test)):
            raise UserError(
                'Pass --data with images to learn from, and --val-data with others to '
                'score.'
            )
        val_data = val_data or data
        train, test = _open(self.train, data), _open(self.test, val_data)
        check_labelled(train, data)
        check_labelled(test, val_data)
        multi_label = train.labels.ndim == 2
        if multi_label and not protocol.takes_multi_label:
            raise UserError(
                'These images show several classes each. Use logistic, linear or '
                'finetune.'
            )
        known = MULTI_LABEL_METRICS if multi_label else SINGLE_LABEL_METRICS
        check_choice('metric', self.metric, known)
        one_set = train.identity() == test.identity()
        test = match_classes(test, train, data)
        tuning = self.tuning and _places(_open(self.tuning, data), train)
        return dict(
            train=train, test=test, tuning=tuning, metric=self.metric, one_set=one_set
        )


def _open(cfg: Mapping[str, Any] | None, root: Any) -> ImageSource:
    if cfg is None:
        return open_dataset(root)
    if not isinstance(root, str | Path):
        raise UserError('With dataset, data must be the path of its folder.')
    return open_dataset(dict(cfg, root=str(Path(root, cfg.get('root', '')))))


def _places(part: ImageSource, whole: ImageSource) -> np.ndarray:
    paths = {part.path(index) for index in range(len(part))}
    places = [index for index in range(len(whole)) if whole.path(index) in paths]
    if len(places) < len(paths) or len(places) == len(whole):
        raise UserError("The data set's `tuning` split must be a part of its `train`.")
    return np.array(places)
