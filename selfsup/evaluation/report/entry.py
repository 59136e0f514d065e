"""One encoder's row in a report: its predictions, its size and its speed."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from selfsup.engine.features import FeatureExtractor
from selfsup.evaluation.report.accuracy import Predictions, accuracy_gain
from selfsup.ops.precision import autocast

_TIMED_IMAGES = {'cpu': 16, 'cuda': 128}


@dataclass(eq=False)
class Entry:
    """An encoder that a report has scored.

    Attributes:
        weights: The WEIGHTS argument that loads it, or None if it is only a baseline.
        picked: Whether it was selected on the images that it is scored on.
        speed: Images per second, without reading or decoding.
    """

    name: str
    weights: str | None
    colour: str
    predictions: Predictions
    picked: bool
    parameters: int
    speed: float

    @property
    def scores(self) -> np.ndarray:
        """The (shots, splits) top-1 accuracies, in percent."""
        return 100 * self.predictions.hits.mean(2)

    def gain_over(self, other: 'Entry', level: int) -> tuple[float, float]:
        """Return `accuracy_gain` for the number of labels at index `level`."""
        return accuracy_gain(
            self.predictions.hits[level], other.predictions.hits[level]
        )


@torch.no_grad()
def measure_speed(extract: FeatureExtractor) -> float:
    """Return how many test views per second an extractor's backbone embeds."""
    view, count = extract.preprocess, _TIMED_IMAGES[extract.device.type]
    count = min(count, extract.batch_size)
    blank = torch.zeros(count, *view.shape, len(view.mean), device=extract.device)
    images, seconds = view.normalize(blank), list[float]()
    with extract.backbone.evaluating(), autocast(extract.device, extract.precision):
        # Three passes of a small network are too short for a steady time.
        while len(seconds) < 3 or sum(seconds) < 0.1:
            start = time.perf_counter()
            extract.backbone(images).cpu()  # The copy waits for a GPU.
            seconds.append(time.perf_counter() - start)
    return count / min(seconds)
