"""Evaluate public weights before and after each `adapt` recipe.

    python tools/benchmarks/adapt.py --data fashion/train --val-data fashion/test

Each recipe trains on a seeded sample of --data without its labels. The same sample is
then the kNN bank. Views are reduced to --size, and the blur is scaled to match, so that
it runs on a CPU.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import selfsup
from selfsup.config import load_config
from selfsup.datasets import ImageFolder
from selfsup.datasets.splits import sample

RESNET, VIT = 'timm:resnet18.a1_in1k', 'hf:facebook/dinov2-small'
INITIAL_WEIGHTS = dict(byol=RESNET, simsiam=RESNET, pic=RESNET, simclr=RESNET, msn=VIT)


def write_sample(folder: str, count: int, file: Path) -> Path:
    """Write a list file of `count` labelled images from `folder`, and return it."""
    images = sample(ImageFolder(Path(folder).absolute()), count)
    names = (images.classes[label] for label in images.labels)
    file.write_text(''.join(f'{images.path(i)} {n}\n' for i, n in enumerate(names)))
    return file


def resized(config: str, size: int) -> dict[str, object]:
    """Return the options that give a config views of `size`."""
    cfg = load_config(config)
    factor, options = size / 224, {}
    for name, view in cfg.views.items():
        for index, transform in enumerate(view.transforms):
            key = f'views.{name}.transforms.{index}'
            if 'size' in transform:
                options[f'{key}.size'] = size
            if 'sigma' in transform:
                options[f'{key}.sigma'] = [factor * each for each in transform.sigma]
    return options


def row(method: str, data: Path, work_dir: Path, args: argparse.Namespace) -> str:
    """Adapt with `method`, and return its table row of scores before and after."""
    config, start = f'{method}/adapt', args.init or INITIAL_WEIGHTS[method]
    view = {'preprocess.resize': args.size, 'preprocess.crop': args.size}

    def top1(weights: str | Path) -> str:
        score = partial(
            selfsup.evaluate, weights=weights, data=data, val_data=args.val_data
        )
        knn = score('knn', cfg_options=view)
        low_shot = score('lowshot', cfg_options=dict(view, shots=5))
        return f'{knn["top1"]:.1f} | {low_shot["top1"]:.1f}'

    options = resized(config, args.size) | view
    epochs = args.share * load_config(config).train_cfg.max_epochs
    train_args = dict(data=data, init=start, epochs=epochs, cfg_options=options)
    selfsup.train(config, work_dir=work_dir, **train_args)
    return f'| {config} | {start} | {top1(start)} | {top1(work_dir)} |'


def main() -> None:
    """Print a Markdown table with one row per method."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--data', required=True)
    add('--val-data', required=True)
    add('--methods', nargs='+', choices=INITIAL_WEIGHTS, default=list(INITIAL_WEIGHTS))
    add('--init', help="initial WEIGHTS, instead of each method's default")
    add('--images', type=int, default=2000)
    add('--size', type=int, default=56)
    add('--share', type=float, default=1, help="fraction of the recipe's epochs")
    args = parser.parse_args()
    print('| Recipe | Start | kNN | 5 shots | kNN after | 5 shots after |')
    print('|-|-|-|-|-|-|')
    with tempfile.TemporaryDirectory() as folder:
        data = write_sample(args.data, args.images, Path(folder, 'sample.txt'))
        for method in args.methods:
            with redirect_stdout(io.StringIO()):
                line = row(method, data, Path(folder, method), args)
            print(line, flush=True)


if __name__ == '__main__':
    main()
