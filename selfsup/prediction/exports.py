"""Export a trained model with its head, and check the export against our output."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.checkpoints.formats import onnx, timm_export, transformers_export
from selfsup.checkpoints.formats.builtin_backbones import TOLERANCE, relative_error
from selfsup.checkpoints.formats.export import Export
from selfsup.errors import UserError
from selfsup.models import Encoder
from selfsup.prediction.classifier import ImageClassifier
from selfsup.prediction.dense import DensePredictor

_OUTPUTS = dict(
    classes=['logits'],
    depth=['depth'],
    boxes=['boxes', 'labels', 'scores'],
    instances=['boxes', 'labels', 'scores', 'mask_patches'],
)
_COMPARED_BOXES, _MAX_UNMATCHED = 20, 2  # Near-equal scores may rank the other way.


def has_head_in(model: Encoder, to: str) -> bool:
    """Return whether the format `to` can hold this model's head."""
    if isinstance(model, ImageClassifier):
        return to in ('onnx', 'timm', 'transformers')
    return isinstance(model, DensePredictor) and to == 'onnx'


class _WithProbabilities(nn.Module):
    def __init__(self, model: ImageClassifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.head(self.model.backbone(images))
        return self.model.to_probabilities(logits), logits


def write_classifier(model: ImageClassifier, to: str, path: Path) -> Export:
    """Write a classifier for 'onnx', 'timm' or 'transformers'."""
    if to == 'onnx':
        about = dict(kind=model.kind, classes=model.classes, threshold=model.threshold)
        outputs = 'probabilities', 'logits'
        with model.feature_context():
            export = onnx.write(
                model, path, _WithProbabilities(model).eval(), outputs, about
            )
    else:
        writer = timm_export if to == 'timm' else transformers_export
        export = writer.write(model, path, model.as_linear(to))
    return replace(export, expected=model.logits)


class _DenseGraph(nn.Module):
    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task

    def forward(self, images: Tensor, threshold: Tensor | None = None) -> Any:
        if threshold is None:
            return self.task.outputs_for_export(images)
        return self.task.outputs_for_export(images, threshold)


def write_dense(model: DensePredictor, path: Path) -> tuple[Export, dict[str, Any]]:
    """Write a dense model as ONNX, and return it with the result of its check."""
    model.task.cpu().online.precision = 'fp32'
    graph, names = _DenseGraph(model.task).eval(), _OUTPUTS[model.kind]
    sizes = [tuple(model.example_size)]
    sizes.append((sizes[0][0] + 37, sizes[0][1] + 90))
    program = None
    with suppress(torch.onnx.OnnxExporterError):
        program = onnx.trace(
            graph, _inputs(model, sizes[1]), names, {2: 'height', 3: 'width'}
        )
    if program is None or not onnx.takes_any_size(program):
        program, sizes = (
            onnx.trace(graph, _inputs(model, sizes[0]), names, {}),
            sizes[:1],
        )
    settings = onnx.describe_preprocess(model.preprocessing)
    preprocess = {key: settings[key] for key in ('mean', 'std', 'value_range')}
    preprocess |= dict(
        asdict(model.view), interpolation='bilinear', exif_rotation=not model.as_stored
    )
    about = dict(kind=model.kind, classes=model.classes, threshold=model.threshold)
    onnx.save(program, path, dict(about, preprocess=preprocess))
    feed = "{'images': numpy.asarray(images)}"
    if model.threshold is not None:
        threshold = f'numpy.float32([{float(model.threshold)}])'
        feed = f"{{'images': numpy.asarray(images), 'threshold': {threshold}}}"
    variables = ', '.join(names) if len(names) > 1 else f'({names[0]},)'
    lines = [*onnx.SESSION, f'{variables} = session.run(None, {feed})']
    only_size: Any = sizes[0] if len(sizes) == 1 else None
    return Export(lines, only_size=only_size), _check(model, path, sizes)


def _inputs(model: DensePredictor, size: tuple[int, ...]) -> dict[str, Tensor]:
    """Return a smooth random image, and for a detector a threshold that keeps all."""
    shape = 1, len(model.preprocessing.mean), size[0] // 8 + 1, size[1] // 8 + 1
    coarse = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    inputs = dict(images=nn.functional.interpolate(coarse, size, mode='bilinear'))
    return inputs if model.threshold is None else dict(inputs, threshold=torch.zeros(1))


@torch.no_grad()
def _check(model: DensePredictor, path: Path, sizes: list[Any]) -> dict[str, Any]:
    try:
        import onnxruntime
    except ImportError as error:
        return dict(skipped=str(error))
    session = onnxruntime.InferenceSession(path, providers=['CPUExecutionProvider'])
    errors = {}
    for size in sizes:
        inputs, name = _inputs(model, size), f'{size[0]}×{size[1]}'
        outputs = session.run(None, {key: x.numpy() for key, x in inputs.items()})
        theirs = list(map(torch.from_numpy, outputs))
        ours = list(model.task.outputs_for_export(*inputs.values()))
        if model.threshold is None:
            errors[name] = relative_error(theirs[0], ours[0])
        else:
            errors[name] = _box_error(ours, theirs, max(size))
        if not errors[name] < TOLERANCE:
            raise UserError(
                f'onnxruntime predicts something else than selfsup does at {name} px '
                f'(relative error {errors[name]:.2g}), so the export was not saved.'
            )
    return dict(errors=errors)


def _box_error(ours: list[Tensor], theirs: list[Tensor], side: int) -> float:
    """Return how far our best detections are from the nearest of theirs."""
    if not (len(ours[0]) and len(theirs[0])):
        return float(len(ours[0]) != len(theirs[0]))
    first, second = (
        torch.cat([each.reshape(len(boxes), -1) for each in (boxes / side, *rest)], 1)
        for boxes, *rest in (ours, theirs)
    )
    distances = (
        torch.cdist(first[:_COMPARED_BOXES], second, torch.inf).amin(1).sort().values
    )
    return float(distances[max(0, len(distances) - 1 - _MAX_UNMATCHED)])
