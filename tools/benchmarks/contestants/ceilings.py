"""Measure a step's fraction of peak hardware throughput, and the engine's overhead."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from contestants.trial import Result, Trial, time_once_idle
from selfsup.apis.setup import build_runner
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.engine import SelfSupRunner
from selfsup.engine.batches import make_batch
from selfsup.ops.precision import DTYPES

_ROUNDS = 5


def _seconds(job: Callable[[], object]) -> float:
    start = time_once_idle()
    job()
    return time_once_idle() - start


def _matmul_rate(runner: SelfSupRunner) -> float:
    """Return the best FLOP/s of square matrix products in the run's precision."""
    dtype = DTYPES[runner.precision]
    rates = []
    for side in (1024, 2048, 4096) if runner.device.type == 'cpu' else (8192,):
        a = torch.randn(side, side, device=runner.device, dtype=dtype)
        rates += [2 * side**3 / _seconds(lambda a=a: a @ a) for _ in range(4)]
    return max(rates)


@contextmanager
def _runner(trial: Trial) -> Iterator[SelfSupRunner]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = dict(
            data=trial.data, work_dir=folder, batch_size=trial.batch_size, epochs=10**4
        )
        options = {
            'default_hooks.checkpoint.interval': None,
            'default_hooks.monitor': None,
        }
        runner = build_runner(trial.recipe, options, (), **arguments)
        runner.prepare_training()
        yield runner


class _Timed(Exception):
    pass


def ceiling(trial: Trial) -> Result:
    """Time the engine's steps and a bare loop's in turn, on one preloaded batch."""
    with _runner(trial) as runner, reuse_host_memory(runner.device):
        raw = runner.setup.stream.first_images(trial.batch_size)
        runner.setup.stream.batches = lambda *_, **__: repeat(raw)
        model, optimizer = runner.algorithm.train(), runner.optim_wrapper.optimizer
        teachers, clip = model.teachers().values(), runner.optim_wrapper.max_grad_norm

        def bare() -> None:
            model(make_batch(raw, runner.preprocess, runner.device))['loss'].backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            for teacher in teachers:
                teacher.update(model.progress)
            optimizer.zero_grad()

        runner.optim_wrapper.set_progress(runner.setup.plan.progress(0))
        with (
            FlopCounterMode(display=False) as counter,
            torch.compiler.set_stance('force_eager'),
        ):
            bare()
        pairs: list[tuple[float, float]] = []
        last_end, start_time = [0.0], time.perf_counter()

        def between_steps(*_: Any) -> None:
            pairs.append((time_once_idle() - last_end[0], _seconds(bare)))
            if (
                len(pairs) > _ROUNDS
                and time.perf_counter() - start_time > 3 * trial.seconds
            ):
                raise _Timed
            last_end[0] = time_once_idle()

        runner.hooks[-1].between_steps = between_steps
        try:
            runner.train()
        except _Timed:
            step = statistics.median(ours for ours, _ in pairs[1:])
        return dict(
            step_seconds=step,
            flops=counter.get_total_flops() / step,
            matmul_flops=_matmul_rate(runner),
            overhead=statistics.median(ours / plain for ours, plain in pairs[1:]) - 1,
        )
