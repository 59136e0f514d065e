"""The training loop: one global batch, and at most one update, in each step."""

import math
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.runner import BaseLoop
from torch import Tensor

from selfsup.datasets.faults import of_all_ranks
from selfsup.datasets.stream import RawBatch, TrainStream
from selfsup.errors import Diverged, UserError
from selfsup.models.algorithms import Update
from selfsup.models.layers.batch_norm import StatisticsBackup
from selfsup.ops import seeds
from selfsup.ops.collectives import mean_over_ranks, rank, stack_hosts
from selfsup.structures import Batch, View

if TYPE_CHECKING:
    from selfsup.engine.runner import SelfSupRunner

# Enough for fp16's loss scale to come down from its start.
MAX_SKIPS_IN_A_ROW = 25


class StepLoop(BaseLoop):
    """Runs the plan's steps. Hooks get each step's scalars, averaged over ranks.

    Attributes:
        iter: Batches drawn, which is the position in the data.
        updates: Optimizer steps made, which schedules and teachers follow. A step
            whose loss or gradient is not finite makes none.
    """

    runner: 'SelfSupRunner'

    def __init__(self, runner: 'SelfSupRunner', dataloader: TrainStream) -> None:
        super().__init__(runner, dataloader)
        self.plan = runner.plan
        self.max_epochs = math.ceil(self.plan.epochs)
        self.max_iters = self.plan.steps
        self.iter = 0
        self.updates = 0
        self._skips_in_a_row = 0
        self._teachers = runner.algorithm.teachers()
        self._statistics = StatisticsBackup(runner.algorithm)

    @property
    def epoch(self) -> int:
        return self.iter // self.plan.steps_per_epoch

    def run(self) -> None:
        runner, per_epoch = self.runner, self.plan.steps_per_epoch
        first = self.iter
        runner.call_hook('before_train')
        batches = self.dataloader.batches(
            range(first, self.max_iters), pin_memory=runner.device.type == 'cuda'
        )
        for step in range(first, self.max_iters):
            place = step % per_epoch
            if place == 0 or step == first:
                runner.call_hook('before_train_epoch')
                runner.model.train()
            asked = time.perf_counter()
            raw = next(batches)
            waited = time.perf_counter() - asked
            batch, (global_index, replaced) = (
                self.on_device(raw),
                self.global_index(raw),
            )
            if replaced:
                self._name_faults(raw, step - first + 1)
            about = dict(batch_idx=place, data_batch=batch)
            runner.call_hook('before_train_iter', **about)
            scalars = self.step(batch, global_index, waited)
            runner.call_hook('after_train_iter', **about, outputs=scalars)
            if place + 1 == per_epoch or step + 1 == self.max_iters:
                # As in MMEngine, `epoch` is still that of the epoch that has ended.
                runner.call_hook('after_train_epoch')
            self.iter += 1
        if not self.updates:
            self._give_up()
        runner.call_hook('after_train')

    def global_index(self, raw: RawBatch) -> tuple[Tensor, bool]:
        """Return the global batch's images, and whether any stand in for others."""
        own = torch.cat([raw['index'], torch.tensor([len(raw['faults'])])])
        shares = stack_hosts(own)
        return shares[:, :-1].T.flatten(), bool(shares[:, -1].numpy().any())

    def _name_faults(self, raw: RawBatch, steps: int) -> None:
        stream, faults = self.runner.stream, of_all_ranks(raw['faults'])
        for fault in stream.tolerance.note(faults, steps * stream.batch_size):
            self.runner.logger.warning(f'Replaced by other images: {fault}')

    def on_device(self, raw: RawBatch) -> Batch:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(self.runner.device, non_blocking=True)

        normalize = self.runner.preprocess.normalize
        views = {
            name: View(normalize(move(images)), move(raw['seeds'][name]))
            for name, images in raw['images'].items()
        }
        batch = Batch(views=views, index=move(raw['index']), label=move(raw['label']))
        if 'targets' in raw:
            batch['targets'] = [
                {
                    k: v if k == 'size' else move(torch.from_numpy(v))
                    for k, v in each.items()
                }
                for each in raw['targets']
            ]
        return batch

    def step(
        self, batch: Batch, global_index: Tensor, waited: float
    ) -> dict[str, float]:
        """Learn from one batch, and return its scalars."""
        algorithm, optimizer = self.runner.algorithm, self.runner.optim_wrapper
        progress = algorithm.progress = self.plan.progress(self.updates)
        settings = optimizer.set_progress(progress)
        self._seed_step()
        self._statistics.save()

        algorithm.pending.clear()
        algorithm.before_step(global_index)
        tensors = self._backward(batch)
        tensors['grad_norm'] = optimizer.prepare_gradients()
        tensors['data_time'] = tensors['loss'].new_full((), waited)
        # The step's one read from the device. All ranks get the same answer.
        values = mean_over_ranks(torch.stack(list(tensors.values()))).tolist()
        scalars = dict(zip(tensors, values, strict=True)) | settings

        finite = math.isfinite(scalars['loss'] + scalars['grad_norm'])
        if finite:
            optimizer.step()
            for name, teacher in self._teachers.items():
                teacher.update(progress)
                scalars[f'{name}_momentum'] = teacher.momentum(progress)
            scale = optimizer.loss_scale.value
            algorithm.after_update(Update(progress, settings['lr'], scale))
            self.updates += 1
            self._skips_in_a_row = 0
        else:
            self._statistics.restore()
            self._skip()
        optimizer.loss_scale.update(finite)
        optimizer.zero_grad()
        return scalars

    def _seed_step(self) -> None:
        """Seed the global generators, so that a resumed run repeats their draws."""
        of_step = seeds.derive(
            torch.tensor(self.runner.seed), seeds.STEP, torch.tensor(self.iter)
        )
        seed = int(of_step.numpy()) ^ rank()
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.runner.device.type == 'cuda':
            torch.cuda.manual_seed(seed)

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        """Fill the gradients, and return the mean of the loss's scalars."""
        model, parts = self.runner.model, self.plan.accumulate
        size = len(batch['index']) // parts
        totals: dict[str, Any] = {}
        for part in range(parts):
            defer = self.runner.distributed and part + 1 < parts
            with model.no_sync() if defer else nullcontext():
                scalars = model(_part(batch, slice(part * size, (part + 1) * size)))
                _check_scalars(scalars)
                self.runner.optim_wrapper.backward(scalars['loss'] / parts)
            for key, value in scalars.items():
                totals[key] = totals.get(key, 0) + value.detach().float() / parts
        return totals

    def _skip(self) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            self._give_up()
        self.runner.logger.warning(
            f'Step {self.iter + 1} was skipped: its loss or gradient is not finite.'
        )

    def _give_up(self) -> None:
        raise Diverged(
            f'The loss or its gradient was not finite for {self._skips_in_a_row} '
            'step(s) in a row, so the run has stopped. Lower the learning rate, or '
            'try --precision fp32.'
        )


def _part(batch: Batch, images: slice) -> Batch:
    views = {name: view.part(images) for name, view in batch['views'].items()}
    rows: Any = {key: value[images] for key, value in batch.items() if key != 'views'}  # type: ignore[index]
    return Batch(views=views, **rows)  # type: ignore[typeddict-item]


def _check_scalars(scalars: object) -> None:
    if not (
        isinstance(scalars, dict)
        and 'loss' in scalars
        and all(isinstance(v, Tensor) and v.ndim == 0 for v in scalars.values())
    ):
        raise UserError(
            "An algorithm's loss() must return a dict of scalar tensors, with the one "
            "to minimise under 'loss'."
        )
