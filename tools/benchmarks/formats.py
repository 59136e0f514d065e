"""Compare selfsup's reading of a folder with pypng's and Pillow's.

python tools/benchmarks/formats.py FOLDER
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import png
from PIL import Image, ImageOps

from selfsup.datasets import ImageFolder


def independently(path: str) -> np.ndarray:
    """Return H×W×3 shares of white, laid on white."""
    if not path.lower().endswith('.png'):
        return (
            np.asarray(ImageOps.exif_transpose(Image.open(path)).convert('RGB')) / 255
        )
    reader = png.Reader(path)
    reader.preamble()
    reader.sbit = None  # Viewers show the stored values, however many bits counted.
    width, height, rows, about = reader.asRGBA()
    values = np.vstack(list(rows)).reshape(height, width, 4) / (
        2 ** about['bitdepth'] - 1
    )
    return 1 - (1 - values[..., :3]) * values[..., 3:]


def main() -> None:
    images, errors = ImageFolder(sys.argv[1]), defaultdict(list)
    for index in range(len(images)):
        ours, path = images.read(index), images.path(index)
        error = np.abs(ours - independently(path) * np.iinfo(ours.dtype).max).max()
        errors[f'{Path(path).suffix} as {ours.dtype}'].append(error)
    for kind, each in errors.items():
        print(f'{len(each):4} {kind}: at most {max(each):.2f} levels apart')


if __name__ == '__main__':
    main()
