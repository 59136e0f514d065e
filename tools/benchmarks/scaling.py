"""Time commands on a labelled folder and on a tenth of it, with their peak memory.

    python tools/benchmarks/scaling.py --data FOLDER [--detector WORK_DIR]

Each runs as a new process, and as a call in a Python that has imported selfsup.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import selfsup
from selfsup.cli.main import main as run_in_process
from selfsup.datasets import ImageFolder

_TRAIN = '--data {data} --epochs 1 --image-size 32 --work-dir {out}'
# {run} and {model} are trained once, on the tenth. Each command gets a new {out}.
COMMANDS = {
    'check --data': 'check --data {data}',
    'train simclr/adapt': 'train simclr/adapt --init {run} ' + _TRAIN,
    'train distill/adapt': 'train distill/adapt --init {run} --teacher {run} ' + _TRAIN,
    'report, with no run': 'report {run}/step_1.pth --data {data} --out {out}.html',
    'eval logistic': 'eval logistic {run} --data {data} --work-dir {out}',
    'predict': 'predict {model} {data} --out {out}.csv',
    'predict, from a tar file': 'predict {model} {data}.tar --out {out}.csv',
    'duplicates': 'duplicates {run} {data} --out {out}.csv',
}
_DETECT = 'predict {detector} {data} --out {out}.json --image-size 64'
# On Linux, a child's peak includes its parent's, so a small process must start it.
_PEAK = (
    'import resource, subprocess, sys; '
    'subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); '
    'print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)'
)


def copy_images(images: ImageFolder, step: int, folder: Path) -> Path:
    """Copy every `step`-th image to `folder`, and to a tar file of the same name."""
    for index in range(0, len(images), step):
        target = folder / os.path.relpath(images.path(index), images.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(images.path(index), target)
    shutil.make_archive(str(folder), 'tar', folder)
    return folder


def measure(template: str, **fields: object) -> str:
    """Return the table cells of one command on one set."""
    quoted = {name: shlex.quote(str(value)) for name, value in fields.items()}
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (
            shlex.split(template.format(**quoted, out=f'{folder}/{n}')) for n in 'ab'
        )
        start = time.perf_counter()
        python = sys.executable
        peak = subprocess.check_output(
            [python, '-c', _PEAK, python, '-m', 'selfsup', *cold]
        )
        middle = time.perf_counter()
        with redirect_stdout(StringIO()):
            run_in_process(warm)
        end = time.perf_counter()
    return f'{middle - start:.1f} | {end - middle:.1f} | {int(peak) * 1024 / 1e9:.2f}'


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--data', required=True, help='class folders of small images')
    parser.add_argument('--detector', help='a work dir of `transfer`')
    parser.add_argument('--only', nargs='+', help='the rows to run')
    args = parser.parse_args()
    commands = COMMANDS | ({'predict, detector': _DETECT} if args.detector else {})
    for function in selfsup.__all__:
        getattr(selfsup, function)  # Import it before timing starts.
    with tempfile.TemporaryDirectory() as folder:
        images, run, model = ImageFolder(args.data), f'{folder}/run', f'{folder}/model'
        sets = [copy_images(images, n, Path(folder, f'every_{n}')) for n in (10, 1)]
        with redirect_stdout(StringIO()):
            one_step = dict(epochs=1e-9, batch_size=32)
            selfsup.train('simclr/tiny', data=sets[0], work_dir=run, **one_step)
            selfsup.evaluate('logistic', run, data=sets[0], work_dir=model)
        print('| Command | A tenth: s | From Python | GB | All: s | From Python | GB |')
        print('|-|-|-|-|-|-|-|')
        for name in args.only or commands:
            weights = dict(run=run, model=model, detector=args.detector)
            cells = (measure(commands[name], data=data, **weights) for data in sets)
            print(f'| `{name}` | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
