"""`selfsup check`."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size

from selfsup.apis.setup import build_runner
from selfsup.config import ConfigLike
from selfsup.datasets.file_scan import FileScan, scan_files
from selfsup.distributed.console import printable
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.host_group import on_rank0
from selfsup.distributed.process_group import process_group_scope
from selfsup.engine import SelfSupRunner
from selfsup.engine.batches import make_batch
from selfsup.engine.forecast import Forecast, forecast
from selfsup.engine.hooks.sample_views import view_sheet
from selfsup.engine.locations import data_roots
from selfsup.engine.summary import describe_run
from selfsup.errors import check_positive
from selfsup.fileio import prepare_output, write_atomic

_NAMED = 20
_FOR_A_REHEARSAL: dict[str, Any] = {
    'visualizer.vis_backends': [],
    'default_hooks.logger': None,
    'log_processor': None,
    'log_level': 'WARNING',
    'resume': False,
}
_COMPARED_IMAGES = 5000  # of --data and of --val-data, to find copies
_MONITORED_IMAGES = 32  # enough to run the monitor's code


def check(
    config: ConfigLike,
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
        seconds: About how long to read images and time steps. Compiling is extra.
        arguments: `data`, `val_data`, `epochs`, `batch_size`, `precision`, `seed` and
            `init`, as for `train`.
    """
    check_positive('seconds', seconds)
    with process_group_scope(), tempfile.TemporaryDirectory() as scratch:
        options = {**(cfg_options or {}), **_FOR_A_REHEARSAL}
        runner = build_runner(config, options, imports, work_dir=scratch, **arguments)
        target = prepare_output(out, '.jpg', data_roots(runner.cfg))
        setup, device = runner.prepare_training(), runner.device
        stream, batch_size = setup.stream, setup.stream.batch_size
        if validation := runner.val_loop:
            most = min(validation.options.max_images, _COMPARED_IMAGES)
            validation.options = replace(validation.options, max_images=most)
            validation.max_measured = _MONITORED_IMAGES
        _say(describe_run(setup, runner.initial_encoder))
        how = (runner.preprocess.conform, stream.workers, 0.4 * seconds)
        census = on_rank0(lambda: scan_files(stream.dataset, *how))
        _say(_describe_files(census, runner))
        batch = make_batch(stream.first_images(6), runner.preprocess, device)
        if get_rank() == 0:
            write_atomic(target, view_sheet(runner, batch))
        _say([f'Views: {target}'])
        with explain_out_of_memory(runner.setup.memory_advice()):
            ahead = forecast(runner, 0.6 * seconds)
        _say(_describe_forecast(ahead, runner, batch_size))
        problems = list(_problems(census, ahead, runner))
        _say([f'Problem: {p}' for p in problems] or ['Nothing would stop this run.'])
    return dict(
        images=len(stream.dataset),
        classes=len(stream.dataset.classes),
        images_read=census.count,
        kinds=dict(census.kinds),
        unreadable=[stream.dataset.path(index) for index in sorted(census.faults)],
        val_images_in_data=validation.pretrained_on if validation else [],
        batch_size=batch_size,
        lr=setup.optim_wrapper.base['lr'],
        steps=runner.setup.plan.steps,
        limit=_limit(ahead),
        hours=_hours(ahead, runner),
        needed_gb=(ahead.gpu or ahead.host).needed / 1e9,
        free_gb=(ahead.gpu or ahead.host).free / 1e9,
        host_needed_gb=ahead.host.needed / 1e9,
        host_free_gb=ahead.host.free / 1e9,
        problems=problems,
    )


def _say(lines: Any) -> None:
    for line in lines if get_rank() == 0 else ():
        print(printable(line), flush=True)


def _describe_files(census: FileScan, runner: SelfSupRunner) -> Iterator[str]:
    images = runner.samples.dataset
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
    return ahead.step_seconds * runner.setup.plan.steps / 3600


def _limit(ahead: Forecast) -> str:
    return 'loader' if ahead.loader_seconds > ahead.model_seconds else 'model'


def _describe_forecast(
    ahead: Forecast, runner: SelfSupRunner, batch: int
) -> Iterator[str]:
    if ahead.tried < batch // get_world_size():
        yield f'The next figures are extrapolated from {ahead.tried} images per rank.'
    for place, memory in {'GPU': ahead.gpu, 'host': ahead.host}.items():
        if memory:
            yield (
                f'Memory: about {memory.needed / 1e9:.1f} GB of the '
                f'{memory.free / 1e9:.1f} GB that are free on the {place}'
            )
    yield (
        f'Speed: the {_limit(ahead)} is the limit. Alone, the loader makes '
        f'{batch / ahead.loader_seconds:,.0f} images/s and the model takes '
        f'{batch / ahead.model_seconds:,.1f}'
        + (', uncompiled' if runner.setup.plan.compile and not ahead.gpu else '')
    )
    hours = _hours(ahead, runner)
    minutes = f' ({60 * hours:.1f} minutes)' if hours < 1 else ''
    yield f'Time: about {hours:,.2f} hours{minutes} for the steps'


def _problems(
    census: FileScan, ahead: Forecast, runner: SelfSupRunner
) -> Iterator[str]:
    if len(census.faults) > runner.setup.stream.unreadable_limit.allowed(census.count):
        yield 'More images are unusable than train_dataloader.max_unreadable allows.'
    if ahead.host.needed > ahead.host.free:
        fix = runner.setup.memory_advice()
        if ahead.gpu:
            fix = 'more memory, or a lower train_dataloader.cache_gb or .num_workers'
        yield f"The host's memory will run out. Try {fix}."
