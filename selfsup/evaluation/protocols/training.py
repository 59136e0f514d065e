"""The base of `linear` and `finetune`: train a `Classifier` with `SelfSupRunner`."""

import copy
import gc
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import nn

from selfsup.checkpoints.resume import job_dir
from selfsup.config import storable, with_defaults
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.host_group import on_rank0
from selfsup.engine import SelfSupRunner
from selfsup.engine.features import ExtractionOptions, FeatureExtractor
from selfsup.engine.plan import limit_batch_size
from selfsup.errors import UserError, check_flag
from selfsup.evaluation.protocols.base import Result, Task, labels_of
from selfsup.evaluation.protocols.classifier_scores import score_classifier
from selfsup.evaluation.protocols.supervised import Supervised, TrainValSplit
from selfsup.fileio import make_work_dir
from selfsup.metrics.classification import Scores, predict, score
from selfsup.models import Encoder
from selfsup.models.algorithms import Classifier

# These do not affect what training computes, so the work dir's name ignores them.
_RUNTIME_SETTINGS = (
    'cache_gb',
    'compile',
    'max_unreadable',
    'micro_batch',
    'num_workers',
    'only_scored_classes',
)


def default(value: Any) -> Any:
    """Declare a dataclass field whose default is a new copy of a dict or list."""
    return field(default_factory=lambda: json.loads(json.dumps(value)))


