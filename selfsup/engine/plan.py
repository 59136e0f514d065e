"""Checks a run's settings, and derives its length, batch split and precision."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size

from selfsup.datasets.loader.stream import TrainStream
from selfsup.engine.optim.scaling import LrScaling
from selfsup.errors import (
    UserError,
    check_count,
    check_flag,
    construct,
)
from selfsup.models.algorithms import Algorithm
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.ops.precision import resolve_precision
from selfsup.ops.schedules import Progress


@dataclass(frozen=True)
class Plan:
    """The settings of a run, derived from its config, data and hardware.

    Attributes:
        steps: The number of global batches in the run.
        accumulate: The number of parts that each batch is split into. Each part has its
            own loss.
        pass_size: The images that one rank passes to the backbone in one call.
        micro_batch: The chunk size set by the config or by the BN group. None unless it
            is below `pass_size`.
        auto_chunking: Whether the engine chooses what to recompute to fit in memory.
        norm_group: The images that the backbone's BN layers see at a time, over all
            ranks. None if it has no BN layer in training mode.
    """

    epochs: float
    steps: int
    steps_per_epoch: int
    lr_scaling: LrScaling
    precision: str
    compile: bool
    fsdp: bool
    accumulate: int
    pass_size: int
    micro_batch: int | None
    auto_chunking: bool
    norm_group: int | None

    def progress(self, updates: int) -> Progress:
        """Return the progress of the run after `updates` optimizer steps."""
        return Progress(updates, self.steps, self.steps_per_epoch)


def limit_batch_size(batch_size: int, images: int) -> int:
    """Limit a batch size to the dataset size.

    That limit is rounded down to a multiple of the number of ranks.
    """
    check_count('batch_size', batch_size)
    if images < max(2, get_world_size()):
        raise UserError(f'{images} training image(s) are too few for a batch.')
    return min(batch_size, images // get_world_size() * get_world_size())


def make_plan(
    cfg: Config,
    stream: TrainStream,
    algorithm: Algorithm,
    device: torch.device,
    norm_group: int | None = None,
) -> Plan:
    """Check a config against the data and the hardware, and return the run's plan.

    Args:
        norm_group: The BN group size of the run being resumed. It is kept if using
            smaller chunks can achieve that.
    """
    compile_blocks: Any = (
        device.type == 'cuda' if cfg.compile == 'auto' else cfg.compile
    )
    check_flag("compile, unless it is 'auto',", compile_blocks)

    check_flag('fsdp', cfg.fsdp)
    check_count('accumulate', cfg.accumulate)
    if stream.batch_size % (parts := get_world_size() * cfg.accumulate):
        raise UserError(
            f'{get_world_size()} rank(s) with accumulate={cfg.accumulate} cannot '
            f'evenly split a batch of {stream.batch_size}. Pass a multiple of {parts} '
            'as --batch-size.'
        )
    images = stream.batch_size // parts
    norm_ranks = get_world_size()
    if groups := algorithm.norm_groups:
        if groups % get_world_size() or images * get_world_size() % groups:
            raise UserError(
                f'model.norm_groups={groups} must divide the batch, and be a multiple '
                f'of the {get_world_size()} rank(s). Change it or --batch-size.'
            )
        images, norm_ranks = images * get_world_size() // groups, 1
    if images * norm_ranks < 2 and batch_norms(algorithm):
        raise UserError('Batch norm needs two images at a time. Raise --batch-size.')
    chunk = images if cfg.micro_batch in (None, 'auto') else cfg.micro_batch
    check_count("micro_batch, unless it is 'auto' or None,", chunk)
    if norm_group and norm_group % norm_ranks == 0 and algorithm.supports_micro_batch:
        chunk = min(chunk, norm_group // norm_ranks)
    chunks = math.ceil(images / chunk)
    backbones = (branch.backbone for branch in algorithm.branches())
    has_norm = any(layer.training for each in backbones for layer in batch_norms(each))
    # With BN, a numeric micro_batch only sets the BN group size. The engine can still
    # save memory by recomputation.
    automatic = cfg.micro_batch == 'auto' or (has_norm and cfg.micro_batch is not None)
    return Plan(
        epochs=stream.epochs,
        steps=stream.sampler.steps,
        steps_per_epoch=stream.sampler.steps_per_epoch,
        lr_scaling=construct(
            LrScaling, cfg.get('auto_scale_lr') or {}, 'auto_scale_lr'
        ),
        precision=resolve_precision(cfg.precision, device),
        compile=compile_blocks and bool(algorithm.compiled_parts()),
        fsdp=cfg.fsdp and get_world_size() > 1,
        accumulate=cfg.accumulate,
        pass_size=images,
        micro_batch=chunk if chunks > 1 else None,
        auto_chunking=automatic and algorithm.supports_micro_batch,
        norm_group=math.ceil(images / chunks) * norm_ranks if has_norm else None,
    )
