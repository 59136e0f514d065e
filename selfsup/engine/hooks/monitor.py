"""Watching the encoder's features while it trains."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook

from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.checkpoints.work_dir import BEST
from selfsup.datasets import ImageSource
from selfsup.datasets.labels import (
    as_bank_for,
    check_labelled,
    match_classes,
)
from selfsup.datasets.screening import format_examples, screen
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.skip_unreadable import check_listing
from selfsup.datasets.sources.subset import without
from selfsup.datasets.splits import any_sample, sample
from selfsup.distributed.fsdp import full_tensor
from selfsup.distributed.host_group import on_rank0, on_rank0_with_all_cores
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.online_probe import OnlineProbe
from selfsup.engine.runner import SelfSupRunner
from selfsup.engine.untrained_statistics import fit_statistics, has_unfitted_statistics
from selfsup.errors import Diverged, UserError, check_count
from selfsup.fileio import unused_name
from selfsup.metrics.knn import KNN
from selfsup.metrics.rank import effective_rank
from selfsup.models.backbones import build_backbone
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.ops.objectives import spread
from selfsup.registry import HOOKS

_UNLABELLED_IMAGES = 1024  # for spread and rank
# With interval='auto', training sees this many images for each one that is watched.
_TRAINED_PER_WATCHED = {'labelled': 2, 'unlabelled': 20}


@HOOKS.register_module()
class MonitorHook(Hook):
    """Logs the features' spread and rank and, given labels, their kNN accuracy.

    Args:
        val_data: Class-per-folder images. The checkpoint that scores best on them is
            kept as best.pth.
        interval: Epochs between two measurements; 'auto' keeps their cost small.
        max_images: A seeded sample of this size stands for a larger set.
        probe: Also train a linear classifier beside the run, and score that.

    Attributes:
        max_measured: The most images of each set to embed, for a rehearsal.
        pretrained_on: The validation images that were found in the training set.
    """

    priority = 'LOWEST'

    def __init__(
        self,
        val_data: str | None = None,
        interval: int | str = 'auto',
        max_images: int = 50_000,
        k: int = 20,
        probe: bool = False,
    ) -> None:
        if interval != 'auto':
            check_count("interval, unless it is 'auto',", interval)
        check_count('max_images', max_images, least=2)
        check_count('k', k)
        self.val_data, self.interval = val_data, interval
        self.max_images, self.k, self.wants_probe = max_images, k, probe
        self._val = None if val_data is None else open_dataset(val_data)
        if self._val is not None:
            check_labelled(self._val, val_data)
        self._bank: ImageSource | None = None
        self._probe: OnlineProbe | None = None
        self._best = -math.inf
        self.max_measured: int | None = None
        self.pretrained_on: list[str] = []

    def before_run(self, runner: SelfSupRunner) -> None:
        train, val = runner.stream.dataset, self._val
        count = min(_UNLABELLED_IMAGES, self.max_measured or self.max_images)
        self._watched = any_sample(train, count, runner.seed)
        if val is not None:
            self._choose_sets(runner, train, val)
        if self.wants_probe:
            if self._bank is None:
                raise UserError(
                    'The online probe needs --val-data, and other images of the same '
                    'classes in the class folders of --data.'
                )
            self._probe = OnlineProbe(
                runner.algorithm, len(train.classes), runner.device
            )
        if self.interval == 'auto':
            ratio = _TRAINED_PER_WATCHED['unlabelled' if val is None else 'labelled']
            watched = len(self._watched) + len(self._bank or ())
            self.interval = math.ceil(ratio * watched / len(train))

    def _choose_sets(
        self, runner: SelfSupRunner, train: ImageSource, val: ImageSource
    ) -> None:
        val.expect_channels(len(runner.preprocess.mean))
        how = (runner.preprocess.conform, runner.stream.workers)
        limit = runner.stream.tolerance.share
        skipped = check_listing(val, limit)
        scored: Any = screen(sample(val, self.max_images, runner.seed), *how, limit)
        # The loop judges the training images' faults, and it needs no labels.
        seen = screen(sample(train, self.max_images, runner.seed), *how, 1)
        self.pretrained_on = scored.also_in(seen)
        warnings = [f'kNN curve: {line}' for line in (*skipped, *scored.remarks())]
        if self.pretrained_on:
            least = 'At least ' if len(seen.source) < len(train) else ''
            warnings.append(
                f'{least}{len(self.pretrained_on):,} images of --val-data are also in '
                f'--data ({format_examples(self.pretrained_on)}). The run will have seen them, '
                'without labels, so its scores on them may be optimistic.'
            )
        for warning in warnings if runner.rank == 0 else ():
            runner.logger.warning(warning)
        against = 'each left out of its own neighbours'
        if bank := as_bank_for(seen, scored):
            self._bank = sample(bank, self.max_measured or len(bank))
            scored = match_classes(scored, train, '--data')
            against = f'against {len(self._bank):,} training images'
        self._watched = sample(scored, self.max_measured or len(scored))
        line = f'(k={self._neighbours()}): {len(self._watched):,} validation images'
        runner.logger.info(f'kNN curve {line}, {against}')
        measure = f'{val.labels_fingerprint()} {line}, {against}'
        self._picked_on = dict(path=self.val_data, identity=val.identity(), by=measure)
        if runner.resume_from:
            self._best = on_rank0(lambda: self._earlier_best(runner))

    def _earlier_best(self, runner: SelfSupRunner) -> float:
        """Ask the file what to beat: it may be newer than the last checkpoint."""
        if not (best := Path(runner.work_dir, BEST)).is_file():
            return -math.inf
        earlier = self._picked_on | read_checkpoint(best)['picked_on']
        if all(earlier[key] == self._picked_on[key] for key in ('identity', 'by')):
            return earlier['top1']
        # A copy, since the run may be about to resume from it.
        shutil.copyfile(best, aside := unused_name(best))
        runner.logger.info(f'{BEST} was picked in another way. {aside.name} keeps it.')
        return -math.inf

    def _neighbours(self) -> int:
        """Return `k`, or all the neighbours that the usable images offer."""
        return min(self.k, len(self._bank) if self._bank else len(self._watched) - 1)

    def before_train(self, runner: SelfSupRunner) -> None:
        if self._val is not None and runner.iter == 0:
            self._measure(runner, step=0)

    def after_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        if self._probe:
            self._probe.learn(None if runner.train_loop.skips_in_a_row else data_batch)

    def after_train_epoch(self, runner: SelfSupRunner) -> None:
        due = self.every_n_epochs(runner, self.interval)
        if (
            not (due or self.is_last_train_iter(runner))
            or not runner.train_loop.updates
        ):
            return
        step = runner.iter + 1
        top1 = self._measure(runner, step).get('knn_top1', -math.inf)
        if top1 > self._best:
            self._best = top1
            picked_on = dict(self._picked_on, top1=top1)
            runner.save_checkpoint(
                Path(runner.work_dir, BEST), step, picked_on=picked_on
            )

    def _measure(self, runner: SelfSupRunner, step: int) -> dict[str, float]:
        extract = _extractor(runner, untrained=step == 0)
        # Compiling the blocks again for these shapes would cost more than it saves.
        try:
            with torch.compiler.set_stance('force_eager'):
                features, self._watched = self._features(runner, extract, self._watched)
                bank = None
                if self._bank:
                    bank, self._bank = self._features(runner, extract, self._bank)
        except Diverged as fault:  # as untrained BN statistics may cause in fp16
            runner.logger.warning(f'No measurement after step {step:,}. {fault}')
            return {}
        scalars = on_rank0_with_all_cores(
            lambda: self._score(features, bank, runner.device)
        )
        shown = '  '.join(f'{key} {value:.4g}' for key, value in scalars.items())
        runner.logger.info(f'Features after step {step:,}:  {shown}')
        runner.visualizer.add_scalars(scalars, step=step)
        return scalars

    def _features(
        self, runner: SelfSupRunner, extract: FeatureExtractor, images: ImageSource
    ) -> tuple[torch.Tensor, ImageSource]:
        """Return the features of the usable images, and those images."""
        features, faults = extract.of_usable(images, max_unreadable=1)
        # The loop names the training images.
        for fault in faults.values() if self._val and images is self._watched else ():
            runner.logger.warning(f'Left out of the kNN curve: {fault}')
        return features, without(images, faults)

    def _score(
        self, features: torch.Tensor, bank: torch.Tensor | None, device: torch.device
    ) -> dict[str, float]:
        some = features[:: -(-len(features) // _UNLABELLED_IMAGES)]
        scalars = dict(
            feature_spread=float(spread(some, over_ranks=False)),
            feature_rank=effective_rank(some),
        )
        if self._val is None:
            return scalars
        scored = (features, torch.from_numpy(self._watched.labels))
        sets: Any = scored
        if self._bank:
            sets = (bank, torch.from_numpy(self._bank.labels), *scored)
        knn = KNN(self._neighbours(), device=device)
        scalars['knn_top1'] = knn.score(*sets)['top1']
        if self._probe:
            scalars['probe_top1'] = self._probe.score(*scored)['top1']
        return scalars

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if self._probe:
            checkpoint['online_probe'] = self._probe.state_dict()

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if self._probe and 'online_probe' in checkpoint:
            self._probe.load_state_dict(checkpoint['online_probe'])


def _extractor(runner: SelfSupRunner, untrained: bool) -> FeatureExtractor:
    backbone = runner.algorithm.encoder().backbone
    if runner.distributed and runner.algorithm.norm_groups:
        # Unsynchronised BN: all ranks must score the statistics that rank 0 saves.
        for layer in batch_norms(backbone):
            for buffer in layer.buffers():
                torch.distributed.broadcast(buffer, 0)
    fits = untrained and not backbone.norm_eval and has_unfitted_statistics(backbone)
    # FSDP needs a whole copy too, since the ranks' batches differ in number.
    if fits or runner.plan.fsdp:
        state = backbone.state_dict()
        backbone = build_backbone(runner.cfg.to_dict()['model']['backbone'])
        for name, value in backbone.state_dict().items():
            value.copy_(full_tensor(state[name]))
    if fits:
        images = runner.stream.dataset
        fit_statistics(backbone, images, runner.preprocess, runner.device)
    how = (runner.preprocess, runner.device, runner.plan.precision)
    extract = FeatureExtractor(backbone, *how, num_workers=runner.stream.workers)
    extract.shows_progress = False  # The run has a bar of its own.
    return extract
