"""Time each subcommand end to end: as a new process, and with imports already done."""

import io
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout

import selfsup
from selfsup.cli.main import main

_TRAIN = 'train simsiam/tiny --data {data} --epochs 1 --work-dir '
# {run} is a work dir trained by the first command. Each command gets a new {out}.
_ON_IMAGES = {
    'train, 1 epoch': _TRAIN + '{out}',
    'resume a finished run': _TRAIN + '{run} --resume',
    'embed': 'embed {run} {data} --out {out}.npz',
    'eval knn': 'eval knn {run} {sets}',
    'eval lowshot': 'eval lowshot {run} {sets}',
    'eval logistic': 'eval logistic {run} {sets}',
    'eval linear, 1 epoch': 'eval linear {run} {sets} --epochs 1 --work-dir {out}',
    'eval finetune, 1 epoch': 'eval finetune {run} {sets} --epochs 1 --work-dir {out}',
    'eval saliency': 'eval saliency {run} {sets} --compare random:byol/tiny',
    'eval masking': 'eval masking random:msn/tiny --data {val}',
    'report': 'report {run} --val-data {val}',
    'pack': 'pack {data} --out {out}',
}
_ON_WEIGHTS = {
    'ResNet-50 to timm': 'convert random:simsiam/resnet50 --to timm --out {out}',
    'ViT-B to transformers': 'convert random:msn/vit_b --to transformers --out {out}',
    'ViT-B to onnx': 'convert random:msn/vit_b --to onnx --out {out}.onnx',
}
_TRANSFER = 'transfer small_detection random:byol/tiny --data {boxes} --epochs 1 '
_TRANSFER += '--work-dir {out}'


def _command(line: str) -> subprocess.Popen:
    command = [sys.executable, '-u', '-m', 'selfsup', *shlex.split(line)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def _time_until(line: str, *markers: str) -> list[float]:
    """Return the seconds until each of `markers` is printed, and until the exit."""
    start, times, wanted = time.perf_counter(), [], list(markers)
    with _command(line) as process:
        for printed in process.stdout:
            if wanted and wanted[0] in printed:
                times.append(time.perf_counter() - start)
                wanted.pop(0)
    if process.returncode or wanted:
        raise SystemExit(f'selfsup {line} failed.')
    return [*times, time.perf_counter() - start]


def _time_cold_and_warm(name: str, template: str, **fields: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (template.format(**fields, out=f'{folder}/{n}') for n in 'ab')
        (command,), start = _time_until(cold), time.perf_counter()
        with redirect_stdout(io.StringIO()):
            main(shlex.split(warm))
        return f'{name:32}{command:9.1f}{time.perf_counter() - start:9.1f}'


def waits(sets: list[tuple[str, str]], boxes: str | None) -> Iterator[str]:
    """Yield the lines of a table of wall-clock times.

    Args:
        sets: Pairs of labelled (training, validation) folders.
        boxes: A detection dataset, to also time `selfsup transfer`.
    """
    for function in selfsup.__all__:
        getattr(selfsup, function)  # Import it before timing starts.
    yield f'\n{"seconds":32}{"command":>9}{"Python":>9}'
    yield f'{"--help":32}{min(_time_until("--help")[0] for _ in range(3)):9.2f}'
    with tempfile.TemporaryDirectory() as root:
        for number, pair in enumerate(sets):
            data, val = map(shlex.quote, pair)
            fields = dict(
                data=data,
                val=val,
                run=f'{root}/{number}',
                sets=f'--data {data} --val-data {val}',
            )
            line = next(iter(_ON_IMAGES.values())).format(**fields, out=fields['run'])
            yield f'{data}\n{"  first step":32}{_time_until(line, " step 1/")[0]:9.1f}'
            for name, template in _ON_IMAGES.items():
                yield _time_cold_and_warm(f'  {name}', template, **fields)
        for name, template in _ON_WEIGHTS.items():
            yield _time_cold_and_warm(f'convert {name}', template)
        if boxes:
            yield _time_cold_and_warm(
                'transfer, 1 epoch', _TRANSFER, boxes=shlex.quote(boxes)
            )
        line = f'train msn/vit_b --data {data} --work-dir {root}/large '
        line += '--batch-size 2 --epochs 1e-9'
        stepped, saved, _ = _time_until(line, ' step 1/', 'Saved')
        yield f'{"save msn/vit_b":32}{saved - stepped:9.1f}'
        resumed = _time_until(f'{line} --resume', 'Resumed')[0]
        yield f'{"resume msn/vit_b":32}{resumed:9.1f}'
