"""Builds everything that training needs except the algorithm. Writes no files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size

from selfsup.checkpoints.formats.selfsup import load_run_weights, read_checkpoint
from selfsup.config import storable, values_of
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.loader.stream import TrainStream
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.host_group import on_rank0
from selfsup.engine.chunking import (
    Chunking,
    MemoryPredictor,
    choose_chunking,
    usable_memory,
)
from selfsup.engine.compiling import probe_compile_error
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.placement import place_on_device
from selfsup.engine.plan import make_plan
from selfsup.engine.recipe import check_same_recipe, describe_data
from selfsup.engine.settings import Randomness
from selfsup.errors import construct
from selfsup.models import Algorithm
from selfsup.ops.schedules import RunLength

_FSDP_ADVICE = 'more ranks with --cfg-options fsdp=True'


class TrainSetup:
    """Plans a run, builds its loader and optimizer, and places the algorithm.

    Every rank must construct it.

    Args:
        resume_from: The checkpoint to load the weights from. It must have the same
            recipe and data.
        task: For `eval` and `transfer`, hashes of the weights and the data.

    Attributes:
        stream: The training data loader.
        plan: The settings derived from the config, the data and the hardware.
        identity: The checkpoint entries that a resumed run must match.
        chunking: How the backbone is chunked and recomputed to fit in memory.
        compile_error: The error that made the run fall back to eager mode, if any.
        changed_image: The path of an image that changed since the checkpoint, if any.
    """

    def __init__(
        self,
        cfg: Config,
        algorithm: Algorithm,
        samples: SampleMaker,
        device: torch.device,
        resume_from: Path | None,
        task: Mapping[str, Any] | None,
    ) -> None:
        self.algorithm, self.samples, self.device = algorithm, samples, device
        values = values_of(cfg)
        randomness = Randomness(**values['randomness'])
        length = construct(RunLength, values['train_cfg'], 'train_cfg')
        loader = {k: v for k, v in values['train_dataloader'].items() if k != 'dataset'}
        self.stream = construct(
            partial(TrainStream, samples, randomness.seed, length),
            loader,
            'train_dataloader',
        )
        saved = read_checkpoint(resume_from) if resume_from else {}
        self.plan = make_plan(
            cfg, self.stream, algorithm, device, saved.get('norm_group')
        )
        images = samples.dataset
        self.identity = dict(
            config=storable(values),
            task=task,
            data=dict(images=len(images), file_names=images.fingerprint()),
            **on_rank0(lambda: describe_data(images, saved)),
            norm_group=self.plan.norm_group,
        )
        self.changed_image = None
        if resume_from:
            self.changed_image = self._check_resumable(saved, resume_from)
            # Load before sharding, because a checkpoint holds full tensors.
            load_run_weights(algorithm, saved, resume_from)
        with explain_out_of_memory(_FSDP_ADVICE):
            place_on_device(algorithm, self.plan, device)
        self.optim_wrapper = self._build_optim_wrapper(values)
        self.chunking = self._choose_chunking(randomness.deterministic)
        self.chunking.apply(algorithm)
        self.compile_error = probe_compile_error(device) if self.plan.compile else None
        if self.compile_error:
            self.plan = replace(self.plan, compile=False)

    def _check_resumable(self, saved: Mapping[str, Any], source: Path) -> str | None:
        """Check the recipe and data, and return a changed image's path, if any."""
        if (changed := check_same_recipe(saved, self.identity, source)) is None:
            return None
        images = self.samples.dataset
        return images.path(images.evenly_spaced(len(saved['some_images']))[changed])

    def _build_optim_wrapper(self, values: Mapping[str, Any]) -> ScheduledOptimWrapper:
        factory = partial(
            ScheduledOptimWrapper,
            self.algorithm,
            values.get('param_scheduler'),
            self.plan.progress(0),
            self.plan.lr_scaling,
            self.stream.batch_size,
            self.plan.precision,
        )
        return construct(factory, values['optim_wrapper'], 'optim_wrapper')

    def _choose_chunking(self, repeatable: bool) -> Chunking:
        plan, algorithm = self.plan, self.algorithm
        if not plan.auto_chunking:
            return Chunking(plan.micro_batch, recompute=bool(plan.micro_batch))
        # The traced shapes are not used again, so tuning for them would waste time.
        torch.backends.cudnn.benchmark = False
        predict = MemoryPredictor(
            algorithm, self.optim_wrapper, self.stream, plan, self.device
        )
        usable = usable_memory(self.device, repeatable)
        can_recompute_blocks = algorithm.online.backbone.can_recompute_blocks
        with explain_out_of_memory(_FSDP_ADVICE):
            return choose_chunking(plan, predict, usable, can_recompute_blocks)

    def memory_advice(self) -> str:
        """Return advice that roughly halves a step's memory, to print after "Try"."""
        if not self.algorithm.supports_micro_batch:
            return f'--cfg-options accumulate={2 * self.plan.accumulate}'
        size = self.chunking.micro_batch or self.plan.pass_size
        can_shard = get_world_size() > 1 and not self.plan.fsdp
        fsdp_hint = ', or fsdp=True' if can_shard else ''
        if not self.plan.norm_group and (size == 1 or not self.chunking.fits):
            return f'more GPUs or a smaller --batch-size{fsdp_hint}'
        advice = f'--cfg-options micro_batch={max(1, size // 2)}{fsdp_hint}'
        if self.plan.norm_group:
            return f'{advice}, and keep the batch. Batch norm then sees fewer images'
        return f'{advice}, and keep the batch'
