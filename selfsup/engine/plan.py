"""A run's settings, checked, and what follows from them."""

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
    """What the config, the data and the hardware make of a run.

    Attributes:
        steps: Global batches to draw.
        accumulate: Parts that each batch is split into, each with a loss of its own.
        pass_size: The images that a rank gives the backbone in one call.
        micro_batch: The chunk size that the config or the BN group fixes, if it is
            below `pass_size`.
        fits_memory: Whether the engine is to choose what is recomputed.
        norm_group: Images that the backbone's BN layers see at a time, over all ranks;
            None if it has no such layer.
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
    fits_memory: bool
    norm_group: int | None

    def progress(self, updates: int) -> Progress:
        return Progress(updates, self.steps, self.steps_per_epoch)


def limit_batch_size(batch_size: int, images: int) -> int:
    """Cut a recipe's batch down to a smaller labelled set."""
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
    """A resumed run's `norm_group` is kept, if smaller chunks can keep it."""
    compile_blocks: Any = (
        device.type == 'cuda' if cfg.compile == 'auto' else cfg.compile
    )
    check_flag("compile, unless it is 'auto',", compile_blocks)

    check_flag('fsdp', cfg.fsdp)
    check_count('accumulate', cfg.accumulate)
    if stream.batch_size % (parts := get_world_size() * cfg.accumulate):
        raise UserError(
            f'{get_world_size()} rank(s) with accumulate={cfg.accumulate} cannot share a '
            f'batch of {stream.batch_size}. Pass a multiple of {parts} as --batch-size.'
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
    if norm_group and norm_group % norm_ranks == 0 and algorithm.takes_micro_batch:
        chunk = min(chunk, norm_group // norm_ranks)
    chunks = math.ceil(images / chunk)
    backbones = (branch.backbone for branch in algorithm.branches())
    has_norm = any(layer.training for each in backbones for layer in batch_norms(each))
    # With BN a number only fixes the group, and there are other ways to save memory.
    is_free = cfg.micro_batch == 'auto' or (has_norm and cfg.micro_batch is not None)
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
        fits_memory=is_free and algorithm.takes_micro_batch,
        norm_group=math.ceil(images / chunks) * norm_ranks if has_norm else None,
    )
