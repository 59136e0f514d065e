"""One timed run of one benchmark job, in its own process."""

import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module

import cv2
import psutil
import torch


@dataclass(frozen=True)
class Trial:
    """The settings of one timed run.

    Attributes:
        module: The module in `contestants` that implements the job.
        job: The function to call in that module.
        recipe: A shipped config's name, or a timm model's name.
        warmup_steps: The number of steps before timing starts.
        seconds: The minimum time to measure for.
        in_memory: For selfsup, read the images from its cache.
        mixed_precision: For the other libraries, use bf16 autocast.
        options: For selfsup, config overrides by dotted key.
    """

    module: str
    job: str
    recipe: str
    data: str
    batch_size: int
    workers: int
    warmup_steps: int
    seconds: float
    in_memory: bool = False
    mixed_precision: bool = False
    val_data: str = ''
    options: dict[str, object] = field(default_factory=dict)


Result = dict[str, float]
# The linear sweep: BYOL's learning rates at batch size 256, and the held-out fraction.
RATES, HELD_OUT = (0.05, 0.1, 0.2, 0.3, 0.4), 0.1


class Stopwatch:
    """Measures speed from the end of the warm-up steps, and peak memory."""

    result: Result

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.steps = -trial.warmup_steps
        self.start = 0.0

    def tick(self) -> bool:
        """Record the end of a step, and return whether `result` is ready."""
        self.steps += 1
        if self.steps == 0:
            self.start = time_once_idle()
        if self.steps < 3 or time.perf_counter() - self.start < self.trial.seconds:
            return False
        self.result = _result(self.steps * self.trial.batch_size, self.start)
        return True

    @staticmethod
    def time_job(job: Callable[[], int]) -> Result:
        """Time `job` from start to end. `job` returns the number of images it used."""
        start = time.perf_counter()
        return _result(job(), start)

    def time(self, steps: Iterable[object]) -> Result:
        """Iterate over `steps` until the measurement is complete, and return it."""
        for _ in steps:
            if self.tick():
                break
        return self.result


def _result(images: int, start: float) -> Result:
    seconds = time_once_idle() - start
    # The kernel tracks the peak for us; polling it would slow the trial.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    workers = sum(w.memory_full_info().uss for w in psutil.Process().children())
    return {
        'images_per_s': images / seconds,
        'host_bytes': peak + workers,
        'gpu_bytes': torch.cuda.max_memory_allocated(),
    }


def time_once_idle() -> float:
    """Wait for queued GPU work, and then return `time.perf_counter()`."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    """Run the trial given as JSON in `sys.argv[1]`, and print its result as JSON."""
    trial = Trial(**json.loads(sys.argv[1]))
    if trial.job == 'views':
        torch.set_num_threads(1)
        cv2.setNumThreads(0)
    job = getattr(import_module(f'contestants.{trial.module}'), trial.job)
    print(json.dumps(job(trial)))


if __name__ == '__main__':
    # Like ours, the peers' workers are forked. Python's default is slower to start.
    multiprocessing.set_start_method('fork')
    main()
