"""Leaks, changed annotations, null experiments, and large images."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    picture,
    save,
)
from PIL import Image, ImageOps
from quick_transfer import transfer

import selfsup
from selfsup import UserError
from selfsup.evaluation.transfer.models import PyramidDetector, PyramidSegmenter
from selfsup.models.backbones import ResNet


def test_copies_of_training_images_are_not_scored(layout, small, tmp_path):
    root = layout('maps')

    def copy(number):
        for kind in ('images', 'annotations'):
            image = Image.open(root / f'{kind}/train/{number}.png')
            image.save(root / f'{kind}/val/copy{number}.bmp')

    def score(**options):
        how = (small['resnet'], root, tmp_path / 'run', 1, options)
        return transfer('small_segmentation', *how, resume=True)

    clean = score()
    copy(0)
    result = score()
    assert (result['mIoU'], result['images_in_both_sets']) == (clean['mIoU'], 1)
    assert json.loads((tmp_path / 'run/result_1.json').read_text()) == clean
    for number in range(12):
        copy(number)
    with pytest.raises(UserError, match='12 of the 19 images to score'):
        score(**{'data.test_split': 'val'})
    assert score(**{'data.test_split': 'train'})['images_in_both_sets'] == 12


@pytest.mark.parametrize('kind', ['maps', 'xml', 'coco'])
def test_a_resume_notices_other_annotations(kind, layout, small, tmp_path):
    root = layout(kind)
    config = 'small_segmentation' if kind == 'maps' else 'small_detection'
    how = (config, small['resnet'], root, tmp_path / 'run', 1)
    transfer(*how)
    if kind == 'maps':
        ImageOps.mirror(Image.open(path := root / 'annotations/train/3.png')).save(path)
    elif kind == 'xml':
        file = root / 'annotations/train/3.xml'
        file.write_text(file.read_text().replace('>box<', '>disc<'))
    else:
        file = root / 'annotations/instances_train2017.json'
        file.write_text(file.read_text().replace('_id": 3', '_id": 7', 1))
    with pytest.raises(UserError, match='annotations have changed'):
        transfer(*how, resume=True)


def test_maps_that_say_nothing_of_their_images_score_chance(small, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(48):
        split = ['train', 'val'][number % 2]
        save(tmp_path / f'd/images/{split}/{number}.png', picture(number, 32, 32))
        blocks = rng.integers(0, 2, (8, 8), np.uint8).repeat(4, 0).repeat(4, 1)
        save(tmp_path / f'd/annotations/{split}/{number}.png', np.dstack([blocks] * 3))
    how = (small['resnet'], tmp_path / 'd', tmp_path / 'run', 30)
    assert transfer('small_segmentation', *how)['pixel_accuracy'] == pytest.approx(
        50, abs=5
    )


def test_a_frozen_untrained_backbone_has_fitted_statistics(layout, small, tmp_path):
    how = (small['resnet'], layout('maps'), tmp_path, 1, {'model.frozen': True})
    transfer('small_segmentation', *how)
    assert selfsup.load(tmp_path).backbone.bn1.running_mean.abs().min() > 0


def test_a_large_map_is_predicted_a_few_classes_at_a_time(monkeypatch):
    task = PyramidSegmenter(ResNet(depth=10, width=1 / 8), 7, channels=8).eval()
    image = torch.randn(1, 3, 32, 32)
    expected = F.interpolate(task.logits(image), (50, 70), mode='bilinear')[0].argmax(0)
    monkeypatch.setattr(
        'selfsup.evaluation.transfer.models.segmentation._MAX_LOGITS', 8000
    )
    assert task.predict(image, (50, 70))['map'].equal(expected)


def test_a_detector_makes_room_for_crowded_images():
    task = PyramidDetector(
        ResNet(depth=10, width=1 / 8), 1, channels=8, hidden=8
    ).eval()
    counts = []
    for objects in (60, 256):
        task.expect_objects(objects)
        counts.append(
            len(task.predict(torch.randn(1, 3, 256, 256), (256, 256))['boxes'])
        )
    assert counts[0] == 100 and counts[1] > 256
