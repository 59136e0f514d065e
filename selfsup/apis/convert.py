"""`selfsup convert`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from selfsup.apis.load import load
from selfsup.checkpoints.formats.writing import WRITERS, check, to_builtin
from selfsup.checkpoints.weights import Weights
from selfsup.config import apply_options
from selfsup.errors import UserError, check_choice
from selfsup.fileio import atomic_draft
from selfsup.models.backbones import MaskedViT
from selfsup.models.encoder import Encoder


def convert(
    weights: Weights,
    to: str,
    out: str | Path,
    *,
    python: str | Path | None = None,
    branch: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the backbone for another library. `out` appears only if all goes well.

    Returns its `path`, the `lines` that load it, and either the relative `errors` of
    the target's features by image size, or why that check was `skipped`.

    Args:
        python: The interpreter of an environment that has the target, to check in.
        cfg_options: `preprocess.*`. A ViT's positions are resized to `preprocess.crop`.
    """
    check_choice('format', to, WRITERS)
    write, suffixes = WRITERS[to]
    path = Path(out).expanduser()
    if path.suffix not in suffixes:
        kinds = ' or '.join(f'a {s} file' if s else 'a folder' for s in suffixes)
        raise UserError(f'For {to}, --out must be {kinds}, unlike {path}.')
    options = apply_options({'preprocess': {}}, cfg_options)
    for key in options:
        check_choice('option', key, ['preprocess'])
    encoder = load(weights, branch=branch, seed=seed, imports=imports)
    if to not in ('selfsup', 'onnx', encoder.library):
        encoder = to_builtin(encoder)
    encoder.preprocessing = encoder.preprocessing.changed(options['preprocess'])
    if to in ('torchvision', 'timm') or 'crop' in options['preprocess']:
        _fit_positions(encoder)  # Those two take one size only.

    with atomic_draft(path) as draft, torch.random.fork_rng(devices=[]):
        export = write(encoder, draft)
        result = check(encoder, export, draft, python)
    lines = '\n'.join([f'path = {str(path)!r}', *export.lines])
    print(_summary(encoder, path, to, result), '', lines, sep='\n')
    return dict(result, path=path, lines=lines)


def _fit_positions(encoder: Encoder) -> None:
    size = encoder.preprocessing.crop
    if isinstance(vit := encoder.backbone, MaskedViT) and size != vit.img_size:
        vit.resize_to(size)
        encoder.config = dict(encoder.config, img_size=size)


def _summary(encoder: Encoder, path: Path, to: str, result: Mapping[str, Any]) -> str:
    if 'skipped' in result:
        checked = (
            f'NOT checked in {to}, which fails to import ({result["skipped"]}). '
            'Pass --python with the interpreter of an environment that has it.'
        )
    else:
        errors = ', '.join(f'{e:.0e} at {s} px' for s, e in result['errors'].items())
        checked = f'Checked in {to}: it loads whole, with a relative error of {errors}.'
    view = encoder.preprocessing
    values = (
        f'in RGB order, scaled to [0, 1] and normalised by mean {list(view.mean)} and '
        f'std {list(view.std)}'
    )
    if not view.is_rgb8:
        own, (low, high) = view.in_file_units(), view.value_range
        values = (
            f"the files' own values, clipped to between {low} and {high} and "
            f'normalised by mean {own["mean"]} and std {own["std"]}'
        )
    return (
        f'Wrote the {encoder.branch} weights of {encoder.source} to {path}\n'
        'It holds the backbone alone, which gives features. The head of a classifier '
        f'or a detector is not exported.\n{checked}\n'
        f'`images` are (N, C, H, W), {values}; the test view is '
        f'{view.crop} px of {view.resize}{", squashed" if view.squash else ""}. '
        'To load it:'
    )
