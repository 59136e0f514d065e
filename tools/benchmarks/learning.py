"""Train the `tiny` recipes or the papers' main ablations, and tabulate kNN top-1.

    python tools/benchmarks/learning.py --data cifar10/train --val-data cifar10/test

Each run is a `selfsup` command, timed from start to exit.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from selfsup.distributed.limits import usable_cores

METHODS = [
    *('byol', 'simsiam', 'pic', 'msn', 'simclr', 'moco', 'mocov3', 'swav', 'vicreg'),
    *('barlow_twins', 'lejepa', 'dino', 'ibot', 'dinov2', 'mae', 'supervised'),
]
RUNS = {method: [] for method in METHODS} | {
    'simsiam-no-stop-gradient': ['model.stop_gradient=False'],
    'byol-no-predictor': ['model.head.predictor=None'],
    'pic-plain-softmax': ['model.head.cosine=False'],
    'pic-no-correction': ['model.head.correct=False'],
    'pic-no-window': ["train_dataloader.sampler={'type':'EpochSampler'}"],
    'msn-no-regularisers': [
        'model.head.me_max_weight=0',
        'model.head.sinkhorn_rounds=0',
    ],
}


def run(name: str, args: argparse.Namespace) -> str:
    """Train and score one run, and return its row of the table."""
    folder = args.work_dir / name
    cores = max(1, usable_cores() // args.jobs)

    def selfsup(*arguments: object) -> float:
        """Run a command, and return its peak resident memory in GB."""
        command = [sys.executable, '-m', 'selfsup', *map(str, arguments)]
        env = {**os.environ, 'OMP_NUM_THREADS': str(cores)}
        process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f'{command} failed.')
        return usage.ru_maxrss * 1024 / 1e9

    options = list(RUNS[name])
    if cores == 1:
        options.append('train_dataloader.num_workers=0')
    flags = ['--cfg-options', *options] if options else []
    if args.epochs:
        flags += ['--epochs', args.epochs]
    config = f'{name.split("-")[0]}/tiny'
    start = time.perf_counter()
    peak = selfsup('train', config, '--data', args.data, '--work-dir', folder, *flags)
    minutes = (time.perf_counter() - start) / 60
    sets = ['--data', args.data, '--val-data', args.val_data]
    selfsup('eval', 'knn', folder, *sets, '--out', folder / 'knn.json')
    top1 = json.loads((folder / 'knn.json').read_text())['top1']
    (log,) = folder.glob('*/vis_data/scalars.json')
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    last = {key: value for row in rows for key, value in row.items()}
    spread = last.get('spread', math.nan)  # Not every method logs it.
    alarm = re.search(
        r'COLLAPSE at (step [\d,]+)', next(folder.glob('*/*.log')).read_text()
    )
    return (
        f'| {name} | {top1:.1f} | {spread:.2f} | {last["embedding_rank"]:.1f} '
        f'| {alarm[1] if alarm else "none"} of {last["step"]:,} '
        f'| {minutes:.1f} on {cores} core(s) | {peak:.1f} |'
    )


def main() -> None:
    """Print a Markdown table with one row per run."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--data', required=True)
    add('--val-data', required=True)
    add(
        '--work-dir', type=Path, default=time.strftime('work_dirs/learning_%m%d_%H%M%S')
    )
    add('--runs', nargs='+', choices=RUNS, default=METHODS)
    add('--epochs', type=float, help="the same for all runs; by default each recipe's")
    add('--jobs', type=int, default=1, help='parallel runs, which share the cores')
    args = parser.parse_args()
    print('| Run | kNN top-1 | Spread | Directions | Alarm | Minutes | GB |')
    print('|-|-|-|-|-|-|-|')
    with ThreadPoolExecutor(args.jobs) as pool:
        for row in pool.map(lambda name: run(name, args), args.runs):
            print(row, flush=True)


if __name__ == '__main__':
    main()
