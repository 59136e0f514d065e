"""The benchmark jobs for selfsup, using its public interfaces and defaults."""

import tempfile
from contextlib import suppress
from typing import Any

from mmengine.hooks import Hook

import selfsup
from contestants.trial import HELD_OUT, RATES, Result, Stopwatch, Trial
from selfsup.config import load_config
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.loader.stream import TrainStream
from selfsup.datasets.sources.build import open_dataset
from selfsup.ops.schedules import RunLength
from selfsup.registry import HOOKS
from selfsup.transforms import MultiView, Preprocess


def views(trial: Trial) -> Result:
    """Time loading and augmenting images, without a model."""
    cfg = load_config(trial.recipe)
    images = open_dataset({**cfg.train_dataloader.dataset, 'root': trial.data})
    stream = TrainStream(
        SampleMaker(images, MultiView(cfg.views), Preprocess(**cfg.preprocess)),
        seed=0,
        length=RunLength(max_epochs=1),
        batch_size=trial.batch_size,
        num_workers=0,
        cache_gb=4 if trial.in_memory else 0,
    )
    if trial.in_memory:
        if not stream.cached:
            raise SystemExit('The data set does not fit in memory.')
        for _ in stream.batches(range(stream.sampler.steps_per_epoch)):
            pass
    return Stopwatch(trial).time(stream.batches(range(10**9)))


class _Timed(Exception):
    pass


def train(trial: Trial) -> Result:
    """Time training steps, and the fraction of time spent waiting for data."""
    stopwatch, waits = Stopwatch(trial), []

    @HOOKS.register_module()
    class StopwatchHook(Hook):
        def after_train_iter(self, runner: Any, **step: Any) -> None:
            waits.append(step['outputs']['data_time'])
            if stopwatch.tick():
                raise _Timed

    with tempfile.TemporaryDirectory() as work_dir, suppress(_Timed):
        selfsup.train(
            trial.recipe,
            data=trial.data,
            work_dir=work_dir,
            batch_size=trial.batch_size,
            epochs=10_000,
            cfg_options={
                'custom_hooks': [dict(type='StopwatchHook')],
                'default_hooks.checkpoint': None,  # The peers do not save either.
                'default_hooks.monitor': None,
                'train_dataloader.num_workers': trial.workers,
                'train_dataloader.cache_gb': 0,  # as with a large data set
                **trial.options,
            },
        )
    result = stopwatch.result
    seconds = stopwatch.steps * trial.batch_size / result['images_per_s']
    return result | dict(data_wait=sum(waits[trial.warmup_steps :]) / seconds)


def embed(trial: Trial) -> Result:
    """Time feature extraction from start to end."""
    run = selfsup.embed  # Import it before timing starts.
    return Stopwatch.time_job(
        lambda: len(run(f'timm:{trial.recipe}', trial.data)['paths'])
    )


def linear(trial: Trial) -> Result:
    """Time a one-epoch linear probe over the learning rates `RATES`."""
    run = selfsup.evaluate

    def sweep() -> int:
        with tempfile.TemporaryDirectory() as work_dir:
            result = run(
                'linear',
                f'timm:{trial.recipe}',
                data=trial.data,
                val_data=trial.val_data,
                recipe='byol',
                work_dir=work_dir,
                epochs=1,
                batch_size=trial.batch_size,
                cfg_options=dict(lr=RATES, holdout=HELD_OUT),
            )
        return result['data']['images']

    return Stopwatch.time_job(sweep)
