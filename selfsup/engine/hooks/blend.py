"""The hook that keeps a run from ending below the weights that it started from."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.checkpoints.formats.selfsup import TRAINED_PREFIX
from selfsup.checkpoints.formats.state_dict import strip_prefix
from selfsup.datasets import ImageSource
from selfsup.datasets.labels import check_labelled
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.subset import without
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.engine.blends import Blends, blend_state, labelled_sample, scorable_rows
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.hooks.ema import EMAHook
from selfsup.engine.outlook import Outlook, measure_outlook
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import UserError, check_count, check_range
from selfsup.metrics.few_labels import selection_score
from selfsup.registry import HOOKS

# Folders may be named by date or by split. They count as classes only if the best
# blend closes this fraction of the distance from chance to a perfect score.
_MIN_ABOVE_CHANCE = 0.2
# Students of a good teacher kept 0.97 of their retrieval or more, and one of an
# untrained teacher 0.23.
_MIN_KEPT_RETRIEVAL = 0.5


@HOOKS.register_module()
class BlendHook(Hook):
    """Ends a run with the best blend of its initial and its trained weights.

    Labelled training images choose the blend, and validation images never do. Without
    labels, the `Outlook` of the initial weights chooses it. The last checkpoint also
    holds the unblended weights, as the branch 'trained'.

    Args:
        fractions: The blends that labels choose from. 0 is the start, and 1 is trained.
        data: Labelled images to choose on. Defaults to the run's training images.
        max_images: A larger set is replaced by a seeded sample of this size.
        use_outlook: If False, a run without labels keeps its trained weights, unless
            they match random crops to their image under half as often as the start.
    """

    def __init__(
        self,
        fractions: Sequence[float] = (0, 0.5, 1),
        data: Any = None,
        max_images: int = 1000,
        use_outlook: bool = True,
    ) -> None:
        check_count('The number of fractions', len(fractions))
        for fraction in fractions:
            check_range('Each of fractions', fraction, 0, 1)
        check_count('max_images', max_images, minimum=4)
        self.fractions, self.data = sorted(fractions), data
        self.max_images, self.use_outlook = max_images, use_outlook
        self._start: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}
        self._choice: dict[str, Any] = {}
        self._outlook: Outlook | None = None

    def before_train(self, runner: SelfSupRunner) -> None:
        if start := runner.initial_encoder:
            trained = runner.algorithm.online.backbone.named_parameters()
            frozen = {name for name, each in trained if not each.requires_grad}
            state = start.backbone.state_dict()
            self._start = {
                n: state[n].to('cpu', copy=True) for n in state.keys() - frozen
            }
        if not self._start:  # A run from scratch has nothing to fall back on.
            return
        if runner.setup.plan.fsdp or any(isinstance(h, EMAHook) for h in runner.hooks):
            raise UserError(
                'BlendHook does not work with fsdp=True or with EMAHook. Remove those, '
                'or set default_hooks.blend=None.'
            )
        images = runner.samples.dataset
        if self.data is not None:
            check_labelled(images := open_dataset(self.data), "BlendHook's data")
        self._labelled = labelled_sample(images, self.max_images)
        if start and self.use_outlook and self._labelled is None:
            runner.logger.info(str(self._find_outlook(runner)))

    def after_train_epoch(self, runner: SelfSupRunner) -> None:
        if not (self._start and self.is_last_train_iter(runner)):
            return
        with torch.compiler.set_stance('force_eager'):
            self._choice = self._choose_by_labels(
                runner
            ) or self._choose_without_labels(runner)
        fraction, backbone = (
            self._choice['fraction'],
            runner.algorithm.encoder().backbone,
        )
        if fraction < 1:
            state = backbone.state_dict()
            self._trained = {name: state[name].clone() for name in self._start}
            backbone.load_state_dict(blend_state(backbone, self._start, fraction))
        runner.logger.info(self._choice['message'])

    def _measure(self, runner: SelfSupRunner, fraction: float) -> Outlook:
        def measure() -> Outlook:
            blend = Blends(runner.algorithm.encoder().backbone, self._start, [fraction])
            images = runner.samples.dataset
            return measure_outlook(blend, images, runner.preprocess, runner.device)

        return on_rank0_with_all_cores(measure)

    def _find_outlook(self, runner: SelfSupRunner) -> Outlook:
        self._outlook = self._outlook or self._measure(runner, 0)
        return self._outlook

    def _choose_without_labels(self, runner: SelfSupRunner) -> dict[str, Any]:
        if not self.use_outlook:
            before, after = (self._measure(runner, each).retrieval for each in (0, 1))
            return _describe(
                int(after >= _MIN_KEPT_RETRIEVAL * before),
                f'Without labels, only serious harm can be detected: {after:.0%} of '
                'random crops match their own image after training, and '
                f'{before:.0%} did before.',
            )
        outlook = self._find_outlook(runner)
        return _describe(
            outlook.safe_fraction,
            'Without labels, the choice rests on one measure: the initial weights '
            f'match {outlook.retrieval:.0%} of random crops to their own image.',
        )

    def _choose_by_labels(self, runner: SelfSupRunner) -> dict[str, Any] | None:
        if not (images := self._without_val_images(runner)):
            return None
        extract = FeatureExtractor(
            Blends(runner.algorithm.encoder().backbone, self._start, self.fractions),
            runner.preprocess,
            runner.device,
            runner.precision,
            num_workers=runner.setup.stream.workers,
        )
        features, errors = extract.extract_readable(images, max_unreadable=1)
        rows, labels = scorable_rows(without(images, errors).labels)
        if (classes := len(labels.unique())) < 2:
            return None

        def score_all() -> list[float]:
            parts = features[rows].chunk(len(self.fractions), dim=1)
            return [selection_score(part, labels) for part in parts]

        scores, chance = on_rank0_with_all_cores(score_all), 100 / classes
        if max(scores) < chance + _MIN_ABOVE_CHANCE * (100 - chance):
            return None
        pairs = zip(self.fractions, scores, strict=True)
        names: dict[float, str] = {0: 'before training', 1: 'after it'}
        listed = ', '.join(
            f'{score:.1f}% {names.get(part, f"for a {part:.0%} blend")}'
            for part, score in pairs
        )
        return _describe(
            self.fractions[int(np.argmax(scores))],
            f'On {len(rows):,} labelled training images, the mean of five-shot and kNN '
            f'accuracy is {listed}.',
        )

    def _without_val_images(self, runner: SelfSupRunner) -> ImageSource | None:
        if (images := self._labelled) is None or runner.val_loop is None:
            return images
        copies = runner.val_loop.training_copies
        return without(
            images, [i for i in range(len(images)) if images.path(i) in copies]
        )

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if not self._choice:
            checkpoint['blend_start'] = self._start
            return
        checkpoint['blend'] = self._choice
        state, encoder = checkpoint['state_dict'], checkpoint['encoder']
        prefix = encoder['branches'][encoder['default_branch']]
        for name in runner.algorithm.encoder().backbone.state_dict():
            state[TRAINED_PREFIX + name] = self._trained.get(name, state[prefix + name])
        encoder['branches']['trained'] = TRAINED_PREFIX

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        # A copy, since a memory-mapped tensor would keep a deleted file on disk.
        self._start = copy.deepcopy(checkpoint.get('blend_start', {}))
        self._choice = checkpoint.get('blend', {})
        self._trained = strip_prefix(checkpoint['state_dict'], TRAINED_PREFIX)


def _describe(fraction: float, reason: str) -> dict[str, Any]:
    """Return a choice as checkpoints store it."""
    if fraction == 0:
        result = 'The start wins, so the result is the initial weights.'
    elif fraction == 1:
        result = 'The result is the trained weights.'
    else:
        result = f'The result keeps {fraction:.0%} of the change from training.'
    return dict(fraction=fraction, message=f'{result} {reason}')
