"""Assemble the report: the verdict, the advice and the page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from selfsup.evaluation.report.accuracy import TOO_EASY, LowShotSplit, deciding_level
from selfsup.evaluation.report.advice import Commands, next_steps, recommend
from selfsup.evaluation.report.comparison import Comparison
from selfsup.evaluation.report.entry import Entry
from selfsup.evaluation.report.mistakes import (
    class_accuracies,
    confusions,
    worst_mistakes,
)
from selfsup.evaluation.report.page import draw_curves, render
from selfsup.evaluation.report.run import Run
from selfsup.evaluation.report.structure import Structure
from selfsup.evaluation.report.verdict import overall
from selfsup.models.encoder import Encoder
from selfsup.visualization import charts


@dataclass
class ReportBuilder:
    """Scores and visualises encoders, and renders the results as one page.

    Attributes:
        runs: The runs to report on, each against its own baseline.
        others: Other encoders, by their WEIGHTS argument.
        status: 'good', 'bad' or 'open'.
        verdict: The sentence that opens the report.
        advice: Sentences on which encoder to use.
        steps: The (purpose, command) pairs to suggest.
    """

    comparison: Comparison
    commands: Commands
    runs: Sequence[Run]
    others: Mapping[str, Encoder]
    status: str = 'open'
    verdict: str = ''
    advice: list[str] = field(default_factory=list)
    steps: list[tuple[str, str]] = field(default_factory=list)
    _parts: list[dict[str, Any]] = field(default_factory=list)

    def page(self, notes: Sequence[str]) -> bytes:
        """Measure everything, and return the HTML page with `notes` near its top."""
        comparison = self.comparison
        if self.runs:
            self._judge_runs()
        for weights, encoder in self.others.items():
            comparison.add(encoder, weights, weights)
            if not self.runs:
                self._add_part(weights, encoder)
        if comparison.split:
            accuracy = self._decide(comparison.split)
        else:
            accuracy = {}
            self._advise_without_labels()
        return render(
            report=self,
            notes=notes,
            split=comparison.split,
            entries=comparison.entries,
            curves=draw_curves(self.runs),
            parts=self._parts,
            shown=len(comparison.shown),
            device=comparison.device.type,
            **accuracy,
        )

    def _add_part(self, name: str, encoder: Encoder, run: Run | None = None) -> float:
        """Add an encoder's pictures to the page, and return its effective rank."""
        comparison = self.comparison
        extract = comparison.extractor(encoder)
        structure = Structure(extract, comparison.shown, comparison.seed)
        self._parts.append(
            dict(
                name=name,
                run=run,
                neighbours=structure.neighbours(),
                map=structure.map(),
                patches=structure.patch_pictures(),
            )
        )
        encoder.cpu()
        return structure.rank

    def _judge_runs(self) -> None:
        comparison, findings = self.comparison, []
        entries = [comparison.add(run.encoder, run.name, run.name) for run in self.runs]
        for run, entry in zip(self.runs, entries, strict=True):
            rank = self._add_part(run.name, run.encoder, run)
            suffix = f' ({run.name})' if len(self.runs) > 1 else ''
            findings.append(comparison.judge(run, entry, rank, suffix))
            self._parts[-1]['verdict'] = findings[-1].verdict(comparison.split)[1]
            if run.blend and run.blend['fraction'] < 1:
                self.advice.append(f'{run.name}: {run.blend["message"]}')
        self.status, self.verdict = overall(findings, comparison.split)

    def _decide(self, split: LowShotSplit) -> dict[str, Any]:
        """Choose the encoder to use, and return the page's values about accuracy."""
        entries = self.comparison.entries
        usable = [each for each in entries if each.weights]
        baseline = self.comparison.baseline
        rivals = [each for each in entries if each.weights or each is baseline]
        found = deciding_level([each.predictions.hits for each in rivals])
        level = len(split.shots) - 1 if found is None else found
        chosen, reason = recommend(usable, level)
        if not self.runs and found is None:
            self.verdict = (
                'The task is too easy to tell: with any number of labels, every '
                f'encoder scores {TOO_EASY}% or more. {reason}'
            )
        elif not self.runs:
            self.status = 'good'
            self.verdict = f'{reason} {_score(chosen, split, level)}'
        self.advice += _differences(entries[: len(self.runs)], level)
        self._advise(chosen, reason, usable, found)
        encoder = self.comparison.encoders[chosen]
        hits = [each.predictions.hits[level] for each in entries]
        view = self.comparison.extraction.test_view(encoder)
        classes = class_accuracies(split.test, hits, entries.index(chosen))
        bars = [(each.colour, each.scores) for each in entries]
        return dict(
            chart=charts.error_bars(split.shots, bars),
            reference=baseline or chosen,
            chosen=chosen,
            level=level,
            classes=classes,
            balanced=np.mean([row['scores'] for row in classes], 0),
            confusions=confusions(split.test, chosen.predictions.classes[level]),
            mistakes=worst_mistakes(split.test, chosen.predictions, level, view),
        )

    def _advise(
        self, chosen: Entry, reason: str, usable: Sequence[Entry], level: int | None
    ) -> None:
        """Set `advice` and `steps`. `level` is None if the task is too easy."""
        comparison, outlook = self.comparison, None
        untrained = comparison.baseline
        if level is not None and untrained and not self.runs[0].start_name:
            gain, error = chosen.gain_over(untrained, level)
            if gain <= error:
                self.advice.append('No weights here clearly beat an untrained network.')
                command = self.commands.adapt_public_weights()
                self.steps = [('To start from public weights', command)]
                return
        if self.runs:
            self.advice.append(reason)
        if level is not None and chosen.weights in self.others:
            outlook = comparison.outlook(comparison.encoders[chosen])
            self.advice.append(str(outlook))
        self.steps = next_steps(chosen, usable, outlook, self.commands)

    def _advise_without_labels(self) -> None:
        if not self.runs:
            self.verdict = (
                'Accuracy was not measured because there are no labels, so it is open '
                'which weights are best.'
            )
        for weights, encoder in self.others.items():
            outlook = self.comparison.outlook(encoder)
            self.advice.append(f'{weights}: {outlook}')
            if outlook.safe_fraction:
                self.steps.append((f'To adapt {weights}', self.commands.adapt(weights)))
        names = [*(run.name for run in self.runs), *self.others]
        purpose = 'To measure accuracy, sort 20 or more images per class into folders'
        self.steps.append((purpose, self.commands.report(names)))


def _differences(runs: Sequence[Entry], level: int) -> Iterator[str]:
    """Yield the paired difference of each run from the next one."""
    for one, other in pairwise(runs):
        gain, error = one.gain_over(other, level)
        yield f'{one.name} against {other.name}: {gain:+.1f} ± {error:.1f} points.'


def _score(entry: Entry, split: LowShotSplit, level: int) -> str:
    return (
        f'With {split.shots[level]} label(s) for each of {len(split.train.classes)} '
        f"classes, a linear classifier's top-1 is {entry.scores[level].mean():.1f}%."
    )
