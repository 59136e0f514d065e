"""Export an encoder to another library, and check the export in that library."""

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
    openmmlab_export,
    probe,
    timm,
    timm_export,
    torchvision,
    transformers_export,
)
from selfsup.checkpoints.formats.builtin_backbones import TOLERANCE, relative_error
from selfsup.checkpoints.formats.export import Export, vit_patch_size
from selfsup.checkpoints.formats.selfsup import write_encoder
from selfsup.errors import UserError, one_line
from selfsup.models.encoder import Encoder
from selfsup.sizes import as_pair


def _write_selfsup(encoder: Encoder, path: Path) -> Export:
    write_encoder(encoder, path)
    lines = ['import selfsup', 'features = selfsup.load(path)(images)']
    return Export(lines, any_size=False)


_TORCH_SUFFIXES = ('.pth', '.pt', '.bin')
# Each format's writer and allowed path suffixes. '' means a folder.
WRITERS: dict[str, tuple[Callable[[Encoder, Path], Export], tuple[str, ...]]] = {
    'torchvision': (torchvision.write, _TORCH_SUFFIXES),
    'timm': (timm_export.write, (*_TORCH_SUFFIXES, '')),
    'transformers': (transformers_export.write, ('',)),
    'mmpretrain': (partial(openmmlab_export.write, 'mmpretrain'), _TORCH_SUFFIXES),
    'mmdet': (partial(openmmlab_export.write, 'mmdet'), _TORCH_SUFFIXES),
    'mmseg': (partial(openmmlab_export.write, 'mmseg'), _TORCH_SUFFIXES),
    'detectron2': (detectron2.write, ('.pkl',)),
    'onnx': (onnx.write, ('.onnx',)),
    'selfsup': (_write_selfsup, _TORCH_SUFFIXES),
}


def to_builtin(encoder: Encoder) -> Encoder:
    """Replace a timm or mmpretrain backbone with an equal built-in one, if any.

    The encoder is modified in place and returned.
    """
    library, adapter = encoder.library, encoder.backbone
    if library == 'timm':
        builtin = timm.as_builtin(adapter.network)
    else:
        builtin = openmmlab.as_builtin(adapter) if library == 'mmpretrain' else None
    if builtin:
        encoder.backbone, encoder.config = builtin
    return encoder


@torch.no_grad()
def check(
    encoder: Encoder, export: Export, path: Path, python: str | Path | None
) -> dict[str, Any]:
    """Load an export in the target library, and compare its features with ours.

    Args:
        path: The exported file or folder.
        python: The interpreter to run the target library in. None uses this process.

    Returns:
        `errors`, the relative error for each image size, or `skipped`, the reason why
            the library cannot be imported in this process.
    """
    preprocess, generator = encoder.preprocessing, torch.Generator().manual_seed(0)
    sizes = [as_pair(export.only_size or preprocess.crop)]
    if export.any_size and not export.only_size:
        step = vit_patch_size(encoder.backbone) or 16
        side = max(step, min(preprocess.shape) // step * step)
        sizes = [(side, side), (side + step, side + 3 * step)]
    inputs = [
        torch.randn(3, len(preprocess.mean), *s, generator=generator) for s in sizes
    ]
    job: Any = dict(
        code='\n'.join(export.lines),
        path=str(path),
        inputs=inputs,
        output=export.output,
    )
    result = _probe_in(python, job) if python else probe.probe(**job)
    if 'import_error' in result and not python:
        return dict(skipped=result['import_error'])
    if 'features' not in result:
        reason = one_line(*result.values())
        raise UserError(
            'The target library could not load the export, so it was not saved: '
            f'{reason}'
        )
    errors = {}
    for size, images, features in zip(sizes, inputs, result['features'], strict=True):
        expected = (export.expected or encoder.backbone)(images)
        name = f'{size[0]}×{size[1]}'
        errors[name] = error = relative_error(features, expected)
        if error >= TOLERANCE:
            raise UserError(
                f'The target library computes other {export.output} than selfsup does '
                f'at {name} px (relative error {error:.2g}), so the export was not '
                'saved.'
            )
    return dict(errors=errors)


def _probe_in(python: str | Path, job: dict[str, Any]) -> dict[str, Any]:
    """Run `probe.probe(**job)` in another Python interpreter."""
    with tempfile.NamedTemporaryFile(suffix='.pt') as file:
        torch.save(job, file.name)
        # -I keeps this folder off sys.path, where timm.py would shadow the library.
        command = [python, '-I', probe.__file__, file.name]
        process = subprocess.run(
            command, capture_output=True, text=True, errors='replace'
        )
        if process.returncode:
            return dict(error=process.stderr[-500:])
        return torch.load(file.name, weights_only=True)