@dataclass
class Training(Supervised):
    """Base class of protocols that train a classifier on augmented images.

    Settings that also exist in a pretraining config have the same meaning here.

    Attributes:
        batch_size: The global batch size. It is reduced if the training set is smaller.
        lr: The learning rate at `auto_scale_lr.base_batch_size`, or several to sweep.
        schedule: The schedule of the factor that multiplies `lr`.
        transforms: The training augmentation. A `RandomResizedCrop` without a `size`
            uses the crop size of the test view.
        refit: After a sweep, train again with the held-out images included. By default
            this happens only if they are the dataset's validation split.
        only_scored_classes: Predict only classes that occur in the test set, as is
            usual for ImageNet-A and ImageNet-R.
    """

    batch_size: int = 96  # divisible by 1, 2, 3, 4, 6 and 8 ranks
    lr: float | Sequence[float] = 0.1
    optimizer: Mapping[str, Any] = default(
        dict(type='SGD', momentum=0.9, nesterov=True)
    )
    auto_scale_lr: Mapping[str, Any] = default(dict(rule='linear', base_batch_size=256))
    schedule: Mapping[str, Any] = default(dict(end=0))
    param_rules: Sequence[Mapping[str, Any]] = default([])
    # No flip, because it changes some labels, such as left/right or b/d.
    transforms: Sequence[Mapping[str, Any]] = default(
        [dict(type='RandomResizedCrop', scale=(0.3, 1.0))]
    )
    head: Mapping[str, Any] = default(dict(type='LinearHead'))
    refit: bool | None = None
    only_scored_classes: bool = False
    micro_batch: int | str | None = 'auto'
    compile: bool | str = 'auto'
    cache_gb: float = 4.0

    def __post_init__(self) -> None:
        if misplaced := {'lr', 'weight_decay'} & set(self.optimizer):
            key = next(iter(misplaced))
            raise UserError(
                f'Set `{key}` in place of optimizer.{key}, so that it can be swept.'
            )
        if self.refit is not None:
            check_flag('refit', self.refit)

    def refits(self, task: Task, split: TrainValSplit) -> bool:
        """Return whether to train again with the held-out images included."""
        wanted = task.tuning is not None if self.refit is None else self.refit
        return wanted and len(split.fitted) < len(split.labelled)

    def open_work_dir(self, task: Task) -> Path:
        """Return the task's work dir, or a default one named after the job."""
        if task.work_dir:
            # Create it here, because the runs of a sweep create only subfolders.
            on_rank0(partial(make_work_dir, task.work_dir))
            return task.work_dir
        settings = {k: v for k, v in asdict(self).items() if k not in _RUNTIME_SETTINGS}
        job = [
            storable(settings),
            task.encoder.fingerprint(),
            task.train.identity(),
            task.seed,
        ]
        return job_dir(type(self).__name__.lower(), job, task.resume)

    def train(
        self,
        task: Task,
        indices: np.ndarray,
        work_dir: Path,
        resume: bool | Path,
        options: Mapping[str, Any],
        hooks: Sequence[Hook | None] = (),
    ) -> Classifier:
        """Train a classifier and return it in eval mode.

        Args:
            indices: The images of `task.train` to train on.
            options: Overrides for the runner config that is built from the settings.
            hooks: More hooks for the run.
        """
        encoder, view = task.encoder, self.test_view(task.encoder)
        size_defaults = {'RandomResizedCrop': dict(size=view.crop)}
        transforms = [
            {**size_defaults.get(t.get('type', ''), {}), **t} for t in self.transforms
        ]
        values = dict(
            custom_imports=dict(imports=list(encoder.imports)),
            model=dict(
                type='Classifier',
                backbone=copy.deepcopy(encoder.config),  # may contain a module
                head=dict(self.head, num_classes=len(task.train.classes)),
            ),
            views=dict(image=dict(transforms=transforms)),
            preprocess=asdict(view),
            train_dataloader=dict(
                dataset=Subset(task.train, indices),
                batch_size=limit_batch_size(self.batch_size, len(indices)),
                num_workers=self.num_workers,
                cache_gb=self.cache_gb,
            ),
            optim_wrapper=dict(optimizer=self.optimizer, param_rules=self.param_rules),
            auto_scale_lr=self.auto_scale_lr,
            param_scheduler=dict(lr=self.schedule),
            micro_batch=self.micro_batch,
            compile=self.compile,
            precision=task.precision,
            randomness=dict(seed=task.seed),
            default_hooks=dict(
                checkpoint=dict(type='CheckpointHook', interval=None, max_keep_ckpts=1),
                monitor=None,
                collapse=None,
            ),
            work_dir=str(work_dir),
            resume=resume if isinstance(resume, bool) else str(resume),
        )
        # Reference cycles keep the cache and optimizer of an earlier run alive.
        gc.collect()
        identity = dict(weights=encoder.fingerprint(), images=task.train.identity())
        runner = SelfSupRunner(
            with_defaults(values, options), start=encoder, task=identity
        )
        for hook in hooks:
            runner.register_hook(hook)
        classifier = runner.train()
        assert isinstance(classifier, Classifier)
        classifier.eval()
        return classifier

    def finish(
        self,
        task: Task,
        encoder: Encoder,
        head: nn.Module,
        work_dir: Path,
        before_norm: bool = False,
    ) -> Result:
        """Score the winning encoder and head on the test set, and save them."""
        model = self.new_classifier(task, encoder, self.head, before_norm)
        model.head.load_state_dict(head.state_dict())
        options = ExtractionOptions(num_workers=self.num_workers)
        return score_classifier(
            model, task, options, work_dir, self.only_scored_classes
        )

    def score(
        self,
        task: Task,
        classifier: Classifier,
        images: ImageSource,
        copies: slice,
        shows_progress: bool = True,
    ) -> list[Scores]:
        """Score the classifier heads selected by `copies` on `images`, in one pass."""
        labels = labels_of(images)
        extract = FeatureExtractor(
            classifier.online.backbone,
            self.test_view(task.encoder),
            task.device,
            task.precision,
            num_workers=self.num_workers,
        )
        extract.batch_size = min(
            extract.batch_size, classifier.online.micro_batch or self.batch_size
        )
        extract.shows_progress = shows_progress

        def classify(features: torch.Tensor) -> torch.Tensor:
            logits = classifier.logits(features)[:, copies]
            return predict(logits, multi_label=labels.ndim == 2)

        predictions = extract(images, then=classify)
        return on_rank0(lambda: [score(p, labels) for p in predictions.unbind(1)])
