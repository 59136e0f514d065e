import copy

import pytest
import torch
from torch import nn

from selfsup import UserError
from selfsup.engine.optim import LARS, Muon, ScheduledOptimWrapper
from selfsup.engine.optim.scaling import LrScaling
from selfsup.ops.schedules import Progress

START = Progress(0, 1, 1)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize('precision', ['fp32', 'fp16'])
def test_it_equals_plain_adamw_with_groups_schedules_and_partial_clipping(precision):
    theirs = network()
    ours = copy.deepcopy(theirs).to(memory_format=torch.channels_last)
    wrapper = ScheduledOptimWrapper(
        ours,
        start=START,
        param_scheduler=dict(
            lr=dict(end=0, curve='linear'), weight_decay=dict(end=3, curve='linear')
        ),
        scaling=LrScaling('sqrt', 256),
        batch_size=64,
        precision=precision,
        optimizer=dict(type='AdamW', lr=0.2, weight_decay=0.1, eps=0.1),
        param_rules=[
            dict(max_ndim=1, decay_mult=0),
            dict(name='2.weight', lr_mult=2, clip=False),
        ],
        max_grad_norm=0.5,
    )
    conv, _, linear = theirs
    groups = [[conv.weight], [conv.bias, linear.bias], [linear.weight]]
    plain = torch.optim.AdamW([dict(params=group) for group in groups], eps=0.1)
    assert len(wrapper.param_groups) == 3
    for step in range(4):
        lr, decay = 0.1 * (1 - step / 4), 0.1 * (1 + 2 * step / 4)
        settings = [(lr, decay), (lr, 0), (2 * lr, decay)]
        for group, values in zip(plain.param_groups, settings, strict=True):
            group['lr'], group['weight_decay'] = values
        images = torch.randn(5, 3, 3, 3)
        theirs(images).square().sum().backward()
        norm = torch.cat([p.grad.flatten() for p in theirs.parameters()]).norm()
        nn.utils.clip_grad_norm_(groups[0] + groups[1], 0.5)
        plain.step()
        plain.zero_grad()

        wrapper.set_progress(Progress(step, 4, 1))
        wrapper.backward(ours(images).square().sum())
        torch.testing.assert_close(wrapper.prepare_gradients(), norm)
        wrapper.step()
        wrapper.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_loss_scale_halves_grows_and_is_saved():
    first, second = (
        ScheduledOptimWrapper(
            network(), {}, START, LrScaling(), 1, 'fp16', dict(type='SGD')
        )
        for _ in range(2)
    )
    for finite in [False, False, *[True] * 1999]:
        first.loss_scale.update(finite)
    second.load_state_dict(first.state_dict())
    assert second.loss_scale.value == 2**14
    second.loss_scale.update(True)
    assert second.loss_scale.value == 2**15


def test_a_rule_that_matches_nothing_is_refused():
    with pytest.raises(UserError, match='matches no trained parameter'):
        ScheduledOptimWrapper(
            network(),
            {},
            START,
            LrScaling(),
            1,
            'fp32',
            dict(type='SGD'),
            [dict(name='2.w')],
        )


@pytest.mark.parametrize('lr_in_momentum', [False, True])
def test_lars_follows_its_formula(lr_in_momentum):
    model = network().double()
    nn.init.zeros_(model[2].weight)  # a norm of 0 leaves the step unadapted
    wrapper = ScheduledOptimWrapper(
        model,
        dict(lr=dict(end=0, curve='linear')),
        START,
        LrScaling(),
        batch_size=1,
        precision='fp32',
        optimizer=dict(
            type='LARS', lr=2, weight_decay=0.3, lr_in_momentum=lr_in_momentum
        ),
        param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
    )
    assert isinstance(wrapper.optimizer, LARS)
    weights = [p.detach().clone() for p in model.parameters()]
    velocities = [torch.zeros_like(w) for w in weights]
    for step in range(4):
        lr = 2 * (1 - step / 4)
        for parameter, w, v in zip(
            model.parameters(), weights, velocities, strict=True
        ):
            d = torch.randn_like(w)
            parameter.grad = d.clone()
            if w.ndim > 1:
                d += 0.3 * w
                d *= 0.001 * w.norm() / d.norm() if w.any() else 1
            v.copy_(0.9 * v + (lr * d if lr_in_momentum else d))
            w -= v if lr_in_momentum else lr * v
        wrapper.set_progress(Progress(step, 4, 1))
        wrapper.step()
    torch.testing.assert_close(list(model.parameters()), weights)


def test_tensors_are_clipped_one_by_one_and_frozen_ones_do_not_even_decay():
    model = network()
    rules = [dict(name='2', frozen_epochs=1)]
    optimizer = dict(type='SGD', lr=1, weight_decay=0.5)
    wrapper = ScheduledOptimWrapper(
        model, {}, START, LrScaling(), 1, 'fp32', optimizer, rules, 3, True
    )
    for updates, frozen in ((4, True), (5, False)):
        before = model[2].weight.clone()
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        wrapper.set_progress(Progress(updates, 100, 5))
        wrapper.prepare_gradients()
        norms = [p.grad.norm().item() for p in model.parameters()]
        assert norms == pytest.approx([3, 2, 8**0.5, 2**0.5])
        wrapper.step()
        assert torch.equal(model[2].weight, before) == frozen


def test_muon_steps_along_the_polar_factor_and_leaves_vectors_to_adamw(float64):
    ours = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
    bias, velocity = ours.bias.detach().clone(), 0
    muon = Muon(ours.parameters(), lr=0.1, weight_decay=0.5)
    adamw = torch.optim.AdamW([bias], 0.1, (0.9, 0.95), weight_decay=0.5)
    for _ in range(3):
        gradient, before = torch.randn(6, 4, 3, 3), ours.weight.detach().clone()
        ours.weight.grad, bias.grad = gradient.clone(), torch.randn(6)
        ours.bias.grad = bias.grad.clone()
        muon.step()
        adamw.step()
        velocity = 0.9 * velocity + gradient
        u, s, v = torch.linalg.svd((gradient + 0.9 * velocity).flatten(1), False)
        s = s / s.norm()
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        assert ((s - 1).abs() < 0.35).all()
        step = 0.1 * 0.2 * 6 * (u * s @ v).view_as(before)
        torch.testing.assert_close(ours.weight.detach(), 0.95 * before - step)
    torch.testing.assert_close(ours.bias.detach(), bias)
