import numpy as np
import pytest
import torch
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision import transforms as T

from selfsup.transforms import Preprocess, RandomFlip, RandomResizedCrop
from selfsup.transforms.geometry import resize


@pytest.mark.parametrize('kernel', ['bilinear', 'bicubic'])
@pytest.mark.parametrize('size', [(13, 17), (96, 131), (20, 100), (48, 64)])
def test_resize_is_pils_when_shrinking_and_enlarging(kernel, size):
    # Mid-range noise: where a pass overshoots, the order of the passes shows.
    image = np.random.default_rng(0).integers(48, 208, (48, 64, 3), np.uint8)
    theirs = Image.fromarray(image).resize(size[::-1], Image.Resampling[kernel.upper()])
    error = resize(image, *size, kernel) - np.asarray(theirs, float)
    assert np.abs(error).max() <= 2
    assert np.abs(error).mean() < 0.3


@pytest.mark.parametrize(
    ('shape', 'scale'),
    [((375, 500), (0.08, 1)), ((32, 32), (0.3, 1)), ((40, 400), (0.1, 1))],
)
def test_boxes_are_distributed_like_torchvisions(shape, scale):
    crop, blank = RandomResizedCrop(8, scale), torch.empty(3, *shape)
    ours = np.array([crop.draw_box(*shape) for _ in range(3000)])
    draw = T.RandomResizedCrop.get_params
    theirs = np.array([draw(blank, scale, crop.ratio) for _ in range(3000)])
    for column in range(4):
        assert stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.001
    assert (
        stats.ks_2samp(ours[:, 2] / ours[:, 3], theirs[:, 2] / theirs[:, 3])[1] > 0.001
    )


def test_byols_boxes_are_clamped_not_drawn_again():
    crop = RandomResizedCrop(8, clamp=True)
    ours = np.array([crop.draw_box(300, 500) for _ in range(4000)])
    rng = np.random.default_rng(0)
    area = rng.uniform(0.08, 1, 4000) * 300 * 500
    ratio = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 4000))
    heights = np.minimum(np.sqrt(area / ratio).round(), 300)
    widths = np.minimum(np.sqrt(area * ratio).round(), 500)
    assert stats.ks_2samp(ours[:, 2], heights).pvalue > 0.001
    assert stats.ks_2samp(ours[:, 3], widths).pvalue > 0.001


@given(st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_a_box_lies_inside_any_image(height, width, clamp):
    top, left, h, w = RandomResizedCrop(8, clamp=clamp).draw_box(height, width)
    assert 0 <= top < top + h <= height
    assert 0 <= left < left + w <= width


def test_the_crop_is_the_drawn_box_resized(monkeypatch):
    crop, image = RandomResizedCrop(16), picture(0)
    monkeypatch.setattr(crop, 'draw_box', lambda *size: (3, 11, 30, 41))
    ours = crop(dict(img=image))['img']
    theirs = T.functional.resized_crop(Image.fromarray(image), 3, 11, 30, 41, [16, 16])
    assert np.abs(ours - np.asarray(theirs, float)).max() <= 1


def test_flip_mirrors_left_and_right():
    assert (
        RandomFlip(prob=1)(dict(img=picture(0)))['img'] == picture(0)[:, ::-1]
    ).all()


@pytest.mark.parametrize('shape', [(75, 101), (101, 75), (20, 23)])
def test_the_test_view_is_torchvisions(shape):
    image, ours = picture(0, *shape), Preprocess(resize=40, crop=32)
    steps = [
        T.Resize(40),
        T.CenterCrop(32),
        T.ToTensor(),
        T.Normalize(ours.mean, ours.std),
    ]
    view = ours.normalize(torch.from_numpy(ours.test_view(image).copy()))
    theirs = T.Compose(steps)(Image.fromarray(image))
    torch.testing.assert_close(view, theirs, atol=1.01 / 255 / 0.224, rtol=0)


def test_a_long_strip_is_not_enlarged_whole():
    strip = np.full((1, 2_000_000, 3), 7, np.uint8)
    assert (Preprocess().test_view(strip) == np.full((224, 224, 3), 7)).all()


def test_normalisation_follows_the_declared_range():
    preprocess = Preprocess(mean=[0.5], std=[0.25], value_range=(1000, 5000))
    raw = np.array([[[1000], [3000], [5000]]], np.uint16)
    raw = torch.from_numpy(preprocess.conform(raw))
    torch.testing.assert_close(
        preprocess.normalize(raw), torch.tensor([[[-2.0, 0, 2]]])
    )
