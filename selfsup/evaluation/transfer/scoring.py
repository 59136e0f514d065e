"""Score a dense task on annotated images, and count its mistakes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size

from selfsup.datasets.sources.skip_unreadable import ReadErrors, gather_read_errors
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import (
    gather_objects,
    on_rank0_with_all_cores,
    with_heartbeat,
)
from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import Split
from selfsup.metrics.pixels import depth_sums
from selfsup.metrics.tally import NOTHING, Tally
from selfsup.metrics.voc import Boxes
from selfsup.prediction.base import Prediction
from selfsup.prediction.dense_inference import DenseInference

DEFAULT_THRESHOLD = 0.5
_PARTS = 10


@dataclass
class Outcomes:
    """What a task predicted for the images of a split.

    Attributes:
        records: The data for the split's metrics, by image index.
        mistakes: For each image with any, their severity and a description.
        errors: The errors of unreadable images.
    """

    images: Split
    tally: Tally
    records: dict[int, Any] = field(default_factory=dict)
    mistakes: dict[int, tuple[float, str]] = field(default_factory=dict)
    errors: ReadErrors = field(default_factory=dict)

    def scores(self) -> dict[str, Any]:
        """Return the split's metrics. Call it on all ranks."""
        return on_rank0_with_all_cores(lambda: self.images.score(self.records))

    def scores_without_each_part(self) -> list[float | None]:
        """Return the main metric without each tenth of the images. Call on all ranks.

        Two runs' values give the jackknife error of the difference of their scores.
        """
        items, count = list(self.records.items()), min(_PARTS, len(self.records))

        def without(part: int) -> float | None:
            rest = dict(item for n, item in enumerate(items) if n % count != part)
            try:
                return self.images.score(rest)[self.images.metric] if rest else None
            except UserError:  # Only void pixels are left.
                return None

        return on_rank0_with_all_cores(lambda: list(map(without, range(count))))

    def add(self, index: int, prediction: Prediction, threshold: float) -> None:
        """Record one image's prediction."""
        window = prediction['window']
        self.records[index] = self.images.record(index, prediction, window)
        truth = self.images.target(index, prediction['size'])
        if 'boxes' in prediction:
            found = Boxes(*(prediction[key] for key in ('boxes', 'labels', 'scores')))
            true = Boxes(
                truth['boxes'], truth['labels'], np.zeros(len(truth['labels']), bool)
            )
            mistake = _box_mistakes(self.tally.add_boxes(found, true, threshold))
        elif self.images.classes:
            mistake = self._add_class_map(prediction, truth['map'][window])
        else:
            count, *_, error = depth_sums(prediction['map'], truth['map'][window])
            error /= max(count, 1)
            mistake = error, f'mean relative error {error:.0%}'
        if mistake[0]:
            self.mistakes[index] = mistake

    def _add_class_map(
        self, prediction: Prediction, truth: np.ndarray
    ) -> tuple[float, str]:
        true, predicted = truth[valid := truth >= 0], prediction['map'][valid]
        confidence = (
            prediction['confidence'][valid] if 'confidence' in prediction else 1
        )
        self.tally.add_predictions(predicted, confidence, predicted == true)
        pairs = self.tally.add_classes(true, predicted).most_common()
        if not (
            wrong := [(pair, count) for pair, count in pairs if pair[0] != pair[1]]
        ):
            return 0, ''
        fraction = sum(count for _, count in wrong) / len(true)
        names = [self.images.classes[each] for each in wrong[0][0]]
        return (
            fraction,
            f'{fraction:.0%} of pixels wrong, most of all {names[0]} as {names[1]}',
        )


def _box_mistakes(confusions: Counter) -> tuple[float, str]:
    counts = Counter[str]()
    for (true, predicted), count in confusions.items():
        if true != predicted:
            kind = 'missed' if predicted == NOTHING else 'with a wrong class'
            counts['false' if true == NOTHING else kind] += count
    return counts.total(), ', '.join(
        f'{count} {kind}' for kind, count in counts.items()
    )


def predict_split(
    inference: DenseInference,
    images: Split,
    indices: Sequence[int],
    threshold: float = DEFAULT_THRESHOLD,
    shows_progress: bool = True,
) -> Outcomes:
    """Predict the images at `indices`. Call it on all ranks, which share the work.

    Args:
        threshold: The confidence from which a detection counts in the confusions.
    """
    outcomes = Outcomes(images, Tally(len(images.classes)))
    own = indices[get_rank() :: get_world_size()]
    pairs: Any = zip(inference.each(images, own), own, strict=True)
    with with_heartbeat():
        for prediction, index in (
            progress_bar(pairs, 'Scoring', len(own)) if shows_progress else pairs
        ):
            if isinstance(prediction, str):
                outcomes.errors[index] = prediction
            else:
                outcomes.add(index, prediction, threshold)
    parts = gather_objects((outcomes.tally, outcomes.records, outcomes.mistakes))
    tallies, *tables = zip(*parts, strict=True)
    records, mistakes = (
        dict(sorted(pair for each in table for pair in each.items()))
        for table in tables
    )
    if not records:
        raise UserError(f'None of the images of {images.split} is usable.')
    errors = gather_read_errors(outcomes.errors)
    return Outcomes(images, sum(tallies[1:], tallies[0]), records, mistakes, errors)
