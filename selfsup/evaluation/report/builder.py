"""Evaluate runs and their baselines, and assemble the report page."""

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
from selfsup.evaluation.report.accuracy import LowShotSplit, accuracy_gain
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
    """Scores and visualises encoders, and renders the results as one page.

    Attributes:
        split: The images for low-shot accuracy, or None if there are no labels.
        shown: The images for nearest neighbours, t-SNE, saliency and effective rank.
    """

    split: LowShotSplit | None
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
        """Return the verdict sentence and the HTML page.

        Args:
            runs: The runs to report on, each against its own baseline.
            compared: Other encoders to include in the accuracy table.
            notes: Messages to show below the verdict.
        """
        run_hits = [
            self._add_entry(self._fit_if_needed(run.encoder), run.name) for run in runs
        ]
        findings, parts = [], []
        for run, hits in zip(runs, run_hits, strict=True):
            structure = Structure(self._extractor(run.encoder), self.shown, self.seed)
            findings.append(
                self._compare_with_baseline(run, hits, structure.rank, len(runs) > 1)
            )
            parts.append(
                dict(
                    run=run,
                    verdict=findings[-1].verdict(self.split)[1],
                    neighbours=structure.neighbours(),
                    map=structure.map(),
                    saliency=structure.saliency(),
                )
            )
            run.encoder.cpu()
        for encoder in compared:
            self._add_entry(self._fit_if_needed(encoder), encoder.source)
        status, verdict = overall(findings, self.split)
        bars = [(entry['colour'], entry['scores']) for entry in self._entries]
        return verdict, render(
            status=status,
            verdict=verdict,
            notes=notes,
            split=self.split,
            entries=self._entries,
            chart=self.split and charts.error_bars(self.split.shots, bars),
            curves=draw_curves(runs),
            parts=parts,
            shown=len(self.shown),
        )

    def _extractor(self, encoder: Encoder) -> FeatureExtractor:
        return self.extraction.extractor(encoder, self.device, self.precision)

    def _with_fitted_statistics(self, encoder: Encoder) -> Encoder:
        """Return a copy with batch norm statistics estimated on the report's images."""
        encoder = copy.deepcopy(encoder)
        images = self.split.train if self.split else self.shown
        view = self.extraction.test_view(encoder)
        fit_statistics(encoder.backbone, images, view, self.device)
        return encoder

    def _fit_if_needed(self, encoder: Encoder) -> Encoder:
        """Fit missing batch norm statistics, so that the comparison is fair."""
        unfitted = has_unfitted_statistics(encoder.backbone)
        return self._with_fitted_statistics(encoder) if unfitted else encoder

    def _compare_with_baseline(
        self, run: Run, hits: np.ndarray | None, rank: float, several_runs: bool
    ) -> Finding:
        """Compare a run with its baseline: its initial weights, or untrained ones."""
        signs = signs_of_collapse({key: run.last(key) for key in run.curves})
        activity = 'Training' if run.supervised else 'Pretraining'
        finding = Finding(
            run.name, activity, 'the same backbone untrained', signs, rank
        )
        suffix = f' ({run.name})' if several_runs else ''
        baseline = self._fit_if_needed(run.untrained())
        baseline_hits = self._add_entry(baseline, f'untrained{suffix}', 'untrained')
        if (start := run.start()) is None:
            finding.baseline = None
            return finding
        if run.start_name:
            baseline = self._fit_if_needed(start)
            finding.baseline = 'the weights that it started from'
            baseline_hits = self._add_entry(
                baseline, f'start: {run.start_name}', 'start'
            )
        if self.split is None or hits is None or baseline_hits is None:
            finding.baseline_rank = effective_rank(
                self._extractor(baseline)(self.shown)
            )
            return finding
        finding.hits = hits, baseline_hits
        gain, error = accuracy_gain(hits[-1], baseline_hits[-1])
        # Check whether batch norm statistics alone explain the difference. A drop
        # below trained initial weights needs no check: it is real whatever its cause.
        needs_check = gain > error or (gain < -error and baseline is not start)
        if needs_check and statistics_of(start.backbone):
            largest_shots = replace(self.split, shots=self.split.shots[-1:])
            after, before = (
                self._score(largest_shots, self._with_fitted_statistics(e))
                for e in (run.encoder, start)
            )
            finding.with_equal_statistics = accuracy_gain(after[-1], before[-1])
        return finding

    def _score(self, split: LowShotSplit, encoder: Encoder) -> np.ndarray:
        hits = split.hits(
            encoder, self.device, self.precision, self.seed, **vars(self.extraction)
        )
        encoder.cpu()
        return hits

    def _add_entry(
        self, encoder: Encoder, name: str, role: str = ''
    ) -> np.ndarray | None:
        """Score an encoder, add it to the table, and return its hits.

        Identical encoders with the same non-empty `role` share one row. Without labels,
        it does nothing and returns None.
        """
        if self.split is None:
            return None
        key = f'{role or name} {encoder.fingerprint()} {encoder.preprocessing}'
        if not (role and key in self._hits):
            self._hits[key] = self._score(self.split, encoder)
            entry = dict(
                name=name,
                scores=100 * self._hits[key].mean(2),
                colour=colour(len(self._entries)),
                picked=encoder.was_picked_on(self.split.source),
            )
            self._entries.append(entry)
        return self._hits[key]
