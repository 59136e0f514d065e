"""Compare the pixels that selfsup decodes with those from pypng and Pillow.

python tools/benchmarks/formats.py FOLDER
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import png
from PIL import Image, ImageOps

from selfsup.datasets import ImageFolder


def read_reference(path: str) -> np.ndarray:
    """Decode to (H, W, 3) in [0, 1], with a PNG's transparency blended onto white."""
    if not path.lower().endswith('.png'):
        return (
            np.asarray(ImageOps.exif_transpose(Image.open(path)).convert('RGB')) / 255
        )
    reader = png.Reader(path)
    reader.preamble()
    reader.sbit = None  # Ignore the significant-bits chunk, as image viewers do.
    width, height, rows, info = reader.asRGBA()
    values = np.vstack(list(rows)).reshape(height, width, 4) / (
        2 ** info['bitdepth'] - 1
    )
    return 1 - (1 - values[..., :3]) * values[..., 3:]


def main() -> None:
    """Print the largest pixel difference for each file type and dtype."""
    images, errors = ImageFolder(sys.argv[1]), defaultdict(list)
    for index in range(len(images)):
        ours, path = images.read(index), images.path(index)
        error = np.abs(ours - read_reference(path) * np.iinfo(ours.dtype).max).max()
        errors[f'{Path(path).suffix} as {ours.dtype}'].append(error)
    for kind, differences in errors.items():
        print(
            f'{len(differences):4} {kind}: at most {max(differences):.2f} levels apart'
        )


if __name__ == '__main__':
    main()
