"""A trained image classifier."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from torch import Tensor, nn

from selfsup.checkpoints.formats.export import LinearClassifier
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.skip_unreadable import ReadErrors, read_as
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import UserError
from selfsup.metrics.classification import predict
from selfsup.models.encoder import Encoder
from selfsup.models.heads import LinearHead
from selfsup.prediction.base import Finish, Prediction, Predictor
from selfsup.registry import MODELS
from selfsup.visualization.captions import sheet

_OVERLAY_SIDE = 256


class ImageClassifier(Predictor):
    """Gives each image one class, or any number of classes if `multi_label`.

    Args:
        head: The config of the module that maps features to logits. Load its weights
            into `self.head` afterwards.
        before_norm: Whether the head takes the features before the final norm.
    """

    backbone_prefix = 'backbone.'

    def __init__(
        self,
        encoder: Encoder,
        classes: Sequence[str],
        precision: str,
        head: Mapping[str, Any],
        multi_label: bool,
        before_norm: bool = False,
    ) -> None:
        super().__init__(encoder, classes, precision)
        self.head_config, self.before_norm = dict(head), before_norm
        sizes = dict(in_channels=self.out_channels, num_classes=len(classes))
        with torch.random.fork_rng(devices=[]):
            self.head: nn.Module = MODELS.build(self.head_config | sizes).eval()
        self.multi_label = multi_label
        self.kind, self.threshold = ('tags', 0.5) if multi_label else ('label', None)

    def settings(self) -> dict[str, Any]:
        options = dict(multi_label=self.multi_label, before_norm=self.before_norm)
        return dict(options, head=self.head_config)

    def weights(self) -> dict[str, Tensor]:
        return self.state_dict()

    def feature_context(self) -> Any:
        """Return a context in which the backbone gives the features for the head."""
        return self.backbone.skip_final_norm() if self.before_norm else nullcontext()

    def logits(self, images: Tensor) -> Tensor:
        """Map normalised (N, C, H, W) images to (N, classes) logits."""
        with self.feature_context():
            return self.head(self(images))

    def to_probabilities(self, logits: Tensor) -> Tensor:
        """Map (N, classes) logits to probabilities."""
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def reduce(self, logits: Tensor) -> Tensor:
        """Map (N, classes) logits to the float64 rows that are kept for each image.

        Returns:
            The (N, classes) probabilities if `multi_label`. Otherwise (N, 2, 5): the
                likeliest classes, best first, and their probabilities.
        """
        probabilities = self.to_probabilities(logits.double())
        if self.multi_label:
            return probabilities
        best = predict(logits)
        return torch.stack([best.double(), probabilities.gather(1, best)], 1)

    def rows(
        self,
        images: ImageSource,
        options: ExtractionOptions,
        device: torch.device,
        precision: str,
        offsets: Tensor | float = 0,
    ) -> tuple[Tensor, ReadErrors]:
        """Return `reduce` of each readable image on rank 0, and the others' errors.

        Args:
            offsets: (classes,) numbers to add to the logits.
        """
        extract, head = options.extractor(self, device, precision), self.head.to(device)
        extract.action = 'Predicting'
        with self.feature_context():
            return extract.extract_readable(
                images, options.max_unreadable, lambda x: self.reduce(head(x) + offsets)
            )

    def as_prediction(self, row: Tensor) -> Prediction:
        """Convert a row of `reduce` to class names and probabilities."""
        if self.multi_label:
            by_name = dict(zip(self.classes, row.tolist(), strict=True))
            ranked = sorted(by_name, key=lambda name: -by_name[name])
            labels = [name for name in ranked if by_name[name] >= self.threshold]
            return dict(labels=labels, probabilities=by_name)
        indices, values = row.tolist()
        names = [self.classes[int(index)] for index in indices]
        by_name = dict(zip(names, values, strict=True))
        return dict(label=names[0], probability=values[0], probabilities=by_name)

    @torch.no_grad()
    def predict(self, image: Any) -> Prediction:
        batch = self.preprocess(image)[None].to(next(self.parameters()).device)
        return self.as_prediction(self.reduce(self.logits(batch))[0])

    def predict_all(
        self,
        images: ImageSource,
        options: ExtractionOptions,
        device: torch.device,
        precision: str,
        finish: Finish,
        errors: ReadErrors,
    ) -> Iterator[Any]:
        rows, new_errors = self.rows(images, options, device, precision)
        errors |= new_errors
        if get_rank() == 0:
            readable = (index for index in range(len(images)) if index not in errors)
            for position, index in enumerate(readable):
                yield finish(index, self.as_prediction(rows[position]))

    def thumbnail(self, images: ImageSource, index: int, side: int) -> np.ndarray:
        """Return the part of an image that the classifier sees, as an RGB picture."""
        view = self.preprocessing
        return read_as(
            images,
            index,
            lambda x: view.thumbnail(x, side),
            lambda *s: min(s) / side / 2,
        )

    def overlay(
        self, images: ImageSource, index: int, prediction: Prediction
    ) -> np.ndarray:
        by_name = prediction['probabilities']
        names = prediction.get('labels', list(by_name)[:3])
        lines = [f'{name}: {by_name[name]:.0%}' for name in names]
        return sheet([[(self.thumbnail(images, index, _OVERLAY_SIDE), lines)]])

    @torch.no_grad()
    def as_linear(self, target: str) -> LinearClassifier:
        """Return the head as one linear layer, or raise if `target` cannot have it."""
        head = self.head
        is_linear = type(head) is LinearHead and not (
            head.unit_length or head.logit_limit
        )
        if not is_linear or (self.before_norm and self.backbone.final_norm):
            raise UserError(
                f'In {target}, a head is one linear layer on the final features, and '
                "this classifier's is not. Export it to onnx, or pass --cfg-options "
                'head=False.'
            )
        assert isinstance(head, LinearHead)
        weight, bias = head.fc.weight.clone(), head.fc.bias.clone()
        norm: Any = head.norm
        if hasattr(norm, 'running_var'):
            weight *= (norm.running_var + norm.eps).rsqrt()
            bias -= weight @ norm.running_mean
        return LinearClassifier(weight, bias, self.classes, self.multi_label)
