"""A subclass of MMEngine's Runner with its own loops, optimizer and checkpoints."""

import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import Runner, set_random_seed
from mmengine.visualization import Visualizer
from torch import nn

from selfsup.checkpoints.formats.selfsup import (
    describe_branches,
    load_run_weights,
    read_checkpoint,
    write_checkpoint,
)
from selfsup.checkpoints.formats.state_dict import load_strict
from selfsup.checkpoints.resume import checkpoint_to_resume
from selfsup.checkpoints.work_dir import (
    holds_other_run,
)
from selfsup.config import (
    ConfigLike,
    StoredConfig,
    custom_imports,
    load_config,
    storable,
    values_of,
)
from selfsup.config.load import changed_config
from selfsup.datasets import ImageSource
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.fsdp import gather_state
from selfsup.distributed.host_group import gather_objects, on_rank0
from selfsup.distributed.launchers import LAUNCHER, LAUNCHERS
from selfsup.distributed.process_group import init_distributed
from selfsup.engine.frozen_outputs import reusing_frozen_outputs
from selfsup.engine.hook_builder import build_hook, build_hooks, check_hook
from selfsup.engine.image_size import apply_image_size
from selfsup.engine.initial_weights import (
    find_initial_encoder,
    freeze_first_blocks,
    load_all_weights,
)
from selfsup.engine.kernels import fastest_kernels
from selfsup.engine.locations import locked_work_dir, open_train_data, work_dir_of
from selfsup.engine.logs import (
    build_logger,
    build_visualizer,
    check_log_settings,
    on_console,
    unique_name,
)
from selfsup.engine.placement import with_ddp
from selfsup.engine.settings import EnvCfg, Randomness
from selfsup.engine.summary import Detail, config_warnings, describe_run
from selfsup.engine.train_loop import TrainLoop
from selfsup.engine.train_setup import TrainSetup
from selfsup.engine.val_loop import ValLoop, ValOptions
from selfsup.errors import UserError, check_choice, construct
from selfsup.fileio import make_work_dir
from selfsup.models import Algorithm, Encoder
from selfsup.models.algorithms.base import build_algorithm
from selfsup.ops.precision import full_fp32, resolve_precision
from selfsup.registry import RUNNERS
from selfsup.transforms import MultiView, Preprocess


