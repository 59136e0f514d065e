"""The base class of trained models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.sources.skip_unreadable import ReadErrors
from selfsup.engine.features import ExtractionOptions
from selfsup.models.encoder import Encoder

Prediction = dict[str, Any]
Finish = Callable[[int, Prediction], Any]


class Predictor(Encoder, ABC):
    """An encoder with a trained head. Calling it gives features, as for any encoder.

    Attributes:
        kind: 'label', 'tags', 'boxes', 'instances', 'classes' or 'depth'.
        classes: The class names, in the order of their indices.
        precision: The precision that it was scored in.
        threshold: The confidence from which a detection or a tag counts, if it has any.
        backbone_prefix: The prefix of the backbone's keys in `weights`.
    """

    kind: str
    threshold: float | None = None
    backbone_prefix: str

    def __init__(
        self, encoder: Encoder, classes: Sequence[str], precision: str
    ) -> None:
        super().__init__(
            encoder.backbone,
            encoder.config,
            encoder.preprocessing,
            encoder.source,
            encoder.branch,
            encoder.imports,
            encoder.picked_on,
        )
        self.trained_on, self.collapse = encoder.trained_on, encoder.collapse
        self.classes, self.precision = list(classes), precision

    @abstractmethod
    def predict(self, image: Any) -> Prediction:
        """Predict one path, PIL image or H×W×C array, in fp32 on the model's device."""

    @abstractmethod
    def predict_all(
        self,
        images: ImageSource,
        options: ExtractionOptions,
        device: torch.device,
        precision: str,
        finish: Finish,
        errors: ReadErrors,
    ) -> Iterator[Any]:
        """Yield `finish(index, prediction)` for each readable image, in order.

        All ranks must exhaust it, and only rank 0 gets the items.

        Args:
            errors: Receives the errors of the other images.
        """

    @abstractmethod
    def overlay(
        self, images: ImageSource, index: int, prediction: Prediction
    ) -> np.ndarray:
        """Return an RGB picture of an image with its prediction."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the plain data that rebuilds the model from its encoder."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Return the state dict to store."""
