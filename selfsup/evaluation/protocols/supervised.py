"""Which labels a classifier learns from, and which ones choose its settings."""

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


class TrainValSplit(NamedTuple):
    """Places in the training set.

    Attributes:
        fitted: What each candidate of a sweep learns from.
        held_out: What it is then scored on. There are none without a sweep.
        labelled: All that the final classifier may learn from.
    """

    fitted: np.ndarray
    held_out: np.ndarray
    labelled: np.ndarray


@dataclass
class Supervised(Protocol):
    """A protocol that fits one classifier, perhaps after a sweep.

    Attributes:
        labels: Learn from so many images of each class, or from a share such as '1%'.
        split_file: Learn from the images that this file names.
        holdout: The share of the training images that scores a sweep, where the data
            set has no validation split. With `labels` or `split_file`, the images that
            they leave over do.
        max_holdout: The most images to hold out. BYOL's is the default.
    """

    takes_multi_label: ClassVar[bool] = True

    labels: Amount | None = None
    split_file: str | None = None
    holdout: float = 0.1
    max_holdout: int = 10_009

    def divide(self, task: Task, sweeps: bool) -> TrainValSplit:
        check_range('holdout', self.holdout, 0, 0.9)
        check_count('max_holdout', self.max_holdout)
        train = task.train
        labelled = everything = np.arange(len(train))
        if self.split_file is not None:
            labelled = SplitFiles(train).read(self.split_file)
        elif self.labels is not None:
            labelled = draw_labelled(train, self.labels, task.seed)
        if not sweeps:
            return TrainValSplit(labelled, everything[:0], labelled)
        if len(spare := np.setdiff1d(everything, labelled)):
            held_out = spare[draw(Subset(train, spare), self.max_holdout, task.seed)]
        elif task.tuning is not None:
            held_out = task.tuning
        else:
            count = max(round(self.holdout * len(train)), len(train.classes))
            held_out = hold_out(train, min(count, self.max_holdout), task.seed)
        check_can_choose(Subset(train, held_out), self.max_holdout)
        return TrainValSplit(np.setdiff1d(labelled, held_out), held_out, labelled)


def check_can_choose(held_out: Subset, most: int) -> None:
    """Refuse to sweep on images that leave out most classes."""
    if 2 * len(present_classes(held_out)) < min(
        len(present_classes(held_out.source)), most
    ):
        raise UserError(
            f'The {len(held_out)} training image(s) left over are of too few classes '
            'to choose among the swept settings. Add images, or give each setting one '
            'value, as in --cfg-options l2=0.025 or lr=0.1.'
        )


def choose(
    candidates: Sequence[Mapping[str, Any]],
    scores: Sequence[float | None],
    held_out: int,
) -> tuple[int, Result]:
    """Return the best candidate's place, and the result's account of the choice.

    A candidate that diverged has no score.
    """
    if all(value is None for value in scores):
        raise UserError('Every run of the sweep diverged. Lower `lr`.')
    best = pick_best([-1 if value is None else value for value in scores])
    sweep = [dict(c, score=s) for c, s in zip(candidates, scores, strict=True)]
    return best, dict(chosen=dict(candidates[best]), held_out=held_out, sweep=sweep)
