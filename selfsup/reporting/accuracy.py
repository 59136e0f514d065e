"""Low-shot accuracy of several encoders, on the same labels and the same images."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.checkpoints.encoder import Encoder
from selfsup.datasets import ImageSource
from selfsup.datasets.labelled import (
    apart_from,
    check_labelled,
    renumbered,
)
from selfsup.datasets.splits import hold_out, sample
from selfsup.datasets.subset import Subset
from selfsup.errors import UserError
from selfsup.evaluation.logistic import Fit
from selfsup.evaluation.metrics import score
from selfsup.protocols.base import Result, Task
from selfsup.protocols.lowshot import LowShot

SPLITS = 5
L2 = 0.025  # fixed, so that no label beyond the shots is used
_SHOTS = (1, 2, 5, 10, 20)


@dataclass
class Exam:
    """The images to learn from and to score.

    Attributes:
        source: The set that the scored images come from, and `where` its path.
        halved: Whether that set also gave the images to learn from.
    """

    train: ImageSource
    test: ImageSource
    shots: list[int]
    source: ImageSource
    where: str
    halved: bool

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


class _ByImage(LowShot):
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


def set_exam(
    train: ImageSource | None,
    source: ImageSource,
    where: str | Path,
    max_images: int,
    seed: int,
) -> Exam:
    """Score `source`. Learn from `train` if it has the classes, or else from half."""
    check_labelled(source, where)
    train = apart_from(train, source)
    halved = train is None
    if train:
        test = renumbered(source, train, '--data')
    else:
        scored = hold_out(source, len(source) // 2, seed)
        if len(scored) < 2:
            raise UserError(f'The classes in {where} have too few images to halve.')
        train = Subset(source, np.setdiff1d(np.arange(len(source)), scored))
        test = Subset(source, scored)
    most = min(
        np.bincount(train.labels, minlength=len(train.classes)).min(),
        max_images // len(train.classes),
    )
    shots = [count for count in _SHOTS if count <= max(most, 1)]
    return Exam(
        train, sample(test, max_images, seed), shots, source, str(where), halved
    )
