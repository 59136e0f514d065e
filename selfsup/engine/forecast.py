"""Foretelling a run's speed and memory from a few steps on smaller batches."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from selfsup.engine.process import memory_reused
from selfsup.engine.runner import SelfSupRunner
from selfsup.environment import (
    host_memory,
    local_ranks,
    own_memory,
    restart_peak_memory,
    usable_cores,
)
from selfsup.models.layers import Branch
from selfsup.ops.collectives import gather_objects, world_size
from selfsup.ops.precision import full_fp32

_LOADED_IMAGES = 64
_HEADROOM = 0.85  # of the memory, which a trial batch may be expected to take


class _Trial(NamedTuple):
    """A step on `images` for each rank, with the activations of `held` at a time."""

    images: int
    held: int
    seconds: float
    peak: float


@dataclass(frozen=True)
class Forecast:
    """Seconds for a whole step, and bytes on a GPU or else on a node.

    Attributes:
        tried: The largest batch per rank that was run.
        shares_cores: Whether loader and model take turns, as on a CPU.
    """

    model_seconds: float
    loader_seconds: float
    shares_cores: bool
    tried: int
    needed_bytes: float
    free_bytes: float

    @property
    def step_seconds(self) -> float:
        both = (self.model_seconds, self.loader_seconds)
        return sum(both) if self.shares_cores else max(both)


def forecast(runner: SelfSupRunner, seconds: float) -> Forecast:
    """Train `runner` for about `seconds`, which spoils it. All ranks call this."""
    stream, on_cpu = runner.stream, runner.device.type == 'cpu'
    images, sharers = stream.batch_size // world_size(), local_ranks() if on_cpu else 1
    if on_cpu:
        free = host_memory() + sharers * own_memory('VmRSS')
    else:
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    free = min(gather_objects(free))
    loader_seconds = images * _seconds_per_image(runner)
    with (
        full_fp32(runner.plan.precision),
        memory_reused(runner.device),
        torch.compiler.set_stance('force_eager'),
    ):
        trials = _try_batches(runner, images, seconds, _HEADROOM * free / sharers)
    whole = _extrapolated(runner, trials, images)
    needed = whole.peak * sharers
    if on_cpu:
        needed += stream.cached * stream.decoded_bytes
        needed += sharers * (2 * stream.workers + 2) * images * stream.view_bytes
    shared = on_cpu or not stream.workers
    return Forecast(
        whole.seconds, loader_seconds, shared, trials[-1].images, needed, free
    )


def _seconds_per_image(runner: SelfSupRunner) -> float:
    """Time the loader as in a later epoch, over the cores that a rank's may use."""
    stream, threads = runner.stream, torch.get_num_threads()
    indices = stream.sampler.batch(0)[: _LOADED_IMAGES * world_size()]
    torch.set_num_threads(1)
    try:
        if stream.cached:
            stream.load((indices, 0))
        start = time.perf_counter()
        count = len(stream.load((indices, 0))['index'])
        elapsed = time.perf_counter() - start
    finally:
        torch.set_num_threads(threads)
    cores = max(1, min(stream.workers, usable_cores() // local_ranks()))
    return max(gather_objects(elapsed)) / count / cores


def _try_batches(
    runner: SelfSupRunner, images: int, seconds: float, most_bytes: float
) -> list[_Trial]:
    """Double the batch until it is whole, or time or memory would run out."""
    groups = (runner.algorithm.norm_groups or world_size()) // world_size()
    size = 2 * runner.plan.accumulate * groups * (2 if runner.plan.micro_batch else 1)
    trials = [_try(runner, min(size, images))]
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
    part, chunk = images // runner.plan.accumulate, runner.plan.micro_batch
    return min(chunk, -(-part // 2)) if chunk else part


def _try(runner: SelfSupRunner, images: int) -> _Trial:
    loop, on_gpu = runner.train_loop, runner.device.type == 'cuda'
    for branch in runner.algorithm.modules():
        if isinstance(branch, Branch) and branch.micro_batch:
            branch.micro_batch = _held(runner, images)
    raw = runner.stream.load(
        (runner.stream.sampler.batch(0)[: images * world_size()], 0)
    )
    runner.model.train()
    torch.cuda.reset_peak_memory_stats() if on_gpu else restart_peak_memory()
    times: list[float] = []
    # The first step at a size pays for new memory and kernels.
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 8):
        start = time.perf_counter()
        loop.step(loop.on_device(raw), loop.agree(raw).images, waited=0)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(max(gather_objects(time.perf_counter() - start)))
    peak = torch.cuda.max_memory_reserved() if on_gpu else own_memory('VmHWM')
    return _Trial(images, _held(runner, images), min(times), max(gather_objects(peak)))


def _extrapolated(runner: SelfSupRunner, trials: list[_Trial], images: int) -> _Trial:
    """Continue the line through the last two trials."""
    first, last = [_Trial(0, 0, 0, 0), *trials][-2:]
    held, more = _held(runner, images), images - last.images
    # Noise must not make more images free.
    slope = (last.seconds - first.seconds) / (last.images - first.images)
    seconds = last.seconds + more * max(slope, last.seconds / last.images / 2)
    growth = max(0, last.peak - first.peak) / max(1, last.held - first.held)
    views = runner.stream.views.values()
    inputs = 4 * len(runner.preprocess.mean) * sum(c * h * w for c, h, w in views)
    peak = last.peak + (held - last.held) * growth + more * inputs
    return _Trial(images, held, seconds, peak)
