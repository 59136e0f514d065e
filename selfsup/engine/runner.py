"""MMEngine's Runner, with our own placement, optimizer, loop and checkpoints."""

import logging
import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from mmengine.config import Config
from mmengine.dist import get_rank, get_world_size
from mmengine.logging import MMLogger
from mmengine.runner import Runner, set_random_seed
from torch import nn

from selfsup.checkpoints.formats.selfsup import (
    describe_branches,
    read_checkpoint,
    write_checkpoint,
)
from selfsup.checkpoints.formats.state_dict import load_strict
from selfsup.checkpoints.work_dir import START, lock, save_initial_weights
from selfsup.config.load import custom_imports
from selfsup.datasets import ImageSource
from selfsup.datasets.loader.stream import TrainStream
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.distributed.console import printable
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.fsdp import gather_state
from selfsup.distributed.host_group import gather_objects, on_rank0
from selfsup.distributed.job import claim, job_marks
from selfsup.engine.chunking import (
    Chunking,
    MemoryPredictor,
    choose_chunking,
    usable_memory,
)
from selfsup.engine.compiling import compiled, why_compiling_fails
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.placement import place, with_ddp
from selfsup.engine.plan import Randomness, TrainCfg, make_plan
from selfsup.engine.recipe import check_same_recipe, describe_data
from selfsup.engine.summary import describe_run, warnings_of
from selfsup.engine.train_loop import TrainLoop
from selfsup.errors import check_flag, construct
from selfsup.models.algorithms.base import build_algorithm
from selfsup.models.encoder import Encoder
from selfsup.ops.precision import full_fp32
from selfsup.registry import HOOKS, VISBACKENDS, find_component
from selfsup.transforms import MultiView, Preprocess

_SHARD = 'more ranks with --cfg-options fsdp=True'


