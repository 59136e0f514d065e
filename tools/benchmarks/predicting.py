"""Time `predict` beside `embed` and torchvision, and archives beside loose files.

    python tools/benchmarks/predicting.py --data FOLDER --classifier DIR --detector DIR

The contestants take turns, and the median of the rounds counts.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pyarrow
import torch
from contestants.ours import views
from contestants.trial import Trial
from PIL import Image
from pyarrow import parquet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

import selfsup
from selfsup.datasets import ImageFolder


def compare(title: str, jobs: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Print the median of each job's images per second, relative to the first job's."""
    with redirect_stdout(StringIO()):
        speeds = [[job() for job in jobs.values()] for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*speeds, strict=True)))
    print(title)
    for name, speed in zip(jobs, medians, strict=True):
        print(
            f'  {name:20}{speed:10,.1f} images/s  {speed / medians[0]:.2f}×', flush=True
        )


def timed(job: Callable[[], object], images: int) -> Callable[[], float]:
    """Return a function that runs `job` and returns its images per second."""

    def run() -> float:
        start = time.perf_counter()
        job()
        return images / (time.perf_counter() - start)

    return run


@torch.inference_mode()
def torchvision_loop(work_dir: str, images: ImageFolder) -> None:
    """Run the same weights, sizes and proposals in torchvision's own R-CNN, in fp32."""
    model = selfsup.load(work_dir)
    task, view, pixels = model.task, model.view, model.preprocessing
    pooler = task.roi_heads.box_roi_pool
    task.roi_heads.box_roi_pool = MultiScaleRoIAlign(pooler.featmap_names, 7, 2)
    transform = GeneralizedRCNNTransform(
        view.short_side, view.max_side, pixels.mean, pixels.std, task.multiple
    )
    rcnn = GeneralizedRCNN(task._maps, task.rpn, task.roi_heads, transform).eval()
    for index in range(len(images)):
        rcnn([to_tensor(Image.open(images.path(index)).convert('RGB'))])


def pack(images: ImageFolder, folder: Path) -> dict[str, str]:
    """Write the images as a tar file and as parquet files, and return their paths."""
    paths = dict(tar=shutil.make_archive(str(folder / 'images'), 'tar', images.root))
    table = pyarrow.table(
        dict(image=[Path(images.path(n)).read_bytes() for n in range(len(images))])
    )
    for codec in ('none', 'snappy'):
        paths[f'parquet, {codec}'] = path = str(folder / f'{codec}.parquet')
        parquet.write_table(table, path, row_group_size=100, compression=codec)
    return paths


def main() -> None:
    """Run the comparisons for which there are arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--data', required=True, help='a folder of images')
    add('--classifier', help='a work dir of `eval`')
    add('--detector', help='a work dir of `transfer`, with a PyramidDetector')
    add('--views', metavar='CONFIG', help="time this recipe's views from archives")
    add('--rounds', type=int, default=3)
    args = parser.parse_args()
    data, count = args.data, len(images := ImageFolder(args.data))
    with tempfile.TemporaryDirectory() as folder:

        def predict(model: str) -> Callable[[], float]:
            return timed(
                lambda: selfsup.predict(model, data, Path(folder, 'a.csv')), count
            )

        if model := args.classifier:
            embed = timed(
                lambda: selfsup.embed(model, data, Path(folder, 'a.npz')), count
            )
            compare(
                'Classifier', dict(embed=embed, predict=predict(model)), args.rounds
            )
        if args.detector:
            loop = timed(lambda: torchvision_loop(args.detector, images), count)
            compare(
                'Detector',
                dict(torchvision=loop, predict=predict(args.detector)),
                args.rounds,
            )
        if args.views:
            sources = {'loose files': data} | pack(images, Path(folder))
            trials = {
                name: Trial('ours', 'views', args.views, path, 32, 0, 1, 2)
                for name, path in sources.items()
            }
            jobs = {
                name: lambda x=trial: views(x)['images_per_s']
                for name, trial in trials.items()
            }
            compare(f'Views of {args.views}, on one core', jobs, args.rounds)


if __name__ == '__main__':
    main()
