"""The base class of all protocols, and the `Task` that a protocol runs on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.engine.features import ExtractionOptions, FeatureExtractor
from selfsup.errors import UserError, check_range
from selfsup.metrics.classification import MULTI_LABEL_METRICS, SINGLE_LABEL_METRICS
from selfsup.models.encoder import Encoder

Result = dict[str, Any]


@dataclass
class Task:
    """An encoder to evaluate, with its data and run options. All ranks run it.

    Attributes:
        train: The images to train on.
        test: The images to score. Their labels use the class indices of `train`.
        tuning: The indices in `train` of the dataset's own validation split, if any.
        metric: The metric that selects hyperparameters.
        same_images: Whether `train` and `test` hold the same images in the same order.
        weights: The WEIGHTS argument as given, or '' if it was a module.
        out: The result file. Pictures are saved next to it.
        work_dir: The folder for checkpoints and logs, for protocols that train.
        resume: Whether to resume an earlier training run.
    """

    encoder: Encoder
    train: ImageSource
    test: ImageSource
    device: torch.device
    precision: str = 'auto'
    seed: int = 0
    tuning: np.ndarray | None = None
    metric: str = 'top1'
    same_images: bool = False
    weights: str = ''
    out: Path | None = None
    work_dir: Path | None = None
    resume: bool = False


@dataclass
class Protocol(ExtractionOptions, ABC):
    """Base class of evaluation protocols. Subclasses implement `run`.

    Attributes:
        needs_labels: Whether it needs labels. If not, it takes a single image set.
        takes_multi_label: Whether it supports images with several labels.
        leaves_one_out: Whether it can score the training set, by leave-one-out.
    """

    needs_labels: ClassVar[bool] = True
    takes_multi_label: ClassVar[bool] = False
    leaves_one_out: ClassVar[bool] = False

    @abstractmethod
    def run(self, task: Task) -> Result:
        """Return the scores and any hyperparameter selection, on all ranks."""

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        """Return the indices in `train` of the images that `run` will read."""
        return np.arange(len(train))

    def summary(self, result: Result) -> str:
        """Format the result as one or a few lines for the console."""
        known = [*SINGLE_LABEL_METRICS, *MULTI_LABEL_METRICS]
        if result.get('data', {}).get('classes', math.inf) <= 5:
            known.remove('top5')  # It is always 100%.
        unit = '%' if (keys := [key for key in known if key in result]) else ''
        keys = keys or [key for key in result if isinstance(result[key], float)]
        text = '  '.join(f'{key} {result[key]:.2f}{unit}' for key in keys)
        if 'mean_per_class' in keys:
            text += ' (the balanced accuracy)'
        if 'sweep' in result:
            chosen = ', '.join(f'{k}={v:.3g}' for k, v in result['chosen'].items())
            text += (
                f'  with {chosen}, from {result["held_out"]:,} held-out training images'
            )
        return text

    def on_rank0[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the rank that has the features, and share its result."""
        return on_rank0_with_all_cores(function)

    def feature_extractor(self, task: Task) -> FeatureExtractor:
        """Return an extractor from images to (N, D) features. Only rank 0 gets them."""
        return self.extractor(task.encoder, task.device, task.precision)


def labels_of(images: ImageSource) -> Tensor:
    """Return the labels as a tensor: (N,), or (N, classes) if multi-label."""
    return torch.from_numpy(images.labels)


def as_list(value: Any) -> list[Any]:
    """Convert a list or tuple to a list, and wrap any other value in a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def sweep_values(
    name: str, value: float | Sequence[float], zero: bool = False
) -> list[float]:
    """Validate a setting that is one number or a list, and return its sorted values.

    Args:
        name: The setting's name, for error messages.
        value: One number, or the numbers to sweep. Duplicates are removed.
        zero: Whether 0 is allowed. Negative values never are.
    """
    if not as_list(value):
        raise UserError(f'{name} needs at least one value.')
    for each in as_list(value):
        check_range(name, each, 0, math.inf)
        if not (each or zero):
            raise UserError(f'{name} must be above 0.')
    return sorted(set(as_list(value)))
