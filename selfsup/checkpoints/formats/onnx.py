"""Export any backbone to ONNX, from normalised `images` to pooled `features`."""

import json
import logging
import warnings
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from selfsup.checkpoints.formats.export import Export, vit_patch_size
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, ConvNet, ResNet
from selfsup.models.encoder import Encoder
from selfsup.sizes import Size, as_pair

_MAX_BYTES = 2**31 - 2**24  # the protobuf size limit, minus room for the graph


def write(encoder: Encoder, path: Path) -> Export:
    """Write one ONNX file, with the preprocessing settings in its metadata."""
    if not find_spec('onnxscript'):
        raise UserError("Writing ONNX needs `pip install 'selfsup[onnx]'`.")
    backbone, preprocess = encoder.backbone, encoder.preprocessing
    if sum(value.nbytes for value in backbone.state_dict().values()) > _MAX_BYTES:
        raise UserError('This backbone exceeds the 2 GB limit of a single ONNX file.')
    channels, crop = len(preprocess.mean), preprocess.crop
    program = _export_any_size(backbone, channels, crop)
    only_size = crop if program is None else None
    if program is None:
        program = _export(backbone, (channels, *preprocess.shape), {0: 'batch'})
    metadata = (
        asdict(preprocess)
        if preprocess.is_rgb8
        else asdict(preprocess) | preprocess.in_file_units()
    )
    program.model.metadata_props['preprocess'] = json.dumps(metadata)
    program.save(path, external_data=False)
    lines = [
        'import onnxruntime',
        "providers = ['CPUExecutionProvider']",
        'session = onnxruntime.InferenceSession(path, providers=providers)',
        "(features,) = session.run(None, {'images': images.numpy()})",
    ]
    return Export(lines, only_size=only_size)


def _export_any_size(backbone: Backbone, channels: int, crop: Size) -> Any:
    """Return a program that takes any height and width, or None if there is none."""
    axes = {0: 'batch', 2: 'height', 3: 'width'}
    if (
        type(backbone) in (ResNet, ConvNet)
        and getattr(backbone, 'style', '') != 'haiku'
    ):
        return _export(backbone, (channels, *as_pair(crop)), axes)
    if not (patch := vit_patch_size(backbone)):
        return None
    # The graph keeps only the branches that the example takes. No ViT skips resizing
    # its positions, or padding, for a non-square image that ends with partial patches.
    shape = (channels, 3 * patch + 1, 5 * patch + 1)
    with suppress(torch.onnx.OnnxExporterError):
        program = _export(backbone, shape, axes)
        # The exporter fixes an axis silently if the network needs one value for it.
        sides = program.model.graph.inputs[0].shape[2:]
        if not any(isinstance(side, int) for side in sides):
            return program
    return None


def _export(backbone: Backbone, shape: tuple[int, ...], axes: dict[int, str]) -> Any:
    """Trace `backbone` on (C, H, W) images, with the dynamic input `axes`."""
    logging.disable(logging.WARNING)  # The exporter lists operators that it skips.
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter('ignore')
            return torch.onnx.export(
                backbone,
                (torch.zeros(2, *shape),),
                input_names=['images'],
                output_names=['features'],
                dynamic_shapes=(axes,),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
