"""Validation: the spread, rank and kNN accuracy of the encoder's features."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.runner import BaseLoop
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import check_labelled, knn_bank_for, match_classes
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import format_examples, screen
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.skip_unreadable import MAX_UNREADABLE, check_listing
from selfsup.datasets.sources.subset import without
from selfsup.datasets.splits import random_subset, sample
from selfsup.distributed.fsdp import full_tensor, is_sharded
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.logs import on_console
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
    """The options of the validation loop.

    Attributes:
        val_data: Labelled images, as a path or a dataset config.
        max_images: A larger dataset is replaced by a seeded sample of this size.
        k: The number of neighbours in the kNN vote.
        probe: Also train a linear classifier during the run, and report its accuracy.
        metrics: MMEngine metrics or their configs, computed on the kNN predictions.
        batch_size: For feature extraction. By default it suits the device and the image
            size.
        num_workers: For feature extraction. By default as in `train_dataloader`.
    """

    val_data: Any = None
    max_images: int = 50_000
    k: int = 20
    probe: bool = False
    metrics: Sequence[Any] = ()
    batch_size: int | None = None
    num_workers: int | str | None = None

    def __post_init__(self) -> None:
        check_count('max_images', self.max_images, minimum=2)
        check_count('k', self.k)


class ValLoop(BaseLoop):
    """Computes metrics for the backbone of the encoder branch.

    All ranks must call its methods. The kNN searches the training images if they have
    the same classes as the validation images. Otherwise it searches the other
    validation images (leave-one-out).

    Args:
        mode: 'val' or 'test'. It selects the hook points, such as `before_val`.

    Attributes:
        images: The labelled images, if any.
        probe: The online probe, if the options ask for one.
        picked_on: Identifies the images and the method that `knn_top1` is measured
            with.
        pretrained_on: The validation images that are also in the training set.
        training_copies: The paths of those images in the training set.
        max_embedded: A limit on the images embedded from each set, for trial runs.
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
        self.training_copies: set[str] = set()
        self.max_embedded: int | None = None
        self._bank: ImageSource | None = None
        self._is_prepared = False
        loader = runner.cfg.train_dataloader
        workers = options.num_workers
        self._workers = resolve_workers(
            loader.get('num_workers', 'auto') if workers is None else workers
        )
        self._max_unreadable = loader.get('max_unreadable', MAX_UNREADABLE)

    def prepare(self) -> int:
        """Choose the images on the first call. Return how many a validation embeds."""
        if not self._is_prepared:
            train = self.runner.samples.dataset
            count = min(
                _UNLABELLED_IMAGES, self.max_embedded or self.options.max_images
            )
            self._scored = random_subset(train, count, self.runner.seed)
            if self.images is not None:
                self._choose_sets(train, self.images)
            self._is_prepared = True
        return len(self._scored) + len(self._bank or ())

    def start_probe(self) -> None:
        """Build the online probe, which is trained in the steps that follow."""
        if self._bank is None:
            raise UserError(
                'The online probe needs --val-data, and other images of the same '
                'classes to train on. Put those in the class folders of --data.'
            )
        runner = self.runner
        classes = len(runner.samples.dataset.classes)
        self.probe = OnlineProbe(runner.algorithm, classes, runner.device)

    def _choose_sets(self, train: ImageSource, val: ImageSource) -> None:
        """Choose the validation images to score, and the kNN bank if there is one."""
        runner, max_images = self.runner, self.options.max_images
        val.expect_channels(len(runner.preprocess.mean))
        screen_args = (runner.preprocess.conform, self._workers)
        skipped = check_listing(val, self._max_unreadable)
        scored: Any = screen(
            sample(val, max_images, runner.seed), *screen_args, self._max_unreadable
        )
        # No limit on unreadable images here: the training loop enforces it.
        train_sample = screen(sample(train, max_images, runner.seed), *screen_args, 1)
        self.pretrained_on = scored.also_in(train_sample)
        self.training_copies = set(train_sample.also_in(scored))
        warnings = [f'kNN curve: {line}' for line in (*skipped, *scored.remarks())]
        if self.pretrained_on:
            prefix = 'At least ' if len(train_sample.source) < len(train) else ''
            warnings.append(
                f'{prefix}{len(self.pretrained_on):,} images of --val-data are also in '
                f'--data ({format_examples(self.pretrained_on)}). The run trains on '
                'them without labels, so its scores on them may be optimistic.'
            )
        if runner.rank == 0:
            for warning in warnings:
                runner.logger.warning(warning)
        # `line` and `against` are stored in `picked_on` and compared on resume.
        against = 'each left out of its own neighbours'
        if bank := knn_bank_for(train_sample, scored):
            self._bank = sample(bank, self.max_embedded or len(bank))
            scored = match_classes(scored, train, '--data')
            against = f'against {len(self._bank):,} training images'
        self._scored = sample(scored, self.max_embedded or len(scored))
        line = f'(k={self._neighbours()}): {len(self._scored):,} validation images'
        runner.logger.info(f'kNN curve {line}, {against}')
        path = self.options.val_data
        self.picked_on = dict(
            path=path if isinstance(path, str) else None,
            identity=val.identity(),
            by=f'{val.labels_fingerprint()} {line}, {against}',
        )

    def _neighbours(self) -> int:
        """Return `k`, limited to the number of available neighbours."""
        available = len(self._bank) if self._bank else len(self._scored) - 1
        return min(self.options.k, available)

    def check_metric(self, name: str, reader: str) -> None:
        """Raise `UserError` before training if a metric will never be computed.

        Args:
            name: The name of the metric.
            reader: The hook or option that needs it, for the error message.
        """
        names = ['feature_spread', 'feature_rank']
        if self.images is None and name not in names:
            raise UserError(f'{reader} needs {name!r}. Pass --val-data to measure it.')
        names += ['knn_top1', 'probe_top1'] if self.options.probe else ['knn_top1']
        if not self.metrics:  # MMEngine metrics have no names until they have run.
            check_choice(f'metric for {reader}:', name, names)

    def run(self) -> dict[str, Any]:
        """Call `measure` between the hook points of `mode`, and return the metrics."""
        call, mode = self.runner.call_hook, self.mode
        call(f'before_{mode}')
        call(f'before_{mode}_epoch')
        metrics = self.measure()
        call(f'after_{mode}_epoch', metrics=metrics)
        call(f'after_{mode}')
        return metrics

    def measure(self) -> dict[str, Any]:
        """Compute, log and return the metrics, without calling hooks.

        During training, the result is empty if the features are not finite.
        """
        self.prepare()
        runner, extract = self.runner, self._extractor()
        try:
            # Recompiling the blocks for these shapes would cost more than it saves.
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
            step, top1 = f'after step {runner.iter:,}', scalars.get('knn_top1')
            short = '' if top1 is None else f'kNN top-1 {step}: {top1:.1f}%'
            runner.logger.info(f'Features {step}:  {shown}', **on_console(short))
            runner.visualizer.add_scalars(scalars, step=runner.iter)
        else:
            runner.logger.info(f'Features:  {shown}')
        return metrics

    def _backbone(self) -> Backbone:
        """Return the encoder's backbone.

        It is a copy if the backbone is sharded, or if its batch norm statistics have to
        be fitted first.
        """
        runner = self.runner
        backbone = runner.algorithm.encoder().backbone.to(runner.device)
        if runner.distributed and runner.algorithm.norm_groups:
            # BN is not synchronised here, so use the statistics that rank 0 saves.
            for layer in batch_norms(backbone):
                for buffer in layer.buffers():
                    torch.distributed.broadcast(buffer, 0)
        needs_fitting = not backbone.norm_eval and has_unfitted_statistics(backbone)
        # FSDP needs a full copy, because the ranks embed different numbers of batches.
        if needs_fitting or any(map(is_sharded, backbone.parameters())):
            state = backbone.state_dict()
            backbone = build_backbone(copy.deepcopy(backbone.to_config()))
            for name, value in backbone.state_dict().items():
                value.copy_(full_tensor(state[name]))
        if needs_fitting:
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
        extract.shows_progress = runner.mode != 'train'  # Training has its own bar.
        return extract

    def _features(
        self, extract: FeatureExtractor, images: ImageSource
    ) -> tuple[Tensor, ImageSource]:
        """Return the (N, D) features of the readable images, and those N images."""
        features, errors = extract.extract_readable(images, max_unreadable=1)
        # The training loop reports unreadable training images itself.
        if self.images and images is self._scored:
            for error in errors.values():
                self.runner.logger.warning(f'Left out of the kNN curve: {error}')
        return features, without(images, errors)

    def _score(self, features: Tensor, bank: Tensor | None) -> dict[str, Any]:
        subset = features[:: math.ceil(len(features) / _UNLABELLED_IMAGES)]
        metrics: dict[str, Any] = dict(
            feature_spread=float(spread(subset, over_ranks=False)),
            feature_rank=effective_rank(subset),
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
            metric_args = (features, torch.cat(votes), labels, self._scored.classes)
            metrics |= compute_metrics(self.metrics, *metric_args)
        metrics['knn_top1'] = score(torch.cat([*map(predict, votes)]), labels)['top1']
        if self.probe:
            metrics['probe_top1'] = self.probe.score(features, labels)['top1']
        return metrics
