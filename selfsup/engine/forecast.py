"""Predicts a run's speed and memory use from a trial of its first steps."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from mmengine.dist import get_world_size
from mmengine.hooks import Hook

from selfsup.distributed.allocator import reuse_host_memory
from selfsup.distributed.devices import free_gpu_memory
from selfsup.distributed.host_group import gather_objects
from selfsup.distributed.limits import (
    cores_per_rank,
    free_host_memory,
    process_memory,
    reset_peak_memory,
)
from selfsup.distributed.ranks import local_world_size
from selfsup.engine.batches import make_batch
from selfsup.engine.runner import SelfSupRunner
from selfsup.ops.precision import full_fp32

_LOADED_IMAGES = 64
_MAX_MEMORY_FRACTION = 0.85  # The fraction of free memory that a trial batch may use.
_TRIAL_STEPS = {'cuda': 6, 'cpu': 2}  # The first step compiles and tunes kernels.


class _Trial(NamedTuple):
    """The cost of one step at one batch size.

    Attributes:
        images: The images per rank.
        chunk_size: The images whose activations are in memory at the same time.
        seconds: The duration of the step.
        peak: The peak memory of a rank, in bytes.
    """

    images: int
    chunk_size: int
    seconds: float
    peak: float


class Memory(NamedTuple):
    """The memory that a run needs and the memory that is available, in bytes."""

    needed: float
    free: float


@dataclass(frozen=True)
class Forecast:
    """The predicted time and memory of one training step at the full batch size.

    Attributes:
        model_seconds: The time for forward, backward and the update.
        loader_seconds: The time to load one batch.
        shares_cores: Whether the loader and the model cannot overlap, as on a CPU.
        tried: The largest batch size per rank that was actually run.
        host: The memory of one node, for all its ranks and their loaders.
        gpu: The memory of one GPU, or None on a CPU.
    """

    model_seconds: float
    loader_seconds: float
    shares_cores: bool
    tried: int
    host: Memory
    gpu: Memory | None

    @property
    def step_seconds(self) -> float:
        """The time per step, including data loading."""
        both = (self.model_seconds, self.loader_seconds)
        return sum(both) if self.shares_cores else max(both)


def forecast(runner: SelfSupRunner, seconds: float) -> Forecast:
    """Predict a run's speed and memory by training `runner` for a few steps.

    All ranks must call it, and the runner cannot be used for real training afterwards.
    A GPU runs the real batch size. A CPU may be too slow for that, so it times smaller
    batches for about `seconds`, and then runs the training loop with one of them.
    """
    stream, ranks = runner.setup.stream, local_world_size()
    images = stream.batch_size // get_world_size()
    free = min(gather_objects(free_host_memory() + ranks * process_memory('VmRSS')))
    loader_bytes = stream.loader.node_bytes + stream.cached * stream.decoded_bytes
    loader_seconds = images * _seconds_per_image(runner)
    if runner.device.type == 'cuda':
        free_on_gpu = min(gather_objects(free_gpu_memory(runner.device)))
        torch.cuda.reset_peak_memory_stats()
        step_seconds, tried = _run_first_steps(runner), images
        gpu = Memory(max(gather_objects(torch.cuda.max_memory_reserved())), free_on_gpu)
        peak = max(gather_objects(process_memory('VmHWM')))
    else:
        with full_fp32(runner.setup.plan.precision), reuse_host_memory(runner.device):
            trials = _try_batches(
                runner, images, seconds, _MAX_MEMORY_FRACTION * free / ranks
            )
        _, _, step_seconds, peak = _extrapolate(runner, trials, images)
        tried, gpu = trials[-1].images, None
        _shrink_batch(runner, trials[0].images)
        _run_first_steps(runner)
    shares_cores = gpu is None or not stream.workers
    host = Memory(ranks * peak + loader_bytes, free)
    return Forecast(step_seconds, loader_seconds, shares_cores, tried, host, gpu)


class _StepTimer(Hook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_train_iter(self, runner: SelfSupRunner, **step: Any) -> None:
        self._start = time.perf_counter()

    def after_train_iter(self, runner: SelfSupRunner, **step: Any) -> None:
        if runner.device.type == 'cuda':
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


def _run_first_steps(runner: SelfSupRunner) -> float:
    """Run the real loop with its loader and hooks, and return the seconds per step."""
    loop = runner.train_loop
    steps = _TRIAL_STEPS[runner.device.type]
    loop.max_iters = min(loop.max_iters, steps)
    # In fp16, all of these steps may overflow while the loss scale drops.
    loop.needs_an_update = not runner.setup.optim_wrapper.loss_scale.enabled
    runner.register_hook(timer := _StepTimer(), 'HIGHEST')
    runner.train()
    return max(gather_objects(min(timer.seconds)))


def _seconds_per_image(runner: SelfSupRunner) -> float:
    """Return the loading time per image after the first epoch, on one rank's cores."""
    stream, threads = runner.setup.stream, torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        if stream.cached:
            stream.first_images(_LOADED_IMAGES)
        start = time.perf_counter()
        count = len(stream.first_images(_LOADED_IMAGES).index)
        elapsed = time.perf_counter() - start
    finally:
        torch.set_num_threads(threads)
    cores = max(1, min(stream.loader.workers, cores_per_rank()))
    return max(gather_objects(elapsed)) / count / cores


