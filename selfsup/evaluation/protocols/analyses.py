"""`eval saliency` and `eval masking`: the encoder analyses of PIC and MSN."""

import math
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
from selfsup.sizes import scale_size
from selfsup.visualization.pictures import encode, image_grid, overlay_heatmap

_NUM_PICTURES = 8


@PROTOCOLS.register_module('saliency')
@dataclass
class Saliency(NearestNeighbours):
    """Measures the overlap of two encoders' saliency maps, and the kNN accuracy.

    If WEIGHTS is a work dir, both are measured at each checkpoint of the run.

    Attributes:
        compare: WEIGHTS of the reference encoder. PIC uses a supervised ResNet-50.
        max_images: A larger set is replaced by a seeded sample of this size.
    """

    compare: Weights = 'timm:resnet50.a1_in1k'
    max_images: int = 10_000

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        check_count('max_images', self.max_images, minimum=2)
        return draw(train, self.max_images, task.seed)

    def run(self, task: Task) -> Result:
        if task.out:
            _check_picture_paths(task.out)
        train = Subset(task.train, self.images_needed(task, task.train))
        test = sample(task.test, self.max_images, task.seed)
        if task.same_images:
            test = Subset(task.test, train.indices)
        task = replace(task, train=train, test=test)
        reference = read_weights(self.compare)
        fit_if_untrained(reference, train, reference.preprocessing, task.device)
        reference_maps = self._reference_extractor(reference, task).saliency(task.test)
        points = []
        for step, encoder in self._checkpoints(task):
            checkpoint_task = replace(task, encoder=encoder)
            maps = self.feature_extractor(checkpoint_task).saliency(task.test)
            measured = on_rank0(lambda: _overlaps(maps, reference_maps))  # noqa: B023
            points.append(dict(super().run(checkpoint_task), **measured, step=step))
        if task.out:
            on_rank0(lambda: self._draw(task, points, maps, reference_maps))
        last = {key: value for key, value in points[-1].items() if key != 'step'}
        return dict(
            last,
            compared_with=reference.source,
            images=len(task.test),
            bank=len(train),
            checkpoints=points,
        )

    def _checkpoints(self, task: Task) -> Iterator[tuple[int | None, Encoder]]:
        """Yield the step and encoder of each checkpoint, ending with `task.encoder`."""
        paths = (
            list_checkpoints(Path(task.weights).expanduser()) if task.weights else []
        )
        for path in paths[:-1]:
            yield step_of(path), read_weights(path, task.encoder.branch)
        yield step_of(paths[-1]) if paths else None, task.encoder

    def _reference_extractor(self, other: Encoder, task: Task) -> FeatureExtractor:
        """Return an extractor for `other` that crops the same region as the test view.

        The crop is resized to the input size of `other`.
        """
        test_view, other_view = self.test_view(task.encoder), other.preprocessing
        size = scale_size(test_view.crop, max(test_view.shape), max(other_view.shape))
        region = test_view.resized(size)
        view = replace(
            other_view, resize=region.resize, crop=region.crop, squash=region.squash
        )
        return FeatureExtractor(
            other.backbone, view, task.device, task.precision, None, self.num_workers
        )

    def _draw(self, task: Task, points: list[Result], *maps: Tensor) -> None:
        """Write the overlap chart (.svg) and sample heat maps (.jpg) next to `out`."""
        # Imported here because it is slow to import.
        from selfsup.visualization.charts import overlap_against_accuracy

        assert task.out is not None
        write_atomic(task.out.with_suffix('.svg'), overlap_against_accuracy(points))
        shown = range(len(task.test))[:: math.ceil(len(task.test) / _NUM_PICTURES)]
        view = self.test_view(task.encoder)
        photographs = [view.thumbnail(task.test.read(index)) for index in shown]
        columns = [('image', photographs)]
        for name, heat in zip(['WEIGHTS', 'compared'], maps, strict=True):
            pairs = zip(photographs, heat[shown].numpy(), strict=True)
            columns.append((name, [overlay_heatmap(*pair) for pair in pairs]))
        write_atomic(task.out.with_suffix('.jpg'), encode(image_grid(columns)))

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


def _check_picture_paths(out: Path) -> None:
    """Raise if a picture would overwrite a file that `eval saliency` did not write.

    The user named only the result file, not the pictures that are saved next to it.
    """
    if (read_result(out) or {}).get('protocol') == 'saliency':
        return
    for suffix in ('.svg', '.jpg'):
        if (path := out.with_suffix(suffix)).exists():
            raise UserError(f'A picture would replace {path}. Pass another --out.')


def _overlaps(maps: Tensor, reference_maps: Tensor) -> Result:
    """Return overlap statistics for two sets of (N, rows, columns) saliency maps."""
    per_image = overlap(maps, reference_maps)
    # A baseline: uniform maps carry no information, but their overlap is also high.
    uniform = overlap(maps.new_ones(maps.shape), reference_maps)
    return dict(
        overlap=float(per_image.mean()),
        overlap_of_even_maps=float(uniform.mean()),
        overlap_histogram=per_image.clamp(0, 1).histc(10, 0, 1).int().tolist(),
    )


@PROTOCOLS.register_module('masking')
@dataclass
class Masking(Protocol):
    """Measures the cosine similarity of features with and without a random mask.

    The mean similarity to the features of other images is also reported, because a
    collapsed encoder scores 1 on both.

    Attributes:
        mask_ratios: The fractions of patches to mask. Each gives one result row.
        max_images: A larger set is replaced by a seeded sample of this size.
        before_norm: Take the features before the backbone's final norm.
    """

    needs_labels: ClassVar[bool] = False

    mask_ratios: float | Sequence[float] = (0.15, 0.3, 0.5, 0.7, 0.9)
    max_images: int = 50_000
    before_norm: bool = False

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        check_count('max_images', self.max_images, minimum=2)
        return draw(train, self.max_images, task.seed)

    def run(self, task: Task) -> Result:
        images = Subset(task.test, self.images_needed(task, task.test))
        ratios = sweep_values('mask_ratios', self.mask_ratios)
        for ratio in ratios:
            check_range('mask_ratios', ratio, 0, 0.99)
        extract = self.feature_extractor(task)
        extract.check_mask(ratios[-1])
        unmasked = extract(images, self.before_norm)
        rows = [self._compare(extract, images, unmasked, r, task.seed) for r in ratios]
        return dict(similarity=rows, images=len(images))

    def _compare(
        self,
        extract: FeatureExtractor,
        images: ImageSource,
        unmasked: Tensor,
        ratio: float,
        seed: int,
    ) -> Result:
        masked = extract.masked(images, ratio, seed, self.before_norm)

        def cosines() -> Result:
            a, b = (F.normalize(x.double(), dim=1) for x in (unmasked, masked))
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
        return '\n'.join(['cosine similarity of masked and unmasked views', *rows])
