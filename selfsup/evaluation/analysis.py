"""What a trained model gets wrong: scores for each class, as a table and as files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.distributed.console import printable
from selfsup.fileio import write_atomic, write_csv
from selfsup.metrics.tally import NOTHING, Tally, percent
from selfsup.visualization import charts
from selfsup.visualization.captions import Cell, sheet
from selfsup.visualization.pictures import encode

_MAX_PRINTED = 200  # classes
_SHEET_WIDTH = 1300  # pixels
_MAX_NAME = 40  # letters in a legend


def class_scores(
    classes: Sequence[str], tally: Tally, counts: np.ndarray, unit: str
) -> list[dict[str, Any]]:
    """Return each class's `name`, its number of `unit`, its `precision` and `recall`.

    Args:
        counts: (2, C) numbers of predictions, and of right ones.
    """
    return [
        {
            'name': name,
            unit: int(true),
            'precision': percent(right, predicted),
            'recall': percent(right, true),
        }
        for name, true, predicted, right in zip(
            classes, tally.truths, *counts, strict=True
        )
    ]


def describe_model(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the console lines for a result's classes, validation curve and files."""
    if rows := result.get('by_class'):
        yield from _table(rows[:_MAX_PRINTED])
        if len(rows) > _MAX_PRINTED:
            yield f'  The result has {len(rows) - _MAX_PRINTED:,} more classes.'
    if validation := result.get('validation'):
        metric, curve = validation['metric'], validation['curve']
        best = max(point[metric] or 0 for point in curve)
        yield (
            f'The model is from step {validation["best_step"]:,} of '
            f'{curve[-1]["step"]:,}, which had the best {metric} ({best:.1f}%) on '
            f'{validation["images"]:,} held-out images.'
        )


def _table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f'{value:.1f}%'
        return '-' if value is None else f'{value:,}'

    keys = [key for key in rows[0] if key != 'name']
    lines = [
        ['class', *keys],
        *([printable(r['name']), *(text(r[k]) for k in keys)] for r in rows),
    ]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        yield '  '.join(['', name.ljust(first), *map(str.rjust, cells, widths)])


def write_analysis(
    folder: Path, classes: Sequence[str], tally: Tally | None, mistakes: Sequence[Cell]
) -> None:
    """Write the confusions, the precision-recall curves and the worst mistakes."""
    (folder / 'mistakes.jpg').unlink(missing_ok=True)
    if mistakes:
        columns = max(1, _SHEET_WIDTH // max(x.shape[1] for x, _ in mistakes))
        picture = sheet(list(batched(mistakes, columns)), min_width=200)
        write_atomic(folder / 'mistakes.jpg', encode(picture))
    if tally is None:
        return
    names = dict(enumerate(classes)) | {NOTHING: ''}
    pairs = sorted(tally.confusions.most_common(), key=lambda x: x[0][0] == x[0][1])
    rows = (
        [names[true], names[predicted], count] for (true, predicted), count in pairs
    )
    write_csv(folder / 'confusions.csv', ['true', 'predicted', 'count'], rows)
    curves = {
        label: tally.curve(label) for label in np.flatnonzero(tally.truths).tolist()
    }
    areas = {
        n: np.diff(recall, prepend=0) @ precision
        for n, (recall, precision) in curves.items()
    }
    hardest = sorted(curves, key=areas.__getitem__)[: len(charts.COLOURS)]
    title = f'The {len(hardest)} hardest classes' if len(hardest) < len(curves) else ''
    lines: Any = {printable(classes[n])[:_MAX_NAME]: curves[n] for n in hardest}
    write_atomic(folder / 'precision_recall.png', charts.precision_recall(lines, title))


def curve_line(validation: Mapping[str, Any]) -> charts.Line:
    """Return the steps and the scores of a result's validation curve."""
    metric, curve = validation['metric'], validation['curve']
    return [point['step'] for point in curve], [point[metric] or 0 for point in curve]


def write_curve(folder: Path, validation: Mapping[str, Any]) -> None:
    """Draw the validation curve of a result."""
    lines = [(charts.COLOURS[0], curve_line(validation))]
    chart = charts.curves(lines, f'held-out {validation["metric"]} (%)')
    write_atomic(folder / 'validation.svg', chart)
