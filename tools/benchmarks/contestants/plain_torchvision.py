"""A recipe's views in torchvision transforms: the baseline if a peer is missing."""

from collections.abc import Callable
from typing import Any

from PIL import Image
from torchvision import transforms as T

from contestants.loop import endless_loader
from contestants.trial import Result, Stopwatch, Trial
from selfsup.config import load_config
from selfsup.datasets import ImageFolder


def _counterpart(type: str, prob: float = 1.0, **options: Any) -> Callable:
    if type == 'RandomResizedCrop':
        kernel = T.InterpolationMode(options.get('interpolation', 'bilinear'))
        return T.RandomResizedCrop(
            options['size'], options['scale'], interpolation=kernel
        )
    if type.endswith('ColorJitter'):
        return T.RandomApply([T.ColorJitter(**options)], prob)
    if type.endswith('Blur'):
        return T.RandomApply([T.GaussianBlur(13, options['sigma'])], prob)
    if type == 'Solarize':
        return T.RandomSolarize(128, prob)
    return {'RandomFlip': T.RandomHorizontalFlip, 'RandomGrayscale': T.RandomGrayscale}[
        type
    ](prob)


class _Views:
    def __init__(self, trial: Trial) -> None:
        cfg = load_config(trial.recipe)
        last = [T.ToTensor(), T.Normalize(cfg.preprocess.mean, cfg.preprocess.std)]
        self.files = ImageFolder(trial.data)
        self.pipelines = [
            T.Compose([*(_counterpart(**step) for step in view.transforms), *last])
            for view in cfg.views.values()
            for _ in range(view.get('count', 1))
        ]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> list:
        image = Image.open(self.files.path(index)).convert('RGB')
        return [pipeline(image) for pipeline in self.pipelines]


def views(trial: Trial) -> Result:
    """Time loading and augmenting images, without a model."""
    return Stopwatch(trial).time(endless_loader(_Views(trial), trial))
