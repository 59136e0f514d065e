"""MoCo v3, VICReg, Barlow Twins, LeJEPA and supervised training, by their formulas."""

import itertools

import lightly.loss as lightly_loss
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from helpers import log_of, picture, save, train_small, write_classes
from method_maths import B, assert_loss, cos, embed, make

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.ops.schedules import Progress

# With fewer channels than images, and with more, for which no D×D matrix is built.
WIDTHS = pytest.mark.parametrize('width', [5, 3 * B])


def off_diagonal(matrix):
    pairs = itertools.permutations(range(len(matrix)), 2)
    return torch.stack([matrix[pair] for pair in pairs]).square().sum()


def test_moco_v3():
    moco, batch = make('mocov3/tiny', {'model.temperature': 0.3})
    views = batch['views'].values()
    q1, q2 = (moco.predictor(embed(moco.online, view)) for view in views)
    k1, k2 = (embed(moco.teacher.branch, view) for view in views)
    formula = sum(
        0.6 * F.cross_entropy(cos(q[:, None], k) / 0.3, torch.arange(B))
        for q, k in [(q1, k2), (q2, k1)]
    )
    assert_loss(moco, batch, formula)


@WIDTHS
def test_vicreg(width):
    vicreg, batch = make('vicreg/resnet50', {'model.neck.out_channels': width})
    a, b = (embed(vicreg.online, view) for view in batch['views'].values())
    formula = 25 * (a - b).square().mean() + sum(
        12.5 * (1 - (z.var(0) + 1e-4).sqrt()).clamp(min=0).mean()
        + off_diagonal(z.T.cov()) / width
        for z in (a, b)
    )
    assert_loss(vicreg, batch, formula, lightly_loss.VICRegLoss()(a, b))


@WIDTHS
def test_barlow_twins(width):
    twins, batch = make('barlow_twins/resnet50', {'model.neck.out_channels': width})
    z = [embed(twins.online, view) for view in batch['views'].values()]
    a, b = ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() for x in z)
    c = a.T @ b / B
    formula = (c.diagonal() - 1).square().sum() + 0.0051 * off_diagonal(c)
    assert_loss(twins, batch, formula, lightly_loss.BarlowTwinsLoss(0.0051)(*z))


def test_lejepa(float64):
    options = {'model.sigreg_weight': 0.05}
    lejepa, batch = make('lejepa/tiny', options, view1=1, view2=1, local=3)
    v1, v2, local = (view.images.flatten(0, 1) for view in batch['views'].values())
    pooled = [lejepa.online.backbone(x) for x in (torch.cat([v1, v2]), local)]
    z = lejepa.online.neck(torch.cat(pooled)).view(5, B, -1)
    directions, statistics = lejepa.directions(z), []
    t = torch.arange(17) * 3 / 16
    phi = (-t * t / 2).exp()
    for crop, direction in itertools.product(z, directions):
        empirical = torch.exp(1j * t[:, None] * (crop @ direction)).mean(1)
        e = (empirical - phi).abs().square() * phi
        statistics.append(B * 2 * (e[1:] + e[:-1]).sum() / 2 * 3 / 16)
    invariance = F.mse_loss(z, ((z[0] + z[1]) / 2).expand_as(z))
    formula = 0.95 * invariance + 0.05 * torch.stack(statistics).mean()
    assert_loss(lejepa, batch, formula)
    theirs = lightly_loss.LeJEPALoss().double()  # Its constants were rounded to fp32.
    theirs.sigreg._generate_unit_vectors = lambda *_: directions.T
    assert_loss(lejepa, batch, theirs(local_proj=z[2:], global_proj=z[:2]), rtol=1e-5)


def test_lejepas_directions_are_uniform_on_the_sphere_and_new_in_each_step():
    lejepa, _ = make('lejepa/tiny', {'model.num_directions': 5000})
    first = lejepa.directions(torch.zeros(3))
    for axis in first.T:  # In three dimensions, each coordinate is then uniform.
        assert scipy.stats.kstest(axis, 'uniform', (-1, 2)).pvalue > 0.001
    lejepa.progress = Progress(1, 10, 1)
    assert abs((first * lejepa.directions(torch.zeros(3))).mean()) < 0.02


def test_supervised(images):
    method, batch = make('supervised/tiny', {'model.label_smoothing': 0.1}, image=1)
    method.prepare_labels(ImageFolder(images))
    batch['label'] = torch.arange(B) % 3
    features = method.double().online.backbone(batch['views']['image'].images[0])
    target = 0.9 * F.one_hot(batch['label']).double() + 0.1 / 3
    formula = -(target * method.head.fc(features).softmax(1).log()).sum() / B
    assert_loss(method, batch, formula)


def test_supervised_training_needs_labels(tmp_path):
    for number in range(8):
        save(tmp_path / f'data/{number}.png', picture(number))
    with pytest.raises(UserError, match='has no labels'):
        train_small('supervised/tiny', tmp_path / 'data', tmp_path / 'run')


def test_two_well_separated_classes_are_no_collapse(tmp_path):
    data = write_classes(tmp_path / 'data', 16, names=('red', 'blue'), lean=120)
    options = {'default_hooks.collapse.interval': 5, 'default_hooks.monitor': None}
    run = train_small(
        'supervised/tiny', data, tmp_path / 'run', options, batch_size=32, epochs=20
    )
    assert 'direction' not in log_of(run)
    assert (
        selfsup.evaluate('knn', run, data=data, val_data=data, cfg_options=dict(k=3))[
            'top1'
        ]
        == 100
    )