class SelfSupRunner(Runner):
    """Trains the method that `cfg` describes. All ranks construct it.

    Everything is built and checked before the work dir is touched.

    Args:
        resume_from: A checkpoint of the same recipe and data, to continue from.
        init: Weights for all of the method's backbones to start from.
        dataset: Images to use in place of those that the config names.

    Attributes:
        algorithm: The method itself; `model` may be its DDP wrapper.
        chunking: How the backbone runs, so that a step fits in memory.
        compile_error: Why the run is eager although the config would compile it.
    """

    optim_wrapper: ScheduledOptimWrapper

    def __init__(
        self,
        cfg: Config,
        device: torch.device,
        resume_from: Path | None = None,
        init: Encoder | None = None,
        dataset: ImageSource | None = None,
    ) -> None:
        self.device = device
        self._config = cfg.to_dict()
        randomness = construct(Randomness, cfg.randomness, 'randomness')
        if randomness.deterministic:  # cuBLAS reads this before its first product
            os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
        self.preprocess = construct(Preprocess, cfg.preprocess, 'preprocess')
        epochs = construct(TrainCfg, cfg.train_cfg, 'train_cfg').max_epochs
        given: Any = {} if dataset is None else {'dataset': dataset}
        self.stream = construct(
            partial(self.stream_factory(cfg), self.preprocess, randomness.seed, epochs),
            {**cfg.train_dataloader, **given},
            'train_dataloader',
        )
        set_random_seed(randomness.seed)
        self.algorithm = build_algorithm(cfg.to_dict()['model'])
        if init is not None:
            for backbone in self.algorithm.backbones().values():
                load_strict(backbone, init.backbone.state_dict(), init.source)
        self._prepare_backbone(cfg.get('norm_eval', False))
        self.algorithm.prepare(self.stream.views, len(self.stream.dataset))
        saved = read_checkpoint(resume_from) if resume_from else {}
        self.plan = make_plan(
            cfg, self.stream, self.algorithm, device, saved.get('norm_group')
        )
        self._data = on_rank0(lambda: describe_data(self.stream.dataset, saved))
        self._changed_image = None
        if resume_from:
            self._changed_image = check_same_recipe(saved, self._run(), resume_from)
            # Before any sharding, since the checkpoint's tensors are whole.
            load_strict(self.algorithm, saved['state_dict'], resume_from)
        with explain_out_of_memory(_SHARD):
            place(self.algorithm, self.plan, device)
        optim_wrapper = construct(
            partial(
                ScheduledOptimWrapper,
                self.algorithm,
                cfg.param_scheduler or {},
                self.plan.lr_scaling,
                self.stream.batch_size,
                self.plan.precision,
            ),
            cfg.optim_wrapper,
            'optim_wrapper',
        )
        hooks = [*cfg.default_hooks.values(), *cfg.custom_hooks]
        hooks = [_build_hook(hook) for hook in hooks if hook is not None]
        for backend in cfg.visualizer.get('vis_backends') or []:
            find_component(VISBACKENDS, backend.get('type'))
        self.chunking = self._choose_chunking(optim_wrapper, randomness.deterministic)
        self.chunking.apply(self.algorithm)
        self.compile_error = why_compiling_fails(device) if self.plan.compile else None
        if self.compile_error:
            self.plan = replace(self.plan, compile=False)
        # Before MMEngine seeds the generators, since it draws views.
        self._warnings = list(warnings_of(self, optim_wrapper.optimizer))
        self.resume_from = resume_from
        self.init_source = init.source if init and not resume_from else None
        self._lock: IO[str] | None = None
        # A frozen backbone is its own start.
        start = None if resume_from or self.algorithm.frozen else init
        on_rank0(partial(self._take, Path(cfg.work_dir), job_marks(), start))

        super().__init__(
            model=self.algorithm,
            work_dir=cfg.work_dir,
            train_dataloader=self.stream,
            train_cfg=cfg.train_cfg,
            optim_wrapper=optim_wrapper,
            custom_hooks=hooks,
            launcher='pytorch' if get_world_size() > 1 else 'none',
            env_cfg=dict(
                cudnn_benchmark=device.type == 'cuda' and self.stream.fixed_size
            ),
            visualizer=cfg.to_dict()['visualizer'],
            default_scope='selfsup',
            randomness=asdict(randomness),
            # Loggers and visualizers are global by name, so two runs need two names.
            experiment_name=f'selfsup_{uuid.uuid4().hex[:8]}',
            cfg=cfg,
        )
        self._train_loop = TrainLoop(self, self.stream)
        self.logger.setLevel(logging.INFO)

    def _choose_chunking(
        self, optim_wrapper: ScheduledOptimWrapper, repeatable: bool
    ) -> Chunking:
        plan, algorithm = self.plan, self.algorithm
        if not plan.fits_memory:
            return Chunking(plan.micro_batch, recompute=bool(plan.micro_batch))
        torch.backends.cudnn.benchmark = False  # These shapes do not come again.
        predict = MemoryPredictor(
            algorithm, optim_wrapper, self.stream, plan, self.device
        )
        usable = usable_memory(self.device, repeatable)
        by_blocks = algorithm.online.backbone.can_recompute_blocks
        with explain_out_of_memory(_SHARD):
            return choose_chunking(plan, predict, usable, by_blocks)

    def _take(self, work_dir: Path, marks: list[str], start: Encoder | None) -> None:
        self._lock = lock(work_dir, self.resume_from)
        if start:
            save_initial_weights(start, work_dir / START)
        claim(work_dir, marks)

    def stream_factory(self, cfg: Config) -> Callable[..., TrainStream]:
        return partial(TrainStream, MultiView(cfg.views))

    def _prepare_backbone(self, norm_eval: bool) -> None:
        check_flag('norm_eval', norm_eval)
        for backbone in self.algorithm.backbones().values() if norm_eval else ():
            backbone.norm_eval = True
            backbone.train(backbone.training)
        backbone = self.algorithm.online.backbone
        backbone.check_channels(len(self.preprocess.mean))
        # The test view too, or the run would end in an encoder that cannot embed.
        backbone.check_size(self.preprocess.crop, self.preprocess.crop)
        backbone.prepare({view[1:] for view in self.stream.views.values()})

    def setup_env(self, env_cfg: dict) -> None:
        """Leave out MMEngine's changes to threads and to the process start method."""
        torch.backends.cudnn.benchmark = env_cfg['cudnn_benchmark']
        self._rank, self._world_size = get_rank(), get_world_size()
        self._timestamp = gather_objects(time.strftime('%Y%m%d_%H%M%S'))[0]

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        if not self.distributed or self.plan.fsdp:
            return model
        return with_ddp(model, self.cfg.find_unused_parameters)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Stay quiet until `__init__` ends, so that the log opens with our summary."""
        logger = super().build_logger(*args, **kwargs)
        logger.setLevel(logging.WARNING)
        logger.addFilter(_escape_file_names)
        console = logger.handlers[0]
        console.setFormatter(logging.Formatter('%(asctime)s %(message)s', '%H:%M:%S'))
        console.setStream(_CurrentStdout())
        return logger

    def _log_env(self, env_cfg: dict) -> None:
        """Skip MMEngine's survey, which runs compilers."""

    def register_default_hooks(self, hooks: Any = None) -> None:
        """Register none of MMEngine's: they read the device for every scalar."""

    def dump_config(self) -> None:
        """Write into this start's folder: the work dir may hold the user's config."""
        if self.rank == 0:
            self.cfg.dump(Path(self.log_dir) / 'config.py')

    def train(self) -> nn.Module:
        try:
            for line in describe_run(self):
                self.logger.info(line)
            for line in self._warnings if self.rank == 0 else ():
                self.logger.warning(line)
            self.call_hook('before_run')
            if self.resume_from:
                self.resume(self.resume_from)
            with (
                full_fp32(self.plan.precision),
                reuse_host_memory(self.device),
                explain_out_of_memory(self.less_memory()),
                compiled(self.algorithm) if self.plan.compile else nullcontext(),
            ):
                self.train_loop.run()
        finally:
            if self._lock:
                self._lock.close()
            self.call_hook('after_run')
            self.visualizer.close()
        return self.algorithm

    def less_memory(self) -> str:
        """Return the option that about halves a step's memory."""
        if not self.algorithm.takes_micro_batch:
            return f'--cfg-options accumulate={2 * self.plan.accumulate}'
        size = self.chunking.micro_batch or self.plan.pass_size
        shards = ', or fsdp=True' * (self.distributed and not self.plan.fsdp)
        if not self.plan.norm_group and (size == 1 or not self.chunking.fits):
            return f'more GPUs or a smaller --batch-size{shards}'
        advice = f'--cfg-options micro_batch={max(1, size // 2)}{shards}'
        if self.plan.norm_group:
            return f'{advice}, and keep the batch. Batch norm then sees fewer images'
        return f'{advice}, and keep the batch'

    def _run(self) -> dict[str, Any]:
        """Describe the run, as `check_same_recipe` compares it."""
        data = dict(images=len(self.stream.dataset), file_names=self.stream.fingerprint)
        return dict(
            config=self._config,
            data=data,
            **self._data,
            norm_group=self.plan.norm_group,
        )

    def save_checkpoint(self, path: Path, step: int, **extra: Any) -> None:
        """Write the state after `step` batches, and `extra` keys. All ranks call it."""
        checkpoint = dict(
            self._run(),
            **extra,
            encoder=dict(
                backbone=self._config['model']['backbone'],
                branches=describe_branches(self.algorithm, self.algorithm.backbones()),
                default_branch=self.algorithm.encoder_branch,
                preprocess=asdict(self.preprocess),
                imports=custom_imports(self._config),
            ),
            state_dict=gather_state(self.algorithm.state_dict()),
            optimizer=gather_state(self.optim_wrapper.state_dict()),
            step=step,
            updates=self.train_loop.updates,
        )
        self.call_hook('before_save_checkpoint', checkpoint=checkpoint)
        on_rank0(lambda: write_checkpoint(checkpoint, path))

    def resume(self, path: Path) -> None:
        """Restore all but the algorithm, which was loaded as it was built."""
        checkpoint = read_checkpoint(path)
        self.optim_wrapper.load_state_dict(checkpoint['optimizer'])
        self.train_loop.iter = checkpoint['step']
        self.train_loop.updates = checkpoint['updates']
        self.call_hook('after_load_checkpoint', checkpoint=checkpoint)
        self.logger.info(f'Resumed at step {self.iter:,} of {self.max_iters:,}')
        if self._changed_image is not None:
            images = self.stream.dataset
            spaced = images.evenly_spaced(len(self._data['some_images']))
            name = images.path(spaced[self._changed_image])
            self.logger.warning(f'{name} has changed since the checkpoint.')


def _build_hook(cfg: Any) -> Any:
    if not isinstance(cfg, dict) or 'priority' not in cfg:
        return HOOKS.build(cfg)
    hook = HOOKS.build({key: cfg[key] for key in cfg if key != 'priority'})
    hook.priority = cfg['priority']
    return hook


def _escape_file_names(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


class _CurrentStdout:
    """Follows `sys.stdout`, which the progress bar redirects to print above itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)
