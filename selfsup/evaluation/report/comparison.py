"""Score runs, their baselines and other encoders on the same images."""

import copy
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch

from selfsup.checkpoints.work_dir import START
from selfsup.datasets import ImageSource
from selfsup.engine.features import ExtractionOptions, FeatureExtractor
from selfsup.engine.outlook import Outlook, measure_outlook
from selfsup.engine.untrained_statistics import (
    fit_statistics,
    has_unfitted_statistics,
    statistics_of,
)
from selfsup.evaluation.report.accuracy import (
    LowShotSplit,
    Predictions,
    accuracy_gain,
    deciding_level,
)
from selfsup.evaluation.report.entry import Entry, measure_speed
from selfsup.evaluation.report.known_features import RememberingExtractor
from selfsup.evaluation.report.page import colour
from selfsup.evaluation.report.run import Run
from selfsup.evaluation.report.verdict import Finding
from selfsup.metrics.rank import effective_rank
from selfsup.models.encoder import Encoder


@dataclass
class Comparison:
    """Collects one `Entry` for each encoder.

    Attributes:
        split: The images for low-shot accuracy, or None if there are no labels.
        shown: The images for the measures and pictures that need no labels.
        encoders: The encoder of each entry.
        baseline: The baseline of the first run, if it was scored.
    """

    split: LowShotSplit | None
    shown: ImageSource
    extraction: ExtractionOptions
    device: torch.device
    precision: str
    seed: int
    encoders: dict[Entry, Encoder] = field(default_factory=dict)
    baseline: Entry | None = None
    _features: WeakKeyDictionary = field(default_factory=WeakKeyDictionary)
    _shared: dict[str, Entry] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        """The scored encoders' entries, in the order in which they were added."""
        return list(self.encoders)

    def extractor(self, encoder: Encoder) -> FeatureExtractor:
        """Return an extractor with the report's test view, device and precision."""
        options = self.extraction
        how = self.device, self.precision, options.batch_size, options.num_workers
        extract = RememberingExtractor(
            encoder.backbone, options.test_view(encoder), *how
        )
        extract.known = self._features.setdefault(encoder, {})
        return extract

    def outlook(self, encoder: Encoder) -> Outlook:
        """Return whether adapting `encoder` to the images is likely to help."""
        encoder, view = self._fit_if_needed(encoder), self.extraction.test_view(encoder)
        return measure_outlook(encoder.backbone, self.shown, view, self.device)

    def add(
        self, encoder: Encoder, name: str, weights: str | None, role: str = ''
    ) -> Entry | None:
        """Score an encoder and return its entry, or None if there are no labels.

        Identical encoders with the same non-empty `role` share one entry.
        """
        if self.split is None:
            return None
        encoder = self._fit_if_needed(encoder)
        key = f'{role} {encoder.fingerprint()} {encoder.preprocessing}'
        if role and key in self._shared:
            return self._shared[key]
        entry = self._shared[key] = Entry(
            name,
            weights,
            colour(len(self.entries)),
            speed=measure_speed(self.extractor(encoder)),
            predictions=self._predict(self.split, encoder),
            picked=encoder.was_picked_on(self.split.source),
            parameters=sum(each.numel() for each in encoder.parameters()),
        )
        self.encoders[entry] = encoder
        return entry

    def judge(self, run: Run, entry: Entry | None, rank: float, suffix: str) -> Finding:
        """Compare a run with its baseline: its initial weights, or untrained ones.

        Args:
            entry: The run's own entry.
            rank: The effective rank of the run's features.
            suffix: Added to the name of the untrained entry.
        """
        signs = run.signs_of_collapse()
        activity = 'Training' if run.supervised else 'Pretraining'
        finding = Finding(
            run.name, activity, 'the same backbone untrained', signs, rank
        )
        baseline = self.add(run.untrained(), f'untrained{suffix}', None, 'untrained')
        if (start := run.start()) is None:
            finding.baseline = None
            return finding
        if run.start_name:
            finding.baseline = 'the weights that it started from'
            file = run.folder / START
            weights = str(file) if file.is_file() else None
            baseline = self.add(
                start, f'the start ({run.start_name})', weights, 'start'
            )
        self.baseline = self.baseline or baseline
        if self.split is None or entry is None or baseline is None:
            features = self.extractor(self._fit_if_needed(start))(self.shown)
            finding.baseline_rank = effective_rank(features)
            return finding
        finding.hits = entry.predictions.hits, baseline.predictions.hits
        level = deciding_level(finding.hits)
        if level is None or not _statistics_differ(run.encoder, start):
            return finding
        gain, error = entry.gain_over(baseline, level)
        # Check whether batch norm statistics alone explain the difference. A drop
        # below trained initial weights needs no check: it is real whatever its cause.
        if gain > error or (gain < -error and has_unfitted_statistics(start.backbone)):
            split = replace(self.split, shots=[self.split.shots[level]])
            after, before = (
                self._predict(split, self._with_fitted_statistics(each)).hits[0]
                for each in (run.encoder, start)
            )
            finding.with_equal_statistics = accuracy_gain(after, before)
        return finding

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

    def _predict(self, split: LowShotSplit, encoder: Encoder) -> Predictions:
        predictions = split.predict(encoder, self.extractor(encoder), self.seed)
        encoder.cpu()
        return predictions


def _statistics_differ(one: Encoder, other: Encoder) -> bool:
    pairs = zip(statistics_of(one.backbone), statistics_of(other.backbone), strict=True)
    return not all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)
