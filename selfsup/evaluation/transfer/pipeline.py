"""Joint augmentation of an image and its target, and the test-time view."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from selfsup.errors import (
    UserError,
    check_positive,
    construct,
)
from selfsup.evaluation.transfer.data.base import VOID, Target
from selfsup.registry import TRANSFORMS
from selfsup.transforms import ImageTransform, Preprocess
from selfsup.transforms.build import (
    build_torchvision,
    is_torchvision,
    to_array,
    to_tensor,
)

_Sample = dict[str, Any]


class RandomScale:
    """Resizes a sample by a random factor, or to a random length of its long side.

    Args:
        factor: The range of the scale factor.
        long_side: The range of the long side in pixels, before `factor` is applied.
    """

    def __init__(
        self,
        factor: tuple[float, float] = (1, 1),
        long_side: tuple[int, int] | None = None,
    ) -> None:
        for value in (*factor, *(long_side or ())):
            check_positive('A scale', value)
        self.factor, self.long_side = factor, long_side

    def __call__(self, sample: _Sample) -> _Sample:
        size, factor = sample['image'].shape[1:], random.uniform(*self.factor)
        if self.long_side:
            factor *= random.randint(*self.long_side) / max(size)
        return v2.Resize([max(1, round(side * factor)) for side in size])(sample)


class Pipeline:
    """Applies a list of transforms to an image and its target together.

    Args:
        transforms: Configs whose type is 'RandomScale', 'torchvision.NAME' (from
            transforms.v2), or one of selfsup's colour transforms.
        view: The preprocessing, which provides the mean colour.
        masks: Whether the targets have instance masks.

    Attributes:
        mean_colour: The padding colour of images. It is about 0 after normalisation.
    """

    def __init__(
        self, transforms: Sequence[Mapping[str, Any]], view: Preprocess, masks: bool
    ) -> None:
        self.mean_colour = [round(255 * m) if view.is_rgb8 else m for m in view.mean]
        self._fill = {
            tv_tensors.Image: self.mean_colour,
            'others': 0 if masks else VOID,
        }
        self._steps = [self._build(dict(cfg)) for cfg in transforms]

    def _build(self, cfg: dict[str, Any]) -> Callable[[_Sample], _Sample]:
        name = str(cfg.get('type'))
        options = {key: value for key, value in cfg.items() if key != 'type'}
        if name == 'RandomScale':
            return construct(RandomScale, options)
        if is_torchvision(cfg):
            transform = build_torchvision(cfg, fill=self._fill)
            is_centre_crop = isinstance(transform, v2.CenterCrop)
            return self._centre_crop(transform) if is_centre_crop else transform
        colour_transform = TRANSFORMS.build(cfg)
        if not isinstance(colour_transform, ImageTransform):
            raise UserError(
                f'{name} would transform the image but not its annotation. Use a '
                'torchvision transform, such as torchvision.RandomHorizontalFlip.'
            )

        def recolour(sample: _Sample) -> _Sample:
            results = dict(img=to_array(sample['image']))
            return dict(sample, image=_to_image(colour_transform(results)['img']))

        return recolour

    def _centre_crop(self, crop: Any) -> Callable[[_Sample], _Sample]:
        """Crop without padding: torchvision would pad class maps with class 0."""
        return lambda sample: v2.CenterCrop(
            list(map(min, crop.size, sample['image'].shape[1:]))
        )(sample)

    def __call__(self, image: np.ndarray, target: Target) -> tuple[np.ndarray, Target]:
        """Transform an (H, W, C) image and its target.

        Boxes are clipped to the image, and removed if a side is below 1 px. The
        returned target also has `size`, the new height and width.
        """
        sample: _Sample = {'image': _to_image(image)}
        if 'map' in target:
            sample['map'] = tv_tensors.Mask(target['map'])
        if 'masks' in target:
            sample['masks'] = tv_tensors.Mask(target['masks'].regions)
        if 'boxes' in target:
            boxes = torch.tensor(target['boxes'], dtype=torch.get_default_dtype())
            sample['boxes'] = tv_tensors.BoundingBoxes(
                boxes, format='XYXY', canvas_size=image.shape[:2]
            )
        for step in self._steps:
            sample = step(sample)
        image = to_array(sample.pop('image'))
        result = {key: value.numpy() for key, value in sample.items()}
        if 'masks' in target:
            result['masks'] = replace(target['masks'], regions=result['masks'])
        if 'boxes' in target:
            boxes = result['boxes'] = (
                result['boxes']
                .clip(0, image.shape[1::-1] * 2)
                .astype(result['boxes'].dtype)
            )
            kept = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
            result = {
                k: v[kept] for k, v in dict(result, labels=target['labels']).items()
            }
        return image, dict(result, size=image.shape[:2])


def _to_image(array: np.ndarray) -> tv_tensors.Image:
    return tv_tensors.Image(to_tensor(array))
