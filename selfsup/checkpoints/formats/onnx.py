"""ONNX: any backbone, from normalised `images` to pooled `features`."""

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

_MAX_BYTES = 2**31 - 2**24  # of one protobuf file, less room for the graph


def write(encoder: Encoder, path: Path) -> Export:
    if not find_spec('onnxscript') or torch.__version__ < '2.7':
        raise UserError("Writing ONNX needs `pip install 'selfsup[onnx]'`.")
    backbone, view = encoder.backbone, encoder.preprocessing
    if sum(value.nbytes for value in backbone.state_dict().values()) > _MAX_BYTES:
        raise UserError('This backbone is too large for one ONNX file, of 2 GB.')
    any_size = (
        type(backbone) in (ResNet, ConvNet)
        and getattr(backbone, 'style', '') != 'haiku'
    )
    axes = {0: 'batch', 2: 'height', 3: 'width'} if any_size else {0: 'batch'}
    example = torch.zeros(2, len(view.mean), view.crop, view.crop)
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
    about = asdict(view) if view.is_rgb8 else asdict(view) | view.in_file_units()
    program.model.metadata_props['preprocess'] = json.dumps(about)
    program.save(path, external_data=False)
    lines = [
        'import onnxruntime',
        "providers = ['CPUExecutionProvider']",
        'session = onnxruntime.InferenceSession(path, providers=providers)',
        "(features,) = session.run(None, {'images': images.numpy()})",
    ]
    return Export(lines, any_size=any_size)
