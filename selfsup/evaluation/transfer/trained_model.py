"""Turn a trained task into a model, and save and score that."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from selfsup.checkpoints.work_dir import MODEL
from selfsup.config import (
    custom_imports,
    values_of,
)
from selfsup.datasets.sources.skip_unreadable import check_usable, print_skipped
from selfsup.distributed.host_group import on_rank0
from selfsup.evaluation.analysis import class_scores
from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.pictures import write_pictures
from selfsup.evaluation.transfer.runner import TransferRunner
from selfsup.evaluation.transfer.scoring import DEFAULT_THRESHOLD, predict_split
from selfsup.evaluation.transfer.splits import Splits
from selfsup.metrics.tally import percent
from selfsup.models.encoder import Encoder
from selfsup.prediction import DensePredictor
from selfsup.prediction.dense_inference import ScoredView
from selfsup.prediction.model_file import save_model

_BY_CLASS = {'AP50_by_class', 'mask_AP50_by_class', 'IoU_by_class'}


def as_model(
    runner: TransferRunner,
    encoder: Encoder,
    splits: Splits,
    view: ScoredView,
    threshold: float | None,
    options: DataOptions,
) -> DensePredictor:
    """Return the trained task as it is stored, free of the engine's changes."""
    task = values_of(runner.cfg)['model']
    config = task.pop('backbone')
    parts = (
        config,
        runner.preprocess,
        str(runner.work_dir),
        'online',
        custom_imports(runner.cfg),
    )
    image = splits.scored.read(0)
    model = DensePredictor(
        Encoder(copy.deepcopy(encoder.backbone).cpu(), *parts),
        splits.train.classes,
        runner.precision,
        task,
        asdict(view),
        threshold,
        max(splits.train.most_objects, splits.test.most_objects),
        options.annotated_on == 'stored',
        view.resized(image[view.window(image)]).shape[:2],
    )
    model.task.load_state_dict(runner.algorithm.state_dict())
    return model


def save_and_score(
    model: DensePredictor, runner: TransferRunner, splits: Splits
) -> dict[str, Any]:
    """Save the model, score it as `predict` applies it, and draw its mistakes."""
    work_dir, stream, test = Path(runner.work_dir), runner.setup.stream, splits.test
    on_rank0(lambda: save_model(model, work_dir / MODEL))
    inference = model.inference(
        runner.device, runner.precision, stream.workers, for_scoring=True
    )
    threshold = DEFAULT_THRESHOLD if model.threshold is None else model.threshold
    outcomes = predict_split(inference, test, splits.scored.indices.tolist(), threshold)
    print_skipped(outcomes.errors)
    errors = splits.scored.errors | outcomes.errors
    check_usable(test, errors, stream.unreadable_limit.fraction)
    on_rank0(lambda: write_pictures(inference, outcomes, threshold, work_dir))
    scores: dict[str, Any] = dict(outcomes.scores(), metric=test.metric)
    if test.classes:
        tally, unit = outcomes.tally, 'pixels' if model.threshold is None else 'objects'
        counts = tally.from_confusions()
        scores['by_class'] = rows = class_scores(test.classes, tally, counts, unit)
        for key in sorted(scores.keys() & _BY_CLASS):
            for row in rows:
                row[key.removesuffix('_by_class')] = scores[key].get(row['name'])
    if model.threshold is not None:
        predicted, right = counts.sum(1)
        scores['at_threshold'] = dict(
            threshold=threshold,
            precision=percent(right, predicted),
            recall=percent(right, tally.truths.sum()),
        )
    return dict(
        scores,
        without_each_part=outcomes.scores_without_each_part(),
        unreadable=[test.path(index) for index in sorted(errors)],
    )
