"""`selfsup check`: a short dry run that tests a run's data, memory and speed."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size

from selfsup.apis.setup import build_runner
from selfsup.config import ConfigLike, apply_options
from selfsup.datasets.file_scan import FileScan, scan_files
from selfsup.datasets.loader.neighbours import NeighbourGraph
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.splits import random_subset
from selfsup.distributed.console import printable
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.host_group import on_rank0
from selfsup.distributed.process_group import distributed_context, process_group_scope
from selfsup.engine import SelfSupRunner
from selfsup.engine.batches import make_batch
from selfsup.engine.forecast import Forecast, forecast
from selfsup.engine.frozen_outputs import groups_that_reuse
from selfsup.engine.hooks.sample_views import render_views
from selfsup.engine.locations import data_roots
from selfsup.engine.outlook import Outlook, measure_outlook
from selfsup.engine.summary import describe_run
from selfsup.errors import UserError, check_choice, check_positive
from selfsup.evaluation.near_copies import crossing_copies, describe_crossing
from selfsup.fileio import prepare_output, write_atomic

_MAX_LISTED_ERRORS = 20
_DRY_RUN_OPTIONS: dict[str, Any] = {
    'visualizer.vis_backends': [],
    'default_hooks.blend': None,
    'default_hooks.logger': None,
    'log_processor': None,
    'log_level': 'WARNING',
    'resume': False,
}
_COMPARED_IMAGES = 5000  # from each of --data and --val-data, to find duplicates
_MONITORED_IMAGES = 32  # enough to run the monitor's code


def check(
    config: ConfigLike | None = None,
    *,
    out: str | Path = 'work_dirs/views.jpg',
    seconds: float = 40,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    **arguments: Any,
) -> dict[str, Any]:
    """Dry-run `train` with these arguments, and print the findings.

    Without a config, check only `data` and `val_data`, and read all their images and
    annotations. `cfg_options` then takes `num_workers` and the `data.*` of `transfer`.

    Args:
        out: A JPEG file to write a grid of augmented views to.
        seconds: The approximate time to spend on reading images and timing steps, not
            counting compilation.
        arguments: `data`, `val_data`, `epochs`, `batch_size`, `lr`, `image_size`,
            `precision`, `seed`, `init` and `teacher`, as for `train`.

    Returns:
        The findings. `problems` lists what would stop the run on this machine.
    """
    check_positive('seconds', seconds)
    if config is None:
        return _check_data_alone(cfg_options, **arguments)
    with process_group_scope(device), tempfile.TemporaryDirectory() as temp_dir:
        options = {**(cfg_options or {}), **_DRY_RUN_OPTIONS}
        runner = build_runner(config, options, imports, work_dir=temp_dir, **arguments)
        target = prepare_output(out, '.jpg', data_roots(runner.cfg))
        setup = runner.prepare_training()
        stream, batch_size = setup.stream, setup.stream.batch_size
        if validation := runner.val_loop:
            max_images = min(validation.options.max_images, _COMPARED_IMAGES)
            validation.options = replace(validation.options, max_images=max_images)
            validation.max_embedded = _MONITORED_IMAGES
        _print_lines(describe_run(setup, runner.initial_encoder))
        scan_args = (runner.preprocess.conform, stream.workers, 0.4 * seconds)
        scan = on_rank0(lambda: scan_files(stream.dataset, *scan_args))
        _print_lines(_describe_files(scan, runner))
        crossing = on_rank0(lambda: _crossing(runner))
        batch = make_batch(stream.first_images(6), runner.preprocess, runner.device)
        if get_rank() == 0:
            write_atomic(target, render_views(runner, batch))
        _print_lines([f'Views: {target}'])
        outlook = _outlook(runner)
        _print_lines([str(outlook)] if outlook else [])
        # Finding the real neighbours would embed every image.
        alone = np.arange(len(stream.dataset))[:, None]
        if runner.samples.make_views.uses_neighbour:
            runner.samples.neighbours = NeighbourGraph(alone, hops=1)
        with explain_out_of_memory(runner.setup.memory_advice()):
            estimate = forecast(runner, 0.6 * seconds)
        _print_lines(_describe_forecast(estimate, runner, batch_size))
        problems = list(_problems(scan, estimate, runner))
        _print_lines(
            [f'Problem: {p}' for p in problems] or ['Nothing would stop this run.']
        )
    return dict(
        images=len(stream.dataset),
        classes=len(stream.dataset.classes),
        images_read=scan.count,
        kinds=dict(scan.kinds),
        unreadable=[stream.dataset.path(index) for index in sorted(scan.errors)],
        val_images_in_data=validation.pretrained_on if validation else [],
        near_copies=crossing,
        retrieval=outlook and outlook.retrieval,
        batch_size=batch_size,
        lr=setup.optim_wrapper.base['lr'],
        steps=runner.setup.plan.steps,
        limit=_bottleneck(estimate),
        hours=_hours(estimate, runner),
        needed_gb=(estimate.gpu or estimate.host).needed / 1e9,
        free_gb=(estimate.gpu or estimate.host).free / 1e9,
        host_needed_gb=estimate.host.needed / 1e9,
        host_free_gb=estimate.host.free / 1e9,
        problems=problems,
    )


def _check_data_alone(
    cfg_options: Mapping[str, Any] | None,
    data: Any = None,
    val_data: Any = None,
    **others: Any,
) -> dict[str, Any]:
    from selfsup.evaluation.data_check import (
        check_data,  # It imports the detectors' readers.
    )

    if data is None or others:
        raise UserError(
            'Pass a CONFIG to check a run, or only --data and --val-data to check '
            'those.'
        )
    options = apply_options(dict(data={}, num_workers='auto'), cfg_options)
    for key in options:
        check_choice('option', key, ['data', 'num_workers'])
    with distributed_context('cpu'):
        sets = as_data(data, 'data'), as_data(val_data, 'val_data')
        found = check_data(
            *sets, options['data'], resolve_workers(options['num_workers'])
        )
        _print_lines(found.lines())
    return dict(asdict(found), problems=[title for title, _ in found.problems()])


def _crossing(runner: SelfSupRunner) -> list[tuple[str, str]]:
    """Print and return the near-copies between samples of the two sets."""
    if not (runner.val_loop and (val := runner.val_loop.images)):
        return []
    train, val = (
        random_subset(x, _COMPARED_IMAGES) for x in (runner.samples.dataset, val)
    )
    pairs = crossing_copies(train, val, runner.setup.stream.workers)
    _print_lines(describe_crossing(pairs, len(val)))
    return pairs


def _outlook(runner: SelfSupRunner) -> Outlook | None:
    """Return whether adapting is likely to help, if that is what the run does."""
    if not ((start := runner.initial_encoder) and runner.algorithm.needs_augmentation):
        return None
    inputs = runner.samples.dataset, runner.preprocess, runner.device
    outlook = on_rank0(lambda: measure_outlook(start.backbone, *inputs))
    start.cpu()
    return outlook


def _print_lines(lines: Any) -> None:
    if get_rank() == 0:
        for line in lines:
            print(printable(line), flush=True)


def _describe_files(scan: FileScan, runner: SelfSupRunner) -> Iterator[str]:
    images = runner.samples.dataset
    read = 'all' if scan.count == len(images) else 'a random'
    kinds = ', '.join(f'{n:,} with {kind}' for kind, n in scan.kinds.most_common())
    yield f'Read {read} {scan.count:,} of the images: {kinds}'
    if scan.sizes:
        sizes = sorted(scan.sizes, key=np.prod)
        picks = (sizes[index] for index in (0, len(sizes) // 2, -1))
        yield 'Sizes: smallest {}, median {}, largest {}'.format(
            *(f'{width}×{height}' for height, width in picks)
        )
    if images.classes and images.labels.ndim == 1:
        counts = np.bincount(images.labels, minlength=len(images.classes))
        yield f'Classes: {len(counts):,}, of {min(counts):,} to {max(counts):,} images'
    yield f'Unusable: {len(scan.errors):,} of those read'
    yield from (
        f'  {scan.errors[index]}' for index in sorted(scan.errors)[:_MAX_LISTED_ERRORS]
    )
    if len(scan.errors) > _MAX_LISTED_ERRORS:
        yield f'  and {len(scan.errors) - _MAX_LISTED_ERRORS:,} more'


def _hours(estimate: Forecast, runner: SelfSupRunner) -> float:
    return estimate.step_seconds * runner.setup.plan.steps / 3600


def _bottleneck(estimate: Forecast) -> str:
    return 'loader' if estimate.loader_seconds > estimate.model_seconds else 'model'


def _describe_forecast(
    estimate: Forecast, runner: SelfSupRunner, batch: int
) -> Iterator[str]:
    if estimate.tried < batch // get_world_size():
        yield f'These numbers are extrapolated from {estimate.tried} images per rank:'
    for location, memory in {'GPU': estimate.gpu, 'host': estimate.host}.items():
        if memory:
            yield (
                f'Memory: about {memory.needed / 1e9:.1f} GB of the '
                f'{memory.free / 1e9:.1f} GB that are free on the {location}'
            )
    yield (
        f'Speed: the {_bottleneck(estimate)} is the bottleneck. Timed separately, the '
        f'loader produces {batch / estimate.loader_seconds:,.0f} images/s and the '
        'model processes '
        f'{batch / estimate.model_seconds:,.1f}'
        + (', uncompiled' if runner.setup.plan.compile and not estimate.gpu else '')
    )
    hours = _hours(estimate, runner)
    minutes = f' ({60 * hours:.1f} minutes)' if hours < 1 else ''
    yield f'Time: about {hours:,.2f} hours{minutes} for the steps'
    if groups_that_reuse(runner.setup):
        yield "That is an upper limit: later epochs reuse the frozen layers' outputs."


def _problems(
    scan: FileScan, estimate: Forecast, runner: SelfSupRunner
) -> Iterator[str]:
    if len(scan.errors) > runner.setup.stream.unreadable_limit.allowed(scan.count):
        yield 'More images are unusable than train_dataloader.max_unreadable allows.'
    if estimate.host.needed > estimate.host.free:
        fix = runner.setup.memory_advice()
        if estimate.gpu:
            fix = 'more memory, or a lower train_dataloader.cache_gb or .num_workers'
        yield f"The host's memory will run out. Try {fix}."
