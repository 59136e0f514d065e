"""Foretells, without labels, whether adapting will improve an encoder.

An encoder that already recognises an image from any crop has little to gain from these
images, and training is then as likely to damage it.
"""

from dataclasses import dataclass

import torch

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.splits import random_subset
from selfsup.metrics.knn import nearest
from selfsup.models import Backbone
from selfsup.ops.precision import autocast, resolve_precision
from selfsup.transforms import MultiView, Preprocess

_IMAGES, _BATCH = 256, 32
# The limits hold for these crops and this number of images, so neither is an option.
_LIKELY_BELOW, _UNLIKELY_FROM = 0.7, 0.9
_JITTER = dict(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.03, prob=0.8)


@dataclass(frozen=True)
class Outlook:
    """What an encoder's features say about adapting it.

    Attributes:
        retrieval: The fraction of crops whose nearest crop is from the same image.
    """

    retrieval: float

    @property
    def safe_fraction(self) -> float:
        """How much of the change from training to keep, if no labels can judge it."""
        if self.retrieval >= _UNLIKELY_FROM:
            return 0.0
        return 1.0 if self.retrieval < _LIKELY_BELOW else 0.5

    def __str__(self) -> str:
        verdict = {
            0.0: 'is unlikely to help, because the weights already suit these images',
            0.5: 'may help a little',
            1.0: 'is likely to help',
        }[self.safe_fraction]
        return (
            f'Adapting {verdict}: the initial weights match {self.retrieval:.0%} of '
            f'random crops to their own image (below {_LIKELY_BELOW:.0%} leaves room '
            f'to gain, and from {_UNLIKELY_FROM:.0%} there is little).'
        )


@torch.no_grad()
def measure_outlook(
    backbone: Backbone, images: ImageSource, view: Preprocess, device: torch.device
) -> Outlook:
    """Embed two random crops of each of a few images. It moves the backbone."""
    transforms = [
        dict(type='RandomResizedCrop', size=view.crop, scale=(0.3, 1.0)),
        dict(type='RandomFlip'),
        dict(type='ColorJitter', **_JITTER),
    ]
    subset = random_subset(images, _IMAGES)
    crops = MultiView(dict(pair=dict(transforms=transforms, count=2)))
    samples, parts = SampleMaker(subset, crops, view), []
    with backbone.to(device).evaluating():
        for indices in torch.arange(len(subset)).split(_BATCH):
            views = [samples.seeded_sample(i, i, {})[1] for i in indices.tolist()]
            pixels = samples.collate(views)['images']['pair'].to(device)
            with autocast(device, resolve_precision('auto', device)):
                features = backbone(view.normalize(pixels).flatten(0, 1))
            parts.append(features.float().cpu().unflatten(0, (2, -1)))
    first, second = torch.cat(parts, dim=1)
    _, found = next(nearest(first, second, 1))
    return Outlook(float((found[:, 0] == torch.arange(len(found))).float().mean()))
