"""Annotations as tools really save them are read rightly, or get a message."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import picture, save
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from torchvision.models.detection.roi_heads import paste_masks_in_image

from selfsup import UserError
from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.data.masks import LayeredMasks
from selfsup.evaluation.transfer.data.opening import open_splits
from selfsup.prediction.dense_inference import PastedMasks

TRUTH = np.zeros((32, 48), np.uint8)
TRUTH[4:14, 4:20], TRUTH[18:30, 24:44] = 1, 2


def opened(kind, root, **options):
    return open_splits(kind, root, None, DataOptions(**options))


@pytest.fixture
def maps(tmp_path):
    """Write three pairs, the last for scoring, and return their maps as read."""

    def read(make, names=None, exif=None, **options):
        for number, split in enumerate(['train', 'train', 'val']):
            for kind in ('images', 'annotations'):
                (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(picture(number, 32, 48))
            image.save(tmp_path / f'images/{split}/{number}.png', exif=exif or b'')
            mask = make(number)
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            mask.save(tmp_path / f'annotations/{split}/{number}.png')
        read.splits = train, val = opened('classes', tmp_path, classes=names, **options)
        return np.stack(
            [s.target(n, ())['map'] for s, n in [(train, 0), (train, 1), (val, 0)]]
        )

    return read


@pytest.mark.parametrize('names', [None, ['background', 'tumour']])
def test_masks_of_0_and_255_have_two_classes(names, maps):
    assert (maps(lambda n: np.uint8(TRUTH > 0) * 255, names) == (TRUTH > 0)).all()
    assert maps.splits[1].classes == (names or ['0', '255'])


def test_grey_levels_up_to_255_need_a_word_on_void(maps):
    levels = np.uint8([0, 128, 255])[TRUTH]
    with pytest.raises(UserError, match=r'data\.void=None or'):
        maps(lambda n: levels)
    assert (maps(lambda n: levels, void=None) == TRUTH).all()
    with pytest.raises(UserError, match='1 class'):
        maps(lambda n: np.uint8(TRUTH > 0) * 255, ['a', 'b', 'c'])


def with_palette(number, colours):
    order = np.roll(np.arange(3), number)
    mask = Image.fromarray(np.uint8(order.argsort())[TRUTH])
    mask.putpalette(np.uint8(colours)[order].tobytes())
    assert (np.array(mask.convert('RGB')) == np.uint8(colours)[TRUTH]).all()
    return mask


def test_palettes_that_differ_are_read_by_colour(maps):
    colours = [[0, 0, 0], [0, 0, 255], [255, 0, 0]]
    assert (maps(lambda n: with_palette(n, colours)) == TRUTH).all()
    assert maps.splits[0].classes == ['#000000', '#0000ff', '#ff0000']
    assert (maps(lambda n: with_palette(n // 2, colours), list('abc')) == TRUTH).all()
    with pytest.raises(UserError, match='different palettes'):
        maps(lambda n: with_palette(n, colours), list('abc'))
    greys = [[level] * 3 for level in range(3)]  # as an optimiser leaves some files
    assert (
        maps(lambda n: with_palette(n, greys) if n else TRUTH, list('abc')) == TRUTH
    ).all()


def smoothed(values):
    return (
        Image.fromarray(values)
        .resize((75, 50), Image.NEAREST)
        .resize((48, 32), Image.BILINEAR)
    )


@pytest.mark.parametrize('white', [200, 255])
def test_smoothed_edges_are_no_classes(white, maps):
    assert (
        maps(lambda n: smoothed(np.uint8(TRUTH > 0) * white)) == (TRUTH > 0)
    ).mean() > 0.98
    with pytest.raises(UserError, match='occur only on edges'):
        maps(lambda n: smoothed(TRUTH * 100))


def test_a_thin_class_is_one(maps):
    cracked = TRUTH.copy()
    cracked[16] = 3
    assert (maps(lambda n: cracked) == cracked).all()


@pytest.mark.parametrize('orientation', range(2, 9))
def test_a_turned_photo_is_matched_with_its_mask_as_declared(orientation, maps):
    exif = Image.Exif()
    exif[0x112] = orientation
    with pytest.raises(UserError, match='annotated_on=stored'):
        maps(lambda n: TRUTH, exif=exif)
    assert (maps(lambda n: TRUTH, exif=exif, annotated_on='stored') == TRUTH).all()
    np.testing.assert_array_equal(maps.splits[0].read(1), picture(1, 32, 48))
    if orientation >= 5:  # The mask's size then tells that it was drawn as shown.
        assert maps(lambda n: TRUTH.T.copy(), exif=exif).shape == (3, 48, 32)


def edited(root, change):
    for file in root.glob('annotations/instances_*'):
        listed = json.loads(file.read_text())
        for each in listed['annotations']:
            each.update(change(each))
        file.write_text(json.dumps(listed))
    return root


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda a: dict(bbox=[v / 96 for v in a['bbox']]), 'fractions'),
        (
            lambda a: dict(bbox=[500, 5, 9, 9]) if a['id'] == 3 else {},
            r'outside the .*0\.png',
        ),
    ],
)
def test_boxes_off_their_image_are_refused(change, message, layout):
    with pytest.raises(UserError, match=message):
        opened('boxes', edited(layout('coco'), change))


def test_a_voc_box_is_checked_though_its_file_gives_no_size(layout):
    root = layout('xml')
    box = (
        '<bndbox><xmin>200</xmin><ymin>5</ymin><xmax>220</xmax><ymax>20</ymax></bndbox>'
    )
    text = f'<annotation><object><name>box</name>{box}</object></annotation>'
    (root / 'annotations/val/12.xml').write_text(text)
    with pytest.raises(UserError, match=r'12\.xml has a box .* outside'):
        opened('boxes', root)


def test_a_class_of_crowds_alone_is_learned_and_scored(layout):
    root = edited(layout('coco'), lambda a: dict(iscrowd=int(a['category_id'] == 7)))
    train, val = opened('boxes', root)
    assert (
        train.target(1, ())['labels'].tolist() == [0, 1] and 'disc' in train.remarks[0]
    )

    def boxes_alone(index):
        found = {key: value[:1] for key, value in val.target(index, ()).items()}
        return val.record(
            index, dict(found, scores=np.ones(len(found['labels']))), None
        )

    assert val.score({n: boxes_alone(n) for n in range(len(val))})[
        'AP50'
    ] == pytest.approx(50)


def test_cocos_images_are_not_taken_from_drawn_on_copies(layout):
    root = layout('coco')
    for split in ('train2017', 'val2017'):
        shutil.copytree(root / split, root / 'images', dirs_exist_ok=True)
        shutil.move(root / split, root / 'previews' / split)
    assert {split.root for split in opened('boxes', root)} == {root / 'images'}
    (root / 'images').rename(root / 'photos')
    with pytest.raises(UserError, match='image_folder'):
        opened('boxes', root)
    assert opened('boxes', root, image_folder='photos')[1].root == root / 'photos'


def test_every_object_of_a_crowded_image_can_be_found(tmp_path):
    boxes = [[10 * x, 10 * y, 8, 8] for x, y in np.ndindex(16, 16)]
    for split in ('train', 'val'):
        save(tmp_path / f'{split}/0.png', picture(0, 160, 160))
        listed = dict(
            images=[dict(id=0, file_name='0.png', height=160, width=160)],
            categories=[dict(id=1, name='cell')],
            annotations=[
                dict(id=n, image_id=0, category_id=1, bbox=b)
                for n, b in enumerate(boxes)
            ],
        )
        (tmp_path / f'{split}.json').write_text(json.dumps(listed))
    val = opened('boxes', tmp_path)[1]
    found = val.record(0, dict(val.target(0, ()), scores=np.ones(256)), None)
    assert val.most_objects == 256 and val.score({0: found})['AP'] == pytest.approx(100)


@given(
    arrays(
        np.uint8,
        st.tuples(st.integers(0, 6), st.just(5), st.just(7)),
        elements=st.integers(0, 1),
    )
)
def test_layered_masks_are_the_masks(masks):
    np.testing.assert_array_equal(LayeredMasks.of(masks, (5, 7))[:], masks)


def test_masks_that_are_pasted_one_by_one_are_torchvisions():
    patches, corners = torch.rand(20, 1, 28, 28), torch.rand(20, 2, 2).sort(1).values
    boxes = (corners * torch.tensor([300, 200])).flatten(1)
    boxes[0] = torch.tensor([0, 0, 300, 200])
    expected = paste_masks_in_image(patches, boxes, (200, 300))[:, 0] > 0.5
    ours = np.stack(list(PastedMasks(patches.numpy(), boxes.numpy(), (200, 300))))
    np.testing.assert_array_equal(ours, expected)
