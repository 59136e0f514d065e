"""Validation: the spread and rank of the encoder's features, and their kNN accuracy."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.runner import BaseLoop
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import as_bank_for, check_labelled, match_classes
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import format_examples, screen
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.skip_unreadable import MAX_UNREADABLE, check_listing
from selfsup.datasets.sources.subset import without
from selfsup.datasets.splits import any_sample, sample
from selfsup.distributed.fsdp import full_tensor, is_sharded
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.online_probe import OnlineProbe
from selfsup.engine.untrained_statistics import fit_statistics, has_unfitted_statistics
from selfsup.errors import Diverged, UserError, check_choice, check_count
from selfsup.metrics.classification import predict, score
from selfsup.metrics.knn import KNN
from selfsup.metrics.mmengine_metrics import build_metric, compute_metrics
from selfsup.metrics.rank import effective_rank
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.ops.objectives import spread

_UNLABELLED_IMAGES = 1024


@dataclass(frozen=True)
class ValOptions:
    """What a validation measures.

    Attributes:
        val_data: Labelled images: a path, or the config of a data set.
        max_images: A larger set is replaced by a seeded sample of this size.
        k: The neighbours that vote.
        probe: Also train a linear classifier beside the run, and score that.
        metrics: MMEngine metrics or their configs, which get the kNN's predictions.
        batch_size, num_workers: For computing features. By default they suit the run.
    """

    val_data: Any = None
    max_images: int = 50_000
    k: int = 20
    probe: bool = False
    metrics: Sequence[Any] = ()
    batch_size: int | None = None
    num_workers: int | str | None = None

    def __post_init__(self) -> None:
        check_count('max_images', self.max_images, least=2)
        check_count('k', self.k)


class ValLoop(BaseLoop):
    """Computes the metrics of the encoder branch's backbone. All ranks call its methods.

    The neighbours of a validation image are the training images, if those have the
    same classes, and otherwise the other validation images.

    Args:
        mode: 'val' or 'test', which names its hook points.

    Attributes:
        images: The labelled images, if there are any.
        probe: The online probe, if the options ask for one.
        picked_on: Identifies the images and the method behind `knn_top1`.
        pretrained_on: The validation images that are in the training set too.
        max_measured: The most images of each set to embed, for a trial.
    """

    def __init__(self, runner: Any, options: ValOptions, mode: str) -> None:
        super().__init__(runner, dataloader=[None])  # Hooks see one batch: all images.
        self.options, self.mode = options, mode
        self.metrics = [build_metric(each) for each in options.metrics]
        self.images = None
        if options.val_data is not None:
            self.images = open_dataset(options.val_data)
            check_labelled(self.images, '--val-data')
        elif self.metrics:
            raise UserError(f'{mode}_evaluator needs labelled images. Pass --val-data.')
        self.probe: OnlineProbe | None = None
        self.picked_on: dict[str, Any] = {}
        self.pretrained_on: list[str] = []
        self.max_measured: int | None = None
        self._bank: ImageSource | None = None
        self._is_prepared = False
        loader = runner.cfg.train_dataloader
        workers = options.num_workers
        self._workers = resolve_workers(
            loader.get('num_workers', 'auto') if workers is None else workers
        )
        self._max_unreadable = loader.get('max_unreadable', MAX_UNREADABLE)

    def prepare(self) -> int:
        """Choose the images, once, and return how many a validation embeds."""
        if not self._is_prepared:
            train = self.runner.samples.dataset
            count = min(
                _UNLABELLED_IMAGES, self.max_measured or self.options.max_images
            )
            self._scored = any_sample(train, count, self.runner.seed)
            if self.images is not None:
                self._choose_sets(train, self.images)
            self._is_prepared = True
        return len(self._scored) + len(self._bank or ())

    def start_probe(self) -> None:
        """Build the online probe, which learns from the steps that follow."""
        if self._bank is None:
            raise UserError(
                'The online probe needs --val-data, and other images of the same '
                'classes in the class folders of --data.'
            )
        runner = self.runner
        classes = len(runner.samples.dataset.classes)
        self.probe = OnlineProbe(runner.algorithm, classes, runner.device)

    def _choose_sets(self, train: ImageSource, val: ImageSource) -> None:
        runner, most = self.runner, self.options.max_images
        val.expect_channels(len(runner.preprocess.mean))
        how = (runner.preprocess.conform, self._workers)
        skipped = check_listing(val, self._max_unreadable)
        scored: Any = screen(sample(val, most, runner.seed), *how, self._max_unreadable)
        # The training loop judges the unreadable training images.
        seen = screen(sample(train, most, runner.seed), *how, 1)
        self.pretrained_on = scored.also_in(seen)
        warnings = [f'kNN curve: {line}' for line in (*skipped, *scored.remarks())]
        if self.pretrained_on:
            least = 'At least ' if len(seen.source) < len(train) else ''
            warnings.append(
                f'{least}{len(self.pretrained_on):,} images of --val-data are also in '
                f'--data ({format_examples(self.pretrained_on)}). The run will have seen '
                'them, without labels, so its scores on them may be optimistic.'
            )
        for warning in warnings if runner.rank == 0 else ():
            runner.logger.warning(warning)
        against = 'each left out of its own neighbours'
        if bank := as_bank_for(seen, scored):
            self._bank = sample(bank, self.max_measured or len(bank))
            scored = match_classes(scored, train, '--data')
            against = f'against {len(self._bank):,} training images'
        self._scored = sample(scored, self.max_measured or len(scored))
        line = f'(k={self._neighbours()}): {len(self._scored):,} validation images'
        runner.logger.info(f'kNN curve {line}, {against}')
        path = self.options.val_data
        self.picked_on = dict(
            path=path if isinstance(path, str) else None,
            identity=val.identity(),
            by=f'{val.labels_fingerprint()} {line}, {against}',
        )

    def _neighbours(self) -> int:
        """Return `k`, or all the neighbours that the usable images offer."""
        available = len(self._bank) if self._bank else len(self._scored) - 1
        return min(self.options.k, available)

    def check_metric(self, name: str, reader: str) -> None:
        """Refuse, before training, a metric that `reader` would wait for in vain."""
        names = ['feature_spread', 'feature_rank']
        if self.images is None and name not in names:
            raise UserError(f'{reader} needs {name!r}. Pass --val-data to measure it.')
        names += ['knn_top1', 'probe_top1'] if self.options.probe else ['knn_top1']
        if not self.metrics:  # Their names are known only once they have run.
            check_choice(f'metric for {reader}:', name, names)

    def run(self) -> dict[str, Any]:
        """Measure between the hook points of `mode`, and return the metrics."""
        call, mode = self.runner.call_hook, self.mode
        call(f'before_{mode}')
        call(f'before_{mode}_epoch')
        metrics = self.measure()
        call(f'after_{mode}_epoch', metrics=metrics)
        call(f'after_{mode}')
        return metrics

    def measure(self) -> dict[str, Any]:
        """Return the metrics, and log them. In training they may be empty."""
        self.prepare()
        runner, extract = self.runner, self._extractor()
        try:
            # Compiling the blocks again for these shapes would cost more than it saves.
            with torch.compiler.set_stance('force_eager'):
                features, self._scored = self._features(extract, self._scored)
                bank = None
                if self._bank:
                    bank, self._bank = self._features(extract, self._bank)
        except Diverged as error:  # Early BN statistics may overflow in fp16.
            if runner.mode != 'train':
                raise
            runner.logger.warning(f'No measurement after step {runner.iter:,}. {error}')
            return {}
        metrics = on_rank0_with_all_cores(lambda: self._score(features, bank))
        scalars = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        shown = '  '.join(f'{key} {value:.4g}' for key, value in scalars.items())
        if runner.mode == 'train':
            runner.logger.info(f'Features after step {runner.iter:,}:  {shown}')
            runner.visualizer.add_scalars(scalars, step=runner.iter)
        else:
            runner.logger.info(f'Features:  {shown}')
        return metrics

    def _backbone(self) -> Backbone:
        """Return the encoder's backbone, or a copy if scoring would change or shard it."""
        runner = self.runner
        backbone = runner.algorithm.encoder().backbone.to(runner.device)
        if runner.distributed and runner.algorithm.norm_groups:
            # BN is not synchronised, and all ranks must score what rank 0 saves.
            for layer in batch_norms(backbone):
                for buffer in layer.buffers():
                    torch.distributed.broadcast(buffer, 0)
        fits = not backbone.norm_eval and has_unfitted_statistics(backbone)
        # FSDP needs a full copy, because the ranks embed different numbers of batches.
        if fits or any(map(is_sharded, backbone.parameters())):
            state = backbone.state_dict()
            backbone = build_backbone(copy.deepcopy(backbone.to_config()))
            for name, value in backbone.state_dict().items():
                value.copy_(full_tensor(state[name]))
        if fits:
            images = runner.samples.dataset
            fit_statistics(backbone, images, runner.preprocess, runner.device)
        return backbone

    def _extractor(self) -> FeatureExtractor:
        runner = self.runner
        extract = FeatureExtractor(
            self._backbone(),
            runner.preprocess,
            runner.device,
            runner.precision,
            self.options.batch_size,
            self._workers,
        )
        extract.shows_progress = runner.mode != 'train'  # That has its own bar.
        return extract

    def _features(
        self, extract: FeatureExtractor, images: ImageSource
    ) -> tuple[Tensor, ImageSource]:
        """Return the features of the usable images, and those images."""
        features, errors = extract.of_usable(images, max_unreadable=1)
        # The training loop names the training images.
        for error in errors.values() if self.images and images is self._scored else ():
            self.runner.logger.warning(f'Left out of the kNN curve: {error}')
        return features, without(images, errors)

    def _score(self, features: Tensor, bank: Tensor | None) -> dict[str, Any]:
        some = features[:: math.ceil(len(features) / _UNLABELLED_IMAGES)]
        metrics: dict[str, Any] = dict(
            feature_spread=float(spread(some, over_ranks=False)),
            feature_rank=effective_rank(some),
        )
        if self.images is None:
            return metrics
        labels = torch.from_numpy(self._scored.labels)
        sets: tuple[Tensor, Tensor, Tensor | None] = (features, labels, None)
        if bank is not None and self._bank:
            sets = (bank, torch.from_numpy(self._bank.labels), features)
        knn = KNN(self._neighbours(), device=self.runner.device)
        votes: Any = knn.votes(*sets, classes=len(self._scored.classes))
        if self.metrics:
            votes = list(votes)
            how = (features, torch.cat(votes), labels, self._scored.classes)
            metrics |= compute_metrics(self.metrics, *how)
        metrics['knn_top1'] = score(torch.cat([*map(predict, votes)]), labels)['top1']
        if self.probe:
            metrics['probe_top1'] = self.probe.score(features, labels)['top1']
        return metrics
