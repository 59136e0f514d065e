"""The sentence that a report opens with."""

from dataclasses import dataclass

import numpy as np

from selfsup.reporting.accuracy import Exam, lead


@dataclass
class Finding:
    """What was measured of one run.

    Attributes:
        baseline: What it is compared with, in words.
        signs: Those of a collapse, in what it logged last.
        hits: Its own and the baseline's (shots, splits, images) hits, given labels.
    """

    name: str
    baseline: str
    signs: list[str]
    rank: float
    baseline_rank: float | None = None
    hits: tuple[np.ndarray, np.ndarray] | None = None

    def verdict(self, exam: Exam | None) -> tuple[str, str]:
        """Return 'good', 'bad' or 'open', and the sentence."""
        collapse = f'{self.signs[0]}, as after a collapse' if self.signs else ''
        if exam is None or self.hits is None:
            if collapse:
                return 'bad', f'Pretraining failed: {collapse}.'
            return 'open', (
                'Accuracy was not measured, for want of labels, so it is open whether '
                'pretraining helped. Nothing shows a collapse: the features use '
                f'{self.rank:.0f} directions ({self.baseline_rank:.0f} for '
                f'{self.baseline}), and a collapse leaves about one.'
            )
        gain, error = lead(*(hits[-1] for hits in self.hits))
        mood, opening = 'open', 'Pretraining made no clear difference'
        if gain > error:
            mood, opening = 'good', 'Pretraining helped'
        elif gain < -error:
            mood, opening = 'bad', 'Pretraining hurt'
        ours, theirs = (100 * hits[-1].mean() for hits in self.hits)
        shots = exam.shots[-1]
        return 'bad' if collapse else mood, (
            f'{opening}: with {shots} label{"s" * (shots > 1)} for each of '
            f"{len(exam.train.classes)} classes, a linear classifier's top-1 is "
            f'{ours:.1f}%, against {theirs:.1f}% for {self.baseline} '
            f'({gain:+.1f} ± {error:.1f} points){collapse and ", and " + collapse}.'
        )


def overall(findings: list[Finding], exam: Exam | None) -> tuple[str, str]:
    """Give the verdict on the run that scores best, or else on the first."""
    best = max(findings, key=lambda f: f.hits[0][-1].mean() if f.hits else 0)
    mood, sentence = best.verdict(exam)
    if len(findings) > 1:
        which = 'best' if exam else 'first'
        opening = f'In {best.name}, the {which} of {len(findings)} runs, '
        sentence = opening + sentence[0].lower() + sentence[1:]
    return mood, sentence
