"""BYOL's and SimSiam's rows of docs/ablations.md, against the papers' formulas."""

import copy

import pytest
import torch
from helpers import last_checkpoint, train_small, with_hook, write_classes
from models.test_ablations import (
    CONFIGS,
    PER_EPOCH,
    B,
    assert_jitter_probability,
    assert_loss_and_gradients,
    assert_teacher_update,
    batch_of,
    config_of,
    cosine_decay,
    documented_rows,
    embed,
    method_of,
    mlp,
    optimizer_of,
    parsed,
    perturb,
    progress_at,
    standardize,
    trained_parameters,
    unit,
)

from selfsup.models.algorithms import Update

CLOSED_FORM = 'model.momentum=0 model.head.predictor=closed_form'
FAST = "model.momentum=0 \"optim_wrapper.param_rules.1={'name':'%s','lr_mult':10}\""
BYOL_LOSSES = {
    '': {},
    'model.target=stop_gradient': dict(target='detached'),
    'model.target=online': dict(target='online'),
    'model.head.predictor=None': dict(predictor=''),
    'model.head.negatives_weight=1': dict(beta=1),
    CLOSED_FORM: dict(predictor='least squares'),
    'model.head.normalization=layer': dict(
        normalize=lambda x: standardize(x, 1) / 6**0.5
    ),
    'model.head.normalization=batch': dict(
        normalize=lambda x: standardize(x, 0) / 6**0.5
    ),
    'model.head.normalization=plain': dict(normalize=lambda x: x),
    '"model.neck.hidden_channels=[4096,4096]" '
    '"model.head.predictor.hidden_channels=[]"': dict(
        projector='FC24 BN ReLU FC24 BN ReLU W6', predictor='W6'
    ),
    'model.neck.out_channels=16': dict(
        projector='FC16 BN ReLU W16', predictor='FC8 BN ReLU W16'
    ),
}
BYOL_MOMENTA = {  # τ at the start and at the end
    '': (0.99, 1),
    'model.momentum.start=0.9': (0.9, 1),
    'model.momentum=1': (1, 1),
    'model.momentum=0': (0, 0),
    FAST % 'head.predictor': (0, 0),
    FAST % 'online.neck': (0, 0),
    CLOSED_FORM: (0, 0),
}
BYOL_RATES = {  # the module that learns ten times as fast
    '': lambda byol: torch.nn.Identity(),
    FAST % 'head.predictor': lambda byol: byol.head,
    FAST % 'online.neck': lambda byol: byol.online.neck,
}
BYOL_PARTS = {'accumulate=16': 16}
BYOL_JITTER = {
    '': 0.8,
    'views.view1.transforms.2.prob=0 views.view2.transforms.2.prob=0': 0,
}

NO_PREDICTOR = 'model.head.predictor=None "optim_wrapper.param_rules=[]"'
SIMSIAM_LOSSES = {
    '': {},
    'model.stop_gradient=False': dict(target=lambda z, images: z),
    NO_PREDICTOR: dict(predictor=''),
    'model.neck.hidden_norm=False model.neck.out_norm=None '
    'model.head.predictor.hidden_norm=False': dict(
        projector='W16 ReLU W6', predictor='W8 ReLU FC6'
    ),
    'model.neck.out_norm=None': dict(projector='W16 BN ReLU W6'),
    'model.head.predictor.out_norm=affine': dict(predictor='W8 BN ReLU FC6 BN'),
    'model.neck.out_norm=affine': dict(projector='W16 BN ReLU W6 BN'),
    'model.head.distance=cross_entropy': dict(
        similarity=lambda p, z: z.softmax(1) * p.softmax(1).log()
    ),
    'model.symmetric=False': dict(symmetric=False),
    'model.symmetric=False views.view1.count=2 views.view2.count=2': dict(
        symmetric=False, pairs=2
    ),
    'model.neck.out_channels=256 "model.head.predictor.hidden_channels=[64]"': dict(
        projector='W16 BN ReLU W256 BN0', predictor='W64 BN ReLU FC256'
    ),
}
SIMSIAM_RATES = {  # the predictor's rate, given that of the other parameters
    '': lambda rate: 0.1,
    'optim_wrapper.param_rules.0.lr_mult=0': lambda rate: 0,
    'optim_wrapper.param_rules.0.fixed_lr=False': lambda rate: rate,
}
SIMSIAM_INTERVALS = {
    'model.target_interval=10': 10,
    'model.target_interval=epoch': PER_EPOCH,
}
SIMSIAM_BANKS = {f'model.bank_momentum=0.8 {NO_PREDICTOR}': 0.8}
SIMSIAM_PROJECTOR = 'W16 BN ReLU W6 BN0'


