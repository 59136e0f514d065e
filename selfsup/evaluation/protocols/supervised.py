"""Split labelled images into training and validation parts, and pick a sweep's best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from selfsup.datasets.labels import present_classes
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import Amount, SplitFiles, draw, draw_labelled, hold_out
from selfsup.errors import UserError, check_count, check_range
from selfsup.evaluation.protocols.base import Protocol, Result, Task
from selfsup.metrics.classification import pick_best
from selfsup.models import Encoder
from selfsup.prediction import ImageClassifier


class TrainValSplit(NamedTuple):
    """Index arrays into the training set.

    Attributes:
        fitted: The images that each candidate of a sweep trains on.
        held_out: The images that each candidate is scored on. Empty without a sweep.
        labelled: All images that the final classifier may train on.
    """

    fitted: np.ndarray
    held_out: np.ndarray
    labelled: np.ndarray


@dataclass
class Supervised(Protocol):
    """Base class of protocols that fit one classifier, optionally after a sweep.

    Attributes:
        labels: Train on this many images per class, or on a percentage such as '1%'.
        split_file: Train on the images listed in this file.
        holdout: The fraction of training images held out to score a sweep, if the
            dataset has no validation split. With `labels` or `split_file`, the
            remaining training images are used instead.
        max_holdout: The maximum number of held-out images. The default is BYOL's.
    """

    takes_multi_label: ClassVar[bool] = True

    labels: Amount | None = None
    split_file: str | None = None
    holdout: float = 0.1
    max_holdout: int = 10_009

    def split_train_val(self, task: Task, sweeps: bool) -> TrainValSplit:
        """Select the labelled images and, if `sweeps` is true, the held-out images."""
        check_range('holdout', self.holdout, 0, 0.9)
        check_count('max_holdout', self.max_holdout)
        train = task.train
        labelled = all_indices = np.arange(len(train))
        if self.split_file is not None:
            labelled = SplitFiles(train).read(self.split_file)
        elif self.labels is not None:
            labelled = draw_labelled(train, self.labels, task.seed)
        if not sweeps:
            return TrainValSplit(labelled, all_indices[:0], labelled)
        if len(remaining := np.setdiff1d(all_indices, labelled)):
            held_out = remaining[
                draw(Subset(train, remaining), self.max_holdout, task.seed)
            ]
        elif task.tuning is not None:
            held_out = task.tuning
        else:
            count = max(round(self.holdout * len(train)), len(train.classes))
            held_out = hold_out(train, min(count, self.max_holdout), task.seed)
        check_can_choose(Subset(train, held_out), self.max_holdout)
        return TrainValSplit(np.setdiff1d(labelled, held_out), held_out, labelled)

    def new_classifier(
        self, task: Task, encoder: Encoder, head: Mapping[str, Any], before_norm: bool
    ) -> ImageClassifier:
        """Return a model for the task's classes and view, with an untrained head."""
        multi_label = task.train.labels.ndim == 2
        model = ImageClassifier(
            encoder, task.train.classes, task.precision, head, multi_label, before_norm
        )
        model.preprocessing, model.branch = self.test_view(task.encoder), 'online'
        return model


def check_can_choose(held_out: Subset, max_holdout: int) -> None:
    """Raise if the held-out images cover too few classes to score a sweep.

    They must cover at least half of min(number of classes, `max_holdout`).
    """
    covered = len(present_classes(held_out))
    if 2 * covered < min(len(present_classes(held_out.source)), max_holdout):
        raise UserError(
            f'The {len(held_out)} training image(s) left over for validation cover too '
            'few classes to compare the swept settings. Add images, or give each '
            'setting one value, as in --cfg-options l2=0.025 or lr=0.1.'
        )


def choose(
    candidates: Sequence[Mapping[str, Any]],
    scores: Sequence[float | None],
    held_out: int,
) -> tuple[int, Result]:
    """Return the best candidate's index, and the result entries for the sweep.

    Args:
        candidates: The settings of each run.
        scores: The held-out score of each run, or None if it diverged.
        held_out: The number of held-out images.
    """
    if all(value is None for value in scores):
        raise UserError('Every run of the sweep diverged. Lower `lr`.')
    best = pick_best([-1 if value is None else value for value in scores])
    sweep = [dict(c, score=s) for c, s in zip(candidates, scores, strict=True)]
    return best, dict(chosen=dict(candidates[best]), held_out=held_out, sweep=sweep)
