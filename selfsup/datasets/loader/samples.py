"""Load the views of an image, and collate the views of a batch."""

import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets.loader.neighbours import NeighbourGraph
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import ReadErrors, read_as, read_samples
from selfsup.errors import Unreadable, UserError
from selfsup.ops.seeds import seed_generators
from selfsup.structures import ViewShape
from selfsup.transforms import Preprocess

_MAX_ATTEMPTS = 50
_EXAMPLE_IMAGES = 16  # images to try when looking for a readable example


class SampleMaker:
    """Reads images and generates their views.

    Args:
        dataset: The images.
        make_views: A `MultiView`, or the callable that a subclass's `sample` uses.
        preprocess: Converts images to the encoder's channels and value range.

    Attributes:
        reader: The source that pixels are read from: `dataset`, or a cache of it.
        views: The shape of each view, by name.
        view_bytes: The total size of one image's views, before normalisation.
        fixed_size: Whether every batch has the same shapes.
        neighbours: Chooses the image of `from_neighbour` views. Set by the engine.
    """

    fixed_size = True
    neighbours: NeighbourGraph | None = None

    def __init__(
        self, dataset: ImageSource, make_views: Any, preprocess: Preprocess
    ) -> None:
        self.dataset = self.reader = dataset
        self.make_views, self.preprocess = make_views, preprocess
        dataset.expect_channels(len(preprocess.mean))
        # Process one image now, so a broken transform fails before files are written.
        example = next(read_samples(dataset, _EXAMPLE_IMAGES, self.sample))
        images = self.collate([example])['images']
        if not images:
            raise UserError('The config has no view with a count above 0.')
        for name, view in images.items():
            self._check_type(name, view)
        self.views = {n: ViewShape(len(v), *v.shape[2:4]) for n, v in images.items()}
        self.view_bytes = sum(view.nbytes for view in images.values())

    def _check_type(self, name: str, view: Tensor) -> None:
        """Check a view's dtype: in an 8-bit run, floats would normalise to black."""
        rgb8 = self.preprocess.is_rgb8
        if rgb8 == view.is_floating_point():
            raise UserError(
                f'The transforms of views.{name} return {view.dtype}. Each must return '
                'the dtype that it receives, which here is '
                f'{"uint8" if rgb8 else "float32"}.'
            )

    def sample(self, index: int) -> Any:
        """Return the views of one image, or raise `Unreadable`."""
        boxes: dict[str, Any] = {}
        image, neighbour = self._read(index, boxes), None
        if self.neighbours:
            other = self.neighbours.draw(index)
            # Its own turn reports an unreadable neighbour.
            with suppress(Unreadable):
                neighbour = self._read(other, {}), other
        return self.make_views(image, boxes, index, neighbour)

    def _read(self, index: int, boxes: dict[str, Any]) -> np.ndarray:
        draw_boxes = partial(self.make_views.draw_boxes, boxes)
        image = read_as(self.reader, index, self.preprocess.conform, draw_boxes)
        image.flags.writeable = False  # All views start from it.
        return image

    def seeded_sample(
        self, index: int, seed: int, errors: ReadErrors
    ) -> tuple[int, Any]:
        """Seed the random generators, and return an image's index and its views.

        If the image is unusable, its error is added to `errors` and a replacement is
        chosen from `seed`. The returned index is then that of the replacement.
        """
        for attempt in range(_MAX_ATTEMPTS):
            seed_generators(seed)
            try:
                return index, self.sample(index)
            except Unreadable as error:
                errors[index] = last_error = str(error)
            index = random.Random(f'{seed} {attempt}').randrange(len(self.dataset))
        raise UserError(
            f'{_MAX_ATTEMPTS} images in a row could not be used. Is the data still '
            f'there? The last error: {last_error}'
        )

    def collate(self, samples: Sequence[Any]) -> dict[str, Any]:
        """Stack the samples of B images into a batch.

        Returns:
            A dict in which `images` has a (V, B, H, W, C) tensor for each view, and
                `extras` has a dict of (V, B, ...) tensors for each view. V is the
                number of crops. A subclass may add a list `targets`.
        """
        images, extras = {}, {}
        for name in samples[0]:
            by_crop = zip(*(sample[name] for sample in samples), strict=True)
            crops = [crop for group in by_crop for crop in group]
            shape = (-1, len(samples))
            images[name] = _stack_crops(name, crops).unflatten(0, shape)
            extras[name] = {
                key: value.unflatten(0, shape)
                for key, value in _stack_extras(crops).items()
            }
        return dict(images=images, extras=extras)


def _stack_crops(name: str, crops: Sequence[dict[str, Any]]) -> Tensor:
    arrays = [crop['img'] for crop in crops]
    if len({array.shape for array in arrays}) > 1:
        raise UserError(
            f'The crops of views.{name} differ in size. Add a transform with a fixed '
            'output size, such as RandomResizedCrop.'
        )
    return torch.from_numpy(stack_images(arrays))


def _stack_extras(crops: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Stack each extra key that has numeric values of the same shape in all crops."""
    extras = {}
    for key in sorted(crops[0].keys() - {'img'}):
        with suppress(KeyError, TypeError, ValueError):
            values = torch.from_numpy(np.array([crop[key] for crop in crops]))
            extras[key] = values.float() if values.is_floating_point() else values
    return extras


def stack_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack into a C-contiguous array, whatever the strides of the images."""
    stacked = np.empty((len(images), *images[0].shape), images[0].dtype)
    return np.stack(images, out=stacked)