def test_every_row_has_a_check():
    rows = documented_rows()
    byol = BYOL_LOSSES | BYOL_MOMENTA | BYOL_RATES | BYOL_PARTS | BYOL_JITTER
    simsiam = SIMSIAM_LOSSES | SIMSIAM_RATES | SIMSIAM_INTERVALS | SIMSIAM_BANKS
    assert {'', *rows['BYOL']} == set(byol)
    assert {'', *rows['SimSiam']} == set(simsiam)


def byol_loss(
    byol,
    views,
    projector='FC16 BN ReLU W6',
    predictor='FC8 BN ReLU W6',
    target='teacher',
    normalize=unit,
    beta=0,
):
    images = [views[name].images[0] for name in ('view1', 'view2')]
    online = [embed(projector, byol.online, x) for x in images]
    targets = online
    if target == 'teacher':
        targets = [embed(projector, byol.teacher.branch, x) for x in images]
    if target != 'online':
        targets = [z.detach() for z in targets]
    loss, alpha = 0, 0.1
    for z, same, other in zip(online, targets, targets[::-1], strict=True):
        if predictor == 'least squares':
            p = z @ torch.linalg.lstsq(z.detach(), other).solution
        else:
            p = mlp(predictor, byol.head, z)
        loss += (normalize(p) - normalize(other)).square().sum(1).mean()
        to_same, to_other = ((unit(p) @ unit(t).T / alpha).exp() for t in (same, other))
        negatives = (to_same * (1 - torch.eye(len(p))) + to_other).sum(1)
        loss += 2 * alpha * beta * negatives.log().mean()
    return loss


def lars_direction(weight, gradient):
    """Return the first update over −lr. Biases and BN neither decay nor adapt."""
    if weight.ndim == 1:
        return gradient
    direction = gradient + 1e-6 * weight
    return 0.001 * weight.norm() * direction / direction.norm()


def first_update(method, cfg, progress):
    """Step a new optimizer, and give each parameter, its old value and its gradient."""
    before, optimizer = [], optimizer_of(method, cfg)
    for parameter in trained_parameters(method).values():
        parameter.grad = torch.randn_like(parameter)
        before.append((parameter, parameter.detach().clone(), parameter.grad.clone()))
    optimizer.set_progress(progress)
    optimizer.step()
    return before


@pytest.mark.parametrize('options', BYOL_LOSSES)
def test_byols_loss(options):
    byol = method_of('BYOL', options.replace('4096', '24'))  # for speed
    batch = batch_of('BYOL', options)
    formula = byol_loss(byol, batch['views'], **BYOL_LOSSES[options])
    tolerance = 1e-5 if options == CLOSED_FORM else 1e-9  # Its solver adds a ridge.
    assert_loss_and_gradients(byol, batch, formula, tolerance)


@pytest.mark.parametrize('options', BYOL_MOMENTA)
def test_byols_target_after_an_update(options):
    byol, (start, end) = method_of('BYOL', options), BYOL_MOMENTA[options]
    for epoch in (0, 100, 299):
        tau = end - (end - start) * cosine_decay(epoch / 300)
        assert_teacher_update(byol, progress_at(epoch * PER_EPOCH, 300), tau)


