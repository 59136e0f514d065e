"""The first lines of the log: the settings derived from config, data and hardware."""

from collections.abc import Iterator

import torch
from mmengine.dist import get_world_size

from selfsup.engine.optim.schedulers import MMEngineSchedulers
from selfsup.engine.train_setup import TrainSetup
from selfsup.engine.view_check import views_too_alike
from selfsup.models import Encoder
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.sizes import format_size


class Detail(str):
    """A summary line that `train` writes only to the log file."""


def describe_run(setup: TrainSetup, start: Encoder | None = None) -> Iterator[str]:
    """Yield the summary lines of a run. `start` is its initial encoder, if any."""
    algorithm, plan, stream = setup.algorithm, setup.plan, setup.stream
    weights = sum(p.numel() for p in algorithm.online.backbone.parameters())
    yield (
        f'{type(algorithm).__name__}, backbone of {weights / 1e6:.1f} M parameters, '
        f'seed {stream.seed}, torch {torch.__version__}'
    )
    hardware = [
        f'Hardware: {get_world_size()} × {setup.device.type}',
        plan.precision,
        f'{stream.loader.workers} loader worker(s) per rank',
        'blocks compiled' if plan.compile else '',
        'sharded by FSDP2' if plan.fsdp else '',
    ]
    yield ', '.join(filter(None, hardware))
    if setup.compile_error:
        yield (
            'Running without torch.compile, which is slower. It needs a C compiler, '
            f"Python's headers and, on a GPU, Triton. The error: {setup.compile_error}"
        )
    if start:
        yield f'Start: the weights and normalisation of {start.source}'
    if frozen := (backbone := algorithm.online.backbone).frozen_blocks:
        trained = sum(p.numel() for p in backbone.parameters() if p.requires_grad)
        yield Detail(
            f'Frozen: {frozen} block(s), leaving {trained / 1e6:.1f} M parameters'
        )
    yield from _describe_data(setup)
    yield from _describe_batch(setup)
    yield from _describe_schedules(setup)


def _describe_data(setup: TrainSetup) -> Iterator[str]:
    stream, samples = setup.stream, setup.samples
    storage = 'kept in memory' if stream.cached else 'read from disk'
    views = ', '.join(
        f'{name} {view.crops}×{format_size(view[1:])} px'
        for name, view in samples.views.items()
    )
    yield (
        f'Data: {len(stream.dataset):,} images, about {stream.decoded_bytes / 1e9:.2f} '
        f'GB decoded, {storage}; {views if samples.fixed_size else "sizes vary"}'
    )
    if classes := stream.dataset.classes:
        more = f' and {len(classes) - 5:,} more' if len(classes) > 5 else ''
        yield Detail(f'Classes in the data: {", ".join(classes[:5])}{more}')
    yield from stream.skipped
    if not samples.preprocess.is_rgb8:
        yield f'Pixels: {samples.preprocess.describe_pixels()}'


def _describe_batch(setup: TrainSetup) -> Iterator[str]:
    plan, chunking, size = setup.plan, setup.chunking, setup.stream.batch_size
    backbone = setup.algorithm.online.backbone
    line = f'Batch: {size}, {size // get_world_size()} per rank'
    if plan.accumulate > 1:
        line += (
            f', accumulated in {plan.accumulate} parts that each have their own loss'
        )
    if chunking.micro_batch:
        line += f', backbone in chunks of up to {chunking.micro_batch}'
    elif chunking.recompute:
        line += ', backbone recomputed view by view'
    if chunking.recompute_blocks:
        line += ' and block by block'
    if plan.norm_group:
        line += f"; the backbone's batch norm sees {plan.norm_group} images at a time"
    elif backbone.norm_eval and batch_norms(backbone):
        line += "; the backbone's batch norm keeps its statistics"
    yield line if chunking.micro_batch else Detail(line)
    if chunking.needed_bytes and (chunking.recompute or setup.device.type == 'cuda'):
        line = (
            f'Step memory: about {chunking.needed_bytes / 1e9:.1f} GB per rank, of '
            f'{chunking.usable_bytes / 1e9:.1f} GB that a step may use'
        )
        if not chunking.fits:
            line += f'. It may run out; if so, try {setup.memory_advice()}.'
        yield Detail(line) if chunking.fits else line


def _describe_schedules(setup: TrainSetup) -> Iterator[str]:
    plan, optimizer, start = setup.plan, setup.optim_wrapper, setup.plan.progress(0)
    line = f'Length: {plan.epochs:g} epoch(s), {plan.steps:,} steps'
    if isinstance(optimizer.schedules, MMEngineSchedulers):
        names = [type(each).__name__ for each in optimizer.schedules.schedulers]
        yield f'{line}, scheduled by {", ".join(names) or "nothing"}'
    else:
        lr = optimizer.schedules.lr
        line += f', {lr.warmup_steps(start):,} of them warm-up'
        capped = lr.warmup_steps(start) < round(lr.warmup(start) * start.per_epoch)
        yield f'{line} (capped at {lr.warmup_limit:.0%} of the run)' if capped else line
    line = f'Learning rate: {optimizer.base["lr"]:.3g} before its schedule'
    if optimizer.base['lr'] != optimizer.defaults['lr']:
        line += (
            f', from {optimizer.defaults["lr"]:g} at batch '
            f'{plan.lr_scaling.base_batch_size} by rule {plan.lr_scaling.rule!r}'
        )
    yield line
    yield from setup.stream.sampler.describe()
    yield from map(Detail, setup.algorithm.describe())
    for name, teacher in setup.algorithm.teachers().items():
        momentum = teacher.momentum(start)
        line = f'Momentum of {name}: starts at {momentum:.5g}'
        if momentum < teacher.schedule(start) - 1e-12:
            line += (
                f', lowered from {teacher.schedule.start:g} because the run is short'
            )
        yield Detail(line)


def config_warnings(setup: TrainSetup) -> Iterator[str]:
    """Yield warnings about settings that are known to give poor results."""
    algorithm = setup.algorithm
    if algorithm.needs_augmentation and (warning := views_too_alike(setup.samples)):
        yield warning
    optimizer = type(setup.optim_wrapper.optimizer).__name__
    yield from algorithm.warnings(setup.stream.batch_size, optimizer)
