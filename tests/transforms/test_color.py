import colorsys
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import picture
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage, stats
from torchvision.transforms import functional as TF

from selfsup.registry import TRANSFORMS
from selfsup.transforms import (
    BYOLBlur,
    BYOLColorJitter,
    ColorJitter,
    GaussianBlur,
    Preprocess,
    RandomGrayscale,
    Solarize,
    pixels,
)

IMAGE = picture(0)
UNIT = IMAGE.astype(np.float32) / 255


def assert_matches(function, exact, worst=1.0, mean=0.35):
    """Check the float path closely, and the uint8 path in grey levels."""
    np.testing.assert_allclose(function(UNIT), exact, atol=2e-4)
    error = function(IMAGE) - 255 * exact
    assert np.abs(error).max() <= worst
    assert np.abs(error).mean() <= mean
    assert abs(error.mean()) <= 0.5


def in_torchvision(function, *arguments):
    planes = torch.from_numpy(UNIT).double().permute(2, 0, 1)
    return function(planes, *arguments).permute(1, 2, 0).numpy()


@pytest.mark.parametrize('amount', [-0.8, -0.13, 0.37, 0.8])
@pytest.mark.parametrize('name', ['brightness', 'contrast', 'saturation'])
def test_jitter_is_torchvisions(name, amount):
    exact = in_torchvision(getattr(TF, f'adjust_{name}'), 1 + amount)
    assert_matches(lambda image: getattr(ColorJitter, name)(image, amount), exact)


def test_hue_is_as_near_to_exact_as_torchvisions_own_8_bit_path():
    ours, theirs = [], []
    for turns in np.linspace(-0.5, 0.5, 24):
        exact = in_torchvision(TF.adjust_hue, turns)
        np.testing.assert_allclose(pixels.shift_hue(UNIT, turns), exact, atol=2e-4)
        ours.append(pixels.shift_hue(IMAGE, turns) - 255 * exact)
        theirs.append(TF.adjust_hue(Image.fromarray(IMAGE), turns) - 255 * exact)
    assert np.abs(ours).max() <= np.abs(theirs).max()
    assert np.abs(ours).mean() <= np.abs(theirs).mean()


@pytest.mark.parametrize('amount', [-0.4, 0.17, 0.4])
def test_byols_jitter_is_tensorflows(amount):
    def saturate(pixel):
        h, s, v = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb(h, min(1, s * (1 + amount)), v)

    jitter, mean = BYOLColorJitter, UNIT.mean((0, 1), dtype=float)
    assert_matches(
        lambda x: jitter.brightness(x, amount), (UNIT + amount).clip(0, 1), mean=0.5
    )
    contrasted = ((UNIT - mean) * (1 + amount) + mean).clip(0, 1)
    assert_matches(lambda x: jitter.contrast(x, amount), contrasted)
    saturated = np.apply_along_axis(saturate, 2, UNIT.astype(float))
    assert_matches(
        lambda x: jitter.saturation(x, amount), saturated, worst=10, mean=0.7
    )


def test_jitter_draws_every_order_and_uniform_amounts():
    jitter = ColorJitter(brightness=0.4, contrast=0.3, saturation=0.2, hue=0.1)
    draws = [[(f.__name__, a) for f, a in jitter.draw()] for _ in range(4800)]
    orders = Counter(tuple(name for name, _ in draw) for draw in draws)
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 0.001
    strengths = dict(brightness=0.4, contrast=0.3, saturation=0.2, shift_hue=0.1)
    for name, s in strengths.items():
        amounts = [dict(draw)[name] for draw in draws]
        assert stats.kstest(amounts, stats.uniform(-s, 2 * s).cdf).pvalue > 0.001


def test_jitter_applies_what_it_draws_in_order(monkeypatch):
    jitter = ColorJitter()
    drawn = [(jitter.brightness, 0.8), (jitter.contrast, -0.5)]
    monkeypatch.setattr(jitter, 'draw', lambda: drawn)
    exact = in_torchvision(
        lambda x: TF.adjust_contrast(TF.adjust_brightness(x, 1.8), 0.5)
    )
    assert_matches(jitter.apply, exact)


