"""Measure `selfsup train`'s startup time and memory on lists of millions of images.

    python tools/benchmarks/list_scale.py --data FOLDER_OF_SMALL_IMAGES

Symlinks give each line a unique path, as long as those of ImageNet-21k. Memory is the
proportional set size (PSS) of all processes, so shared pages count once.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from selfsup.datasets import ImageFolder

_FILES_PER_CLASS = 650


def write_list(data: str, folder: Path, lines: int) -> Path:
    """Write a list file of `lines` symlinks to images in `data`, and return it."""
    images, pool = ImageFolder(data), folder / 'pool'
    pool.mkdir()
    for number in range(_FILES_PER_CLASS):
        source = Path(images.path(number % len(images))).absolute()
        (pool / f'n00000000_{number:05}.JPEG').symlink_to(source)
    with (folder / 'train.txt').open('w') as file:
        for label, first in enumerate(range(0, lines, _FILES_PER_CLASS)):
            (folder / f'n{label:08}').symlink_to(pool)
            numbers = range(min(_FILES_PER_CLASS, lines - first))
            file.writelines(
                f'n{label:08}/n00000000_{n:05}.JPEG {label}\n' for n in numbers
            )
    return folder / 'train.txt'


def gigabytes(run: psutil.Process) -> float:
    """Return the PSS of `run` and all its child processes, in GB."""
    total = 0
    for process in (run, *run.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e9


def measure(list_file: Path, steps: int) -> tuple[float, list[float]]:
    """Return the seconds until the first step, and the GB used at each logged step."""
    options = ['train_dataloader.num_workers=8', 'train_dataloader.cache_gb=0']
    command = [sys.executable, '-u', '-m', 'selfsup', 'train', 'simsiam/tiny']
    command += [
        '--data',
        list_file,
        '--work-dir',
        list_file.parent / 'run',
        '--epochs',
        '99',
    ]
    start, seconds, memory = time.perf_counter(), 0.0, []
    run = psutil.Popen([*command, '--cfg-options', *options], stdout=subprocess.PIPE)
    for line in run.stdout:
        if step := re.search(rb' step (\d+)/', line):
            seconds = seconds or time.perf_counter() - start
            memory.append(gigabytes(run))
            if int(step[1]) >= steps:
                break
    for process in (*run.children(recursive=True), run):
        process.kill()
    return seconds, memory


def main() -> None:
    """Print the measurements for each list length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--data', required=True)
    parser.add_argument(
        '--lines', type=int, nargs='+', default=[14_000, 1_400_000, 14_000_000]
    )
    parser.add_argument('--steps', type=int, default=600)
    args = parser.parse_args()
    for lines in args.lines:
        with tempfile.TemporaryDirectory() as folder:
            seconds, memory = measure(
                write_list(args.data, Path(folder), lines), args.steps
            )
        shown = ' '.join(f'{value:.2f}' for value in memory)
        print(f'{lines:>11,} lines: first step after {seconds:.1f} s; GB: {shown}')


if __name__ == '__main__':
    main()
