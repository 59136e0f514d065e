"""The report on `transfer` runs: did pretraining help that task?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.checkpoints.work_dir import RESULT
from selfsup.errors import UserError
from selfsup.evaluation.analysis import curve_line
from selfsup.evaluation.report.page import colour, render
from selfsup.evaluation.results import predict_command
from selfsup.fileio import read_result
from selfsup.visualization import charts

_RECIPE_KEYS = ('train_cfg', 'optim_wrapper', 'pipeline', 'test_view', 'data')
_PICTURES = {
    'Worst mistakes': ('mistakes.jpg', 'jpeg'),
    'Precision and recall': ('precision_recall.png', 'png'),
}


def transfer_result(weights: object) -> dict[str, Any] | None:
    """Return the result in the work dir of a finished `transfer` run, or else None."""
    if not isinstance(weights, str | Path):
        return None
    result = read_result(Path(weights).expanduser() / RESULT)
    return result if result and 'without_each_part' in result else None


@dataclass
class TransferRun:
    """A finished run, with a `name` for the weights that it started from."""

    name: str
    folder: Path
    result: dict[str, Any]

    @property
    def score(self) -> float:
        """The run's main metric."""
        return self.result[self.result['metric']] or 0.0

    def gain_over(self, other: 'TransferRun') -> tuple[float, float]:
        """Return the difference of the scores, and two jackknife standard errors."""
        pairs = zip(
            *(x.result['without_each_part'] for x in (self, other)), strict=True
        )
        gains = [ours - theirs for ours, theirs in pairs if None not in (ours, theirs)]
        variance = (len(gains) - 1) * np.var(gains) if len(gains) > 1 else math.inf
        return self.score - other.score, 2 * math.sqrt(variance)


def transfer_page(
    runs: Sequence[TransferRun], is_baseline: bool
) -> tuple[bytes, list[str]]:
    """Compare the first run with the others, and return the page and its main lines.

    Args:
        is_baseline: Whether the second run is the first without its pretraining.
    """
    first, *others = runs
    notes = list(_differences(first, others))
    rival, metric = max(others, key=lambda run: run.score), first.result['metric']
    gain, error = first.gain_over(rival)
    status = 'good' if gain > error else 'bad' if gain < -error else 'open'
    openings = dict(
        good='Pretraining helped',
        bad='Pretraining hurt',
        open='There is no clear difference',
    )
    if not is_baseline:
        openings |= dict(good=f'{first.name} is better', bad=f'{rival.name} is better')
    verdict = (
        f'{openings[status]}: {metric} is {first.score:.1f}% with {first.name}, and '
        f'{rival.score:.1f}% with {rival.name} ({gain:+.1f} ± {error:.1f} points).'
    )
    command = predict_command((rival if status == 'bad' else first).folder, metric)
    lines = [
        (colour(number), curve_line(run.result['validation']))
        for number, run in enumerate(runs)
        if 'validation' in run.result
    ]
    files = {
        title: (first.folder / name, kind) for title, (name, kind) in _PICTURES.items()
    }
    html = render(
        'transfer.html',
        runs=runs,
        status=status,
        verdict=verdict,
        command=command,
        notes=notes,
        metrics=[
            key for key, value in first.result.items() if isinstance(value, float)
        ],
        column=next(
            (k for k in ('AP50', 'IoU') if f'{k}_by_class' in first.result), None
        ),
        chart=lines and charts.curves(lines, f'held-out {metric} (%)'),
        pictures={
            title: (x.read_bytes(), kind)
            for title, (x, kind) in files.items()
            if x.is_file()
        },
    )
    return html, [verdict, *notes, f'To use the best model:\n  {command}']


def _differences(first: TransferRun, others: Sequence[TransferRun]) -> Any:
    """Raise if runs cannot be compared, and yield a note for unequal recipes."""
    for run in others:
        sides = [
            (x.result['val_data']['identity'], x.result['metric'], x.result['classes'])
            for x in (first, run)
        ]
        if sides[0] != sides[1]:
            raise UserError(
                f'{first.folder} and {run.folder} were not scored on the same images '
                'and task, so they cannot be compared.'
            )
        settings = [x.result['settings'] for x in (first, run)]
        if keys := [
            k for k in _RECIPE_KEYS if settings[0].get(k) != settings[1].get(k)
        ]:
            yield f'{run.folder} differs in more than its weights: {", ".join(keys)}.'
