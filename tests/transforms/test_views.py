import random

import numpy as np
import pytest
from helpers import picture

from selfsup import UserError
from selfsup.transforms import MultiView

STEPS = [
    dict(type='RandomResizedCrop', size=16),
    dict(type='ColorJitter', brightness=0.3),
]


def make(image=None, **views):
    made = MultiView(views)(picture(0) if image is None else image)
    return {name: [crop['img'] for crop in crops] for name, crops in made.items()}


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


def test_views_are_independent_unless_they_follow():
    views = make(
        target=dict(transforms=STEPS),
        independent=dict(transforms=STEPS, count=2),
        same=dict(transforms=STEPS, follow='target'),
        own_colour=dict(transforms=STEPS, follow='target', shared=1),
        off=dict(transforms=STEPS, count=0),
    )
    assert 'off' not in views
    (target,), (own,) = views['target'], views['own_colour']
    assert (views['same'][0] == target).all()
    assert (own != target).any()
    assert correlation(own, target) > 0.95
    assert correlation(*views['independent']) < 0.9


@pytest.mark.parametrize(
    'cfg',
    [
        dict(type='RandomGrayscale', prob=1),
        dict(
            type='mmpretrain.ColorTransform',
            magnitude=-1,
            prob=1,
            random_negative_prob=0,
        ),
    ],
)
def test_pure_red_stays_red_across_the_bgr_boundary(cfg):
    red = np.zeros((4, 4, 3), np.uint8)
    red[..., 0] = 255
    assert (make(red, grey=dict(transforms=[cfg]))['grey'][0] == 76).all()  # blue is 29
    flip = dict(type='mmengine.RandomFlip', prob=1.0)
    assert (make(red, same=dict(transforms=[flip]))['same'][0] == red).all()


def test_mmpretrains_randaugment_finds_its_own_parts():
    cfg = dict(
        type='mmpretrain.RandAugment',
        policies=[dict(type='Invert', prob=1)],
        num_policies=1,
        magnitude_level=9,
    )
    assert (make(view=dict(transforms=[cfg]))['view'][0] == 255 - picture(0)).all()


@pytest.mark.parametrize(
    ('view', 'message'),
    [
        (dict(transforms=STEPS, cuont=2), r"views.a: .*'cuont'.*'count'"),
        (dict(transforms=STEPS, follow='b'), "view to follow 'b'"),
        (dict(transforms=[dict(type='RandomFlop')]), "Did you mean 'RandomFlip'"),
        (dict(transforms=[dict(type='Solarize', prob=20)]), 'prob must be'),
    ],
)
def test_mistakes_are_named(view, message):
    with pytest.raises(UserError, match=message):
        make(a=view)


def test_the_order_of_a_configs_keys_does_not_matter():
    views = dict(
        b=dict(transforms=STEPS),
        c=dict(transforms=STEPS),
        a=dict(transforms=STEPS, follow='c'),
    )
    made = []
    for order in (views, dict(sorted(views.items()))):
        random.seed(0)
        made.append(make(**order))
    np.testing.assert_equal(*made)
