"""Predicting a run's speed and memory from a rehearsal of its first steps."""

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
    own_memory,
    restart_peak_memory,
)
from selfsup.distributed.ranks import local_ranks
from selfsup.engine.batches import make_batch
from selfsup.engine.runner import SelfSupRunner
from selfsup.ops.precision import full_fp32

_LOADED_IMAGES = 64
_HEADROOM = 0.85  # of the memory, which a trial batch may be expected to take
_REHEARSED_STEPS = {'cuda': 6, 'cpu': 2}  # The first compiles, and tunes kernels.


class _Trial(NamedTuple):
    """A step on `images` for each rank, with the activations of `held` at a time."""

    images: int
    held: int
    seconds: float
    peak: float


class Memory(NamedTuple):
    needed: float
    free: float


@dataclass(frozen=True)
class Forecast:
    """Seconds for a whole step, and bytes.

    Attributes:
        tried: The largest batch per rank that was run.
        shares_cores: Whether loader and model take turns, as on a CPU.
        host: The memory of a node, for all its ranks and their loaders.
        gpu: The memory of one GPU.
    """

    model_seconds: float
    loader_seconds: float
    shares_cores: bool
    tried: int
    host: Memory
    gpu: Memory | None

    @property
    def step_seconds(self) -> float:
        both = (self.model_seconds, self.loader_seconds)
        return sum(both) if self.shares_cores else max(both)


def forecast(runner: SelfSupRunner, seconds: float) -> Forecast:
    """Train `runner` for a few steps, which spoils it. All ranks call this.

    A GPU runs the real batch. A CPU may be too slow for that: it times smaller batches
    for about `seconds`, and then runs one of them.
    """
    stream, ranks = runner.setup.stream, local_ranks()
    images = stream.batch_size // get_world_size()
    free = min(gather_objects(free_host_memory() + ranks * own_memory('VmRSS')))
    loading = stream.loader.node_bytes + stream.cached * stream.decoded_bytes
    loader_seconds = images * _seconds_per_image(runner)
    if runner.device.type == 'cuda':
        free_on_gpu = min(gather_objects(free_gpu_memory(runner.device)))
        torch.cuda.reset_peak_memory_stats()
        step_seconds, tried = _rehearse(runner), images
        gpu = Memory(max(gather_objects(torch.cuda.max_memory_reserved())), free_on_gpu)
        peak = max(gather_objects(own_memory('VmHWM')))
    else:
        with full_fp32(runner.setup.plan.precision), reuse_host_memory(runner.device):
            trials = _try_batches(runner, images, seconds, _HEADROOM * free / ranks)
        _, _, step_seconds, peak = _extrapolated(runner, trials, images)
        tried, gpu = trials[-1].images, None
        _shorten(runner, trials[0].images)
        _rehearse(runner)
    shares_cores = gpu is None or not stream.workers
    host = Memory(ranks * peak + loading, free)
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


def _rehearse(runner: SelfSupRunner) -> float:
    """Run the real loop with its loader and hooks, and return a step's seconds."""
    loop = runner.train_loop
    steps = _REHEARSED_STEPS[runner.device.type]
    loop.max_iters = min(loop.max_iters, steps)
    # fp16's first steps may all overflow while its loss scale comes down.
    loop.needs_an_update = not runner.setup.optim_wrapper.loss_scale.enabled
    runner.register_hook(timer := _StepTimer(), 'HIGHEST')
    runner.train()
    return max(gather_objects(min(timer.seconds)))


def _seconds_per_image(runner: SelfSupRunner) -> float:
    """Time the loader as in a later epoch, over the cores that a rank's may use."""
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
    runner: SelfSupRunner, images: int, seconds: float, most_bytes: float
) -> list[_Trial]:
    """Double the batch until it is whole, or time or memory would run out."""
    groups = (runner.algorithm.norm_groups or get_world_size()) // get_world_size()
    chunks = 2 if runner.setup.chunking.micro_batch else 1
    trials = [
        _try(runner, min(2 * runner.setup.plan.accumulate * groups * chunks, images))
    ]
    while (size := trials[-1].images) < images:
        larger = _extrapolated(runner, trials, min(2 * size, images))
        seconds -= 2 * trials[-1].seconds
        if len(trials) > 1 and (
            2 * larger.seconds > seconds or larger.peak > most_bytes
        ):
            break
        trials.append(_try(runner, larger.images))
    return trials


def _held(runner: SelfSupRunner, images: int) -> int:
    """Chunk a trial batch too if the whole one is chunked, since that costs time."""
    part, chunk = (
        images // runner.setup.plan.accumulate,
        runner.setup.chunking.micro_batch,
    )
    return min(chunk, -(-part // 2)) if chunk else part


def _shorten(runner: SelfSupRunner, images: int) -> None:
    runner.setup.stream.shorten_batches(images)
    if runner.setup.chunking.micro_batch:
        held = _held(runner, images)
        replace(runner.setup.chunking, micro_batch=held).apply(runner.algorithm)


def _try(runner: SelfSupRunner, images: int) -> _Trial:
    loop = runner.train_loop
    _shorten(runner, images)
    raw = runner.setup.stream.first_images(images)
    runner.model.train()
    restart_peak_memory()
    times: list[float] = []
    # The first step at a size pays for new memory and kernels.
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 8):
        start = time.perf_counter()
        batch = make_batch(raw, runner.preprocess, runner.device)
        loop.step(batch, loop.sync(raw).images, waited=0)
        times.append(max(gather_objects(time.perf_counter() - start)))
    peak = max(gather_objects(own_memory('VmHWM')))
    return _Trial(images, _held(runner, images), min(times), peak)


def _extrapolated(runner: SelfSupRunner, trials: list[_Trial], images: int) -> _Trial:
    """Continue the line through the last two trials."""
    first, last = [_Trial(0, 0, 0, 0), *trials][-2:]
    held, more = _held(runner, images), images - last.images
    # Noise must not make more images free.
    slope = (last.seconds - first.seconds) / (last.images - first.images)
    seconds = last.seconds + more * max(slope, last.seconds / last.images / 2)
    growth = max(0, last.peak - first.peak) / max(1, last.held - first.held)
    views = runner.samples.views.values()
    inputs = 4 * len(runner.preprocess.mean) * sum(c * h * w for c, h, w in views)
    peak = last.peak + (held - last.held) * growth + more * inputs
    return _Trial(images, held, seconds, peak)
