"""The training loop. Each step takes one global batch and makes at most one update."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from mmengine.dist import get_rank
from mmengine.runner import BaseLoop, Runner
from torch import Tensor

from selfsup.datasets.loader.stream import RawBatch
from selfsup.datasets.sources.skip_unreadable import gather_read_errors
from selfsup.distributed.fsdp import gather_state
from selfsup.distributed.host_group import gather_objects, stack_host_tensors
from selfsup.distributed.signals import StopRequest
from selfsup.engine.batches import batch_part, compute_loss, make_batch
from selfsup.engine.train_setup import TrainSetup
from selfsup.errors import Diverged, Stopped
from selfsup.models.algorithms import Update
from selfsup.models.layers.batch_norm import StatisticsBackup
from selfsup.ops import seeds
from selfsup.ops.collectives import mean_over_ranks
from selfsup.structures import Batch

# High enough for the fp16 loss scale to drop from its initial value.
MAX_SKIPS_IN_A_ROW = 25
_MAX_LOGGED_PATHS = 8  # The most image paths in one log line.


class StepSync(NamedTuple):
    """The values that all ranks exchange before a step.

    Attributes:
        images: (global batch size,) dataset indices, on the CPU.
        replaced: Whether any image in the batch replaces an unusable one.
        signal: The number of a signal that any rank has received, or 0.
        stop: Whether a hook on any rank has set `stop_training`.
    """

    images: Tensor
    replaced: bool
    signal: int
    stop: bool


class TrainLoop(BaseLoop):
    """Runs the steps of the plan. Hooks get each step's scalars, averaged over ranks.

    It adds two hook points to MMEngine's. `between_steps` runs after all other hooks of
    a step, when `iter` already includes that step. `before_stop` runs when training
    ends early with a valid state.

    Attributes:
        iter: The number of batches consumed, which is the position in the data.
        updates: The number of optimizer steps, which drives schedules and teachers. A
            step with a non-finite loss or gradient is skipped and not counted.
        stop_training: A hook sets this to end the run before the next step.
        needs_an_update: Whether a run that ends without any update is an error.
        skips_in_a_row: The number of consecutive skipped steps, up to the latest.
        seconds: The time from this launch to the current step, equal on all ranks.
    """

    def __init__(self, runner: Runner, setup: TrainSetup) -> None:
        super().__init__(runner, setup.stream)
        self.setup, self.plan = setup, setup.plan
        self.max_epochs = math.ceil(self.plan.epochs)
        self.max_iters = self.plan.steps
        self.iter = 0
        self.updates = 0
        self.stop_training = False
        self.needs_an_update = True
        self.skips_in_a_row = 0
        self.seconds, self._started = 0.0, time.monotonic()
        self._stop = StopRequest()
        self._teachers = setup.algorithm.teachers()
        self._statistics = StatisticsBackup(setup.algorithm)
        self._step_done = False

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self.iter // self.plan.steps_per_epoch

    @property
    def finished_steps(self) -> int:
        """Like `iter`, but includes the current step from `after_train_iter` on."""
        return self.iter + self._step_done

    def state(self) -> dict[str, Any]:
        """Return the loop's checkpoint entries. All ranks must call it."""
        optimizer = gather_state(self.setup.optim_wrapper.state_dict())
        return dict(optimizer=optimizer, step=self.finished_steps, updates=self.updates)

    def load_state(self, checkpoint: dict[str, Any]) -> None:
        """Restore the optimizer and the step counters from a checkpoint."""
        self.setup.optim_wrapper.load_state_dict(checkpoint['optimizer'])
        self.iter, self.updates = checkpoint['step'], checkpoint['updates']
        logger = self.runner.logger
        logger.info(f'Resumed at step {self.iter:,} of {self.max_iters:,}')
        if self.setup.changed_image:
            logger.warning(
                f'{self.setup.changed_image} has changed since the checkpoint.'
            )

    def run(self) -> None:
        """Train until the last step, or until a hook stops the run.

        Raises:
            Stopped: A rank received a stop signal.
            Diverged: Too many steps were skipped because of non-finite values.
        """
        self._started = time.monotonic()
        with self._stop.listening():
            self.runner.call_hook('before_train')
            self._run_steps()
            if self.needs_an_update and not self.updates and not self.stop_training:
                self._raise_diverged()
            self.runner.call_hook('after_train')
            # This run may be part of a longer job, which a signal during the last step
            # must still stop.
            if signal := max(gather_objects(self._stop.number)):
                self._stop_on_signal(signal)

    def _run_steps(self) -> None:
        runner, per_epoch, first = self.runner, self.plan.steps_per_epoch, self.iter
        batches = self.dataloader.batches(
            range(first, self.max_iters), self.setup.device
        )
        for step in range(first, self.max_iters):
            batch_idx = step % per_epoch
            if not self._run_iter(batches, batch_idx, step - first):
                runner.logger.info(f'Stopped by a hook after step {self.iter:,}.')
                runner.call_hook('before_stop')
                return
            if batch_idx + 1 == per_epoch or step + 1 == self.max_iters:
                # As in MMEngine, `epoch` still refers to the epoch that just ended.
                runner.call_hook('after_train_epoch')
            self.iter, self._step_done = step + 1, False
            runner.call_hook('between_steps')
            if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
                self._raise_diverged()

    def _run_iter(
        self, batches: Iterator[RawBatch], batch_idx: int, steps_run: int
    ) -> bool:
        """Train on the next batch. Return False if a hook has stopped the run.

        Args:
            steps_run: The number of steps since this launch.
        """
        load_start = time.perf_counter()
        raw = next(batches)
        data_time = time.perf_counter() - load_start
        batch = make_batch(raw, self.setup.samples.preprocess, self.setup.device)
        sync = self.sync(raw)
        if sync.signal:
            self._stop_on_signal(sync.signal)
        if sync.stop:
            self.stop_training = True
            return False
        if sync.replaced:
            self._report_replaced(raw, steps_run + 1)
        del raw  # Free its memory before the step.
        if batch_idx == 0 or steps_run == 0:
            self.runner.call_hook('before_train_epoch')
            self.runner.model.train()
        hook_args = dict(batch_idx=batch_idx, data_batch=batch)
        self.runner.call_hook('before_train_iter', **hook_args)
        scalars = self.step(batch, sync.images, data_time)
        self._step_done = True
        self.runner.call_hook('after_train_iter', **hook_args, outputs=scalars)
        return True

    def sync(self, raw: RawBatch) -> StepSync:
        """All-gather the batch indices and stop signals, on the CPU only."""
        elapsed_ms = round(1000 * (time.monotonic() - self._started))
        flags = [len(raw.errors), self._stop.number, self.stop_training, elapsed_ms]
        rows = stack_host_tensors(torch.cat([raw.index, torch.tensor(flags)]))
        errors, signal, stop, elapsed_ms = (
            rows[:, -len(flags) :].numpy().max(0).tolist()
        )
        self.seconds = elapsed_ms / 1000
        return StepSync(
            rows[:, : -len(flags)].T.flatten(), errors > 0, signal, stop > 0
        )

    def _stop_on_signal(self, signal: int) -> NoReturn:
        self.runner.call_hook('before_stop')
        self.runner.logger.info(
            f'Stopped by a signal after step {self.iter:,} of {self.max_iters:,}. To '
            'continue, repeat the command with --resume.'
        )
        # A barrier: if one rank exited early, the launcher would kill the others.
        gather_objects(None)
        raise Stopped(signal)

    def _report_replaced(self, raw: RawBatch, steps: int) -> None:
        stream, errors = self.setup.stream, gather_read_errors(raw.errors)
        for error in stream.unreadable_limit.note(errors, steps * stream.batch_size):
            self.runner.logger.warning(f'Replaced by other images: {error}')

    def step(
        self, batch: Batch, global_index: Tensor, waited: float
    ) -> dict[str, float]:
        """Run forward, backward and the optimizer on one batch, and return its scalars.

        The update is skipped if the loss, the gradient or a batch norm statistic is not
        finite.

        Args:
            batch: This rank's part of the global batch.
            global_index: (global batch size,) dataset indices, on the CPU.
            waited: The seconds spent waiting for the batch, logged as `data_time`.
        """
        algorithm, optimizer = self.setup.algorithm, self.setup.optim_wrapper
        progress = algorithm.progress = self.plan.progress(self.updates)
        settings = optimizer.set_progress(progress)
        self._seed_step()
        self._statistics.save()

        algorithm.clear_step()
        algorithm.before_step(global_index)
        tensors = self._backward(batch)
        tensors['grad_norm'] = optimizer.prepare_gradients()
        tensors['data_time'] = tensors['loss'].new_full((), waited)
        tensors['statistics'] = (
            torch.zeros_like(tensors['loss']) + self._statistics.largest()
        )
        # The only device-to-host copy of the step. All ranks get the same values.
        values = mean_over_ranks(torch.stack(list(tensors.values()))).tolist()
        scalars = dict(zip(tensors, values, strict=True)) | settings

        statistics = scalars.pop('statistics')
        finite = math.isfinite(scalars['loss'] + scalars['grad_norm'] + statistics)
        if finite:
            optimizer.step()
            for name, teacher in self._teachers.items():
                teacher.update(progress)
                scalars[f'{name}_momentum'] = teacher.momentum(progress)
            scale = optimizer.loss_scale.value
            algorithm.after_update(Update(progress, settings['lr'], scale))
            self.updates += 1
            self.skips_in_a_row = 0
        else:
            self._statistics.restore()
            self._report_skipped_step(batch, global_index, scalars['loss'])
        # The scale cannot cause a bad forward pass. Halving it for one would, step by
        # step, make all gradients underflow.
        if math.isfinite(scalars['loss']):
            optimizer.loss_scale.update(finite)
        optimizer.zero_grad()
        return scalars

    def _seed_step(self) -> None:
        """Seed the global RNGs, so that a resumed run draws the same numbers."""
        step_seed = seeds.derive(
            torch.tensor(self.runner.seed), seeds.STEP, torch.tensor(self.iter)
        )
        seed = int(step_seed.numpy()) ^ get_rank()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.setup.device.type == 'cuda':
            torch.cuda.manual_seed(seed)

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        """Accumulate gradients, and return the loss scalars averaged over the parts."""
        model, parts = self.runner.model, self.plan.accumulate
        size = len(batch['index']) // parts
        totals: dict[str, Any] = {}
        for part in range(parts):
            # To defer its reduction, FSDP2 would have to keep unsharded gradients.
            defer = self.runner.distributed and not self.plan.fsdp and part + 1 < parts
            with model.no_sync() if defer else nullcontext():
                images = slice(part * size, (part + 1) * size)
                scalars = compute_loss(model, batch_part(batch, images))
                self.setup.optim_wrapper.backward(scalars['loss'] / parts)
            for key, value in scalars.items():
                totals[key] = totals.get(key, 0) + value.detach().float() / parts
        return totals

    def _report_skipped_step(
        self, batch: Batch, global_index: Tensor, loss: float
    ) -> None:
        self.skips_in_a_row += 1
        logger, step = self.runner.logger, self.iter + 1
        if self.setup.optim_wrapper.loss_scale.value > 1 and math.isfinite(loss):
            logger.info(f'Step {step} was skipped, and the fp16 loss scale is halved.')
            return
        views = (view.images.transpose(0, 1) for view in batch['views'].values())
        finite = torch.stack([x.isfinite().flatten(1).all(1) for x in views]).all(0)
        non_finite = list(chain(*gather_objects(batch['index'][~finite].tolist())))
        if get_rank() != 0:
            return
        path, images = self.setup.stream.dataset.path, global_index.tolist()
        list_file = Path(self.runner.log_dir, 'skipped_steps.txt')
        with list_file.open('a', errors='surrogateescape') as file:
            file.writelines(f'{step}\t{path(index)}\n' for index in images)
        if non_finite:
            intro, examples = 'There are non-finite values in the views of', non_finite
        else:
            intro, examples = 'Its images include', images
        paths = ', '.join(map(path, examples[:_MAX_LOGGED_PATHS]))
        logger.warning(
            f'Step {step} was skipped: its loss, gradient or batch norm statistics are '
            f'not finite. {intro} {paths}. {list_file} lists the whole batch.'
        )

    def _raise_diverged(self) -> NoReturn:
        self.runner.call_hook('before_stop')
        raise Diverged(
            f'The loss or its gradient was not finite for {self.skips_in_a_row} '
            'step(s) in a row, so the run has stopped. It keeps the weights from '
            'before those steps. Try --resume with --precision fp32, or start a new '
            'run with a lower learning rate. Use --init to start that run from an '
            'earlier checkpoint.'
        )
