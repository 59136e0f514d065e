"""Score public weights before and after adapting and distilling, and print the table.

    python tools/benchmarks/adapt.py --sets FOLDER --peer-python ENV/bin/python

FOLDER holds `steel`, `fashion`, `flowers17` and `cifar10`, each with class folders in
`train` and `val`. A run trains on `train`, and is timed from start to exit. Results
are kept in --work-dir, so a repeated command does only what is missing.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import selfsup
from selfsup.datasets import ImageFolder
from selfsup.datasets.splits import sample
from selfsup.distributed.limits import usable_cores
from selfsup.evaluation.report.accuracy import L2
from selfsup.metrics.knn import KNN
from selfsup.metrics.logistic import Solver, centre_and_normalize

WEIGHTS = {
    'DINOv2-S': 'hf:facebook/dinov2-small',
    'ResNet-18': 'timm:resnet18.a1_in1k',
    'untrained ViT-S': 'random:msn/vit_s',
    'untrained ConvNet': 'random:distill/tiny',
}
SHOTS, DRAWS = 5, 20
SOLVER = Solver(intercept=False, tolerance=1e-4, max_iter=300)
PEER = 'lightly-train'


@dataclass(frozen=True)
class Row:
    """One recipe on one set.

    Attributes:
        data: The set that is scored.
        start, teacher: Keys of `WEIGHTS`.
        labels: Whether the run gets the labels of its training images.
        source: The set to train on, if it is not `data`.
        images: A limit on the number of training images.
        seeds: How many runs to average.
    """

    recipe: str
    start: str
    data: str
    teacher: str | None = None
    size: int = 98
    labels: bool = False
    source: str | None = None
    images: int | None = None
    epochs: int | None = None
    seeds: int = 1

    @property
    def title(self) -> str:
        """The recipe, with each setting that is not the usual one."""
        parts = [
            self.recipe,
            self.teacher and f'from {self.teacher}',
            self.labels and 'with labels',
            self.source and f'trained on {self.source}',
            self.images and f'{self.images} images',
            self.epochs and f'{self.epochs} epochs',
            self.size != 98 and f'{self.size} px',
        ]
        return ', '.join(filter(None, parts))

    @property
    def name(self) -> str:
        """A file name for the row."""
        return re.sub(r'\W+', '_', f'{self.title} {self.start} {self.data}')


def rows() -> Iterator[Row]:
    """Yield the rows of the table."""
    for start in ('DINOv2-S', 'ResNet-18'):
        for data in ('steel', 'fashion', 'flowers17'):
            yield Row('simclr/adapt', start, data, seeds=3)
        yield Row('simclr/adapt', start, 'flowers17', labels=True)
        yield Row('simclr/adapt', start, 'steel', source='flowers17')  # null experiment
    yield Row('simclr/adapt', 'DINOv2-S', 'steel', size=224, images=600)
    for data in ('steel', 'flowers17'):
        yield Row('distill/adapt', 'ResNet-18', data, 'DINOv2-S', seeds=3)
    yield Row('distill/adapt', 'ResNet-18', 'steel', 'untrained ViT-S')  # null as well
    yield Row(PEER, 'ResNet-18', 'steel', 'DINOv2-S', epochs=10)
    yield Row('distill/adapt', 'ResNet-18', 'steel', 'DINOv2-S', epochs=1)
    yield Row('distill/tiny', 'untrained ConvNet', 'cifar10', 'DINOv2-S', size=32)
    for method in ('simclr', 'byol', 'simsiam', 'pic', 'msn', 'dinov2'):
        yield Row(f'{method}/adapt', 'DINOv2-S', 'fashion', size=56)


class Benchmark:
    """Trains and scores rows, and keeps the results in the work dir."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.sets, self.work_dir = args.sets.absolute(), args.work_dir.absolute()
        self.peer_python = args.peer_python
        self.work_dir.mkdir(parents=True, exist_ok=True)

    def score(self, weights: Any, row: Row, branch: str | None = None) -> list[float]:
        """Return the five-shot and the kNN top-1 on the row's `val` images."""
        how: Any = dict(image_size=row.size, branch=branch)
        train, val = (
            selfsup.embed(weights, self.sets / row.data / half, **how)
            for half in ('train', 'val')
        )
        bank, queries = (torch.from_numpy(each['features']) for each in (train, val))
        labels, truth = (torch.from_numpy(each['labels']) for each in (train, val))
        x, test = centre_and_normalize(bank), centre_and_normalize(queries)
        generator, accuracies = np.random.default_rng(0), []
        for _ in range(DRAWS):
            members = (np.flatnonzero(labels == each) for each in labels.unique())
            drawn = np.concatenate([generator.permutation(m)[:SHOTS] for m in members])
            (fit,) = SOLVER.path(x[drawn], labels[drawn], len(train['classes']), [L2])
            accuracies.append(fit.score(test, truth)['top1'])
        knn = KNN().score(bank, labels, queries, truth)['top1']
        return [statistics.fmean(accuracies), knn]

    def file(self, row: Row, seed: int | None) -> Path:
        """Return the file for a run's result. With no seed, it is for its start."""
        start = Row('start', row.start, row.data, size=row.size)
        name = start.name if seed is None else f'{row.name}_{seed}'
        return self.work_dir / f'{name}.json'

    def measure(self, row: Row, seed: int) -> None:
        """Train and score one run and its start, unless that has been done."""
        # Pretrained weights only: an untrained start would need its BN statistics.
        if not (file := self.file(row, None)).exists() and 'untrained' not in row.start:
            file.write_text(json.dumps(self.score(WEIGHTS[row.start], row)))
        if (file := self.file(row, seed)).exists():
            return
        own = replace(row, data=row.source or row.data, source=None)
        folder, result = self.work_dir / f'{own.name}_{seed}', {}
        if row.source:
            self.measure(own, seed)
            result['scores'] = self.score(folder, row, self._trained_branch(folder))
        else:
            result['seconds'] = self._train(row, seed, folder)
            result['cores'] = usable_cores()
            weights = folder / 'student' if row.recipe == PEER else folder
            result['scores'] = self.score(weights, row)
            if row.recipe != PEER and (branch := self._trained_branch(folder)):
                result['unblended'] = self.score(folder, row, branch)
        file.write_text(json.dumps(result))

    def _trained_branch(self, folder: Path) -> str | None:
        """Return 'trained' if the run's result is not its trained weights."""
        log = ''.join(path.read_text() for path in folder.glob('*/*.log'))
        return 'trained' if re.search('The start wins|The result keeps', log) else None

    def _train(self, row: Row, seed: int, folder: Path) -> float:
        """Run a row's command, and return its seconds."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        data = self.sets / row.data / 'train'
        if row.recipe == PEER:
            command = self._peer_command(row, data, folder)
        else:
            if not row.labels:
                images = ImageFolder(data)
                images = sample(images, row.images or len(images))
                paths = (f'{data / images.path(n)}\n' for n in range(len(images)))
                (data := folder.with_suffix('.txt')).write_text(''.join(paths))
            command = [sys.executable, '-m', 'selfsup', 'train', row.recipe]
            command += ['--data', data, '--work-dir', folder, '--seed', seed]
            if 'untrained' not in row.start:
                command += ['--init', WEIGHTS[row.start], '--image-size', row.size]
            command += ['--teacher', WEIGHTS[row.teacher]] if row.teacher else []
            command += ['--epochs', row.epochs] if row.epochs else []
            if seed:  # Only the first run is timed, and the monitor only logs.
                command += ['--cfg-options', 'default_hooks.monitor=None']
        start = time.perf_counter()
        subprocess.run([*map(str, command)], check=True, stdout=sys.stderr)
        return time.perf_counter() - start

    def _peer_command(self, row: Row, data: Path, folder: Path) -> list[Any]:
        for name, role in ((row.start, 'student'), (row.teacher, 'teacher')):
            selfsup.convert(WEIGHTS[name], 'timm', folder / role, image_size=row.size)
        script = Path(__file__).parent / 'contestants' / 'peer_lightly_train.py'
        return [self.peer_python, '-I', script, data, folder, row.size, row.epochs]

    def line(self, row: Row) -> str | None:
        """Return a row of the table, or None if it has no results."""
        files = (self.file(row, seed) for seed in range(row.seeds))
        if not (runs := [json.loads(f.read_text()) for f in files if f.exists()]):
            return None
        start, cells = self.file(row, None), []
        for column in (0, 1):
            after = [run['scores'][column] for run in runs]
            cell = f'{statistics.fmean(after):.1f}'
            cell += f' ± {statistics.stdev(after):.1f}' if len(runs) > 1 else ''
            if any('unblended' in run for run in runs):
                raw = (run.get('unblended', run['scores'])[column] for run in runs)
                cell += f' ({statistics.fmean(raw):.1f})'
            if start.exists():
                cell = f'{json.loads(start.read_text())[column]:.1f} → {cell}'
            cells.append(cell)
        is_timed = self.file(row, 0).exists() and not row.source
        seconds = (
            '{seconds:.0f} on {cores} core(s)'.format(**runs[0]) if is_timed else ''
        )
        parts = [row.title, row.start, row.data, *cells, str(len(runs)), seconds]
        return f'| {" | ".join(parts)} |'


def main() -> None:
    """Run what is missing, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--sets', type=Path, required=True)
    add('--work-dir', type=Path, default=Path('work_dirs/adapt_benchmark'))
    add('--peer-python', help=f'the interpreter of an environment with {PEER} and timm')
    add('--only', default='', help='run only the rows whose `name` matches this regex')
    add('--seeds', type=int, nargs='*', default=[0, 1, 2], help='the seeds to run')
    args = parser.parse_args()
    benchmark = Benchmark(args)
    with redirect_stdout(sys.stderr):
        for seed in args.seeds:
            for row in rows():
                can_run = seed < row.seeds and (row.recipe != PEER or args.peer_python)
                if can_run and re.search(args.only, row.name):
                    benchmark.measure(row, seed)
    print('| Recipe | Start | Set | Five-shot top-1 | kNN top-1 | Seeds | Seconds |')
    print('|-|-|-|-|-|-|-|')
    print('\n'.join(filter(None, map(benchmark.line, rows()))))


if __name__ == '__main__':
    main()
