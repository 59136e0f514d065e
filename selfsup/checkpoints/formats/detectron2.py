"""Export to detectron2: a pickle of NumPy arrays, matched by key suffix."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.checkpoints.formats.export import (
    Export,
    last_feature_map,
    refuse,
    standard_backbone,
    state_of,
)
from selfsup.checkpoints.formats.state_dict import Renaming
from selfsup.errors import UserError
from selfsup.models.backbones import ResNet
from selfsup.models.encoder import Encoder


def _resnet_names() -> dict[str, str]:
    pairs = {'conv1.': 'stem.conv1.', 'bn1.': 'stem.conv1.norm.'}
    for stage in (1, 2, 3, 4):
        ours, theirs = f'layer{stage}.#.', f'res{stage + 1}.#.'
        pairs[f'{ours}conv#.'] = f'{theirs}conv#.'
        pairs[f'{ours}bn#.'] = f'{theirs}conv#.norm.'
        pairs[f'{ours}downsample.0.'] = f'{theirs}shortcut.'
        pairs[f'{ours}downsample.1.'] = f'{theirs}shortcut.norm.'
    return pairs


class _Array:
    """Pickles a tensor as a float32 array that both NumPy 1 and 2 can load."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.float().numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, (self.values.shape, '<f4', bytearray(self.values.data))


def write(encoder: Encoder, path: Path) -> Export:
    """Write a ResNet as a .pkl file, with the detectron2 config options it needs."""
    backbone = standard_backbone(encoder, 'detectron2')
    statistics = encoder.preprocessing.in_file_units()
    if not isinstance(backbone, ResNet):
        raise UserError(
            'No release of detectron2 has a ViT. Its ViTDet code reads state dicts '
            "with timm's keys, so pass --to timm --out F.pth."
        )
    # detectron2 defaults to BGR, a std of 1, and the stride on the 1×1 convolution.
    options = {
        'INPUT.FORMAT': 'L' if backbone.in_channels == 1 else 'RGB',
        'MODEL.PIXEL_MEAN': statistics['mean'],
        'MODEL.PIXEL_STD': statistics['std'],
        **_resnet_options(backbone),
    }
    state = Renaming(_resnet_names()).theirs(state_of(backbone))
    arrays = {k: _Array(v) for k, v in state.items() if 'num_batches' not in k}
    contents = dict(
        model=arrays, __author__='selfsup', matching_heuristics=True, options=options
    )
    path.write_bytes(pickle.dumps(contents, protocol=5))
    lines = [
        'import pickle, torch, detectron2.config, detectron2.modeling',
        f'options = {options!r}',
        'cfg = detectron2.config.get_cfg()',
        'cfg.merge_from_list([part for pair in options.items() for part in pair])',
        "cfg.MODEL.RESNETS.OUT_FEATURES = ['res5']",
        'model = detectron2.modeling.build_backbone(cfg)',
        "arrays = pickle.load(open(path, 'rb'))['model']",
        'model.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})',
        "features = model.eval()(images)['res5']",
    ]
    return Export(lines, last_feature_map(backbone))


def _resnet_options(resnet: ResNet) -> dict[str, Any]:
    supported = resnet.depth in (50, 101, 152) or (
        resnet.depth in (18, 34) and resnet.width == 1
    )
    refuse('detectron2', 'ResNet of this size', unless=supported)
    refuse('detectron2', 'ResNet with a 3×3 stem', unless=not resnet.cifar_stem)
    options = dict(
        DEPTH=resnet.depth,
        STEM_OUT_CHANNELS=resnet.conv1.out_channels,
        WIDTH_PER_GROUP=resnet.conv1.out_channels,
        RES2_OUT_CHANNELS=resnet.out_channels // 8,
        STRIDE_IN_1X1=resnet.style == 'caffe',
    )
    return {f'MODEL.RESNETS.{key}': value for key, value in options.items()}
