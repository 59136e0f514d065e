"""What a protocol is given, and what all protocols share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.engine.features import ExtractionOptions, FeatureExtractor
from selfsup.errors import UserError, check_range
from selfsup.metrics.classification import MULTI_LABEL_METRICS, SINGLE_LABEL_METRICS
from selfsup.models.encoder import Encoder

Result = dict[str, Any]


@dataclass
class Task:
    """An encoder to score, with its data. All ranks run it.

    Attributes:
        test: The scored images, with the class numbers of `train`.
        tuning: The places in `train` of the data set's own validation split.
        metric: The score that picks hyperparameters.
        one_set: Whether both sets hold the same images in the same order.
        weights: WEIGHTS as it was given, unless it was a module.
        out: The result file; pictures go beside it.
    """

    encoder: Encoder
    train: ImageSource
    test: ImageSource
    device: torch.device
    precision: str = 'auto'
    seed: int = 0
    tuning: np.ndarray | None = None
    metric: str = 'top1'
    one_set: bool = False
    weights: str = ''
    out: Path | None = None
    work_dir: Path | None = None
    resume: bool = False


@dataclass
class Protocol(ExtractionOptions, ABC):
    """A way to score an encoder.

    Attributes:
        needs_labels: If not, it takes one set of images.
        takes_multi_label: Whether an image may show several classes.
        leaves_one_out: Whether the scored set may be the training set.
    """

    needs_labels: ClassVar[bool] = True
    takes_multi_label: ClassVar[bool] = False
    leaves_one_out: ClassVar[bool] = False

    @abstractmethod
    def run(self, task: Task) -> Result:
        """Return the scores, and how any hyperparameter was chosen, on all ranks."""

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        """Return the places in `train` of the images that `run` will read."""
        return np.arange(len(train))

    def summary(self, result: Result) -> str:
        """Say the result in a line or a few."""
        known = SINGLE_LABEL_METRICS + MULTI_LABEL_METRICS
        keys = [key for key in known if key in result]
        keys = keys or [key for key in result if isinstance(result[key], float)]
        text = '  '.join(f'{key} {result[key]:.2f}' for key in keys)
        if 'sweep' in result:
            chosen = ', '.join(f'{k}={v:.3g}' for k, v in result['chosen'].items())
            text += (
                f'  with {chosen}, from {result["held_out"]:,} held-out training images'
            )
        return text

    def features_of(self, task: Task) -> FeatureExtractor:
        """Return a function from images to (N, D) features, which only rank 0 gets."""
        return self.extractor(task.encoder, task.device, task.precision)


def labels_of(images: ImageSource) -> Tensor:
    return torch.from_numpy(images.labels)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def sweep_values(
    name: str, value: float | Sequence[float], zero: bool = False
) -> list[float]:
    """Read a setting that is one number or a list to choose from, in rising order."""
    if not as_list(value):
        raise UserError(f'{name} needs at least one value.')
    for each in as_list(value):
        check_range(name, each, 0, math.inf)
        if not (each or zero):
            raise UserError(f'{name} must be above 0.')
    return sorted(set(as_list(value)))
