"""The verdict: the opening sentence of a report, on whether training helped."""

from dataclasses import dataclass

import numpy as np

from selfsup.evaluation.report.accuracy import (
    TOO_EASY,
    LowShotSplit,
    accuracy_gain,
    deciding_level,
)

_OUTCOMES = {
    1: ('good', 'helped'),
    0: ('open', 'made no clear difference'),
    -1: ('bad', 'hurt'),
}


@dataclass
class Finding:
    """The measurements of one run and its baseline.

    Attributes:
        name: The run's name.
        what: 'Pretraining', or 'Training' for a run with labels.
        baseline: A description of the baseline. None if the run's initial weights are
            missing.
        signs: Descriptions of any signs of collapse in the last logged values.
        rank: The effective rank of the run's features.
        baseline_rank: The same for the baseline. Set only if there are no labels.
        hits: The run's and the baseline's (shots, splits, images) bool arrays of
            correct predictions. None if there are no labels.
        with_equal_statistics: The gain and its error, in percentage points, after the
            batch norm statistics of both encoders are estimated in the same way. The
            gain is exactly 0 if the weights did not change.
    """

    name: str
    what: str
    baseline: str | None
    signs: list[str]
    rank: float
    baseline_rank: float | None = None
    hits: tuple[np.ndarray, np.ndarray] | None = None
    with_equal_statistics: tuple[float, float] | None = None

    def verdict(self, split: LowShotSplit | None) -> tuple[str, str]:
        """Return the status ('good', 'bad' or 'open') and the verdict sentence."""
        collapse = f'{self.signs[0]}, which indicates a collapse' if self.signs else ''
        if split is None or self.hits is None:
            if collapse:
                return 'bad', f'{self.what} failed: {collapse}.'
            if self.baseline is None:
                return 'open', (
                    f'It is open whether {self.what.lower()} helped: the weights that '
                    'it started from are not in its work dir. Pass them with --compare.'
                )
            return 'open', (
                'Accuracy was not measured because there are no labels, so it is open '
                f'whether {self.what.lower()} helped. There is no sign of a collapse: '
                f'the features have an effective rank of {self.rank:.0f} '
                f'({self.baseline_rank:.0f} for {self.baseline}), and a collapse gives '
                'about 1.'
            )
        if (level := deciding_level(self.hits)) is None and not collapse:
            return 'open', (
                f'The task is too easy to tell whether {self.what.lower()} helped: '
                f'with any number of labels, both the run and {self.baseline} score '
                f'{TOO_EASY}% or more.'
            )
        level = -1 if level is None else level
        gain, error = accuracy_gain(*(hits[level] for hits in self.hits))
        sign, caveat = _clear_sign(gain, error), ''
        if (refit := self.with_equal_statistics) and _clear_sign(*refit) != sign:
            sign = 0
            caveat = (
                " With both networks' batch norm statistics estimated in the same way, "
                f'the difference is {refit[0]:+.1f} ± {refit[1]:.1f} points.'
            )
        status, outcome = _OUTCOMES[sign]
        ours, theirs = (100 * hits[level].mean() for hits in self.hits)
        shots = split.shots[level]
        up_to = 'up to ' if split.rare_classes(shots) else ''
        labels = 'labels' if shots > 1 else 'label'
        collapse_clause = f', and {collapse}' if collapse else ''
        if shots < split.shots[-1]:
            caveat += ' With more labels the task is too easy to tell.'
        return 'bad' if collapse else status, (
            f'{self.what} {outcome}: with {up_to}{shots} {labels} for each of '
            f"{len(split.train.classes)} classes, a linear classifier's top-1 is "
            f'{ours:.1f}%, against {theirs:.1f}% for {self.baseline} '
            f'({gain:+.1f} ± {error:.1f} points){collapse_clause}.{caveat}'
        )


def _clear_sign(gain: float, error: float) -> int:
    """Return the sign of `gain`, or 0 if it is within `error` of zero."""
    return int(np.sign(gain)) if abs(gain) > error else 0


def overall(findings: list[Finding], split: LowShotSplit | None) -> tuple[str, str]:
    """Return the status and verdict of the best run, or without labels the first."""
    best = max(findings, key=lambda f: f.hits[0][-1].mean() if f.hits else 0)
    status, sentence = best.verdict(split)
    if len(findings) > 1:
        which = 'best' if split else 'first'
        opening = f'In {best.name}, the {which} of {len(findings)} runs, '
        sentence = opening + sentence[0].lower() + sentence[1:]
    return status, sentence
