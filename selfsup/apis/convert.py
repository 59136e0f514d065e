"""`selfsup convert`: export a backbone or a trained model for another library."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from selfsup.apis.load import load
from selfsup.apis.options import with_named_options
from selfsup.checkpoints.formats.export import Export, fit_positions
from selfsup.checkpoints.formats.writing import WRITERS, check, to_builtin
from selfsup.checkpoints.weights import Weights
from selfsup.config import apply_options
from selfsup.errors import UserError, check_choice, check_flag
from selfsup.fileio import atomic_new_path
from selfsup.models.encoder import Encoder
from selfsup.prediction import DensePredictor, Predictor
from selfsup.prediction.exports import has_head_in, write_classifier, write_dense
from selfsup.sizes import Size, as_pair, format_size


def convert(
    weights: Weights,
    to: str,
    out: str | Path,
    *,
    python: str | Path | None = None,
    image_size: Size | str | None = None,
    branch: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Export `weights` for another library, and verify the export.

    A model from `eval` or `transfer` keeps its head if the format can hold it.

    Arguments that are not listed here are the same as for `load`.

    Args:
        to: The target format, such as 'timm' or 'onnx'.
        out: The file or folder to write. It is created only if the export succeeds.
        python: The interpreter of an environment with the target library, in which to
            verify the export.
        image_size: The size of the test view. A ViT's position embeddings are resized
            to it.
        cfg_options: `preprocess.*` overrides, and `head=False` for only the backbone.

    Returns:
        A dict with the `path`, the `lines` of code that load it, and either `errors`
        (the relative error of the target library's features, by image size) or
        `skipped` (the reason that the export was not verified).
    """
    check_choice('format', to, WRITERS)
    write, suffixes = WRITERS[to]
    path = Path(out).expanduser()
    if path.suffix not in suffixes:
        kinds = ' or '.join(f'a {s} file' if s else 'a folder' for s in suffixes)
        raise UserError(f'For {to}, --out must be {kinds}, but got {path}.')
    cfg_options = with_named_options(cfg_options, image_size)
    options = apply_options(dict(preprocess={}, head=True), cfg_options)
    for key in options:
        check_choice('option', key, ['preprocess', 'head'])
    check_flag('head', options['head'])
    encoder = load(weights, branch=branch, seed=seed, imports=imports)
    with_head = options['head'] and has_head_in(encoder, to)
    if with_head and isinstance(encoder, DensePredictor) and image_size:
        encoder.set_image_size(options['preprocess'].pop('image_size'))
    if to not in ('selfsup', 'onnx', encoder.library):
        encoder = to_builtin(encoder)
    encoder.preprocessing = encoder.preprocessing.changed(options['preprocess'])
    resized = options['preprocess'].keys() & {'crop', 'image_size'}
    # An ONNX graph resizes the positions itself, and stored ones are always square.
    if resized and to != 'onnx' and isinstance(encoder.preprocessing.crop, int):
        fit_positions(encoder)

    with atomic_new_path(path) as draft, torch.random.fork_rng(devices=[]):
        if with_head and isinstance(encoder, DensePredictor):
            export, result = write_dense(encoder, draft)
        else:
            model: Any = encoder
            export = (
                write_classifier(model, to, draft) if with_head else write(model, draft)
            )
            result = check(encoder, export, draft, python)
    lines = '\n'.join([f'path = {str(path)!r}', *export.lines])
    print(_summary(encoder, path, to, export, result, with_head), '', lines, sep='\n')
    return dict(result, path=path, lines=lines)


def _summary(
    encoder: Encoder,
    path: Path,
    to: str,
    export: Export,
    result: Mapping[str, Any],
    with_head: bool,
) -> str:
    if 'skipped' in result:
        checked = (
            f'NOT checked in {to}, which fails to import ({result["skipped"]}). '
            'Pass --python with the interpreter of an environment that has it.'
        )
    else:
        errors = ', '.join(f'{e:.1g} at {s} px' for s, e in result['errors'].items())
        checked = (
            f'Checked in {to}: all weights load, with a relative error of {errors}.'
        )
    if export.only_size:
        height, width = as_pair(export.only_size)
        checked += (
            f'\nIt gives the same output as selfsup only at {height}×{width} px. '
            'For another size, pass --image-size.'
        )
    preprocess = encoder.preprocessing
    values = (
        'in RGB order, scaled to [0, 1] and normalised by mean '
        f'{list(preprocess.mean)} and std {list(preprocess.std)}'
    )
    if not preprocess.is_rgb8:
        stats, (low, high) = preprocess.in_file_units(), preprocess.value_range
        values = (
            f'the raw pixel values, clipped to between {low} and {high} and '
            f'normalised by mean {stats["mean"]} and std {stats["std"]}'
        )
    contents = 'It contains only the backbone, which outputs features.'
    if with_head:
        contents = 'It contains the backbone and the trained head.'
        if to == 'onnx':
            contents += ' Its metadata has the classes and the preprocessing.'
    elif isinstance(encoder, Predictor):
        contents += ' For the head too, export to onnx.'
    geometry = (
        f'resized to {format_size(preprocess.resize)} px'
        f'{" (squashed)" if preprocess.squash else ""} and '
        f'cropped to {format_size(preprocess.crop)} px'
    )
    batch = 'N'
    if with_head and isinstance(encoder, DensePredictor):
        batch, geometry = '1', encoder.view.describe()
    return (
        f'Wrote the {encoder.branch} weights of {encoder.source} to {path}\n'
        f'{contents}\n{checked}\n`images` are ({batch}, C, H, W), {values}; test '
        f'images are {geometry}. To load it:'
    )