def _try_batches(
    runner: SelfSupRunner, images: int, seconds: float, max_bytes: float
) -> list[_Trial]:
    """Double the batch until it reaches `images`, or time or memory would run out."""
    groups = (runner.algorithm.norm_groups or get_world_size()) // get_world_size()
    chunks = 2 if runner.setup.chunking.micro_batch else 1
    trials = [
        _time_step(
            runner, min(2 * runner.setup.plan.accumulate * groups * chunks, images)
        )
    ]
    while (size := trials[-1].images) < images:
        larger = _extrapolate(runner, trials, min(2 * size, images))
        seconds -= 2 * trials[-1].seconds
        if len(trials) > 1 and (
            2 * larger.seconds > seconds or larger.peak > max_bytes
        ):
            break
        trials.append(_time_step(runner, larger.images))
    return trials


def _chunk_size(runner: SelfSupRunner, images: int) -> int:
    """Return the chunk size for a trial batch of `images` images.

    If the full batch is chunked, the trial batch is too, because chunking costs time.
    """
    part = images // runner.setup.plan.accumulate
    chunk = runner.setup.chunking.micro_batch
    return min(chunk, math.ceil(part / 2)) if chunk else part


def _shrink_batch(runner: SelfSupRunner, images: int) -> None:
    runner.setup.stream.shorten_batches(images)
    if runner.setup.chunking.micro_batch:
        chunk_size = _chunk_size(runner, images)
        replace(runner.setup.chunking, micro_batch=chunk_size).apply(runner.algorithm)


def _time_step(runner: SelfSupRunner, images: int) -> _Trial:
    loop = runner.train_loop
    _shrink_batch(runner, images)
    raw = runner.setup.stream.first_images(images)
    runner.model.train()
    reset_peak_memory()
    times: list[float] = []
    # Repeat, because the first step at a new size allocates memory and builds kernels.
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 8):
        start = time.perf_counter()
        batch = make_batch(raw, runner.preprocess, runner.device)
        loop.step(batch, loop.sync(raw).images, waited=0)
        times.append(max(gather_objects(time.perf_counter() - start)))
    peak = max(gather_objects(process_memory('VmHWM')))
    return _Trial(images, _chunk_size(runner, images), min(times), peak)


def _extrapolate(runner: SelfSupRunner, trials: list[_Trial], images: int) -> _Trial:
    """Extrapolate the last two trials linearly to a batch of `images` images."""
    first, last = [_Trial(0, 0, 0, 0), *trials][-2:]
    chunk_size, extra_images = _chunk_size(runner, images), images - last.images
    # The slope has a lower bound, so timing noise cannot make extra images look free.
    slope = (last.seconds - first.seconds) / (last.images - first.images)
    seconds = last.seconds + extra_images * max(slope, last.seconds / last.images / 2)
    growth = max(0, last.peak - first.peak) / max(1, last.chunk_size - first.chunk_size)
    views = runner.samples.views.values()
    input_bytes = 4 * len(runner.preprocess.mean) * sum(c * h * w for c, h, w in views)
    peak = (
        last.peak + (chunk_size - last.chunk_size) * growth + extra_images * input_bytes
    )
    return _Trial(images, chunk_size, seconds, peak)
