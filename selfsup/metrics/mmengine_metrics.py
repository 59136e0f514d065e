"""Run MMEngine and mmpretrain metrics on features and predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.evaluator import BaseMetric
from torch import Tensor

from selfsup.errors import UserError, check_instance, one_line
from selfsup.registry import METRICS

# mmpretrain's single-label metrics. Its configs name them without a scope prefix.
_MMPRETRAIN_METRICS = ('Accuracy', 'ConfusionMatrix', 'SingleLabelMetric')


def build_metric(cfg: Any) -> BaseMetric:
    """Build one metric of a `val_evaluator` or a `test_evaluator`."""
    name = cfg.get('type') if isinstance(cfg, Mapping) else None
    if name in _MMPRETRAIN_METRICS and not METRICS.find_registered(name):
        cfg = dict(cfg, type=f'mmpretrain.{name}')
    metric = METRICS.build(cfg)
    check_instance(metric, BaseMetric, 'mmengine.evaluator')
    return metric


def compute_metrics(
    metrics: Sequence[BaseMetric],
    features: Tensor,
    votes: Tensor,
    labels: Tensor,
    classes: Sequence[str],
) -> dict[str, Any]:
    """Compute the metrics on one rank, and return their values by prefixed name.

    Each data sample has the mmpretrain keys `gt_label`, `pred_label`, `pred_score` and
    `num_classes`, plus `feature`.

    Args:
        features: (N, D) features.
        votes: (N, classes) non-negative class scores.
        labels: (N,) class indices.
        classes: The class names.
    """
    scores = votes / votes.sum(1, keepdim=True)
    columns = (features, scores, scores.argmax(1, keepdim=True), labels[:, None])
    keys = ('feature', 'pred_score', 'pred_label', 'gt_label')
    samples = [
        dict(zip(keys, row, strict=True), num_classes=len(classes))
        for row in zip(*columns, strict=True)
    ]
    values: dict[str, Any] = {}
    for metric in metrics:
        metric.dataset_meta = dict(classes=list(classes))
        metric.results.clear()
        try:
            metric.process(None, samples)
            # Avoid `evaluate`, which would wait for results from the other ranks.
            computed = metric.compute_metrics(metric.results)
        except (AssertionError, KeyError, ValueError) as error:
            raise UserError(f'{type(metric).__name__}: {one_line(error)}') from error
        prefix = f'{metric.prefix}/' if metric.prefix else ''
        values |= {prefix + key: _as_number(value) for key, value in computed.items()}
    return values


def _as_number(value: Any) -> Any:
    return value.item() if getattr(value, 'ndim', None) == 0 else value
