"""Measuring runs beside their baselines, for one page."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from selfsup.datasets import ImageSource
from selfsup.engine.features import ExtractionOptions, FeatureExtractor
from selfsup.engine.untrained_statistics import (
    fit_statistics,
    has_unfitted_statistics,
    statistics_of,
)
from selfsup.evaluation.report.accuracy import LowShotSplit, lead
from selfsup.evaluation.report.page import colour, draw_curves, render
from selfsup.evaluation.report.run import Run
from selfsup.evaluation.report.structure import Structure
from selfsup.evaluation.report.verdict import Finding, overall
from selfsup.metrics.collapse import signs_of_collapse
from selfsup.metrics.rank import effective_rank
from selfsup.models.encoder import Encoder
from selfsup.visualization import charts


@dataclass
class ReportBuilder:
    """Scores encoders on any `exam`, and shows what they make of `shown`."""

    exam: LowShotSplit | None
    shown: ImageSource
    extraction: ExtractionOptions
    device: torch.device
    precision: str
    seed: int
    _entries: list[dict[str, Any]] = field(default_factory=list)
    _hits: dict[str, np.ndarray] = field(default_factory=dict)

    def page(
        self, runs: Sequence[Run], compared: Iterable[Encoder], notes: list[str]
    ) -> tuple[str, bytes]:
        """Return the verdict and the page."""
        own = [self._enter(self._fair(run.encoder), run.name) for run in runs]
        findings, parts = [], []
        for run, hits in zip(runs, own, strict=True):
            structure = Structure(self._extractor(run.encoder), self.shown, self.seed)
            findings.append(self._find(run, hits, structure.rank, len(runs) > 1))
            parts.append(
                dict(
                    run=run,
                    verdict=findings[-1].verdict(self.exam)[1],
                    neighbours=structure.neighbours(),
                    map=structure.map(),
                    saliency=structure.saliency(),
                )
            )
            run.encoder.cpu()
        for encoder in compared:
            self._enter(self._fair(encoder), encoder.source)
        mood, verdict = overall(findings, self.exam)
        bars = [(entry['colour'], entry['scores']) for entry in self._entries]
        return verdict, render(
            mood=mood,
            verdict=verdict,
            notes=notes,
            exam=self.exam,
            entries=self._entries,
            chart=self.exam and charts.error_bars(self.exam.shots, bars),
            curves=draw_curves(runs),
            parts=parts,
            shown=len(self.shown),
        )

    def _extractor(self, encoder: Encoder) -> FeatureExtractor:
        return self.extraction.extractor(encoder, self.device, self.precision)

    def _fitted(self, encoder: Encoder) -> Encoder:
        """Return a copy whose batch norm statistics are those of these images."""
        encoder = copy.deepcopy(encoder)
        images = self.exam.train if self.exam else self.shown
        view = self.extraction.test_view(encoder)
        fit_statistics(encoder.backbone, images, view, self.device)
        return encoder

    def _fair(self, encoder: Encoder) -> Encoder:
        unfitted = has_unfitted_statistics(encoder.backbone)
        return self._fitted(encoder) if unfitted else encoder

    def _find(
        self, run: Run, hits: np.ndarray | None, rank: float, several: bool
    ) -> Finding:
        signs = signs_of_collapse({key: run.last(key) for key in run.curves})
        what = 'Training' if run.supervised else 'Pretraining'
        finding = Finding(run.name, what, 'the same backbone untrained', signs, rank)
        whose = f' ({run.name})' if several else ''
        baseline = self._fair(run.untrained())
        theirs = self._enter(baseline, f'untrained{whose}', 'untrained')
        if (start := run.start()) is None:
            finding.baseline = None
            return finding
        if run.start_name:
            baseline = self._fair(start)
            finding.baseline = 'the weights that it started from'
            theirs = self._enter(baseline, f'start: {run.start_name}', 'start')
        if self.exam is None or hits is None or theirs is None:
            finding.baseline_rank = effective_rank(
                self._extractor(baseline)(self.shown)
            )
            return finding
        finding.hits = hits, theirs
        gain, error = lead(hits[-1], theirs[-1])
        # New statistics that harm trained weights are a real loss, learning or not.
        in_doubt = gain > error or (gain < -error and baseline is not start)
        if in_doubt and statistics_of(start.backbone):
            top = replace(self.exam, shots=self.exam.shots[-1:])
            ours, before = (
                self._score(top, self._fitted(e)) for e in (run.encoder, start)
            )
            finding.with_equal_statistics = lead(ours[-1], before[-1])
        return finding

    def _score(self, exam: LowShotSplit, encoder: Encoder) -> np.ndarray:
        how = (self.device, self.precision, self.seed)
        hits = exam.hits(encoder, *how, **vars(self.extraction))
        encoder.cpu()
        return hits

    def _enter(self, encoder: Encoder, name: str, role: str = '') -> np.ndarray | None:
        """Score an encoder and give it a row. Equals in one `role` share it."""
        if self.exam is None:
            return None
        key = f'{role or name} {encoder.fingerprint()} {encoder.preprocessing}'
        if not (role and key in self._hits):
            self._hits[key] = self._score(self.exam, encoder)
            entry = dict(
                name=name,
                scores=100 * self._hits[key].mean(2),
                colour=colour(len(self._entries)),
                picked=encoder.was_picked_on(self.exam.source),
            )
            self._entries.append(entry)
        return self._hits[key]
