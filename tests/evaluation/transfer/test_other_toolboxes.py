"""The configs for mmdet, mmseg and detectron2 train some steps there, on an export."""

import json
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, run
from PIL import Image
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

import selfsup

pytestmark = pytest.mark.downstream
CONFIGS, TOOLS = ROOT / 'configs/benchmarks', ROOT / 'tools/downstream'


@pytest.fixture
def published(layout, tmp_path):
    """The data sets' own layouts and class names, below data/."""
    data = tmp_path / 'data'
    names = MaskRCNN_ResNet50_FPN_Weights.DEFAULT.meta['categories']
    kinds = [
        dict(id=n, name=name) for n, name in enumerate(names) if n and name != 'N/A'
    ]
    for file in layout('coco', data / 'coco').glob('annotations/instances*'):
        listed = json.loads(file.read_text())
        file.write_text(json.dumps(dict(listed, categories=kinds, info={})))
    for year in (2007, 2012):
        root = layout('voc', data / f'VOC{year}')
        for split, name in dict(train='trainval', val='test').items():
            shutil.copy(
                root / f'ImageSets/Main/{split}.txt',
                root / f'ImageSets/Main/{name}.txt',
            )
        for file in root.glob('Annotations/*'):
            text = file.read_text().replace('>box<', '>cat<').replace('>disc<', '>dog<')
            file.write_text(
                text.replace(
                    '<name>',
                    '<pose/><truncated>0</truncated><difficult>0</difficult><name>',
                )
            )
    for file in layout('cityscapes', data / 'cityscapes').rglob('*labelIds.png'):
        labels = Image.fromarray(np.asarray(Image.open(file)) % 19)
        labels.save(str(file).replace('labelIds', 'labelTrainIds'))
    root = layout('maps', data / 'ade/ADEChallengeData2016')
    for folder in ('images', 'annotations'):
        (root / folder / 'train').rename(root / folder / 'training')
    for file in root.glob('images/training/*'):
        Image.open(file).save(file.with_suffix('.jpg'))
    return data


def assert_trained(output):
    losses = re.findall(r'(?:\bloss|total_loss): ([\w.]+)', output)
    assert 'Loaded all' in output and losses and np.isfinite(np.float64(losses)).all()


@pytest.mark.parametrize(
    'config', sorted(CONFIGS.glob('mm*/*.py')), ids=lambda p: p.stem
)
def test_openmmlab(config, published, pretrained, environment, tmp_path):
    library, is_vit = config.parent.name, 'vit' in config.stem
    weights = pretrained('hf:google/vit-base-patch16-224' if is_vit else 'our resnet')
    export = selfsup.convert(weights, library, tmp_path / 'export.pth')['path']
    short = tmp_path / 'short.py'
    size = 'scale=(160, 128)' if library == 'mmdet' else 'crop_size=(128, 128)'
    short.write_text(
        f'_base_ = [{str(config)!r}]\n'
        "train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=3)\n"
        'val_cfg = val_dataloader = val_evaluator = None\n'
        'default_hooks = dict(logger=dict(interval=1), checkpoint=None)\n'
        'log_processor = dict(by_epoch=False)\n'
        + (
            'model = dict(data_preprocessor=dict(size=(128, 128)))\n'
            * (library == 'mmseg')
        )
        + f'_base_.train_dataloader.dataset.pipeline[{2 if library == "mmdet" else 3}]'
        f'.update({size})\n'
    )
    python = environment('openmmlab')
    command = [TOOLS / 'train_openmmlab.py', short, export, '--work-dir', 'run']
    assert_trained(python(*command, cwd=tmp_path))
    if not is_vit:
        done = run(
            python.python,
            *command,
            '--cfg-options',
            'model.backbone.depth=101',
            cwd=tmp_path,
        )
        assert done.returncode and 'Missing key' in done.stderr


@pytest.mark.parametrize(
    'config', sorted(CONFIGS.glob('detectron2/*')), ids=lambda p: p.stem
)
def test_detectron2(config, published, pretrained, environment, tmp_path):
    export = selfsup.convert(
        pretrained('our resnet'), 'detectron2', tmp_path / 'export.pkl'
    )['path']
    options = {
        'MODEL.DEVICE': 'cpu',
        'MODEL.RESNETS.NORM': 'BN',  # SyncBN needs GPUs.
        'MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE': 8,
        'MODEL.RPN.POST_NMS_TOPK_TEST': 8,
        'INPUT.MIN_SIZE_TRAIN': '(96,)',
        'INPUT.MIN_SIZE_TEST': 96,
        'SOLVER.IMS_PER_BATCH': 2,
        'SOLVER.MAX_ITER': 3,
        'DATALOADER.NUM_WORKERS': 0,
    }
    command = [
        TOOLS / 'train_detectron2.py',
        config,
        export,
        '--work-dir',
        tmp_path / 'run',
    ]
    pairs = [part for pair in options.items() for part in pair]
    env = dict(DETECTRON2_DATASETS=str(published))
    assert_trained(environment('detectron2')(*command, '--opts', *pairs, env=env))
