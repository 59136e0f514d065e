"""Open the training and test sets, from folders or from a published dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.datasets.declared_splits import Split, open_declared_splits
from selfsup.datasets.labels import check_labelled, match_classes
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError, check_choice
from selfsup.evaluation.protocols.base import Protocol
from selfsup.evaluation.seeded_split import (
    VAL_FRACTION,
    announce_split,
    choose_held_out,
    copy_groups,
    strata_of,
)
from selfsup.metrics.classification import MULTI_LABEL_METRICS, SINGLE_LABEL_METRICS


@dataclass(frozen=True)
class DatasetLayout:
    """A `--dataset` config: how a dataset is stored. The default is class folders.

    Attributes:
        train: The dataset config of the training split.
        test: The dataset config of the split to score.
        tuning: The config of the validation split, which must be a subset of `train`.
        metric: The dataset's standard metric, which also selects hyperparameters.
            The default is `top1`, or `mAP` for several labels per image.
    """

    train: Mapping[str, Any] | None = None
    test: Mapping[str, Any] | None = None
    tuning: Mapping[str, Any] | None = None
    metric: str | None = None

    def open(
        self, protocol: Protocol, data: Any, val_data: Any, work_dir: Path | None
    ) -> tuple[dict[str, Any], Any, Any]:
        """Open and check the image sets.

        Returns:
            The sets as `Task` arguments, and the names of the training and test set.
        """
        if not protocol.needs_labels and (root := val_data or data):
            images = _open(self.test, root)
            return dict(train=images, test=images, same_images=True), data or root, root
        if not data:
            raise UserError('Pass --data with labelled training images.')
        if self.train or self.test:
            val_data = val_data or data
            train, test = _open(self.train, data), _open(self.test, val_data)
        else:
            workers = resolve_workers(protocol.num_workers)
            (train, data), (test, val_data) = _own_splits(
                data, val_data, workers, work_dir
            )
        check_labelled(train, data)
        check_labelled(test, val_data)
        multi_label = train.labels.ndim == 2
        if multi_label and not protocol.takes_multi_label:
            raise UserError(
                'These images are labelled with several classes each, which this '
                'protocol does not support. Use logistic, linear or finetune.'
            )
        known = MULTI_LABEL_METRICS if multi_label else SINGLE_LABEL_METRICS
        check_choice('metric', metric := self.metric or known[0], known)
        same_images = train.identity() == test.identity()
        test = match_classes(test, train, data)
        tuning = self.tuning and _subset_indices(_open(self.tuning, data), train)
        sets = dict(
            train=train,
            test=test,
            tuning=tuning,
            metric=metric,
            same_images=same_images,
        )
        return sets, data, val_data


def _own_splits(
    data: Any, val_data: Any, workers: int, work_dir: Path | None
) -> tuple[Split, Split]:
    """Return the training and test sets of a user's data, split by us if need be."""
    train, test = open_declared_splits(data)
    if val_data and (test is None or val_data != data):
        return train, Split(open_dataset(val_data), val_data)
    if test:
        print_notes(f'Training on {train.where}, and scoring {test.where}.')
        return train, test
    images, where = train
    check_labelled(images, where)
    chosen = choose_held_out(
        strata_of(images), copy_groups(images, workers), VAL_FRACTION
    )
    rest, val = (Subset(images, np.flatnonzero(mask)) for mask in (~chosen, chosen))
    rest.skipped_files, rest.unsupported_images = (
        images.skipped_files,
        images.unsupported_images,
    )
    print_notes(announce_split(rest, val, where, work_dir))
    return Split(rest, where), Split(val, f'the validation part of {where}')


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
