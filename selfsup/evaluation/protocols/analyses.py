"""`eval saliency` and `eval masking`: PIC's and MSN's looks inside an encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsup.checkpoints.weights import Weights, read_weights
from selfsup.checkpoints.work_dir import list_checkpoints, step_of
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import draw, sample
from selfsup.distributed.host_group import on_rank0
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.untrained_statistics import fit_if_untrained
from selfsup.errors import UserError, check_count, check_range
from selfsup.evaluation.protocols.base import Protocol, Result, Task, sweep_values
from selfsup.evaluation.protocols.knn import NearestNeighbours
from selfsup.fileio import read_result, write_atomic
from selfsup.metrics.saliency import overlap
from selfsup.models.encoder import Encoder
from selfsup.registry import PROTOCOLS
from selfsup.visualization.pictures import encode, sheet, with_heat

_SHOWN = 8


@PROTOCOLS.register_module('saliency')
@dataclass
class Saliency(NearestNeighbours):
    """How far two encoders look at the same places, beside kNN accuracy.

    For a work dir, it is measured at each of the run's checkpoints.

    Attributes:
        compare: The other encoder's WEIGHTS. PIC's is a supervised ResNet-50.
        max_images: A seeded sample of this size stands for each larger set.
    """

    compare: Weights = 'timm:resnet50.a1_in1k'
    max_images: int = 10_000

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        check_count('max_images', self.max_images, least=2)
        return draw(train, self.max_images, task.seed)

    def run(self, task: Task) -> Result:
        if task.out:
            _check_pictures_are_ours(task.out)
        train = Subset(task.train, self.images_needed(task, task.train))
        test = sample(task.test, self.max_images, task.seed)
        if task.one_set:
            test = Subset(task.test, train.indices)
        task = replace(task, train=train, test=test)
        other = read_weights(self.compare)
        fit_if_untrained(other, train, other.preprocessing, task.device)
        theirs = self._same_region(other, task).saliency(task.test)
        points = []
        for step, encoder in self._checkpoints(task):
            now = replace(task, encoder=encoder)
            ours = self.features_of(now).saliency(task.test)
            measured = on_rank0(lambda: _overlaps(ours, theirs))  # noqa: B023
            points.append(dict(super().run(now), **measured, step=step))
        if task.out:
            on_rank0(lambda: self._draw(task, points, ours, theirs))
        last = {key: value for key, value in points[-1].items() if key != 'step'}
        return dict(
            last,
            compared_with=other.source,
            images=len(task.test),
            bank=len(train),
            checkpoints=points,
        )

    def _checkpoints(self, task: Task) -> Iterator[tuple[int | None, Encoder]]:
        paths = (
            list_checkpoints(Path(task.weights).expanduser()) if task.weights else []
        )
        for path in paths[:-1]:
            yield step_of(path), read_weights(path, task.encoder.branch)
        yield step_of(paths[-1]) if paths else None, task.encoder

    def _same_region(self, other: Encoder, task: Task) -> FeatureExtractor:
        """Show `other` the region that our test view shows, at its own size."""
        ours, own = self.test_view(task.encoder), other.preprocessing
        resize = round(own.crop * ours.resize / ours.crop)
        view = replace(own, resize=resize, squash=ours.squash)
        return FeatureExtractor(
            other.backbone, view, task.device, task.precision, None, self.num_workers
        )

    def _draw(self, task: Task, points: list[Result], *maps: Tensor) -> None:
        from selfsup.visualization.charts import (
            overlap_against_accuracy,
        )  # slow to import

        assert task.out is not None
        write_atomic(task.out.with_suffix('.svg'), overlap_against_accuracy(points))
        shown = range(len(task.test))[:: -(-len(task.test) // _SHOWN)]
        view = self.test_view(task.encoder)
        photographs = [view.thumbnail(task.test.read(index)) for index in shown]
        columns = [('image', photographs)]
        for name, heat in zip(['WEIGHTS', 'compared'], maps, strict=True):
            pairs = zip(photographs, heat[shown].numpy(), strict=True)
            columns.append((name, [with_heat(*pair) for pair in pairs]))
        write_atomic(task.out.with_suffix('.jpg'), encode(sheet(columns)))

    def summary(self, result: Result) -> str:
        lines = [f'overlap with {result["compared_with"]}']
        for point in result['checkpoints']:
            step = '' if point['step'] is None else f'step {point["step"]:>9,}  '
            lines.append(
                f'  {step}overlap {point["overlap"]:.3f}  kNN top1 {point["top1"]:.2f}'
            )
        if len(result['checkpoints']) == 2:
            lines.append('For more points, train with max_keep_ckpts=None.')
        return '\n'.join(lines)


def _check_pictures_are_ours(out: Path) -> None:
    """The pictures beside the result were not named, so they replace only our own."""
    if (read_result(out) or {}).get('protocol') == 'saliency':
        return
    for path in filter(Path.exists, map(out.with_suffix, ('.svg', '.jpg'))):
        raise UserError(f'A picture would replace {path}. Pass another --out.')


def _overlaps(ours: Tensor, theirs: Tensor) -> Result:
    each = overlap(ours, theirs)
    # Maps that say nothing overlap a good deal too.
    even = overlap(ours.new_ones(ours.shape), theirs)
    return dict(
        overlap=float(each.mean()),
        overlap_of_even_maps=float(even.mean()),
        overlap_histogram=each.clamp(0, 1).histc(10, 0, 1).int().tolist(),
    )


@PROTOCOLS.register_module('masking')
@dataclass
class Masking(Protocol):
    """The mean cosine between each image's feature with and without a random mask.

    The cosine with other images' features is given too: a collapsed encoder has 1 for
    both.
    """

    needs_labels: ClassVar[bool] = False

    mask_ratios: float | Sequence[float] = (0.15, 0.3, 0.5, 0.7, 0.9)
    max_images: int = 50_000
    before_norm: bool = False

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        check_count('max_images', self.max_images, least=2)
        return draw(train, self.max_images, task.seed)

    def run(self, task: Task) -> Result:
        images = Subset(task.test, self.images_needed(task, task.test))
        ratios = sweep_values('mask_ratios', self.mask_ratios)
        for ratio in ratios:
            check_range('mask_ratios', ratio, 0, 0.99)
        extract = self.features_of(task)
        extract.check_mask(ratios[-1])
        whole = extract(images, self.before_norm)
        rows = [self._compare(extract, images, whole, r, task.seed) for r in ratios]
        return dict(similarity=rows, images=len(images))

    def _compare(
        self,
        extract: FeatureExtractor,
        images: ImageSource,
        whole: Tensor,
        ratio: float,
        seed: int,
    ) -> Result:
        masked = extract.masked(images, ratio, seed, self.before_norm)

        def cosines() -> Result:
            a, b = (F.normalize(x.double(), dim=1) for x in (whole, masked))
            same, count = float((a * b).sum()), len(a)
            others = (float(a.sum(0) @ b.sum(0)) - same) / max(1, count * (count - 1))
            return dict(mask_ratio=ratio, cosine=same / count, other_images=others)

        return on_rank0(cosines)

    def summary(self, result: Result) -> str:
        rows = (
            f'  mask {row["mask_ratio"]:<5g} {row["cosine"]:.3f}  '
            f'(other images {row["other_images"]:.3f})'
            for row in result['similarity']
        )
        return '\n'.join(['cosine of masked and whole views', *rows])
