"""Low-shot accuracy of several encoders, on the same labels and the same images."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import (
    as_bank_for,
    check_labelled,
    match_classes,
    present_classes,
)
from selfsup.datasets.screening import Screened, format_examples
from selfsup.datasets.sources.class_names import normalize_name
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import at_most, hold_out, sample
from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Result, Task
from selfsup.evaluation.protocols.lowshot import LowShot
from selfsup.metrics.classification import score
from selfsup.metrics.logistic import Fit
from selfsup.models.encoder import Encoder

SPLITS = 5
L2 = 0.025  # fixed, so that no label beyond the shots is used
_SHOTS = (1, 2, 5, 10, 20)
_MAX_CLASSES = 200  # A regression's time grows with their square.


@dataclass
class LowShotSplit:
    """The images to learn from and to score.

    Attributes:
        shots: The labels for each class. A class with fewer images gives all it has.
        source: The set that the scored images come from, and `where` its path.
        halved: Whether that set also gave the images to learn from.
        notes: What was left out, for the page.
    """

    train: ImageSource
    test: ImageSource
    shots: list[int]
    source: ImageSource
    where: str
    halved: bool
    notes: list[str] = field(default_factory=list)

    def hits(
        self,
        encoder: Encoder,
        device: torch.device,
        precision: str,
        seed: int,
        **how: Any,
    ) -> np.ndarray:
        """Return (shots, splits, images): whether each scored image was right."""
        protocol = _ByImage(
            shots=self.shots, splits=SPLITS, l2=L2, before_norm=False, **how
        )
        task = Task(encoder, self.train, self.test, device, precision, seed)
        levels = protocol.run(task)['shots'].values()
        return np.array(
            [[split['hits'] for split in each['splits']] for each in levels]
        )

    def rare_classes(self) -> list[str]:
        sizes = np.bincount(self.train.labels, minlength=len(self.train.classes))
        return [self.train.classes[n] for n in np.flatnonzero(sizes < self.shots[-1])]


class _ByImage(LowShot):
    def draw(self, train: ImageSource, amount: Any, seed: object) -> np.ndarray:
        return at_most(train, amount, seed)

    def judge(self, fit: Fit, features: Tensor, labels: Tensor) -> Result:
        ranked = fit.predict(features)
        return dict(score(ranked, labels), hits=(ranked[:, 0] == labels).numpy())


def lead(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Return the lead in points of (splits, images) hits, and two standard errors.

    The error has two parts: which images were labelled, and which were scored.
    """
    leads = 100 * (ours.astype(float) - theirs)
    by_split, by_image = leads.mean(1), leads.mean(0)
    variance = sum(part.var(ddof=1) / len(part) for part in (by_split, by_image))
    return float(leads.mean()), 2 * math.sqrt(variance)


def make_low_shot_split(
    train: ImageSource | None,
    source: ImageSource,
    where: str | Path,
    max_images: int,
    seed: int,
    screen: Callable[[ImageSource], Screened],
) -> LowShotSplit:
    """Score `source`. Learn from `train` if it has the classes, or else from half."""
    check_labelled(source, where)
    notes: list[str] = []
    scored, train = source, train if train and train.classes else None
    if max(len(each.classes) for each in (source, train or source)) > _MAX_CLASSES:
        names = np.random.default_rng(seed).permutation(present_classes(source))
        chosen = set(names[:_MAX_CLASSES].tolist())
        scored, train = (
            _of_classes(source, chosen),
            train and _of_classes(train, chosen),
        )
        notes.append(f'Only {len(chosen)} of the classes were used, to save time.')
    test: Any = screen(sample(scored, 2 * max_images, seed))
    notes += test.remarks()
    bank = None
    if train:
        some = screen(Subset(train, at_most(train, SPLITS * _SHOTS[-1], seed)))
        bank = as_bank_for(some, test)
    if bank:
        notes += bank.remarks(copied='scored')
        train, test = bank, match_classes(test, bank, '--data')
    else:
        half = hold_out(test, len(test) // 2, seed)
        if len(half) < 2:
            raise UserError(f'The classes in {where} have too few images to halve.')
        train = Subset(test, np.setdiff1d(np.arange(len(test)), half))
        test = Subset(test, half)
    most = min(np.median(np.bincount(train.labels)), max_images // len(train.classes))
    shots = [count for count in _SHOTS if count <= max(most, 1)]
    test = sample(test, max_images, seed)
    exam = LowShotSplit(train, test, shots, source, str(where), not bank, notes)
    if rare := exam.rare_classes():
        notes.append(
            f'{len(rare):,} class(es) have fewer than {shots[-1]} images to learn '
            f'from, and gave all that they have: {format_examples(rare)}'
        )
    return exam


def _of_classes(images: ImageSource, names: Collection[str]) -> Subset:
    kept = [n for n, name in enumerate(images.classes) if normalize_name(name) in names]
    part = Subset(images, np.flatnonzero(np.isin(images.labels, kept)))
    part.classes = [images.classes[number] for number in kept]
    part.labels = np.searchsorted(kept, part.labels)
    return part
