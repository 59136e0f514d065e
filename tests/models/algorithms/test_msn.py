import math

import lightly.loss
import numpy as np
import pytest
import torch
from helpers import QUICK, on_ranks, random_view
from mmengine.dist import get_rank

from selfsup.config import load_config
from selfsup.models.algorithms.base import build_algorithm
from selfsup.models.heads import MSNHead
from selfsup.ops.collectives import mean_over_ranks
from selfsup.ops.objectives import spread
from selfsup.ops.schedules import Progress

START = Progress(0, 100, 10)


def assignments(z, q):
    lengths = np.outer(np.linalg.norm(z, axis=1), np.linalg.norm(q, axis=1))
    p = np.exp(z @ q.T / lengths / 0.1)
    return p / p.sum(1, keepdims=True)


def papers_targets(target, q, rho, rounds):
    p = assignments(target, q) ** (1 / rho)
    p /= p.sum(1, keepdims=True)
    for _ in range(rounds):
        p /= p.sum(0, keepdims=True)
        p /= p.sum(1, keepdims=True)
    return p


def papers_loss(anchors, q, targets, weight, entropy_weight):
    p = assignments(anchors, q)
    terms = [-targets[i % len(targets)] @ np.log(row) for i, row in enumerate(p)]
    mean = p.mean(0)
    me_max = math.log(len(q)) + mean @ np.log(mean)
    entropy = -(p * np.log(p)).sum(1).mean()
    return np.mean(terms) + weight * me_max + entropy_weight * entropy


def central_differences(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(function(x + step) - function(x - step)) / 2e-6 for step in steps]
    return np.reshape(slopes, x.shape)


@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize(
    ('rho', 'rounds', 'weight', 'entropy_weight'), [(0.25, 3, 1, 0), (0.5, 0, 5, 0.3)]
)
def test_loss_and_gradients_match_the_formula(
    tmp_path, ranks, rho, rounds, weight, entropy_weight
):
    head = MSNHead(5, 7, 0.1, rho, rounds, weight, entropy_weight).double()
    anchors, target = torch.randn(3, 4, 5).double(), torch.randn(4, 5).double()
    z, q = anchors.flatten(0, 1).numpy(), head.prototypes.detach().numpy()
    fixed = papers_targets(target.numpy(), q, rho, rounds), weight, entropy_weight
    by_z = central_differences(lambda x: papers_loss(x, q, *fixed), z).reshape(3, 4, 5)
    by_q = central_differences(lambda x: papers_loss(z, x, *fixed), q)

    def check():
        mine = slice(get_rank(), None, ranks)
        own = anchors[:, mine].clone().requires_grad_()
        loss = head(own.flatten(0, 1), target[mine], START)['loss']
        loss.backward()
        assert mean_over_ranks(loss).item() == pytest.approx(
            papers_loss(z, q, *fixed), 1e-12
        )
        # DDP divides by the number of ranks.
        np.testing.assert_allclose(own.grad / ranks, by_z[:, mine], atol=1e-7)
        np.testing.assert_allclose(
            mean_over_ranks(head.prototypes.grad), by_q, atol=1e-7
        )

    on_ranks(ranks, tmp_path, check)


def test_the_loss_is_lightlys():
    head, anchors, target = MSNHead(16, 32), torch.randn(24, 16), torch.randn(8, 16)
    theirs = lightly.loss.MSNLoss()(anchors, target, head.prototypes)
    torch.testing.assert_close(head(anchors, target, START)['loss'], theirs)


def test_very_sharp_targets_stay_finite():
    head, same = MSNHead(4, 64, sharpen=0.01), torch.ones(8, 4)
    assert head(same, same, START)['loss'].isfinite()


def test_sharpening_follows_its_schedule():
    ramp = MSNHead(4, 8, sharpen=dict(start=0.2, end=0.6, curve='linear'))
    fixed = MSNHead(4, 8, sharpen=0.4)
    fixed.load_state_dict(ramp.state_dict())
    inputs = torch.randn(4, 4), torch.randn(4, 4), Progress(50, 100, 1)
    torch.testing.assert_close(ramp(*inputs), fixed(*inputs))


def test_only_the_anchor_loses_patches_and_each_resolution_has_its_own_pass():
    msn = build_algorithm(load_config('msn/tiny', QUICK).to_dict()['model'])
    seen = []
    for name, backbone in msn.backbones().items():
        backbone.layers[0].register_forward_hook(
            lambda m, x, y, name=name: seen.append((name, *y.shape[:2]))
        )
    sizes = dict(target=(1, 4, 32), anchor=(1, 4, 32), focal=(3, 4, 16))
    views = {name: random_view(*size) for name, size in sizes.items()}
    msn(dict(views=views))['loss'].backward()
    assert seen == [('teacher', 4, 17), ('online', 4, 1 + 13), ('online', 12, 5)]
    assert msn.online.neck.layers[1].num_batches_tracked == 2
    assert msn.head.prototypes.grad.any()
    assert all(p.grad is None for p in msn.teacher.parameters())


def test_spread_tells_a_full_sphere_from_a_collapse():
    assert spread(torch.randn(4000, 32)).item() == pytest.approx(1, abs=0.01)
    assert spread(torch.ones(10, 32)).item() < 1e-3
