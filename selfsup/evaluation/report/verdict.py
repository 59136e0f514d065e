"""The sentence that a report opens with."""

from dataclasses import dataclass

import numpy as np

from selfsup.evaluation.report.accuracy import LowShotSplit, lead

_OUTCOMES = {
    1: ('good', 'helped'),
    0: ('open', 'made no clear difference'),
    -1: ('bad', 'hurt'),
}


@dataclass
class Finding:
    """What was measured of one run.

    Attributes:
        what: 'Pretraining', or 'Training' for a run with labels.
        baseline: What it is compared with, in words. None if its start is lost.
        signs: Those of a collapse, in what it logged last.
        hits: Its own and the baseline's (shots, splits, images) hits, given labels.
        with_equal_statistics: Its lead and that lead's error, with the batch norm
            statistics of both fitted in the same way. No learning gives exactly 0.
    """

    name: str
    what: str
    baseline: str | None
    signs: list[str]
    rank: float
    baseline_rank: float | None = None
    hits: tuple[np.ndarray, np.ndarray] | None = None
    with_equal_statistics: tuple[float, float] | None = None

    def verdict(self, exam: LowShotSplit | None) -> tuple[str, str]:
        """Return 'good', 'bad' or 'open', and the sentence."""
        collapse = f'{self.signs[0]}, as after a collapse' if self.signs else ''
        if exam is None or self.hits is None:
            if collapse:
                return 'bad', f'{self.what} failed: {collapse}.'
            if self.baseline is None:
                return 'open', (
                    f'It is open whether {self.what.lower()} helped: the weights that '
                    'it started from are not in its work dir. Pass them with --compare.'
                )
            return 'open', (
                'Accuracy was not measured, for want of labels, so it is open whether '
                f'{self.what.lower()} helped. Nothing shows a collapse: the features '
                'use '
                f'{self.rank:.0f} directions ({self.baseline_rank:.0f} for '
                f'{self.baseline}), and a collapse leaves about one.'
            )
        gain, error = lead(*(hits[-1] for hits in self.hits))
        sign, doubt = _clear_sign(gain, error), ''
        if (alike := self.with_equal_statistics) and _clear_sign(*alike) != sign:
            sign = 0
            doubt = (
                " With both networks' batch norm statistics fitted alike, the "
                f'difference is {alike[0]:+.1f} ± {alike[1]:.1f} points.'
            )
        mood, outcome = _OUTCOMES[sign]
        ours, theirs = (100 * hits[-1].mean() for hits in self.hits)
        shots = exam.shots[-1]
        return 'bad' if collapse else mood, (
            f'{self.what} {outcome}: with {"up to " if exam.rare_classes() else ""}'
            f'{shots} label{"s" * (shots > 1)} for each of '
            f"{len(exam.train.classes)} classes, a linear classifier's top-1 is "
            f'{ours:.1f}%, against {theirs:.1f}% for {self.baseline} '
            f'({gain:+.1f} ± {error:.1f} points){collapse and ", and " + collapse}.'
            + doubt
        )


def _clear_sign(gain: float, error: float) -> int:
    return int(np.sign(gain)) if abs(gain) > error else 0


def overall(findings: list[Finding], exam: LowShotSplit | None) -> tuple[str, str]:
    """Give the verdict on the run that scores best, or else on the first."""
    best = max(findings, key=lambda f: f.hits[0][-1].mean() if f.hits else 0)
    mood, sentence = best.verdict(exam)
    if len(findings) > 1:
        which = 'best' if exam else 'first'
        opening = f'In {best.name}, the {which} of {len(findings)} runs, '
        sentence = opening + sentence[0].lower() + sentence[1:]
    return mood, sentence
