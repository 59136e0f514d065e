"""Predict boxes or maps for images, one at a time and at their original size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.skip_unreadable import read_as
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.errors import Unreadable, UserError, check_count, check_positive
from selfsup.models.layers.fast_kernels import inference_kernels
from selfsup.ops.precision import full_fp32
from selfsup.prediction.base import Prediction
from selfsup.transforms import Preprocess
from selfsup.transforms.geometry import resize

Window = tuple[slice, slice]


@dataclass(frozen=True)
class ScoredView:
    """The `test_view` section of a config: how test images are cropped and resized.

    Predictions are resized back and scored at the original resolution.

    Attributes:
        crop: Score only a centre window of at most this height and width.
        scale: A factor that multiplies the size of the network input.
        short_side: Resize the short side to this many pixels, or to fewer if the long
            side would exceed `max_side`.
        max_side: The limit on the long side, in pixels. Used only with `short_side`.
    """

    crop: Sequence[int] | None = None
    scale: float = 1.0
    short_side: int | None = None
    max_side: int = 1333

    def __post_init__(self) -> None:
        check_positive('scale', self.scale)
        if self.crop is not None and len(self.crop) != 2:
            raise UserError('crop must be (height, width).')
        for side in (*(self.crop or ()), self.short_side or 1, self.max_side):
            check_count('A side', side)

    def describe(self) -> str:
        """Return what happens to an image, to follow "images are"."""
        steps = [f'cropped to {self.crop[0]}×{self.crop[1]} px'] if self.crop else []
        if self.short_side:
            steps.append(
                f'resized to a short side of {self.short_side} px, and a long side of '
                f'at most {self.max_side}'
            )
        if self.scale != 1:
            steps.append(f'scaled by {self.scale:g}')
        return ', then '.join(steps) or 'used at their own size'

    def window(self, image: np.ndarray) -> tuple[slice, slice]:
        """Return the row and column slices to score in an (H, W, C) image."""
        sides = zip(image.shape[:2], self.crop or image.shape[:2], strict=True)
        rows, columns = (slice(max(0, (a - b) // 2), (a + b) // 2) for a, b in sides)
        return rows, columns

    def resized(self, image: np.ndarray) -> np.ndarray:
        """Resize an (H, W, C) image to the size of the network input."""
        size, factor = image.shape[:2], self.scale
        if self.short_side:
            factor *= min(self.short_side / min(size), self.max_side / max(size))
        height, width = (max(1, round(side * factor)) for side in size)
        return resize(image, height, width, 'bilinear')


@dataclass
class PastedMasks:
    """Predicted masks that are pasted into a full-size (H, W) array on access.

    Attributes:
        patches: (N, 1, M, M) mask probabilities, each relative to its box.
        boxes: (N, 4) boxes as x0, y0, x1, y1 in pixels.
        size: The height and width of the image.
    """

    patches: np.ndarray
    boxes: np.ndarray
    size: tuple[int, ...]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self.boxes)))

    def __getitem__(self, index: int) -> np.ndarray:
        from torchvision.models.detection.roi_heads import paste_masks_in_image

        box = self.boxes[index]
        margin = (box[2:] - box[:2]) / self.patches.shape[-1] + 2
        left, top = (box[:2] - margin).clip(0).astype(int)
        right, bottom = np.minimum(box[2:] + margin, self.size[::-1]).astype(int)
        moved = torch.tensor(box - [left, top, left, top])[None]
        patch = torch.from_numpy(self.patches[index : index + 1])
        window = paste_masks_in_image(
            patch, moved, (int(bottom - top), int(right - left))
        )
        mask = np.zeros(self.size, np.uint8, 'F')
        mask[top:bottom, left:right] = window[0, 0] > 0.5
        return mask


def above_threshold(prediction: Prediction, threshold: float) -> Prediction:
    """Return the detections whose score is at least `threshold`."""
    kept = prediction['scores'].astype(float) >= threshold
    result = {key: prediction[key][kept] for key in ('boxes', 'labels', 'scores')}
    if masks := prediction.get('masks'):
        result['masks'] = PastedMasks(masks.patches[kept], result['boxes'], masks.size)
    return prediction | result


@dataclass
class DenseInference:
    """Runs a `DenseTask` that is on `device` and in eval mode.

    Images are predicted one at a time, so results depend neither on the number of ranks
    nor on padding. Besides the task's arrays, a prediction has the image's `size`, and
    the `window` of it that was predicted.
    """

    task: Any
    preprocess: Preprocess
    view: ScoredView
    device: torch.device
    precision: str
    workers: int = 0

    def prepare(self, image: np.ndarray) -> tuple[Tensor, Prediction]:
        """Return a decoded image's (H, W, C) input, and its `size` and `window`."""
        window = self.view.window(image := self.preprocess.conform(image))
        pixels = torch.from_numpy(self.view.resized(image[window]))
        return pixels, dict(size=image.shape[:2], window=window)

    @torch.no_grad()
    def predict(self, pixels: Tensor, about: Prediction) -> Prediction:
        """Return the prediction for the two results of `prepare`."""
        pairs = zip(about['size'], about['window'], strict=True)
        size = tuple(len(range(side)[part]) for side, part in pairs)
        inputs = self.preprocess.normalize(pixels[None].to(self.device))
        with full_fp32(self.precision):
            outputs = self.task.predict(inputs, size)
        arrays: Prediction = {
            key: value.cpu().numpy() for key, value in outputs.items()
        }
        if (patches := arrays.pop('mask_patches', None)) is not None:
            arrays['masks'] = PastedMasks(patches, arrays['boxes'], size)
        return arrays | about

    def each(
        self, images: ImageSource, indices: Sequence[int]
    ) -> Iterator[Prediction | str]:
        """Yield the prediction for each index, or the error if it is unreadable."""

        def load(index: int) -> tuple[Tensor, Prediction] | str:
            try:
                return read_as(images, index, self.prepare)
            except Unreadable as error:
                return str(error)

        with (
            reuse_host_memory(self.device),
            inference_kernels(self.task, self.device, self.precision),
        ):
            for item in map_in_workers(
                load, indices, min(self.workers, len(indices) // 16)
            ):
                yield item if isinstance(item, str) else self.predict(*item)


def read_for_display(
    images: ImageSource, index: int, preprocess: Preprocess
) -> np.ndarray:
    """Return a whole image as uint8 RGB."""
    image = read_as(images, index, preprocess.conform)
    if preprocess.is_rgb8:
        return image
    return preprocess.to_display(preprocess.normalize(torch.tensor(image)))
