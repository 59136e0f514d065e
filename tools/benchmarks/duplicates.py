"""Plant near-copies in sets of images, and measure how `selfsup duplicates` finds them.

    python tools/benchmarks/duplicates.py FOLDER [FOLDER ...]

A quarter each of the copies are resized, recompressed, cropped, or all three. Real sets
have near-copies of their own, so precision counts only the groups with a planted image.
"""

import argparse
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from PIL import Image

import selfsup
from selfsup.datasets import ImageFolder

KINDS = ('resized', 'recompressed', 'cropped', 'all')


def plant(image: Image.Image, kind: str, path: Path, rng: np.random.Generator) -> None:
    """Save a near-copy of `image`."""
    if kind in ('cropped', 'all'):
        left, top, right, bottom = rng.uniform(0, 0.1, 4) * np.tile(image.size, 2)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind in ('resized', 'all'):
        factor = rng.uniform(0.5, 0.9) if image.width > 64 else rng.uniform(1.2, 2)
        image = image.resize([round(side * factor) for side in image.size])
    lossy = kind in ('recompressed', 'all')
    image.save(path, 'JPEG' if lossy else 'PNG', quality=int(rng.integers(30, 80)))


def measure(folder: str, args: argparse.Namespace) -> str:
    """Return the table row for one set."""
    images, rng = ImageFolder(folder), np.random.default_rng(args.seed)
    sources = rng.choice(len(images), min(args.copies, len(images)), replace=False)
    with tempfile.TemporaryDirectory() as copies:
        originals = {}
        for number, index in enumerate(sources):
            path = Path(copies, f'{number}.jpg')
            plant(Image.fromarray(images.read(index)), KINDS[number % 4], path, rng)
            originals[str(path)] = images.path(index)
        start = time.perf_counter()
        with redirect_stdout(StringIO()):
            groups = selfsup.duplicates(
                args.weights, [folder, copies], image_size=args.image_size
            )
        seconds = time.perf_counter() - start
    paths = [{each['path'] for each in group} for group in groups]
    matched = [(copy, group) for group in paths for copy in group & originals.keys()]
    found = sum(originals[copy] in group for copy, group in matched)
    others = sum(len(group - originals.keys()) > 1 for group in paths)
    return (
        f'| {folder} | {len(images):,} + {len(originals)} | '
        f'{found / len(originals):.1%} | {found / max(1, len(matched)):.1%} | {others} '
        f'| {seconds:.0f} |'
    )


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('folders', nargs='+')
    parser.add_argument('--weights', default='timm:resnet18.a1_in1k')
    parser.add_argument('--image-size')
    parser.add_argument('--copies', type=int, default=200)
    parser.add_argument('--seed', type=int, default=1)
    args = parser.parse_args()
    print(
        '| Set | Images | Recall | Precision | Other groups | Seconds |\n|-|-|-|-|-|-|'
    )
    for folder in args.folders:
        print(measure(folder, args), flush=True)


if __name__ == '__main__':
    main()
