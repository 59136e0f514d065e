import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from selfsup import UserError
from selfsup.datasets.io.decode import decoded_size, read_image
from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.data.maps import read_values
from selfsup.evaluation.transfer.data.masks import LayeredMasks
from selfsup.evaluation.transfer.data.opening import open_splits
from selfsup.evaluation.transfer.pipeline import Pipeline
from selfsup.prediction.dense_inference import ScoredView
from selfsup.transforms import Preprocess


def opened(kind, root, val_data=None, **options):
    return open_splits(kind, root, val_data, DataOptions(**options))


def targets(images):
    by_name = {images.path(i).rpartition('/')[2]: i for i in range(len(images))}
    order = sorted(
        by_name, key=lambda name: int(''.join(filter(str.isdigit, name[:4])))
    )
    return [images.target(by_name[n], images.read(by_name[n]).shape[:2]) for n in order]


def test_boxes_are_the_same_in_every_layout(layout):
    voc, xml, coco = (opened('boxes', layout(name)) for name in ('voc', 'xml', 'coco'))
    for splits in zip(voc, xml, coco, strict=True):
        assert {tuple(images.classes) for images in splits} == {('box', 'disc')}
        for first, *others in zip(*map(targets, splits), strict=True):
            for other in others:
                kept = (other['boxes'][:, 2] > other['boxes'][:, 0]).tolist()
                assert other['boxes'][kept].tolist() == first['boxes'].tolist()
                assert other['labels'][kept].tolist() == first['labels'].tolist()
    assert [len(each['boxes']) for each in targets(voc[0])] == [2, 2, 2, 2, 2, 0] * 2


def test_maps_are_read_as_raw_values_in_every_layout(layout):
    grey, palette, city = (
        opened('classes', layout(name))[1] for name in ('maps', 'voc', 'cityscapes')
    )
    depth = opened('depth', layout('depth'), metres_per_unit=0.001)[1]
    assert (
        grey.classes == palette.classes == ['0', '1', '2'] and len(city.classes) == 19
    )
    maps = ([each['map'] for each in targets(x)] for x in (grey, palette, city, depth))
    for labels, indices, train_ids, metres in zip(*maps, strict=True):
        assert (labels[:, -2:] == -1).all() and (labels[:, :-2] >= 0).all()
        np.testing.assert_array_equal(indices, labels)
        np.testing.assert_array_equal(train_ids, np.array([0, 13, 18, -1])[labels])
        np.testing.assert_allclose(
            metres, np.array([3, 1.2, 1.2, -1])[labels], rtol=1e-6
        )


def test_a_devkit_joins_its_years_and_scores_the_first(layout, tmp_path):
    for year in (2007, 2012):
        lists = layout('voc', tmp_path / f'VOC{year}') / 'ImageSets/Main'
        (lists / 'val.txt').rename(lists / 'test.txt')
        names = (lists / 'train.txt').read_text().split()
        (lists / 'trainval.txt').write_bytes(
            ('\ufeff' + '\r\n'.join([*names, '', '3'])).encode()
        )
    train, test = opened('boxes', tmp_path)
    assert (train.split, len(train)) == ('VOC2007/trainval + VOC2012/trainval', 24)
    assert (test.split, len(test)) == ('VOC2007/test', 7)
    shutil.rmtree(tmp_path / 'VOC2007')
    assert opened('boxes', tmp_path)[0].split == 'VOC2012/trainval'
    with pytest.raises(UserError, match=r'VOC2007 .*data.years'):
        opened('boxes', tmp_path, years=[2007, 2012])


