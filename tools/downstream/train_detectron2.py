"""Train a detectron2 config on an exported ResNet. It does not need selfsup.

The backbone's options and normalisation come from the exported file. The weights are
loaded strictly, because detectron2's own loader only logs mismatched keys.
"""

import argparse
import pickle
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import DefaultTrainer, default_setup, launch
from detectron2.evaluation import COCOEvaluator, PascalVOCDetectionEvaluator
from detectron2.layers import get_norm
from detectron2.modeling.roi_heads import ROI_HEADS_REGISTRY, Res5ROIHeads

vars(np).update(str=str)  # The VOC code of detectron2 0.6 still uses np.str.


class ArraysOnly(pickle.Unpickler):
    """An unpickler that allows only NumPy arrays, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> object:
        if (module, name) != ('numpy', 'ndarray'):
            raise SystemExit(
                f'The file refers to {module}.{name}, so it is not a selfsup export.'
            )
        return lambda shape, _, data: np.frombuffer(data, '<f4').reshape(shape)


@ROI_HEADS_REGISTRY.register()
class Res5ROIHeadsWithNorm(Res5ROIHeads):
    """The C4 head followed by batch norm, as in MoCo's and SimSiam's recipes."""

    def __init__(self, cfg: CfgNode, input_shape: dict) -> None:
        super().__init__(cfg, input_shape)
        self.norm = get_norm(cfg.MODEL.RESNETS.NORM, self.res5[-1].out_channels)

    def _shared_roi_transform(self, features: list, boxes: list) -> torch.Tensor:
        return self.norm(super()._shared_roi_transform(features, boxes))


class Trainer(DefaultTrainer):
    """detectron2's default trainer, with a Pascal VOC or COCO evaluator."""

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> object:
        if dataset_name.startswith('voc'):
            return PascalVOCDetectionEvaluator(dataset_name)
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)


def load_strict(model: torch.nn.Module, arrays: dict) -> None:
    """Load `arrays` into the model's ResNet, and raise on any mismatched key."""
    resnet = getattr(model.backbone, 'bottom_up', model.backbone)
    stages = dict(resnet.named_children())
    if hasattr(model.roi_heads, 'res5'):  # C4 has the last stage in its head.
        stages['res5'] = model.roi_heads.res5
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.nn.ModuleDict(stages).load_state_dict(state)
    print(f'Loaded all {len(state)} tensors of the backbone.')


def train(args: argparse.Namespace) -> None:
    """Train on one rank, starting from the exported backbone."""
    with Path(args.export).open('rb') as file:
        export, cfg = ArraysOnly(file).load(), get_cfg()
    cfg.merge_from_file(args.config)
    cfg.merge_from_list([part for pair in export['options'].items() for part in pair])
    cfg.merge_from_list(['MODEL.WEIGHTS', '', 'OUTPUT_DIR', args.work_dir, *args.opts])
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    load_strict(getattr(trainer.model, 'module', trainer.model), export['model'])
    trainer.resume_or_load(args.resume)
    trainer.train()


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config')
    parser.add_argument('export', help='from `selfsup convert --to detectron2`')
    parser.add_argument('--work-dir', required=True)
    parser.add_argument('--resume', action='store_true')
    parser.add_argument('--num-gpus', type=int, default=1)
    parser.add_argument('--opts', nargs='+', default=[], metavar='KEY VALUE')
    options = parser.parse_args()
    launch(train, options.num_gpus, dist_url='auto', args=(options,))
