"""A view's boxes, flips and other extras, from the transforms to the algorithm."""

import random

import cv2
import numpy as np
import pytest
import torch
from helpers import picture, save, stream_of
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from selfsup import UserError
from selfsup.engine.batches import make_batch
from selfsup.structures import PLACEMENT
from selfsup.transforms import ImageTransform, MultiView, Preprocess

CROP = dict(type='RandomResizedCrop', size=32, scale=(0.4, 1.0))
MOVES = [
    CROP,
    dict(type='RandomFlip'),
    dict(type='RandomFlip', direction='vertical'),
    dict(type='RandomRotate90'),
]
CPU = torch.device('cpu')


def crop_of(image, *transforms):
    return MultiView(dict(a=dict(transforms=transforms)))(image)['a'][0]


def batch_of(folder, *transforms, **options):
    views = dict(a=dict(transforms=[CROP, *transforms], count=2))
    stream = stream_of(views, folder, batch_size=6, **dict(num_workers=0) | options)
    return make_batch(next(stream.batches(range(1))), Preprocess(), CPU)


@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=6), st.integers(0, 999))
def test_the_placement_says_where_each_pixel_came_from(moves, seed):
    y, x = np.mgrid[:60, :90].astype('f4') + 0.5
    random.seed(seed)
    crop = crop_of(np.dstack([x / 90, y / 60]), *moves)
    left, top, right, bottom, flip_x, flip_y, transposed = crop[PLACEMENT]
    seen = crop['img'].swapaxes(0, 1) if transposed else crop['img']
    seen = seen[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    rows, columns = np.mgrid[: len(seen), : seen.shape[1]] + 0.5
    expected_x = left + (right - left) * columns / seen.shape[1]
    expected_y = top + (bottom - top) * rows / len(seen)
    np.testing.assert_allclose(seen, np.dstack([expected_x, expected_y]), atol=0.015)


@pytest.mark.parametrize(
    ('dtype', 'channels'), [('u1', 3), ('f4', 1), ('f4', 3), ('f4', 200)]
)
def test_flips_and_turns_give_all_eight_orientations_of_any_image(dtype, channels):
    image = np.random.default_rng(0).integers(2, size=(5, 7, channels)).astype(dtype)
    expected = [np.rot90(each, k) for each in (image, image[::-1]) for k in range(4)]
    counts = np.zeros(8)
    for _ in range(400):
        crop = crop_of(image, *MOVES[2:])['img']
        counts += [
            crop.dtype == dtype and np.array_equal(crop, each) for each in expected
        ]
    assert counts.sum() == 400 and counts.min() > 25
    flipped = crop_of(image, dict(MOVES[2], prob=1))['img']
    assert np.array_equal(flipped, image[::-1])


def test_a_views_box_and_flip_reproduce_it_also_from_a_reduced_photograph(tmp_path):
    large = cv2.resize(picture(0, 6, 8), (2000, 1500))
    for number in range(6):
        save(tmp_path / f'{number}.jpg', large)
    view = batch_of(tmp_path, dict(type='RandomFlip'))['views']['a']
    assert view.flip[..., 0].any() and not view.transposed.any()
    shown = Preprocess().to_display(view.images.flatten(0, 1))
    for crop, box, flip in zip(
        shown, view.box.flatten(0, 1), view.flip.flatten(0, 1), strict=True
    ):
        left, top, right, bottom = (box * torch.tensor([2000, 1500] * 2)).round().int()
        again = cv2.resize(
            large[top:bottom, left:right], (32, 32), interpolation=cv2.INTER_AREA
        )
        assert np.abs(crop - again[:, :: -1 if flip[0] else 1].astype(int)).mean() < 2


def brightness(results):
    return results | dict(brightness=results['img'].mean(), note='text is dropped')


brightness.tracks_placement = True


def test_any_key_reaches_the_view_and_its_parts(images, monkeypatch):
    monkeypatch.setattr('selfsup.datasets.loader.pieces._MAX_PIECE_BYTES', 15_000)
    view = batch_of(images, brightness, num_workers=2)['views']['a']
    first, second = view.crops()
    for each in (view, view.part(slice(1, 4)), second, second.join(first)):
        means = Preprocess().to_display(each.images).mean((2, 3, 4))
        np.testing.assert_allclose(each.extra('brightness'), means, atol=1e-3)
    assert torch.equal(second.join(first).box, view.box.flip(0))
    with pytest.raises(UserError, match="'note'"):
        view.extra('note')


class Shift(ImageTransform):
    def apply(self, image):
        return np.roll(image, 3, 0)


@pytest.mark.parametrize(
    'transform', [Shift(), dict(type='torchvision.RandomRotation', degrees=9)]
)
def test_a_box_that_may_be_wrong_is_not_given(transform, images):
    view = batch_of(images, transform)['views']['a']
    with pytest.raises(UserError, match='tracks_placement'):
        _ = view.box


@pytest.mark.parametrize(('dtype', 'channels'), [('u1', 3), ('f4', 3), ('f4', 5)])
def test_torchvisions_transforms_give_what_they_give_alone(dtype, channels):
    image = np.dstack([picture(0), picture(1)])[..., :channels]
    image = image if dtype == 'u1' else (image / 255).astype(dtype)
    turn = dict(type='torchvision.RandomRotation', degrees=30, interpolation='bilinear')
    blur = dict(type=v2.GaussianBlur, kernel_size=3)
    torch.manual_seed(1)
    ours = crop_of(
        image, dict(type='torchvision.RandomApply', transforms=[turn], p=1.0), blur
    )
    torch.manual_seed(1)
    turned = v2.RandomApply([v2.RandomRotation(30, v2.InterpolationMode.BILINEAR)], 1.0)
    theirs = v2.GaussianBlur(3)(turned(torch.from_numpy(image).movedim(2, 0)))
    np.testing.assert_allclose(ours['img'], theirs.movedim(0, 2), atol=1e-6)


@pytest.mark.parametrize(
    ('transform', 'named'),
    [
        (dict(type='torchvision.Normalize', mean=[0], std=[1]), 'Normalize'),
        (v2.Compose([v2.ToDtype(torch.float32)]), 'ToDtype'),
        (dict(type='torchvision.Grayscale'), 'Grayscale'),
        (dict(type='torchvision.RandomRotate'), 'RandomRotation'),
        (lambda results: dict(img=results['img'] / 255), 'float64'),
    ],
)
def test_a_transform_that_would_spoil_the_views_is_refused(transform, named, images):
    with pytest.raises(UserError, match=named):
        batch_of(images, transform)
