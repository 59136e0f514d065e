"""The log's first lines: what was derived from the config, data and hardware."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from selfsup.engine.view_check import views_too_alike
from selfsup.models.layers.batch_norm import batch_norms

if TYPE_CHECKING:
    from selfsup.engine.runner import SelfSupRunner


def describe_run(runner: 'SelfSupRunner') -> Iterator[str]:
    plan, stream, optimizer = runner.plan, runner.stream, runner.optim_wrapper
    start, chunking = plan.progress(0), runner.chunking
    backbone = runner.algorithm.online.backbone
    weights = sum(p.numel() for p in backbone.parameters())
    yield (
        f'{runner.model_name}, backbone of {weights / 1e6:.1f} M parameters, seed '
        f'{runner.seed}, torch {torch.__version__}; work dir {runner.work_dir}'
    )
    yield (
        f'Hardware: {runner.world_size} × {runner.device.type}, {plan.precision}, '
        f'{stream.loader.workers} loader worker(s) per rank'
        + ', blocks compiled' * plan.compile
        + ', sharded by FSDP2' * plan.fsdp
    )
    if runner.compile_error:
        yield (
            'Running without torch.compile, which is slower. It needs a C compiler, '
            f"Python's headers and, on a GPU, Triton. Here: {runner.compile_error}"
        )
    if runner.init_source:
        yield f'Start: the backbone and normalisation of {runner.init_source}'
    place = 'kept in memory' if stream.cached else 'read from disk'
    views = ', '.join(
        f'{name} {view.crops}×{view.height} px' for name, view in stream.views.items()
    )
    if not stream.fixed_size:
        views = 'sizes vary'
    yield (
        f'Data: {len(stream.dataset):,} images, about {stream.decoded_bytes / 1e9:.2f} '
        f'GB decoded, {place}; {views}'
    )
    if classes := stream.dataset.classes:
        more = f' and {len(classes) - 5:,} more' * (len(classes) > 5)
        yield f'Classes in the data: {", ".join(classes[:5])}{more}'
    yield from stream.skipped
    if not runner.preprocess.is_rgb8:
        view = runner.preprocess
        yield (
            f'Pixels: {len(view.mean)} channel(s), from {view.value_range[0]} to '
            f'{view.value_range[1]}; in shares, mean {view.mean}, std {view.std}'
        )
    batch = (
        f'Batch: {stream.batch_size}, {stream.batch_size // runner.world_size} per rank'
    )
    if plan.accumulate > 1:
        batch += f', accumulated in {plan.accumulate} parts that the loss sees apart'
    if chunking.micro_batch:
        batch += f', backbone in chunks of up to {chunking.micro_batch}'
    elif chunking.recompute:
        batch += ', backbone recomputed view by view'
    if chunking.recompute_blocks:
        batch += ' and block by block'
    if plan.norm_group:
        batch += f"; the backbone's batch norm sees {plan.norm_group} images at a time"
    elif backbone.norm_eval and batch_norms(backbone):
        batch += "; the backbone's batch norm keeps its statistics"
    yield batch
    if chunking.needed_bytes and (chunking.recompute or runner.device.type == 'cuda'):
        line = (
            f'Step memory: about {chunking.needed_bytes / 1e9:.1f} GB per rank, of '
            f'{chunking.usable_bytes / 1e9:.1f} GB that a step may use'
        )
        if not chunking.fits:
            line += f'. It may run out; if so, try {runner.less_memory()}.'
        yield line
    schedule = optimizer.schedules['lr']
    warmup = start.opening(schedule.warmup(start))
    capped = warmup < round(schedule.warmup(start) * plan.steps_per_epoch)
    yield (
        f'Length: {plan.epochs:g} epoch(s), {plan.steps:,} steps, {warmup:,} of them '
        f'warm-up{" (capped at a tenth of the run)" if capped else ""}'
    )
    yield (
        f'Learning rate: {optimizer.base["lr"]:.3g} at its peak, from '
        f'{optimizer.defaults["lr"]:g} at batch {plan.lr_scaling.base_batch_size} by '
        f'rule {plan.lr_scaling.rule!r}'
    )
    yield from stream.sampler.describe()
    yield from runner.algorithm.describe()
    for name, teacher in runner.algorithm.teachers().items():
        momentum = teacher.momentum(start)
        line = f'Momentum of {name}: starts at {momentum:.5g}'
        if momentum < teacher.schedule(start) - 1e-12:
            line += f' ({teacher.schedule.start:g} capped: horizon a tenth of the run)'
        yield line


def warnings_of(runner: 'SelfSupRunner', optimizer: object) -> Iterator[str]:
    """Yield what is known to waste a run like this one."""
    algorithm, stream = runner.algorithm, runner.stream
    if algorithm.needs_augmentation and (warning := views_too_alike(stream)):
        yield warning
    yield from algorithm.warnings(stream.batch_size, type(optimizer).__name__)
