"""Low-shot accuracy of several encoders, on the same labels and the same images."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import (
    check_labelled,
    knn_bank_for,
    match_classes,
    present_classes,
)
from selfsup.datasets.screening import Screened, format_examples
from selfsup.datasets.sources.class_names import normalize_name
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import sample, sample_per_class
from selfsup.engine.features import FeatureExtractor
from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Result, Task
from selfsup.evaluation.protocols.lowshot import LowShot
from selfsup.evaluation.seeded_split import announce_split, choose_held_out, copy_groups
from selfsup.metrics.classification import score
from selfsup.metrics.logistic import Fit
from selfsup.models.encoder import Encoder

SPLITS = 5
L2 = 0.025  # not tuned, because tuning would use more labels than the shots
TOO_EASY = 97  # percent; above it, too few mistakes are left to compare
_SHOTS = (1, 2, 5, 10, 20)
_MAX_CLASSES = 200  # The fitting time is quadratic in the number of classes.


class Predictions(NamedTuple):
    """An encoder's predictions. Each array has the shape (shots, splits, images).

    Attributes:
        classes: The predicted class.
        confidence: Its probability.
        hits: Whether it is right.
    """

    classes: np.ndarray
    confidence: np.ndarray
    hits: np.ndarray


@dataclass
class LowShotSplit:
    """The training and test images on which the report compares encoders.

    Attributes:
        shots: The numbers of labels per class to evaluate, in ascending order. A class
            with fewer images uses all of them.
        source: The dataset that the test images come from.
        where: The path of `source`.
        halved: Whether `source` was split in half to also provide the training images.
        notes: Messages for the page about what was excluded.
    """

    train: ImageSource
    test: ImageSource
    shots: list[int]
    source: ImageSource
    where: str
    halved: bool
    notes: list[str] = field(default_factory=list)

    def predict(
        self, encoder: Encoder, extract: FeatureExtractor, seed: int
    ) -> 'Predictions':
        """Fit a classifier for each number of labels and each split, and apply it."""
        protocol = _PerImageLowShot(
            shots=self.shots, splits=SPLITS, l2=L2, before_norm=False
        )
        protocol.extract = extract
        task = Task(
            encoder, self.train, self.test, extract.device, extract.precision, seed
        )
        levels = protocol.run(task)['shots'].values()
        classes, confidence = (
            np.array([[split[key] for split in each['splits']] for each in levels])
            for key in ('predicted', 'confidence')
        )
        return Predictions(classes, confidence, classes == self.test.labels)

    def rare_classes(self, shots: int) -> list[str]:
        """Return the classes with fewer than `shots` training images."""
        sizes = np.bincount(self.train.labels, minlength=len(self.train.classes))
        return [self.train.classes[n] for n in np.flatnonzero(sizes < shots)]


class _PerImageLowShot(LowShot):
    """A `LowShot` that allows small classes and records each image's prediction."""

    extract: FeatureExtractor

    def feature_extractor(self, task: Task) -> FeatureExtractor:
        return self.extract

    def draw(self, train: ImageSource, amount: Any, seed: object) -> np.ndarray:
        return sample_per_class(train, amount, seed)

    def score_fit(self, fit: Fit, features: Tensor, labels: Tensor) -> Result:
        ranked = fit.predict(features)
        confidence = fit.predict(features, multi_label=True).softmax(1).amax(1)
        return dict(
            score(ranked, labels),
            predicted=ranked[:, 0].numpy(),
            confidence=confidence.numpy(),
        )


def accuracy_gain(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Return the accuracy gain of `ours` over `theirs`, and two standard errors.

    Both inputs are (splits, images) bool arrays, and both outputs are in percentage
    points. The error combines two sources of variance: which images were labelled, and
    which were scored.
    """
    gains = 100 * (ours.astype(float) - theirs)
    by_split, by_image = gains.mean(1), gains.mean(0)
    variance = sum(part.var(ddof=1) / len(part) for part in (by_split, by_image))
    return float(gains.mean()), 2 * math.sqrt(variance)


def deciding_level(hits: Sequence[np.ndarray]) -> int | None:
    """Return the index of the most labels at which the task is not too easy, if any.

    Args:
        hits: The (shots, splits, images) bool array of each encoder to tell apart.
    """
    worst = np.min([each.mean((1, 2)) for each in hits], axis=0)
    return max(np.flatnonzero(100 * worst < TOO_EASY).tolist(), default=None)


def make_low_shot_split(
    train: ImageSource | None,
    source: ImageSource,
    where: str | Path,
    max_images: int,
    seed: int,
    screen: Callable[[ImageSource], Screened],
    workers: int,
    work_dir: Path,
) -> LowShotSplit:
    """Build the split on which the report measures accuracy.

    The test images come from `source`. The training images come from `train` if it has
    the same classes; otherwise `source` is split in half.

    Args:
        where: The path of `source`, for messages.
        max_images: The maximum number of test images. It also limits the shots.
        screen: Removes unreadable and duplicate images from a set.
        workers: The number of processes that read images.
        work_dir: Where to save the halves.
    """
    check_labelled(source, where)
    if source.labels.ndim == 2:
        raise UserError(
            f'The images of {where} have several labels each. Score those with '
            '`selfsup eval logistic`, or make a set with one label for each image.'
        )
    notes: list[str] = []
    scored, train = source, train if train and train.classes else None
    if max(len(each.classes) for each in (source, train or source)) > _MAX_CLASSES:
        names = np.random.default_rng(seed).permutation(present_classes(source))
        chosen = set(names[:_MAX_CLASSES].tolist())
        scored, train = (
            _select_classes(source, chosen),
            train and _select_classes(train, chosen),
        )
        notes.append(f'Only {len(chosen)} of the classes were used, to save time.')
    test: Any = screen(sample(scored, 2 * max_images, seed))
    notes += test.remarks()
    bank = None
    if train:
        candidates = screen(
            Subset(train, sample_per_class(train, SPLITS * _SHOTS[-1], seed))
        )
        bank = knn_bank_for(candidates, test)
    if bank:
        notes += bank.remarks(copied='scored')
        train, test = bank, match_classes(test, bank, '--data')
    else:
        half = np.flatnonzero(
            choose_held_out(test.labels, copy_groups(test, workers), 0.5)
        )
        if len(half) < 2:
            raise UserError(
                f'The classes in {where} have too few images to split into training '
                'and test halves.'
            )
        train = Subset(test, np.setdiff1d(np.arange(len(test)), half))
        test = Subset(test, half)
        notes.append(announce_split(train, test, where, work_dir))
    max_shots = min(
        np.median(np.bincount(train.labels)), max_images // len(train.classes)
    )
    shots = [count for count in _SHOTS if count <= max(max_shots, 1)]
    test = sample(test, max_images, seed)
    split = LowShotSplit(train, test, shots, source, str(where), not bank, notes)
    if rare := split.rare_classes(shots[-1]):
        notes.append(
            f'{len(rare):,} class(es) have fewer than {shots[-1]} training images, '
            f'so they use all that they have: {format_examples(rare)}'
        )
    return split


def _select_classes(images: ImageSource, names: Collection[str]) -> Subset:
    """Return the images of the named classes, with the labels renumbered."""
    kept = [n for n, name in enumerate(images.classes) if normalize_name(name) in names]
    subset = Subset(images, np.flatnonzero(np.isin(images.labels, kept)))
    subset.classes = [images.classes[index] for index in kept]
    subset.labels = np.searchsorted(kept, subset.labels)
    return subset
