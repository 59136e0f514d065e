"""`selfsup check`."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.apis.setup import Setup
from selfsup.datasets.census import Census, take_census
from selfsup.engine import SelfSupRunner
from selfsup.engine.forecast import Forecast, forecast
from selfsup.engine.hooks.sample_views import view_sheet
from selfsup.engine.process import joined_ranks
from selfsup.engine.summary import describe_run
from selfsup.environment import out_of_memory_means
from selfsup.errors import check_positive
from selfsup.files import prepare_output, write_whole
from selfsup.ops.collectives import on_first_rank, rank, world_size

_NAMED = 20


def check(
    config: str | Path,
    *,
    out: str | Path = 'work_dirs/views.jpg',
    seconds: float = 40,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    **arguments: Any,
) -> dict[str, Any]:
    """Try the run that `train` would make of these arguments, and print what it meets.

    Returns the same findings. `problems` lists what would stop the run on this machine.

    Args:
        out: A JPEG file that gets a sheet of augmented views.
        seconds: About how long to read images and make steps.
        arguments: `data`, `val_data`, `epochs`, `batch_size`, `precision`, `seed` and
            `init`, as for `train`.
    """
    check_positive('seconds', seconds)
    target = prepare_output(out, '.jpg')
    with joined_ranks() as device, tempfile.TemporaryDirectory() as scratch:
        options = {**(cfg_options or {}), 'visualizer.vis_backends': []}
        setup = Setup(config, options, imports, work_dir=scratch, **arguments)
        runner = setup.runner(device, None)
        stream = runner.stream
        _say(line.partition('; work dir')[0] for line in describe_run(runner))
        how = (runner.preprocess.conform, stream.workers, 0.4 * seconds)
        census = on_first_rank(lambda: take_census(stream.dataset, *how))
        _say(_describe_files(census, runner))
        raw = stream.load((stream.sampler.batch(0)[: 6 * world_size()], 0))
        if rank() == 0:
            write_whole(target, view_sheet(runner, runner.train_loop.on_device(raw)))
        _say([f'Views: {target}'])
        with out_of_memory_means(runner.less_memory()):
            ahead = forecast(runner, 0.6 * seconds)
        _say(_describe_forecast(ahead, runner))
        problems = list(_problems(census, ahead, runner))
        _say([f'Problem: {p}' for p in problems] or ['Nothing would stop this run.'])
    return dict(
        images=len(stream.dataset),
        classes=len(stream.dataset.classes),
        images_read=census.count,
        kinds=dict(census.kinds),
        unreadable=[stream.dataset.path(index) for index in sorted(census.faults)],
        batch_size=stream.batch_size,
        lr=runner.optim_wrapper.base['lr'],
        steps=runner.plan.steps,
        limit=_limit(ahead),
        hours=_hours(ahead, runner),
        needed_gb=ahead.needed_bytes / 1e9,
        free_gb=ahead.free_bytes / 1e9,
        problems=problems,
    )


def _say(lines: Any) -> None:
    for line in lines if rank() == 0 else ():
        print(line, flush=True)


def _describe_files(census: Census, runner: SelfSupRunner) -> Iterator[str]:
    images = runner.stream.dataset
    read = 'all' if census.count == len(images) else 'a random'
    kinds = ', '.join(f'{n:,} with {kind}' for kind, n in census.kinds.most_common())
    yield f'Read {read} {census.count:,} of the images: {kinds}'
    if census.sizes:
        sizes = sorted(census.sizes, key=np.prod)
        picks = (sizes[place] for place in (0, len(sizes) // 2, -1))
        yield 'Sizes: smallest {}, median {}, largest {}'.format(
            *(f'{width}×{height}' for height, width in picks)
        )
    if images.classes and images.labels.ndim == 1:
        counts = np.bincount(images.labels, minlength=len(images.classes))
        yield f'Classes: {len(counts):,}, of {min(counts):,} to {max(counts):,} images'
    yield f'Unusable: {len(census.faults):,} of those read'
    yield from (f'  {census.faults[index]}' for index in sorted(census.faults)[:_NAMED])
    if len(census.faults) > _NAMED:
        yield f'  and {len(census.faults) - _NAMED:,} more'


def _hours(ahead: Forecast, runner: SelfSupRunner) -> float:
    return ahead.step_seconds * runner.plan.steps / 3600


def _limit(ahead: Forecast) -> str:
    return 'loader' if ahead.loader_seconds > ahead.model_seconds else 'model'


def _describe_forecast(ahead: Forecast, runner: SelfSupRunner) -> Iterator[str]:
    batch = runner.stream.batch_size
    if ahead.tried < batch // world_size():
        yield f'The next figures are extrapolated from {ahead.tried} images per rank.'
    yield (
        f'Memory: about {ahead.needed_bytes / 1e9:.1f} GB of the '
        f'{ahead.free_bytes / 1e9:.1f} GB that are free on the {runner.device.type}'
    )
    yield (
        f'Speed: the {_limit(ahead)} is the limit. Alone, the loader makes '
        f'{batch / ahead.loader_seconds:,.0f} images/s and the model takes '
        f'{batch / ahead.model_seconds:,.1f}' + ', uncompiled' * runner.plan.compile
    )
    hours = _hours(ahead, runner)
    minutes = f' ({60 * hours:.1f} minutes)' if hours < 1 else ''
    yield f'Time: about {hours:,.2f} hours{minutes} for the steps'


def _problems(census: Census, ahead: Forecast, runner: SelfSupRunner) -> Iterator[str]:
    if len(census.faults) > runner.stream.tolerance.allowed(census.count):
        yield 'More images are unusable than train_dataloader.max_unreadable allows.'
    if ahead.needed_bytes > ahead.free_bytes:
        yield f'Memory will run out. Try {runner.less_memory()}.'