@RUNNERS.register_module()
class SelfSupRunner(Runner):
    """Trains and evaluates the method that a config describes.

    Every rank must construct it. The constructor opens the data and builds the
    algorithm. It does not call MMEngine's `__init__`, so that nothing is written to the
    work dir until everything is built and checked.

    Args:
        cfg: A config from `load_config`. Use `from_cfg` for any other config.
        overrides: The user's options by dotted key, already applied to `cfg`. They also
            override the values derived from the initial weights or the images.
        start: Initial weights. `cfg` must already have their backbone and
            preprocessing.
        task: Used with `start`. Hashes of the weights and the data, which a resumed run
            must match.

    Attributes:
        algorithm: The unwrapped algorithm. `model` may be its DDP wrapper.
        samples: Makes the views of the training images.
        setup: The loader, the plan and the optimizer. Set by `prepare_training`.
        mode: 'train', 'val' or 'test', the name of the method that is running.
        resume_from: The checkpoint that the run resumes from, if any.
        initial_encoder: The weights that a new run starts from, if any.
    """

    setup: TrainSetup
    model: nn.Module
    optim_wrapper: Any
    _train_loop: TrainLoop | None
    _val_loop: ValLoop | None
    _test_loop: ValLoop | None

    def __init__(
        self,
        cfg: Config,
        overrides: Mapping[str, Any] | None = None,
        start: Encoder | None = None,
        task: Mapping[str, Any] | None = None,
    ) -> None:
        self._init_environment(cfg)
        self._work_dir = str(work_dir_of(cfg).absolute())
        self.resume_from = checkpoint_to_resume(
            work_dir_of(cfg), cfg.get('resume') or False
        )
        images = open_train_data(cfg)
        options: dict[str, Any] = {}
        if start is None:
            start, options = find_initial_encoder(cfg, images, self.resume_from)
        options['work_dir'] = str(work_dir_of(cfg))
        if cfg.randomness.get('seed', 0) is None:
            options['randomness.seed'] = self._draw_seed()
        user_options = _backbone_and_preprocess_options(overrides or {})
        self.cfg = cfg = apply_image_size(changed_config(cfg, options, user_options))
        randomness = construct(Randomness, cfg.randomness, 'randomness')
        self._seed, self._deterministic = randomness.seed, randomness.deterministic
        if self._deterministic:  # cuBLAS reads this before its first matmul.
            os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
        self.precision = resolve_precision(cfg.precision, self.device)
        self.preprocess = construct(
            Preprocess, values_of(cfg)['preprocess'], 'preprocess'
        )
        self.samples = self.build_sample_maker(images)
        self.initial_encoder = None if self.resume_from else start
        self._task = task
        self.algorithm = self._build_algorithm(pretrained=start is not None)
        self.model = self.algorithm
        self._init_mmengine_state()

    @classmethod
    def from_cfg(cls, cfg: ConfigLike) -> 'SelfSupRunner':
        """Build a runner from a `Config`, a dict, a path or a shipped config's name."""
        return cls(load_config(cfg))

    def _init_environment(self, cfg: Config) -> None:
        self._env = construct(EnvCfg, cfg.get('env_cfg') or {}, 'env_cfg')
        self._env.apply()
        if launcher := cfg.get('launcher'):
            check_choice('launcher', launcher, LAUNCHERS)
            os.environ.setdefault(LAUNCHER, launcher)  # --launcher takes precedence.
        self.device = init_distributed()
        self._rank, self._world_size = get_rank(), get_world_size()
        self._distributed = self._world_size > 1
        self._launcher = os.environ.get(
            LAUNCHER, 'pytorch' if self._distributed else 'none'
        )
        self._timestamp = gather_objects(time.strftime('%Y%m%d_%H%M%S'))[0]
        self._experiment_name = cfg.get('experiment_name') or 'selfsup'
        self.default_scope = DefaultScope.get_instance(
            unique_name('selfsup'), scope_name='selfsup'
        )
        self.message_hub = MessageHub.get_instance(unique_name(self._experiment_name))

    def _draw_seed(self) -> int:
        """Return the resumed run's seed, or a random seed that all ranks share."""
        if self.resume_from:
            return read_checkpoint(self.resume_from)['config']['randomness']['seed']
        return gather_objects(random.SystemRandom().randrange(2**31))[0]

    def build_sample_maker(self, images: ImageSource) -> SampleMaker:
        """Build the `SampleMaker` that turns `images` into the config's views."""
        views = MultiView(values_of(self.cfg)['views'], self._seed)
        return SampleMaker(images, views, self.preprocess)

    def _build_algorithm(self, pretrained: bool) -> Algorithm:
        set_random_seed(self._seed)
        algorithm = build_algorithm(values_of(self.cfg)['model'])
        if self.initial_encoder:
            for backbone in algorithm.backbones_to_init():
                load_strict(
                    backbone,
                    self.initial_encoder.backbone.state_dict(),
                    self.initial_encoder.source,
                )
        algorithm.prepare_networks(
            self.preprocess, self.samples.views, self.cfg.get('norm_eval', False)
        )
        freeze_first_blocks(algorithm, self.cfg.get('trained_blocks'), pretrained)
        algorithm.prepare_labels(self.samples.dataset)
        algorithm.prepare(self.samples.views, len(self.samples.dataset))
        if self.initial_encoder and self.cfg.get('load_from'):
            load_all_weights(algorithm, self.initial_encoder)
        return algorithm

    def _init_mmengine_state(self) -> None:
        """Set the attributes that MMEngine's methods and hooks read."""
        self.mode, self._is_running = 'train', False
        self._model_name = type(self.algorithm).__name__
        self._resume = self.resume_from is not None
        self._load_from = self.resume_from or self.cfg.get('load_from')
        self._has_loaded = not self._resume
        self._train_loop = self._val_loop = self._test_loop = None
        self.optim_wrapper = self.param_schedulers = None
        check_log_settings(self.cfg)
        self.log_processor = self.build_log_processor(
            self.cfg.get('log_processor') or {}
        )
        self._hooks: list[Hook] = []
        for hook in build_hooks(values_of(self.cfg)):
            self.register_hook(hook)

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        """Register a hook or a hook config. An unsupported hook is a `UserError`."""
        if isinstance(hook, Mapping):
            hook = build_hook(hook)
        if hook is not None:
            check_hook(hook, self.hooks)
            super().register_hook(hook, priority)

    @cached_property
    def _log_dir(self) -> str:
        """Create this launch's log folder on first use, and save the config in it."""
        make_work_dir(Path(self.work_dir))
        (folder := Path(self.work_dir, self.timestamp)).mkdir(exist_ok=True)
        if self.rank == 0:
            # Not in the work dir itself, which may hold the user's own config.py.
            StoredConfig.of(self.cfg).dump(folder / 'config.py')
        return str(folder)

    @cached_property
    def logger(self) -> MMLogger:  # type: ignore[override]
        """The logger, built on first use because it creates the log folder."""
        file = Path(self.log_dir, f'{self.timestamp}.log')
        return build_logger(
            self.experiment_name, file, self.cfg.get('log_level', 'INFO')
        )

    @cached_property
    def visualizer(self) -> Visualizer:  # type: ignore[override]
        """The visualizer, built on first use because it creates the log folder."""
        return build_visualizer(self.experiment_name, self.log_dir, self.cfg)

    @property
    def val_loop(self) -> ValLoop | None:
        """The validation loop, or None if there is no `MonitorHook`.

        That hook holds the loop's options and runs the loop during training.
        """
        if self._val_loop is None and (options := self._val_options()):
            self._val_loop = ValLoop(self, options, 'val')
        return self._val_loop

    def _val_options(self) -> ValOptions | None:
        found = (getattr(hook, 'options', None) for hook in self.hooks)
        return next((each for each in found if isinstance(each, ValOptions)), None)

    @property
    def test_loop(self) -> ValLoop:
        """The test loop: the validation options, overridden by `test_dataloader`."""
        if self._test_loop is None:
            base = self._val_options() or ValOptions()
            changes = values_of(self.cfg).get('test_cfg', {})
            options = construct(ValOptions, vars(base) | changes, 'test_cfg')
            self._test_loop = ValLoop(self, replace(options, probe=False), 'test')
        return self._test_loop

    @property
    def train_loop(self) -> TrainLoop:
        """The training loop. It is None until `prepare_training` has run."""
        return self._train_loop  # type: ignore[return-value]

    def prepare_training(self) -> TrainSetup:
        """Build the loader, the optimizer and the training loop.

        `train` calls it. Later calls return the same setup.
        """
        if self._train_loop is not None:
            return self.setup
        work_dir = work_dir_of(self.cfg)
        if on_rank0(lambda: holds_other_run(work_dir, self.resume_from)):
            raise UserError(
                f'{work_dir} already holds a run. Pass --resume to continue it, or '
                'another --work-dir.'
            )
        self.setup = setup = TrainSetup(
            self.cfg,
            self.algorithm,
            self.samples,
            self.device,
            self.resume_from,
            self._task,
        )
        self.optim_wrapper = setup.optim_wrapper
        self._val_loop = self.val_loop  # Building it checks --val-data.
        self._warnings = list(config_warnings(setup))
        benchmark = self._env.cudnn_benchmark
        if benchmark is None:
            benchmark = self.device.type == 'cuda' and self.samples.fixed_size
        torch.backends.cudnn.benchmark = benchmark and not self._deterministic
        set_random_seed(self._seed, self._deterministic)
        if self.distributed and not setup.plan.fsdp:
            self.model = with_ddp(self.algorithm, self.cfg.find_unused_parameters)
        self._train_loop = TrainLoop(self, setup)
        return setup

    def train(self) -> Algorithm:
        """Train until the run ends or a hook stops it, and return the algorithm."""
        setup = self.prepare_training()
        # A frozen backbone never changes, so its initial weights need no copy.
        start = None if self.algorithm.frozen else self.initial_encoder
        with locked_work_dir(work_dir_of(self.cfg), self.resume_from, start):
            for line in describe_run(setup, self.initial_encoder):
                self.logger.info(
                    line, **on_console('') if isinstance(line, Detail) else {}
                )
            self.logger.info(f'Work dir: {self.work_dir}')
            if self.rank == 0:
                for line in self._warnings:
                    self.logger.warning(line)
            with (
                self._running('train'),
                full_fp32(self.precision),
                reuse_host_memory(self.device),
                reusing_frozen_outputs(setup),
                explain_out_of_memory(setup.memory_advice()),
                fastest_kernels(setup),
            ):
                self.train_loop.run()
        return self.algorithm

    def val(self) -> dict[str, Any]:
        """Evaluate the encoder on the validation images, and return the metrics."""
        return self._score(self.val_loop, 'val')

    def test(self) -> dict[str, Any]:
        """Evaluate the encoder on the test images, and return the metrics.

        Without test images, it uses the validation images.
        """
        return self._score(self.test_loop, 'test')

    def _score(self, loop: ValLoop | None, mode: str) -> dict[str, Any]:
        if loop is None or loop.images is None:
            raise UserError(
                'There are no images to score. Pass --val-data, or set '
                f'{mode}_dataloader.'
            )
        # A hook may call this during training, which must then stay the mode.
        with nullcontext() if self._is_running else self._running(mode):
            return loop.run()

    @contextmanager
    def _running(self, mode: str) -> Iterator[None]:
        self.mode, visualizer = mode, self.visualizer
        try:
            self._is_running = True
            self.call_hook('before_run')
            self.load_or_resume()
            yield
        finally:
            self._is_running = False
            self.call_hook('after_run')
            visualizer.close()
            del self.visualizer  # A closed backend cannot be reused.

    def load_or_resume(self) -> None:
        """Restore the state in `resume_from`. The constructor loads initial weights."""
        if self._has_loaded or self.resume_from is None:
            return
        checkpoint = read_checkpoint(self.resume_from)
        if self._train_loop is None:
            load_run_weights(self.algorithm, checkpoint, self.resume_from)
        elif self.mode == 'train':  # `TrainSetup` has already loaded the weights.
            self.train_loop.load_state(checkpoint)
            self._has_loaded = True
        self.call_hook('after_load_checkpoint', checkpoint=checkpoint)

    def resume(self, *args: Any, **kwargs: Any) -> None:
        """Raise `UserError`: the checkpoint must be known when the runner is built."""
        raise UserError(
            'A runner cannot load a checkpoint after it is built. Set cfg.resume or '
            'cfg.load_from before the runner is built.'
        )

    load_checkpoint = resume  # type: ignore[assignment]

    def save_checkpoint(  # type: ignore[override]
        self, path: str | Path, filename: str = '', **extra: Any
    ) -> None:
        """Save the full state of the run. All ranks must call it.

        Args:
            path: The file to write or, as in MMEngine, its folder.
            filename: The file's name, if `path` is a folder.
            extra: More entries for the checkpoint. Values are tensors or plain data.
        """
        setup, algorithm = self.prepare_training(), self.algorithm
        checkpoint = dict(
            setup.identity,
            **extra,
            encoder=dict(
                backbone=storable(algorithm.encoder().backbone.to_config()),
                branches=describe_branches(algorithm, algorithm.backbones()),
                default_branch=algorithm.encoder_branch,
                preprocess=asdict(self.preprocess),
                imports=custom_imports(self.cfg),
            ),
            state_dict=gather_state(algorithm.state_dict()),
            **self.train_loop.state(),
        )
        self.call_hook('before_save_checkpoint', checkpoint=checkpoint)
        on_rank0(lambda: write_checkpoint(checkpoint, Path(path, filename)))


def _backbone_and_preprocess_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Select the backbone and preprocessing options.

    These are the options that the initial weights or the images could replace.
    """
    pattern = r'(model\.backbone|preprocess)(\..*)?'
    return {key: options[key] for key in options if re.fullmatch(pattern, key)}
