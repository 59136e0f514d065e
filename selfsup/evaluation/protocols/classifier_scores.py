"""Score a trained classifier on the test set, and leave it in its work dir."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selfsup.checkpoints.work_dir import MODEL
from selfsup.datasets import ImageSource
from selfsup.distributed.host_group import on_rank0
from selfsup.engine.features import ExtractionOptions
from selfsup.evaluation.analysis import class_scores, write_analysis
from selfsup.evaluation.protocols.base import Result, Task, labels_of
from selfsup.fileio import make_work_dir
from selfsup.metrics.classification import class_precisions, score
from selfsup.metrics.tally import NOTHING, Tally
from selfsup.prediction import ImageClassifier
from selfsup.prediction.model_file import save_model
from selfsup.visualization.captions import Cell

_MISTAKES, _SIDE = 18, 200  # pictures, and pixels


def score_classifier(
    model: ImageClassifier,
    task: Task,
    options: ExtractionOptions,
    work_dir: Path | None,
    only_scored_classes: bool = False,
) -> Result:
    """Score `model` as `selfsup.predict` applies it. Call it on all ranks.

    Args:
        work_dir: Where to write the model and its mistakes, if anywhere.
    """
    labels = labels_of(task.test)
    offsets = torch.zeros(len(model.classes), device=task.device)
    if only_scored_classes and not model.multi_label:
        offsets.fill_(-torch.inf)[labels.unique()] = 0
    options.max_unreadable = 0  # The test set has been screened.
    rows, _ = model.rows(task.test, options, task.device, task.precision, offsets)

    def finish() -> Result:
        tally = Tally(len(model.classes))
        count = _count_tags if model.multi_label else _count_labels
        result, severities = count(model, rows, labels, tally)
        if work_dir is None:
            return result
        make_work_dir(work_dir)
        save_model(model, work_dir / MODEL)
        mistakes = list(_mistakes(model, task.test, rows, severities))
        write_analysis(work_dir, model.classes, tally, mistakes)
        return dict(result, model=str(work_dir / MODEL), work_dir=str(work_dir))

    return on_rank0(finish)


def _count_labels(
    model: ImageClassifier, rows: Tensor, labels: Tensor, tally: Tally
) -> tuple[Result, np.ndarray]:
    """Fill `tally`, and return the scores and how wrong each image's prediction is."""
    ranked, probabilities = rows[:, 0].long(), rows[:, 1].numpy()
    right = (ranked == labels[:, None]).numpy()
    tally.add_predictions(ranked.numpy(), probabilities, right)
    tally.add_classes(labels.numpy(), ranked[:, 0].numpy())
    scores = score(ranked, labels)
    by_class = class_scores(model.classes, tally, tally.from_confusions(), 'images')
    result = dict(scores, balanced_accuracy=scores['mean_per_class'], by_class=by_class)
    return result, np.where(right[:, 0], 0, probabilities[:, 0])


def _count_tags(
    model: ImageClassifier, rows: Tensor, labels: Tensor, tally: Tally
) -> tuple[Result, np.ndarray]:
    """Like `_count_labels`, for several labels per image."""
    probabilities, truth = rows.numpy(), labels.numpy()
    counted, present = truth >= 0, truth == 1
    tally.add_predictions(
        counted.nonzero()[1], probabilities[counted], present[counted]
    )
    tally.truths += present.sum(0)
    assert model.threshold is not None
    predicted, right = counts = tally.at_threshold(model.threshold).tolist()
    for n, true in enumerate(tally.truths.tolist()):
        wrong = {(n, NOTHING): true - right[n], (NOTHING, n): predicted[n] - right[n]}
        tally.confusions += Counter(wrong | {(n, n): right[n]})
    by_class = class_scores(model.classes, tally, np.array(counts), 'images')
    precisions = class_precisions(rows, labels)
    for index, row in enumerate(by_class):
        row['AP'] = precisions[index][0] if index in precisions else None
    errors = np.abs(probabilities - present) * counted
    severities = np.where(errors > model.threshold, errors, 0).sum(1)
    return dict(score(rows, labels), by_class=by_class), severities


def _mistakes(
    model: ImageClassifier, images: ImageSource, rows: Tensor, severities: np.ndarray
) -> Iterator[Cell]:
    for index in np.argsort(-severities, kind='stable')[:_MISTAKES].tolist():
        if not severities[index]:
            break
        prediction, label = model.as_prediction(rows[index]), images.labels[index]
        if model.multi_label:
            truth = ', '.join(model.classes[n] for n in np.flatnonzero(label == 1))
            predicted = ', '.join(prediction['labels'])
        else:
            truth = model.classes[label]
            predicted = f'{prediction["label"]} {prediction["probability"]:.0%}'
        lines = [f'true: {truth}', f'model: {predicted}', Path(images.path(index)).name]
        yield model.thumbnail(images, index, _SIDE), lines
