"""Compare the speed of selfsup, lightly and mmpretrain, on the GPU if there is one.

    python tools/benchmarks/speed.py --data FOLDER_OF_PHOTOGRAPHS --install-peers

Every trial is a new process with the same images, threads, workers and batch size. The
libraries take turns in each round, and the median over rounds is reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from contestants.trial import Trial
from contestants.waits import waits

from selfsup.datasets import ImageFolder
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.distributed.devices import pick_device
from selfsup.distributed.limits import usable_cores
from selfsup.ops.precision import resolve_precision

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Upstream mmpretrain conflicts with its fork, so it is installed in a separate folder.
PEERS = ROOT / '.peers'


@dataclass(frozen=True)
class Case:
    """One benchmark case.

    Attributes:
        job: The function to time in each module of `contestants`.
        recipe: A shipped config's name, or a timm model's name.
        cpu_batch: The batch size on a CPU.
        gpu_batch: The batch size on a GPU.
        peers: The other libraries that support this job.
    """

    job: str
    recipe: str
    cpu_batch: int
    gpu_batch: int
    peers: tuple[str, ...] = ('lightly', 'mmpretrain')


CASES = {
    'views-msn': Case('views', 'msn/vit_s', 16, 16),
    'views-byol': Case('views', 'byol/resnet50', 16, 16),
    'views-12mp': Case('views', 'byol/resnet50', 8, 8, peers=('lightly',)),
    'views-32px': Case('views', 'byol/resnet18_cifar', 128, 128),
    'train-byol': Case('train', 'byol/resnet50', 16, 256),
    'train-byol-32px': Case('train', 'byol/resnet18_cifar', 128, 512),
    'train-simsiam': Case('train', 'simsiam/resnet50', 16, 256),
    'train-simsiam-32px': Case('train', 'simsiam/resnet18_cifar', 128, 512),
    'train-msn': Case('train', 'msn/vit_s', 16, 128, peers=('lightly',)),
    **{
        f'train-{recipe.split("/")[0]}': Case('train', recipe, 16, batch, ('lightly',))
        for recipe, batch in {
            'swav/resnet50': 64,
            'mocov3/resnet50': 256,
            'vicreg/resnet50': 256,
            'barlow_twins/resnet50': 256,
            'lejepa/vit_s': 128,
            'ibot/vit_s': 128,
            'dinov2/vit_s': 128,
        }.items()
    },
    'train-pic': Case('train', 'pic/resnet50', 16, 256, peers=()),
    'ceiling-resnet18': Case('ceiling', 'simsiam/resnet18_cifar', 128, 512, peers=()),
    'ceiling-vit-s': Case('ceiling', 'msn/vit_s', 16, 128, peers=()),
    'ceiling-tiny': Case('ceiling', 'simsiam/tiny', 128, 128, peers=()),
    'masks': Case('train', 'msn/vit_s', 16, 128, peers=()),
    'embed': Case('embed', 'resnet50.a1_in1k', 32, 128, peers=('timm',)),
    'embed-small': Case('embed', 'resnet18.a1_in1k', 32, 128, peers=('timm',)),
    'linear': Case('linear', 'resnet50.a1_in1k', 35, 256, peers=('mmpretrain',)),
}


def is_installed(peer: str) -> bool:
    """Return whether the library `peer` is available to benchmark."""
    return (PEERS / peer).is_dir() if peer == 'mmpretrain' else bool(find_spec(peer))


def install_peers() -> None:
    """Install the libraries to compare with, using pip."""
    pip = [sys.executable, '-m', 'pip', 'install', '--quiet']
    requirements = ROOT / 'requirements'
    subprocess.run([*pip, '-r', requirements / 'benchmark.txt'], check=True)
    if not is_installed('mmpretrain'):
        target_args = ['--no-deps', '--target', PEERS, '-r', requirements / 'peers.txt']
        subprocess.run([*pip, *target_args], check=True)


def write_small_images(photographs: str, folder: Path, count: int = 4096) -> Path:
    """Write `count` 32 px JPEG files, cut from downscaled photographs."""
    source = ImageFolder(photographs, short_side=128)
    folder.mkdir()
    for number in range(count // 16):
        image = cv2.resize(source.read(number % len(source)), (128, 128))
        tiles = image.reshape(4, 32, 4, 32, 3).swapaxes(1, 2).reshape(16, 32, 32, 3)
        for index, tile in enumerate(tiles):
            cv2.imwrite(str(folder / f'{number}_{index}.jpg'), tile)
    return folder


def write_large_images(photographs: str, folder: Path, count: int = 16) -> Path:
    """Tile photographs into 4000×3000 JPEG files, which have real detail."""
    source = ImageFolder(photographs)
    folder.mkdir()
    for number in range(count):
        picks = (source.read((21 * number + n) % len(source)) for n in range(80))
        tiles = np.stack([cv2.resize(image, (500, 300)) for image in picks])
        mosaic = tiles.reshape(10, 8, 300, 500, 3).swapaxes(1, 2).reshape(3000, 4000, 3)
        quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
        cv2.imwrite(str(folder / f'{number}.jpg'), mosaic[..., ::-1], quality)
    return folder


def make_trials(case: Case, ours: Trial) -> dict[str, Trial]:
    """Return the case's trials by name, with selfsup's first."""
    if case is CASES['masks']:
        ratios = (0, 0.15, 0.3, 0.5, 0.7)
        return {
            f'selfsup, mask {r}': replace(ours, options={'model.mask_ratio': r})
            for r in ratios
        }
    trials = {'selfsup': ours}
    if case.job == 'views' and case is not CASES['views-12mp']:
        trials['selfsup, from memory'] = replace(ours, in_memory=True)
    for peer in case.peers:
        if is_installed(peer):
            trials[peer] = replace(ours, module=f'peer_{peer}')
            if case.job != 'views':
                trials[f'{peer}, bf16'] = replace(trials[peer], mixed_precision=True)
        elif case.job == 'views':
            print(f'{peer} is not installed: timing plain torchvision instead.')
            trials['plain torchvision'] = replace(ours, module='plain_torchvision')
        else:
            print(f'{peer} is not installed: it is not timed.')
    return trials


def run(trial: Trial, seconds: float | None = None) -> dict[str, float]:
    """Run `trial` in a new process, for at most `seconds`, and return its result."""
    folders = [PEERS] if trial.module == 'peer_mmpretrain' else []
    given = os.environ.get('PYTHONPATH', '').split(os.pathsep)
    env = {
        **os.environ,
        'PYTHONPATH': os.pathsep.join(
            map(str, [*folders, HERE, ROOT, *filter(None, given)])
        ),
        'LIGHTLY_DID_VERSION_CHECK': 'True',  # Old releases would contact a server.
    }
    command = [sys.executable, '-m', 'contestants.trial', json.dumps(asdict(trial))]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=seconds
    )
    if done.returncode:
        raise SystemExit(f'{trial} failed:\n{done.stderr}')
    return json.loads(done.stdout.splitlines()[-1])


def report(name: str, rounds: dict[str, list[dict[str, float]]], trial: Trial) -> None:
    """Print a table of each library's speed and memory, and selfsup's speedup."""
    speeds = {
        label: [r['images_per_s'] for r in runs] for label, runs in rounds.items()
    }
    medians = {label: statistics.median(values) for label, values in speeds.items()}
    ours = [label for label in rounds if label.startswith('selfsup')]
    per = 'one core' if trial.job == 'views' else f'{trial.workers} workers'
    print(f'\n{name}: {trial.recipe}, batch {trial.batch_size}, {per}')
    print(f'{"":22}{"images/s":>10}{"range":>20}{"host GB":>9}{"GPU GB":>8}  speedup')
    for label, runs in rounds.items():
        span = f'{min(speeds[label]):,.1f} - {max(speeds[label]):,.1f}'
        host, gpu = (
            max(r[key] for r in runs) / 1e9 for key in ('host_bytes', 'gpu_bytes')
        )
        leads = [
            f'{medians[us] / medians[label]:.2f}×' for us in ours if label not in ours
        ]
        print(
            f'{label:22}{medians[label]:10,.1f}{span:>20}{host:9.2f}{gpu:8.2f}  '
            + ', from memory '.join(leads),
            flush=True,
        )


def report_ceiling(name: str, trial: Trial) -> None:
    """Print a step's FLOP/s relative to a plain matmul, and the engine's overhead."""
    found = run(replace(trial, module='ceilings'))
    print(
        f'\n{name}: {trial.recipe}, batch {trial.batch_size}: '
        f'{found["step_seconds"]:.3f} s a step, {found["flops"] / 1e9:,.0f} GFLOP/s, '
        f'{found["flops"] / found["matmul_flops"]:.0%} of the matmul rate of '
        f'{found["matmul_flops"] / 1e9:,.0f}; the engine adds {found["overhead"]:.1%}',
        flush=True,
    )


def main() -> None:
    """Run the selected cases and print their results."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--data', required=True, help='photographs, at least one batch of them')
    add('--val-data', help='held-out images of the same classes, for the linear sweep')
    add('--small-data', help='32 px files; by default the photographs, cut up')
    add(
        '--large-data',
        help='12-megapixel JPEG files; by default the photographs, tiled',
    )
    add(
        '--small-val-data',
        help='held-out images for --small-data, for the `waits` case',
    )
    add('--boxes', help='a detection dataset, for the `waits` case')
    add('--cases', nargs='+', choices=[*CASES, 'waits'], default=[*CASES, 'waits'])
    add(
        '--equal-precision',
        action='store_true',
        help='time the peers only in our precision',
    )
    add('--rounds', type=int, default=3)
    add('--seconds', type=float, default=10, help='how long a training trial is timed')
    add('--batch-size', type=int, help='by default it depends on the case')
    add('--install-peers', action='store_true', help='pip install the other libraries')
    args = parser.parse_args()
    if not Path(args.data).is_dir():
        parser.error(f'{args.data} is not a folder')
    if args.install_peers:
        install_peers()

    temp_dir = tempfile.TemporaryDirectory()
    small_data = args.small_data or write_small_images(
        args.data, Path(temp_dir.name, 'small')
    )
    on_gpu = pick_device().type == 'cuda'
    print(f'{usable_cores()} cores, computing on the {"GPU" if on_gpu else "CPU"}')
    for name in args.cases:
        if name == 'waits':
            pairs = [(args.data, args.val_data), (args.small_data, args.small_val_data)]
            sets = [pair for pair in pairs if all(pair)]
            for line in (
                waits(sets, args.boxes) if sets else ['\nwaits needs --val-data.']
            ):
                print(line, flush=True)
            continue
        case = CASES[name]
        if case.job == 'linear' and not args.val_data:
            print(f'\n{name} needs --val-data: it is not timed.')
            continue
        data = small_data if case.recipe.endswith(('cifar', 'tiny')) else args.data
        if name == 'views-12mp':
            data = args.large_data or write_large_images(
                data, Path(temp_dir.name, 'large')
            )
        uses_workers = case.job != 'views'
        workers = resolve_workers('auto') if uses_workers else 0
        ours = Trial(
            module='ours',
            job=case.job,
            recipe=case.recipe,
            data=str(data),
            batch_size=args.batch_size
            or (case.gpu_batch if on_gpu else case.cpu_batch),
            workers=workers,
            val_data=args.val_data or '',
            # On a GPU, warm-up must consume the batches prefetched during compilation.
            warmup_steps=4 * workers + 2 if on_gpu else 1,
            seconds=args.seconds if uses_workers else args.seconds / 4,
        )
        if case.job == 'ceiling':
            report_ceiling(name, ours)
            continue
        trials = make_trials(case, ours)
        if args.equal_precision and case.job != 'views':
            mixed = resolve_precision('auto', pick_device()) != 'fp32'
            trials = {
                label: trial
                for label, trial in trials.items()
                if trial.module == 'ours' or trial.mixed_precision == mixed
            }
        rounds: dict[str, list[dict[str, float]]] = {label: [] for label in trials}
        for _ in range(args.rounds):
            for label, trial in trials.items():
                rounds[label].append(run(trial))
        report(name, rounds, ours)


if __name__ == '__main__':
    main()