def test_class_names_and_void_values_are_the_users_to_give(layout):
    root = layout('maps')
    assert opened('classes', root, void=None)[0].classes == ['0', '1', '2', '255']
    maps = (
        opened('classes', root, void=v)[0].target(0, ())['map'] for v in (255, [0, 255])
    )
    np.testing.assert_array_equal((next(maps) - 1).clip(-1), next(maps))
    with pytest.raises(UserError, match=r'1 class.*data\.void=None'):
        opened('classes', root, void=[1, 2, 255])
    (root / 'classes.txt').write_text('ground\nbox\ndisc\n')
    assert opened('classes', root)[1].classes == ['ground', 'box', 'disc']
    with pytest.raises(UserError, match=r'train/0\.png has the label 2'):
        opened('classes', root, classes=2)


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.tif', '.webp'])
@pytest.mark.parametrize('orientation', [1, 3, 6, 8])
def test_the_headers_size_is_that_of_the_decoded_image(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(picture(0)).save(path := tmp_path / f'a{suffix}', exif=exif)
    assert decoded_size(path) == read_image(path).shape[:2]


@pytest.mark.parametrize(
    ('name', 'kind', 'image', 'file'),
    [
        ('voc', 'boxes', 'JPEGImages/3.jpg', r'Annotations/3\.xml'),
        ('voc', 'classes', 'JPEGImages/13.jpg', r'SegmentationClass/13\.png'),
        ('coco', 'instances', 'train2017/3.png', r'instances_train2017\.json'),
        ('depth', 'depth', 'images/val/13.png', r'annotations/val/13\.png'),
    ],
)
def test_an_annotation_that_ignores_a_turn_is_named(name, kind, image, file, layout):
    root, exif = layout(name), Image.Exif()
    exif[0x112] = 6
    Image.open(root / image).copy().save(root / image, exif=exif)
    with pytest.raises(UserError, match=f'{image} .*EXIF.*{file}'):
        opened(kind, root, metres_per_unit=1)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def test_faulty_annotations_are_named(layout):
    root = layout('maps')
    Image.new('L', (96, 64), 9).save(root / 'annotations/val/12.png')
    with pytest.raises(UserError, match=r'val/12\.png has the label 9'):
        opened('classes', root)
    shutil.copy(root / 'images/val/12.png', root / 'annotations/val')
    with pytest.raises(UserError, match=r'val/12\.png is in colour'):
        opened('classes', root)
    (root / 'annotations/val/12.png').unlink()
    with pytest.raises(UserError, match='no annotation file, such as images/val/12'):
        opened('classes', root)

    root = layout('voc')
    edit(root / 'Annotations/12.xml', 'disc', 'cat')
    with pytest.raises(UserError, match=r"12\.xml .*'cat'"):
        opened('boxes', root)
    edit(root / 'Annotations/2.xml', '</annotation>', '')
    with pytest.raises(UserError, match=r'2\.xml .*VOC annotation'):
        opened('boxes', root)

    root = layout('coco')
    edit(
        file := root / 'annotations/instances_val2017.json',
        '"category_id": 3',
        '"category_id": 4',
    )
    with pytest.raises(
        UserError, match=r'Annotation 1 in .*val2017\.json has category 4'
    ):
        opened('boxes', root)
    file.unlink()
    assert opened('boxes', root)[1] is None
    with pytest.raises(UserError, match='no split to score, such as val2017'):
        opened('boxes', root, test_split='val2017')
    assert len(opened('boxes', root, root)[1]) == 12
    with pytest.raises(UserError, match='no training split in a layout'):
        opened('depth', root)


def test_crowds_in_run_lengths_are_scored_and_not_learned(layout):
    root = layout('coco')
    file = root / 'annotations/instances_train2017.json'
    listed = json.loads(file.read_text())
    runs = dict(size=[64, 96], counts=[64, 128, 64 * 93])
    listed['annotations'][0].update(segmentation=runs, iscrowd=1)
    listed['annotations'][1].update(segmentation=runs)
    file.write_text(json.dumps(listed))
    masks = opened('instances', root)[0].target(0, (64, 96))['masks']
    assert len(masks) == 2 and masks[0].sum(0).tolist() == [0, 64, 64] + [0] * 93


GEOMETRY = [
    dict(type='RandomScale', factor=(0.7, 1.6)),
    dict(type='torchvision.RandomCrop', size=56, pad_if_needed=True),
    dict(type='torchvision.RandomHorizontalFlip'),
    dict(type='ColorJitter', brightness=0.1),
]


@given(st.integers(0, 40), st.integers(0, 20), st.integers(12, 30))
def test_boxes_masks_and_maps_follow_the_pixels(x, y, side):
    image, mask = np.zeros((50, 70, 3), np.uint8), np.zeros((50, 70), np.uint8)
    image[y : y + side, x : x + side, 0], mask[y : y + side, x : x + side] = 255, 1
    objects = dict(
        boxes=np.array([[x, y, x + side, y + side]]),
        labels=np.array([4]),
        masks=LayeredMasks.of([mask], mask.shape),
    )
    view, target = Pipeline(GEOMETRY, Preprocess(), masks=True)(image, objects)
    red = view[..., 0] > 180
    if red.sum() > 60:
        rows, columns = red.nonzero()
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(target['boxes'], [box], atol=1.5)
        assert target['labels'] == [4] and (target['masks'][0] != red).mean() < 0.07
    view, target = Pipeline(GEOMETRY, Preprocess(), masks=False)(
        image, dict(map=np.int16(mask))
    )
    assert ((target['map'] == 1) != (view[..., 0] > 180)).mean() < 0.07
    np.testing.assert_array_equal(target['map'] == -1, view[..., 1] > 0)  # the padding


def test_a_transform_that_moves_only_the_image_is_refused():
    with pytest.raises(UserError, match=r'RandomFlip .*annotation'):
        Pipeline([dict(type='RandomFlip')], Preprocess(), masks=False)


def test_the_scored_view_is_centred_and_never_padded():
    image = picture(0, 48, 65)
    assert image[ScoredView(crop=(60, 21)).window(image)].shape == (48, 21, 3)
    assert ScoredView(crop=(60, 21)).window(image)[1] == slice(22, 43)
    assert ScoredView(short_side=96, max_side=100).resized(image).shape == (74, 100, 3)


@pytest.mark.parametrize(
    ('name', 'contents'),
    [
        (
            'a.png',
            cv2.imencode('.png', np.uint16([[[2] * 3, [3000] * 3]]))[1].tobytes(),
        ),
        ('a.pgm', b'P5 2 1 10000 ' + np.array([2, 3000], '>u2').tobytes()),
    ],
)
def test_no_format_rescales_a_map(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    (tmp_path / 'few.pgm').write_bytes(b'P5 3 1 2 \0\1\2')
    assert read_values(tmp_path / name).tolist() == [[2, 3000]]
    assert read_values(tmp_path / 'few.pgm').tolist() == [[0, 1, 2]]


def test_the_unit_of_depth_is_not_guessed(layout):
    root = layout('depth')
    with pytest.raises(UserError, match=r'data.metres_per_unit'):
        opened('depth', root)
    for file in sorted(root.glob('annotations/*/*')):
        if file.name == '12.png':
            with pytest.raises(UserError, match='units may differ'):
                opened('depth', root, metres_per_unit=1)
        Image.new('F', Image.open(file).size, 3.0).save(file.with_suffix('.tif'))
        file.unlink()
    assert opened('depth', root, metres_per_unit=1)[1].target(0, ())['map'].max() == 3


@pytest.mark.parametrize(
    ('part', 'change', 'message'),
    [
        ('images', dict(id=113), 'gives 2 images the id 113'),
        ('annotations', dict(segmentation=[[1, 1, 7, 6]]), 'has no mask'),
        ('annotations', dict(segmentation=dict(size=[1, 1])), 'mask of another size'),
    ],
)
def test_faults_in_a_scored_coco_file_show_before_training(
    part, change, message, layout
):
    file = (root := layout('coco')) / 'annotations/instances_val2017.json'
    listed = json.loads(file.read_text())
    listed[part][0].update(change)
    file.write_text(json.dumps(listed))
    with pytest.raises(UserError, match=message):
        opened('instances', root)
