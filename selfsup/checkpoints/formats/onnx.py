"""Export any backbone to ONNX, from normalised `images` to pooled `features`."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from selfsup.checkpoints.formats.export import Export
from selfsup.errors import UserError
from selfsup.models.backbones import ConvNet, ResNet
from selfsup.models.encoder import Encoder

_MAX_BYTES = 2**31 - 2**24  # the protobuf size limit, minus room for the graph


def write(encoder: Encoder, path: Path) -> Export:
    """Write one ONNX file, with the preprocessing settings in its metadata."""
    if not find_spec('onnxscript') or torch.__version__ < '2.7':
        raise UserError("Writing ONNX needs `pip install 'selfsup[onnx]'`.")
    backbone, preprocess = encoder.backbone, encoder.preprocessing
    if sum(value.nbytes for value in backbone.state_dict().values()) > _MAX_BYTES:
        raise UserError('This backbone exceeds the 2 GB limit of a single ONNX file.')
    any_size = (
        type(backbone) in (ResNet, ConvNet)
        and getattr(backbone, 'style', '') != 'haiku'
    )
    axes = {0: 'batch', 2: 'height', 3: 'width'} if any_size else {0: 'batch'}
    example = torch.zeros(2, len(preprocess.mean), preprocess.crop, preprocess.crop)
    logging.disable(logging.WARNING)  # The exporter lists operators that it skips.
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter('ignore')
            program = torch.onnx.export(
                backbone,
                (example,),
                input_names=['images'],
                output_names=['features'],
                dynamic_shapes=(axes,),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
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
    return Export(lines, any_size=any_size)