@pytest.mark.parametrize('options', BYOL_RATES)
def test_byols_learning_rates(options):
    byol, cfg = method_of('BYOL', options), config_of('BYOL', options)
    fast = set(BYOL_RATES[options](byol).parameters())
    for epoch, share in [(4, 0.4), (100, cosine_decay(90 / 290))]:
        progress = progress_at(epoch * PER_EPOCH, 300)
        for new, old, gradient in first_update(byol, cfg, progress):
            rate = 0.3 * 4096 / 256 * share * (10 if new in fast else 1)
            expected = old - rate * lars_direction(old, gradient)
            torch.testing.assert_close(new, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize('options', BYOL_PARTS)
def test_byol_steps_along_the_mean_gradient_of_small_batches(
    options, tmp_path, float64
):
    parts, expected = BYOL_PARTS[options], {}

    def predict_update(hook, runner, batch_idx, data_batch):
        byol, views = perturb(runner.algorithm), data_batch['views']
        slices = [slice(3 * i, 3 * i + 3) for i in range(parts)]
        loss = sum(
            byol_loss(byol, {name: view.part(part) for name, view in views.items()})
            for part in slices
        )
        weights = trained_parameters(byol)
        gradients = torch.autograd.grad(loss / parts, list(weights.values()))
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            rate = 0.3 * 3 * parts / 256  # One step has no warm-up.
            expected[name] = weight - rate * lars_direction(weight, gradient)

    changes = parsed(options) | with_hook(before_train_iter=predict_update)
    changes |= {f'views.view{number}.transforms.0.size': 32 for number in (1, 2)}
    changes['default_hooks'] = dict(monitor=None, sample_views=None)
    data = write_classes(tmp_path / 'data', per_class=parts)
    run = train_small(
        CONFIGS['BYOL'], data, tmp_path / 'run', changes, batch_size=3 * parts, epochs=1
    )
    state = last_checkpoint(run)['state_dict']
    assert expected
    torch.testing.assert_close({name: state[name] for name in expected}, expected)


@pytest.mark.parametrize('options', BYOL_JITTER)
def test_byols_colour_jitter(options):
    assert_jitter_probability('BYOL', options, BYOL_JITTER[options])


def simsiam_loss(
    simsiam,
    views,
    projector=SIMSIAM_PROJECTOR,
    predictor='W8 BN ReLU FC6',
    target=lambda z, images: z.detach(),
    similarity=lambda p, z: unit(p) * unit(z),
    symmetric=True,
    pairs=1,
):
    terms = []
    for pair in range(pairs):
        x1, x2 = (views[name].images[pair] for name in ('view1', 'view2'))
        z1, z2 = (embed(projector, simsiam.online, x) for x in (x1, x2))
        terms.append(similarity(mlp(predictor, simsiam.head, z1), target(z2, x2)))
        if symmetric:
            terms.append(similarity(mlp(predictor, simsiam.head, z2), target(z1, x1)))
    return -torch.cat(terms).sum(1).mean()


@pytest.mark.parametrize('options', SIMSIAM_LOSSES)
def test_simsiams_loss(options):
    simsiam, batch = method_of('SimSiam', options), batch_of('SimSiam', options)
    formula = simsiam_loss(simsiam, batch['views'], **SIMSIAM_LOSSES[options])
    assert_loss_and_gradients(simsiam, batch, formula)


@pytest.mark.parametrize('options', SIMSIAM_RATES)
def test_simsiams_learning_rates(options):
    simsiam, cfg = method_of('SimSiam', options), config_of('SimSiam', options)
    predictor = set(simsiam.head.parameters())
    for epoch in (0, 60):
        common = 0.05 * 512 / 256 * cosine_decay(epoch / 100)
        progress = progress_at(epoch * PER_EPOCH + 3, 100)
        for new, old, gradient in first_update(simsiam, cfg, progress):
            rate = SIMSIAM_RATES[options](common) if new in predictor else common
            expected = old - rate * (gradient + 1e-4 * old)
            torch.testing.assert_close(new, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize('options', SIMSIAM_INTERVALS)
def test_simsiams_targets_come_from_the_network_at_the_last_renewal(options):
    simsiam, batch = method_of('SimSiam', options), batch_of('SimSiam', options)
    interval, snapshots = SIMSIAM_INTERVALS[options], []

    def target(z, images):
        return embed(SIMSIAM_PROJECTOR, snapshots[-1], images).detach()

    for made in range(1, 2 * interval + 1):
        perturb(simsiam.online)
        simsiam.teacher.update(progress_at(made - 1, 100))
        if made % interval == 0:
            snapshots.append(copy.deepcopy(simsiam.online))
        if made >= 2 * interval - 1:  # the oldest targets, and then new ones
            formula = simsiam_loss(simsiam, batch['views'], target=target)
            assert_loss_and_gradients(simsiam, batch, formula)


@pytest.mark.parametrize('options', SIMSIAM_BANKS)
def test_simsiams_targets_are_each_images_moving_average(options):
    simsiam, momentum = method_of('SimSiam', options), SIMSIAM_BANKS[options]
    averages, index = {}, []

    def target(z, images):
        old = [averages.get(i, row) for i, row in zip(index, z, strict=True)]
        return (momentum * torch.stack(old) + (1 - momentum) * z).detach()

    for step in range(3):
        index[:] = torch.randperm(B + 4)[:B].tolist()  # Most images come again.
        batch = batch_of('SimSiam', options) | dict(index=torch.tensor(index))
        formula = simsiam_loss(simsiam, batch['views'], predictor='', target=target)
        simsiam.clear_step()
        assert_loss_and_gradients(simsiam, batch, formula)
        simsiam.after_update(Update(progress_at(step, 100), lr=0.1, loss_scale=1))
        # The paper adds one view in each step, and does not say which. Ours is view 1.
        images = batch['views']['view1'].images[0]
        z = embed(SIMSIAM_PROJECTOR, simsiam.online, images)
        averages.update(zip(index, target(z, images), strict=True))
