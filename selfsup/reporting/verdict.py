"""The sentence that a report opens with."""

from dataclasses import dataclass

import numpy as np

from selfsup.reporting.accuracy import Exam, lead

# The tiny recipes end at 0.9 or more, and their collapsing ablations at 0.2 or less.
COLLAPSED_SPREAD = 0.3


@dataclass
class Finding:
    """What was measured of one run.

    Attributes:
        baseline: What it is compared with, in words.
        spread: That of its embeddings, as last logged.
        hits: Its own and the baseline's (shots, splits, images) hits, given labels.
    """

    name: str
    baseline: str
    spread: float | None
    rank: float
    baseline_rank: float | None = None
    hits: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def collapsed(self) -> bool:
        return self.spread is not None and self.spread < COLLAPSED_SPREAD

    def verdict(self, exam: Exam | None) -> tuple[str, str]:
        """Return 'good', 'bad' or 'open', and the sentence."""
        collapse = ''
        if self.collapsed:
            collapse = (
                f'its embeddings are nearly all alike (spread {self.spread:.2f}), as '
                'after a collapse'
            )
        if exam is None or self.hits is None:
            if collapse:
                return 'bad', f'Pretraining failed: {collapse}.'
            return 'open', (
                'Accuracy was not measured, for want of labels; the features use '
                f'{self.rank:.0f} directions, against {self.baseline_rank:.0f} for '
                f'{self.baseline}.'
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
            f'{opening}: with {shots} label{"s" * (shots > 1)} per class, top-1 is '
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
