"""Check selfsup on this machine's GPU in under 8 minutes, with no network and no data.

    python tools/gpu_check.py [--out DIR]

It runs the `gpu` tests one at a time, and then the benchmarks. It continues after a
failure, and appends each result to DIR/results.jsonl immediately. Repeat the command to
run only what failed or was not reached. Without a GPU it does a dry run: the tests use
the simulated device, and the benchmarks use the CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TESTS = ('tests/gpu', 'tests/evaluation/transfer/test_transfer.py')
RESULTS = 'SELFSUP_GPU_CHECK_RESULTS'  # passes the results path to pytest
TESTS_FRACTION = 0.5  # of the total time
# For each recipe: the batch size on a GPU, and whether lightly has the same model.
BENCHMARKS = {
    'msn/vit_b': (1024, False),
    'msn/vit_s': (128, True),
    'byol/resnet50': (256, True),
}
DRY_RUN_BATCH = 2
NO_TESTS_LEFT = 5  # pytest's exit status


def record(name: str, outcome: str, **details: Any) -> None:
    """Append the outcome of the check `name` to the results file."""
    with Path(os.environ[RESULTS]).open('a') as file:
        print(json.dumps(dict(name=name, outcome=outcome, **details)), file=file)


def read_results() -> dict[str, dict[str, Any]]:
    """Return the latest result of each check."""
    rows = map(json.loads, Path(os.environ[RESULTS]).read_text().splitlines())
    return {row['name']: row for row in rows}


def is_done(name: str) -> bool:
    """Return whether the check `name` has already passed or been skipped."""
    return read_results().get(name, {}).get('outcome') in ('passed', 'skipped')


def pytest_collection_finish(session: Any) -> None:
    """Deselect the tests that are done. pytest loads this file as a plugin."""
    session.items[:] = [item for item in session.items if not is_done(item.nodeid)]
    for item in session.items:
        record(item.nodeid, 'not reached')


def pytest_runtest_logreport(report: Any) -> None:
    """Record the outcome of each test (a pytest hook)."""
    if report.when == 'call' or not report.passed:
        seconds = round(report.duration, 1)
        record(report.nodeid, report.outcome, seconds=seconds, why=report.longreprtext)


def run_tests(on_gpu: bool, seconds: float) -> None:
    """Run the GPU tests in a subprocess, for at most `seconds`."""
    selection = ['-m', 'gpu'] if on_gpu else ['-m', 'not gpu', '-k', 'simulated']
    options = ['-v', '--tb=short', '-p', 'gpu_check', '--continue-on-collection-errors']
    folders = [ROOT / 'tools', ROOT, os.environ.get('PYTHONPATH', ROOT)]
    tests = subprocess.Popen(
        [sys.executable, '-m', 'pytest', *TESTS, *selection, *options],
        cwd=ROOT,
        env=os.environ | dict(PYTHONPATH=os.pathsep.join(map(str, folders))),
        start_new_session=True,
    )
    try:
        status = tests.wait(seconds)
        outcome = 'passed' if status in (0, NO_TESTS_LEFT) else 'failed'
        record('pytest', outcome, why=f'exit status {status}')
    except subprocess.TimeoutExpired:
        record('pytest', 'out of time')
    finally:
        with suppress(ProcessLookupError):  # Leftover processes would hold the GPU.
            os.killpg(tests.pid, signal.SIGKILL)


def write_images(folder: Path, count: int = 2048, distinct: int = 64) -> None:
    """Write JPEG files with about the same resolution and file size as ImageNet's."""
    import cv2
    import numpy as np

    rng = np.random.default_rng(0)
    for number in range(distinct):
        smooth = cv2.resize(rng.uniform(0, 255, (12, 16, 3)), (500, 375))
        image = (smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255)
        cv2.imwrite(str(folder / f'{number}.jpg'), image.astype(np.uint8))
    for number in range(distinct, count):
        (folder / f'{number}.jpg').hardlink_to(folder / f'{number % distinct}.jpg')


