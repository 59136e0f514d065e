"""Writing an encoder for another library, and checking it there."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from selfsup.checkpoints.formats import (
    detectron2,
    onnx,
    openmmlab,
    probe,
    timm,
    torchvision,
    transformers,
)
from selfsup.checkpoints.formats.builtin_backbones import TOLERANCE, relative_error
from selfsup.checkpoints.formats.export import Export
from selfsup.checkpoints.formats.selfsup import write_encoder
from selfsup.errors import UserError, one_line
from selfsup.models.encoder import Encoder


def _write_ours(encoder: Encoder, path: Path) -> Export:
    write_encoder(encoder, path)
    lines = ['import selfsup', 'features = selfsup.load(path)(images)']
    return Export(lines, any_size=False)


_TORCH = ('.pth', '.pt', '.bin')
# Each format's writer, and the endings of its path. '' is a folder.
WRITERS: dict[str, tuple[Callable[[Encoder, Path], Export], tuple[str, ...]]] = {
    'torchvision': (torchvision.write, _TORCH),
    'timm': (timm.write, (*_TORCH, '')),
    'transformers': (transformers.write, ('',)),
    'mmpretrain': (partial(openmmlab.write, 'mmpretrain'), _TORCH),
    'mmdet': (partial(openmmlab.write, 'mmdet'), _TORCH),
    'mmseg': (partial(openmmlab.write, 'mmseg'), _TORCH),
    'detectron2': (detectron2.write, ('.pkl',)),
    'onnx': (onnx.write, ('.onnx',)),
    'selfsup': (_write_ours, _TORCH),
}


def to_builtin(encoder: Encoder) -> Encoder:
    """Swap a timm or mmpretrain backbone for ours that computes the same, if any."""
    library, adapter = encoder.library, encoder.backbone
    if library == 'timm':
        native = timm.twin(adapter.network)
    else:
        native = openmmlab.twin(adapter) if library == 'mmpretrain' else None
    if native:
        encoder.backbone, encoder.config = native
    return encoder


@torch.no_grad()
def check(
    encoder: Encoder, export: Export, path: Path, python: str | Path | None
) -> dict[str, Any]:
    """Load `path` in the target, in this process or in `python`, and compare features.

    Return the `error` at each size, or why the check was `skipped`.
    """
    view, generator = encoder.preprocessing, torch.Generator().manual_seed(0)
    step = getattr(encoder.backbone, 'patch_size', 16)
    own = view.crop if not export.any_size else max(step, view.crop // step * step)
    sizes = [(own, own), (own + step, own + 3 * step)][: 1 + export.any_size]
    inputs = [torch.randn(3, len(view.mean), *s, generator=generator) for s in sizes]
    job: Any = dict(code='\n'.join(export.lines), path=str(path), inputs=inputs)
    answer = _probe_in(python, job) if python else probe.probe(**job)
    if 'absent' in answer and not python:
        return dict(skipped=answer['absent'])
    if 'features' not in answer:
        reason = one_line(*answer.values())
        raise UserError(
            f'The target could not load the export, so none was kept: {reason}'
        )
    errors = {}
    for size, images, features in zip(sizes, inputs, answer['features'], strict=True):
        expected = (export.expected or encoder.backbone)(images)
        errors[name := f'{size[0]}×{size[1]}'] = error = relative_error(
            features, expected
        )
        if error >= TOLERANCE:
            raise UserError(
                f'The target gives other features at {name} px (relative error '
                f'{error:.2g}), so no export was kept.'
            )
    return dict(errors=errors)


def _probe_in(python: str | Path, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix='.pt') as file:
        torch.save(job, file.name)
        # -I keeps this folder's timm.py and the like off the other Python's path.
        command = [python, '-I', probe.__file__, file.name]
        done = subprocess.run(command, capture_output=True, text=True, errors='replace')
        if done.returncode:
            return dict(fault=done.stderr[-500:])
        return torch.load(file.name, weights_only=True)
