"""Annotated folders as people share them."""

import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import picture, save
from quick_transfer import transfer

import selfsup
from selfsup import UserError
from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.data.opening import open_splits


def objects_of(*splits):
    """The classes and boxes of each image by its name, without stray clicks."""
    found = {}
    for images in filter(None, splits):
        for n in range(len(images)):
            target = images.target(n, images.read(n).shape[:2])
            pairs = zip(
                target['labels'], target['boxes'].round(1).tolist(), strict=True
            )
            name = images.path(n).split('/')[-1][:-4]
            found[name] = [
                (images.classes[c], box) for c, box in pairs if box[2] - box[0] > 1
            ]
    return found


def opened(root, kind='boxes', **options):
    return open_splits(kind, root, None, DataOptions(**options))


def as_yolo(coco, root, images='{}/images', labels='{}/labels', polygons=False):
    """Convert as Ultralytics documents it. An image without objects gets no file."""
    for split in ('train', 'val'):
        content = json.loads(
            (coco / f'annotations/instances_{split}2017.json').read_text()
        )
        shutil.copytree(coco / f'{split}2017', root / images.format(split))
        (folder := root / labels.format(split)).mkdir(parents=True, exist_ok=True)
        for image in content['images']:
            size, lines = [image['width'], image['height']], []
            for each in content['annotations']:
                if each['image_id'] == image['id'] and (box := each['bbox'])[2]:
                    x, y, w, h = box
                    points = (
                        each['segmentation']
                        if polygons
                        else [x + w / 2, y + h / 2, w, h]
                    )
                    values = (np.reshape(points, (-1, 2)) / size).ravel()
                    lines.append(
                        f'{each["category_id"] // 7} '
                        + ' '.join(f'{v:.6f}' for v in values)
                    )
            if lines:
                (folder / image['file_name']).with_suffix('.txt').write_text(
                    '\n'.join(lines)
                )
    return root


@pytest.mark.parametrize(
    ('folders', 'settings'),
    [
        (
            ('{}/images', '{}/labels'),
            dict(train='/home/x/set/train', val='/home/x/set/val'),
        ),
        (
            ('{}/images', '{}/labels'),
            dict(train='../train/images', val='../val/images', test=None),
        ),
        (
            ('images/{}', 'labels/{}'),
            dict(path='../datasets/x', train='images/train', val=['images/val']),
        ),
        (('images/{}', 'labels/{}'), dict(train=r'C:\set\images\train', val='val.txt')),
        (('{}', '{}'), None),
    ],
)
def test_yolo(folders, settings, layout, tmp_path):
    root = as_yolo(coco := layout('coco'), tmp_path / 'yolo', *folders)
    if settings:
        names = {1: 'disc', 0: 'box'} if 'path' in settings else ['box', 'disc']
        (root / 'data.yaml').write_text(yaml.dump(dict(settings, names=names)))
        (root / 'val.txt').write_text(
            ''.join(f'/x/images/val/{n}.png\n' for n in range(12, 19))
        )
    else:
        (root / 'train/classes.txt').write_text('box\r\ndisc\r\n')
    train, val = opened(root)
    assert (len(train), len(val)) == (12, 7) and 'without objects' in train.remarks[0]
    assert objects_of(train, val) == objects_of(*opened(coco))


def test_yolo_polygons_are_cocos_masks(layout, tmp_path):
    root = as_yolo(coco := layout('coco'), tmp_path / 'yolo', polygons=True)
    (root / 'data.yaml').write_text('names: [no, 1]\ntrain: train\nval: val')
    ours, theirs = (opened(each, 'instances')[1] for each in (root, coco))
    assert ours.classes == ['no', '1']
    for n in range(7):
        one, other = (
            x.target(n, ours.read(n).shape[:2])['masks'][:] for x in (ours, theirs)
        )
        assert one.shape == other.shape and (one != other).sum() <= 0.01 * other.sum()


def test_check_lists_every_bad_annotation(layout, tmp_path):
    root = as_yolo(layout('coco'), tmp_path / 'yolo')
    (root / 'data.yaml').write_text('names: [box, disc]\ntrain: train\nval: val')
    assert not selfsup.check(data=root)['bad_annotations']
    faults = {
        'train/labels/1.txt': ('2 0.5 0.5 0.1 0.1', 'not one of the class numbers'),
        'train/labels/2.txt': ('0 20 30 10 10', 'fractions of the image size'),
        'val/labels/12.txt': (
            '0 0.5 0.5 0.1 0.1 0.9',
            'a box, or by three or more points',
        ),
        'val/labels/13.txt': ('0 0,5 0,5 0,1 0,1', 'could not convert'),
    }
    for name, (line, _) in faults.items():
        (root / name).write_text(line)
    found = selfsup.check(data=root)
    for message, (name, (_, reason)) in zip(
        found['bad_annotations'], faults.items(), strict=True
    ):
        assert name in message and reason in message
    assert found['splits']['val']['counts'] == dict(box=4, disc=4)
    with pytest.raises(UserError, match=r'labels/1\.txt has the line'):
        opened(root)


def move(root, pattern, folder):
    (root / folder).mkdir(parents=True, exist_ok=True)
    for file in list(root.glob(pattern)):
        file.rename(root / folder / file.name)


@pytest.mark.parametrize('form', ['upper case', 'side by side', 'no split'])
def test_voc_in_any_folders(form, layout):
    expected = objects_of(*opened(root := layout('xml')))
    for split in ('train', 'val'):
        folders = {
            'upper case': (f'{split.upper()}/PHOTOS', f'{split.upper()}/XMLS'),
            'side by side': (split, split),
            'no split': ('IMAGES', 'ANNOTATIONS'),
        }[form]
        move(root, f'images/{split}/*', folders[0])
        move(root, f'annotations/{split}/*', folders[1])
    shutil.rmtree(root / 'images')
    train, val = opened(root)
    assert objects_of(train, val) == expected and (val is None) == (form == 'no split')


def test_an_image_without_an_xml_file_needs_a_decision(layout):
    save((root := layout('xml')) / 'images/train/new.png', picture(0))
    with pytest.raises(UserError, match=r'new\.png.*unannotated=empty'):
        opened(root)
    assert objects_of(opened(root, unannotated='empty')[0])['new'] == []
    assert len(opened(root, unannotated='skip')[0]) == 12


def test_coco_and_masks_in_any_folders(layout):
    expected = objects_of(*opened(root := layout('coco')))
    for split, name in dict(train='Train', val='Valid').items():
        move(root, f'{split}2017/*', f'{name}/Pictures')
        (root / name / 'Labels').mkdir()
        (root / f'annotations/instances_{split}2017.json').rename(
            root / name / 'Labels/export.JSON'
        )
    assert objects_of(*opened(root)) == expected
    assert len(opened(root / 'Valid')[0]) == 7
    maps = layout('maps')
    move(maps, 'annotations/*/*', 'Masks')
    move(maps, 'images/*/*', 'photos')
    train, val = opened(maps, 'classes')
    assert (len(train), val, train.classes) == (19, None, ['0', '1', '2'])


def test_a_missing_split_is_made(layout, small, tmp_path, capsys):
    shutil.rmtree((root := layout('xml')) / 'images/val')
    result = transfer('small_detection', small['vit'], root, tmp_path / 'run', 1)
    (file,) = tmp_path.glob('run/split_*.csv')
    assert file.name in capsys.readouterr().err
    assert file.read_text().count(',val') == result['val_data']['images'] == 3
    assert result['data']['images'] == 9
