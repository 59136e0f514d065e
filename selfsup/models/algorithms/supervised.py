"""Supervised pretraining, the baseline that self-supervised methods compare with."""

from typing import Any

from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.labels import check_labelled
from selfsup.errors import UserError, check_range
from selfsup.models.algorithms.base import Algorithm
from selfsup.models.heads.linear import LinearHead
from selfsup.registry import MODELS
from selfsup.structures import Batch

_MAX_CLASSES_OF_LOW_RANK = 4  # Good features of K classes may have K − 1 directions.


@MODELS.register_module()
class Supervised(Algorithm):
    """Classify the 'image' view with a linear layer, using the dataset's labels."""

    required_views = ('image',)
    needs_augmentation = False

    def __init__(self, backbone: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(backbone)
        check_range('label_smoothing', label_smoothing, 0, 1)
        self.label_smoothing = label_smoothing

    def prepare_labels(self, dataset: ImageSource) -> None:
        check_labelled(dataset, 'The training set')
        if dataset.labels.ndim == 1 and (dataset.labels < 0).any():
            raise UserError(
                'Supervised training needs a label for every image, and '
                f'{dataset.path(int(dataset.labels.argmin()))} has none.'
            )
        self.head = LinearHead(
            self.embed_channels,
            len(dataset.classes),
            label_smoothing=self.label_smoothing,
        )
        self.expects_low_rank = len(dataset.classes) <= _MAX_CLASSES_OF_LOW_RANK

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features = self.online(batch['views']['image'])
        return {'loss': self.head.loss(features, batch['label'])}
