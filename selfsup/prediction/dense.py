"""A trained detector, segmenter or depth estimator."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor

from selfsup.config import apply_options
from selfsup.config.image_size import transfer_size_options
from selfsup.datasets import ImageSource
from selfsup.datasets.io.decode import MaxDownscale, orientation_of, undo_orientation
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.sources.skip_unreadable import ReadErrors, check_usable
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import gather_objects
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import construct
from selfsup.models.encoder import Encoder
from selfsup.prediction.base import Finish, Prediction, Predictor
from selfsup.prediction.dense_inference import (
    DenseInference,
    ScoredView,
    above_threshold,
    read_for_display,
)
from selfsup.registry import MODELS
from selfsup.sizes import check_size
from selfsup.visualization import predictions as drawing

_IMAGES_PER_GATHER = 16  # on each rank


class _AsStored(Subset):
    """All images of a source, without their EXIF rotation."""

    def __init__(self, source: ImageSource) -> None:
        super().__init__(source, np.arange(len(source)))

    def read_reduced(
        self, index: int, max_downscale: MaxDownscale | None
    ) -> np.ndarray:
        image = super().read_reduced(index, max_downscale)
        return undo_orientation(image, orientation_of(self.path(index)))


class DensePredictor(Predictor):
    """Predicts boxes, masks or a map, in the coordinates of the original image.

    Args:
        task: The config of the `DenseTask`, without its backbone. Load its weights into
            `self.task` afterwards.
        view: The options of `ScoredView`.
        most_objects: The number of objects in one image to expect.
        as_stored: Whether it was trained on images without their EXIF rotation.
        example_size: The height and width of a typical input.
    """

    backbone_prefix = 'online.backbone.'

    def __init__(
        self,
        encoder: Encoder,
        classes: Sequence[str],
        precision: str,
        task: Mapping[str, Any],
        view: Mapping[str, Any],
        threshold: float | None,
        most_objects: int,
        as_stored: bool,
        example_size: Sequence[int],
    ) -> None:
        super().__init__(encoder, classes, precision)
        self.task_config, self.view = dict(task), construct(ScoredView, view)
        self.threshold, self.most_objects = threshold, most_objects
        self.as_stored, self.example_size = as_stored, list(example_size)
        with torch.random.fork_rng(devices=[]):
            # A copy, because a task may change its backbone's strides.
            self.task = MODELS.build(dict(task, backbone=copy.deepcopy(self.backbone)))
        self.task.eval().expect_objects(most_objects)
        self.kind = 'instances' if task.get('masks') else self.task.annotations

    def settings(self) -> dict[str, Any]:
        names = 'threshold', 'most_objects', 'as_stored', 'example_size'
        options = {name: getattr(self, name) for name in names}
        return dict(options, task=self.task_config, view=asdict(self.view))

    def weights(self) -> dict[str, Tensor]:
        return self.task.state_dict()

    def set_image_size(self, size: Any) -> None:
        """Resize images to this short side, as `transfer --image-size` does."""
        options = transfer_size_options(
            dict(test_view=asdict(self.view), pipeline=[]),
            check_size('--image-size', size),
        )
        self.view = ScoredView(
            **apply_options(dict(test_view=asdict(self.view)), options)['test_view']
        )

    def inference(
        self,
        device: torch.device,
        precision: str,
        workers: int = 0,
        for_scoring: bool = False,
    ) -> DenseInference:
        """Move the task to `device`, and return what runs it in `precision`.

        Args:
            for_scoring: Keep weak detections, and each pixel's confidence.
        """
        self.task.gives_confidence = for_scoring
        # `above_threshold` decides the borderline cases, in double precision.
        self.task.lowest_score = 0 if for_scoring else 0.999 * (self.threshold or 0)
        self.task.to(device, memory_format=torch.channels_last)
        self.task.online.precision = precision
        return DenseInference(
            self.task, self.preprocessing, self.view, device, precision, workers
        )

    def _for_user(self, prediction: Prediction) -> Prediction:
        """Apply the threshold, and give a map the size of the whole image."""
        window = prediction.pop('window')
        if 'boxes' in prediction:
            return above_threshold(prediction, self.threshold or 0)
        whole = np.full(
            prediction['size'], -1, np.int16 if self.classes else np.float32
        )
        whole[window] = prediction['map']
        return dict(prediction, map=whole)

    def predict(self, image: Any) -> Prediction:
        inference = self.inference(next(self.task.parameters()).device, 'fp32')
        turn = (
            self.as_stored and isinstance(image, str | Path) and orientation_of(image)
        )
        inputs = self.read(
            image, lambda pixels: inference.prepare(undo_orientation(pixels, turn or 1))
        )
        return self._for_user(inference.predict(*inputs))

    def predict_all(
        self,
        images: ImageSource,
        options: ExtractionOptions,
        device: torch.device,
        precision: str,
        finish: Finish,
        errors: ReadErrors,
    ) -> Iterator[Any]:
        inference = self.inference(
            device, precision, resolve_workers(options.num_workers)
        )
        own = range(len(images))[get_rank() :: get_world_size()]
        found = inference.each(_AsStored(images) if self.as_stored else images, own)
        found = progress_bar(found, f'Predicting {len(images):,} images', len(own))  # type: ignore[assignment]
        results = (
            (index, each, None)
            if isinstance(each, str)
            else (index, None, finish(index, self._for_user(each)))
            for each, index in zip(found, own, strict=True)
        )
        for _ in range(math.ceil(len(images) / get_world_size() / _IMAGES_PER_GATHER)):
            parts = gather_objects(list(islice(results, _IMAGES_PER_GATHER)))
            for index, error, item in sorted(each for part in parts for each in part):
                if error:
                    errors[index] = error
                elif get_rank() == 0:
                    yield item
        results.close()
        check_usable(images, errors, options.max_unreadable)

    def overlay(
        self, images: ImageSource, index: int, prediction: Prediction
    ) -> np.ndarray:
        if self.kind == 'depth':
            return drawing.depths(prediction['map'])[0]
        image = read_for_display(
            _AsStored(images) if self.as_stored else images, index, self.preprocessing
        )
        if 'boxes' in prediction:
            return drawing.objects(image, prediction, self.classes)
        return drawing.classes(image, prediction['map'])