def run_benchmarks(on_gpu: bool, data: Path, deadline: float) -> None:
    """Run the unfinished benchmarks until `deadline`, a `time.monotonic()` value."""
    import speed

    workers, trials = speed.resolve_workers('auto'), {}
    for recipe, (batch, has_peer) in BENCHMARKS.items():
        batch, warmup = (batch, 6) if on_gpu else (DRY_RUN_BATCH, 1)
        ours = speed.Trial(
            'ours', 'train', recipe, str(data), batch, workers, warmup, 8
        )
        trials[f'{recipe}, selfsup'] = ours
        if has_peer:
            # Warm-up must consume the batches that the workers have prefetched.
            steps = 4 * workers + 2 if on_gpu else 1
            trials[f'{recipe}, lightly'] = replace(
                ours, module='peer_lightly', mixed_precision=on_gpu, warmup_steps=steps
            )
    pending = [name for name in trials if not is_done(name)]
    for name in pending:
        record(name, 'not reached')
    for name in pending:
        if (seconds := deadline - time.monotonic()) <= 0:
            break
        print(f'Timing {name}', flush=True)
        # A benchmark that hangs must leave time for the others.
        seconds *= 1 if name == pending[-1] else 0.6
        try:
            found = speed.run(trials[name], seconds)
            record(name, 'passed', batch_size=trials[name].batch_size, **found)
        except subprocess.TimeoutExpired:
            record(name, 'out of time')
        except SystemExit as failure:
            record(name, 'failed', why=str(failure))


def describe(row: dict[str, Any], results: dict[str, dict[str, Any]]) -> str:
    """Format one result as a line of the summary."""
    line = f'{row["outcome"]:12}{row["name"]}'
    if speed := row.get('images_per_s'):
        line += f': {speed:,.1f} images/s at batch {row["batch_size"]}'
    if 'data_wait' in row:
        line += f', {row["data_wait"]:.1%} waiting for data'
        peer = results.get(row['name'].replace('selfsup', 'lightly'), {})
        if 'images_per_s' in peer:
            line += f', {row["images_per_s"] / peer["images_per_s"]:.2f}× lightly'
    return line


def main() -> int:
    """Run the checks, and return 0 if all passed or were skipped, or else 1."""
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--out', type=Path, default='work_dirs/gpu_check')
    parser.add_argument('--minutes', type=float, default=7.8)
    args = parser.parse_args()
    sys.path[:0] = [str(ROOT), str(ROOT / 'tools/benchmarks')]

    import torch

    from selfsup import UserError
    from selfsup.distributed.devices import pick_device

    try:
        on_gpu = pick_device().type == 'cuda'
    except UserError as error:
        parser.error(str(error))
    device = torch.cuda.get_device_name() if on_gpu else 'no GPU: a rehearsal'
    machine = f'{device}, torch {torch.__version__}, Python {sys.version.split()[0]}'
    args.out.mkdir(parents=True, exist_ok=True)
    (path := args.out.resolve() / 'results.jsonl').touch()
    os.environ[RESULTS] = str(path)
    if read_results() and machine not in read_results():
        parser.error(f'{path} is from another device or version. Pass another --out.')
    record(machine, 'passed')
    print(machine, flush=True)

    deadline = started + 60 * args.minutes
    run_tests(on_gpu, TESTS_FRACTION * (deadline - time.monotonic()))
    with tempfile.TemporaryDirectory() as data:
        write_images(Path(data))
        run_benchmarks(on_gpu, Path(data), deadline)

    results = read_results()
    print('', *(describe(row, results) for row in results.values()), sep='\n')
    print(
        f'{(time.monotonic() - started) / 60:.1f} minutes. The details are in {path}.'
    )
    return int(not all(map(is_done, results)))


if __name__ == '__main__':
    sys.exit(main())
