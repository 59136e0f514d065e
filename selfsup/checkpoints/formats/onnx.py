"""Export any network to ONNX. Its first input is normalised `images`."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfsup.checkpoints.formats.export import Export, vit_patch_size
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, ConvNet, ResNet
from selfsup.models.encoder import Encoder
from selfsup.sizes import Size, as_pair
from selfsup.transforms import Preprocess

_MAX_BYTES = 2**31 - 2**24  # the protobuf size limit, minus room for the graph


SESSION = [
    'import numpy',
    'import onnxruntime',
    "providers = ['CPUExecutionProvider']",
    'session = onnxruntime.InferenceSession(path, providers=providers)',
]


def write(
    encoder: Encoder,
    path: Path,
    network: nn.Module | None = None,
    outputs: Sequence[str] = ('features',),
    metadata: Mapping[str, Any] | None = None,
) -> Export:
    """Write one ONNX file, with the preprocessing settings in its metadata.

    Args:
        network: The backbone with a head, to export in its place.
        outputs: The names of that network's outputs. The last one is checked.
        metadata: More entries, which are stored as JSON.
    """
    backbone, preprocess = encoder.backbone, encoder.preprocessing
    export = partial(_export, network or backbone, outputs)
    channels, crop = len(preprocess.mean), preprocess.crop
    program = _export_any_size(export, backbone, channels, crop)
    only_size = crop if program is None else None
    if program is None:
        program = export((channels, *preprocess.shape), {0: 'batch'})
    save(
        program, path, dict(metadata or {}, preprocess=describe_preprocess(preprocess))
    )
    names = ', '.join(outputs) if len(outputs) > 1 else f'({outputs[0]},)'
    run = f"{names} = session.run(None, {{'images': numpy.asarray(images)}})"
    return Export([*SESSION, run], only_size=only_size, output=outputs[-1])


def describe_preprocess(preprocess: Preprocess) -> dict[str, Any]:
    """Return the settings for the metadata, in the files' units unless 8-bit RGB."""
    return asdict(preprocess) | (
        {} if preprocess.is_rgb8 else preprocess.in_file_units()
    )


def save(program: Any, path: Path, metadata: Mapping[str, Any]) -> None:
    """Save a traced program as one file, with each value of `metadata` as JSON."""
    for key, value in metadata.items():
        program.model.metadata_props[key] = json.dumps(value)
    program.save(path, external_data=False)


def _export_any_size(
    export: Callable, backbone: Backbone, channels: int, crop: Size
) -> Any:
    """Return a program that takes any height and width, or None if there is none."""
    axes = {0: 'batch', 2: 'height', 3: 'width'}
    if (
        type(backbone) in (ResNet, ConvNet)
        and getattr(backbone, 'style', '') != 'haiku'
    ):
        return export((channels, *as_pair(crop)), axes)
    if not (patch := vit_patch_size(backbone)):
        return None
    # The graph keeps only the branches that the example takes. No ViT skips resizing
    # its positions, or padding, for a non-square image that ends with partial patches.
    shape = (channels, 3 * patch + 1, 5 * patch + 1)
    with suppress(torch.onnx.OnnxExporterError):
        program = export(shape, axes)
        if takes_any_size(program):
            return program
    return None


def takes_any_size(program: Any) -> bool:
    """Return whether the height and width are still free in a traced program.

    The exporter fixes an axis silently if the network needs one value for it.
    """
    sides = program.model.graph.inputs[0].shape[2:]
    return not any(isinstance(side, int) for side in sides)


def _export(
    network: nn.Module,
    outputs: Sequence[str],
    shape: tuple[int, ...],
    axes: dict[int, str],
) -> Any:
    """Trace `network` on (C, H, W) images, with the dynamic input `axes`."""
    return trace(network, dict(images=torch.zeros(2, *shape)), outputs, axes)


def trace(
    network: nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str],
    axes: Mapping[int, Any],
) -> Any:
    """Return the ONNX program of `network`. `axes` are the first input's free ones."""
    if not find_spec('onnxscript'):
        raise UserError("Writing ONNX needs `pip install 'selfsup[onnx]'`.")
    if sum(value.nbytes for value in network.state_dict().values()) > _MAX_BYTES:
        raise UserError('This network exceeds the 2 GB limit of a single ONNX file.')
    logging.disable(logging.WARNING)  # The exporter lists operators that it skips.
    try:
        with (
            warnings.catch_warnings(action='ignore'),
            redirect_stderr(io.StringIO()),  # A failed trace prints its whole graph.
            torch.no_grad(),
        ):
            return torch.onnx.export(
                network,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(axes or None, *[None] * (len(inputs) - 1)),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