def test_grey_and_solarize():
    assert_matches(RandomGrayscale().apply, in_torchvision(TF.rgb_to_grayscale, 3))
    solarized = np.asarray(ImageOps.solarize(Image.fromarray(IMAGE), 128))
    assert_matches(Solarize().apply, solarized / 255, worst=1e-9)


@pytest.mark.parametrize('sigma', [0.1, 0.3, 0.7, 1.3, 1.5, 2.0])
def test_blur_is_pils(sigma):
    theirs = Image.fromarray(IMAGE).filter(ImageFilter.GaussianBlur(sigma))
    error = np.abs(
        GaussianBlur((sigma, sigma)).apply(IMAGE) - np.asarray(theirs, float)
    )
    assert error.max() <= 3
    assert error.mean() < 1  # PIL rounds after each of its six passes


@pytest.mark.parametrize('sigma', [0.1, 0.7, 2.0])
def test_byols_blur_has_23_taps_and_black_borders(sigma):
    image = picture(0, 224, 224)
    exact = ndimage.gaussian_filter(
        image.astype(float), sigma, mode='constant', radius=11, axes=(0, 1)
    )
    assert np.abs(BYOLBlur((sigma, sigma)).apply(image) - exact).max() < 0.55


def test_blur_draws_a_uniform_deviation():
    point = np.zeros((21, 21, 1), np.float32)
    point[10, 10] = 1
    offsets = np.arange(-10, 11) ** 2
    sigmas = [
        np.sqrt(GaussianBlur().apply(point).sum(0) @ offsets) for _ in range(1500)
    ]
    assert stats.kstest(sigmas, stats.uniform(0.1, 1.9).cdf).pvalue > 0.001


RANDOM = [
    dict(type='RandomFlip'),
    dict(type='ColorJitter', brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1),
    dict(type='BYOLColorJitter', brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1),
    dict(type='RandomGrayscale'),
    dict(type='GaussianBlur', sigma=(1, 2)),
    dict(type='BYOLBlur', sigma=(1, 2)),
    dict(type='Solarize'),
]


@pytest.mark.parametrize('cfg', RANDOM, ids=lambda cfg: cfg['type'])
def test_a_transform_acts_with_its_probability(cfg):
    transform = TRANSFORMS.build(dict(cfg, prob=0.3))
    results = (transform(dict(img=IMAGE)) for _ in range(800))
    changed = sum(bool((result['img'] != IMAGE).any()) for result in results)
    assert stats.binomtest(changed, 800, 0.3).pvalue > 0.001


@pytest.mark.parametrize('channels', [1, 3, 13])
@pytest.mark.parametrize(
    'cfg',
    [*(dict(cfg, prob=1) for cfg in RANDOM), dict(type='RandomResizedCrop', size=24)],
    ids=lambda cfg: cfg['type'],
)
def test_every_type_and_range_gives_the_same_picture(cfg, channels):
    unit = np.dstack([picture(seed) for seed in range(5)])[..., :channels] / 255
    neutral, shown = dict(mean=[0] * channels, std=[1] * channels), []
    for dtype, low, high in (('f4', -1, 1), ('u2', 0, 4095), ('u1', 0, 255)):
        image = unit * (high - low) + low
        image = (image if dtype == 'f4' else image.round()).astype(dtype)
        preprocess = Preprocess(**neutral, value_range=(low, high))
        random.seed(1)
        result = TRANSFORMS.build(cfg)(dict(img=preprocess.conform(image)))['img']
        assert result.shape[2] == channels
        shown.append(preprocess.normalize(torch.from_numpy(result)).numpy())
    assert np.abs(shown[1] - shown[0]).mean() < 2e-4
    assert np.abs(shown[2] - shown[0]).mean() < 6e-3
