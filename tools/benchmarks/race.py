"""Compare lightly's CIFAR recipes with selfsup's, given a third of lightly's time.

    python tools/benchmarks/race.py --data cifar10/train --val-data cifar10/test

Both train the network of the `tiny` recipes in bf16 on the same cores, and are
evaluated by `selfsup eval knn`. selfsup is timed for the entire command, and lightly
only for its training loop.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from selfsup.distributed.limits import usable_cores

HERE = Path(__file__).resolve().parent
_START_SECONDS, _MARGIN = 10, 0.9  # used to fit selfsup's epochs to its time budget


def race(method: str, args: argparse.Namespace) -> str:
    """Train `method` with lightly and with selfsup, and return their table rows."""
    cores = max(1, usable_cores() // args.jobs)
    workers = cores if cores > 1 else 0
    folder = args.work_dir / method
    folder.mkdir(parents=True)

    def python(*arguments: object) -> str:
        path = os.pathsep.join([str(HERE), str(HERE.parents[1])])
        env = {**os.environ, 'OMP_NUM_THREADS': str(cores), 'PYTHONPATH': path}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def top1(weights: Path) -> float:
        sets = ['--data', args.data, '--val-data', args.val_data]
        python(
            '-m', 'selfsup', 'eval', 'knn', weights, *sets, '--out', folder / 'knn.json'
        )
        return json.loads((folder / 'knn.json').read_text())['top1']

    job = [method, args.data, 60 * args.minutes, workers, folder / 'lightly.pth']
    epochs = float(python('-m', 'contestants.peer_lightly_cifar', *job).split()[-1])
    rows = [
        f'| {method} | lightly | {args.minutes} | {epochs:.1f} | {top1(job[-1]):.1f} |'
    ]

    config = f'{method}/{args.recipe}'
    options = {'train_dataloader.num_workers': workers}
    check_args = dict(
        data=args.data,
        epochs=1,
        seconds=8,
        cfg_options=options,
        out=str(folder / 'views.jpg'),
    )
    hours = python(
        '-c',
        f'import selfsup; print(selfsup.check({config!r}, **{check_args!r})["hours"])',
    )
    for divisor in args.shares:
        seconds = _MARGIN * 60 * args.minutes / divisor - _START_SECONDS
        epochs = round(seconds / 3600 / float(hours.split()[-1]), 1)
        command = ['train', config, '--data', args.data, '--epochs', epochs]
        command += ['--work-dir', run := folder / f'ours_{divisor}', '--cfg-options']
        start = time.perf_counter()
        python('-m', 'selfsup', *command, f'train_dataloader.num_workers={workers}')
        minutes = (time.perf_counter() - start) / 60
        rows.append(f'| | `{config}` | {minutes:.1f} | {epochs} | {top1(run):.1f} |')
    return '\n'.join(rows)


def main() -> None:
    """Print a Markdown table for BYOL and SimSiam."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--data', required=True)
    add('--val-data', required=True)
    add('--work-dir', type=Path, default=time.strftime('work_dirs/race_%m%d_%H%M%S'))
    add('--minutes', type=float, default=15, help="lightly's training time")
    add('--shares', type=int, nargs='+', default=[3], help='selfsup gets 1/N of it')
    add('--recipe', default='tiny', help="the name of selfsup's recipe")
    add('--jobs', type=int, default=1, help='parallel methods, which share the cores')
    args = parser.parse_args()
    print('| Method | Recipe | Minutes | Epochs | kNN top-1 |\n|-|-|-|-|-|')
    with ThreadPoolExecutor(args.jobs) as pool:
        for rows in pool.map(lambda method: race(method, args), ['byol', 'simsiam']):
            print(rows, flush=True)


if __name__ == '__main__':
    main()
