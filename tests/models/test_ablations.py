"""The rows of docs/ablations.md, and what the checks of all four papers share.

Those checks are in test_ablations_*.py. Their tables map a row's options to what the
paper says of that ablation, written by hand. The key '' is the paper's config itself.
"""

import math
import re
import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, build_small, picture, random_view, small_options

from selfsup.cli.arguments import parse_options
from selfsup.config import load_config
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.optim.scaling import LrScaling
from selfsup.models.algorithms.base import build_algorithm
from selfsup.ops.schedules import Progress
from selfsup.structures import ViewShape
from selfsup.transforms import MultiView

CONFIGS = dict(
    BYOL='byol/resnet50_300e',
    SimSiam='simsiam/resnet50',
    PIC='pic/resnet50',
    MSN='msn/vit_b',
)
B = 12
PER_EPOCH = 7


def documented_rows():
    """Return the options of each table row, by paper."""
    rows = {}
    for section in (ROOT / 'docs/ablations.md').read_text().split('\n## ')[1:]:
        lines = re.findall(r'^\|.*', section, re.M)[2:]  # after the table's header
        rows[section.split()[0]] = [line.split('|')[2].strip(' `') for line in lines]
    return {paper: options for paper, options in rows.items() if options}


def parsed(options):
    return parse_options(shlex.split(options))


def config_of(paper, options):
    return load_config(CONFIGS[paper], parsed(options)).to_dict()


def views_of(paper, options, image, draws=1):
    """Return each view's (draws, crops, H, W, 3) pixels."""
    make = MultiView(config_of(paper, options)['views'])
    made = [make(image) for _ in range(draws)]
    return {
        name: np.array([[crop['img'] for crop in each[name]] for each in made])
        for name in made[0]
    }


def optimizer_of(method, cfg):
    return ScheduledOptimWrapper(
        method,
        cfg['param_scheduler'],
        progress_at(0, cfg['train_cfg']['max_epochs']),
        LrScaling(**cfg['auto_scale_lr']),
        cfg['train_dataloader']['batch_size'],
        'fp32',
        **cfg['optim_wrapper'],
    )


def progress_at(updates, epochs):
    return Progress(updates, epochs * PER_EPOCH, PER_EPOCH)


@torch.no_grad()
def perturb(module):
    for parameter in module.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return module


def method_of(paper, options, images=50):
    """Build a row's shrunk method. No weight is zero, and any teacher differs."""
    return perturb(build_small(CONFIGS[paper], parsed(options), images))


def batch_of(paper, options, size=16):
    """Return random pixels for as many crops as the row's views make."""
    views = {
        name: random_view(pixels.shape[1], B, size, torch.float64)
        for name, pixels in views_of(paper, options, picture(0)).items()
    }
    return dict(views=views, index=torch.arange(B))


def standardize(x, axis):
    x = x - x.mean(axis, keepdim=True)
    return x / (x.square().mean(axis, keepdim=True) + 1e-5).sqrt()


def unit(x):
    return x / x.square().sum(1, keepdim=True).sqrt()


def cosine_decay(done):
    return (1 + math.cos(math.pi * done)) / 2


def mlp(layers, module, x):
    """Apply `layers`, such as 'FC16 BN ReLU W6', with all of `module`'s parameters.

    FC is a linear layer of that width, and W is one without a bias. BN0 has no γ or β.
    """
    parameters = module.parameters()
    for kind, width in re.findall(r'(BN0|[A-Za-z]+)(\d*)', layers):
        if width:
            weight = next(parameters)
            assert len(weight) == int(width)
            x = x @ weight.T + (next(parameters) if kind == 'FC' else 0)
        elif kind == 'BN':
            x = standardize(x, 0) * next(parameters) + next(parameters)
        elif kind == 'BN0':
            x = standardize(x, 0)
        else:
            x = dict(ReLU=F.relu, GELU=F.gelu)[kind](x)
    assert not list(parameters)
    return x


def embed(layers, branch, images):
    return mlp(layers, branch.neck, branch.backbone(images))


def trained_parameters(method):
    return {n: p for n, p in method.named_parameters() if p.requires_grad}


def assert_loss_and_gradients(method, batch, formula, tolerance=1e-9):
    parameters = trained_parameters(method)
    method.zero_grad()
    loss = method(batch)['loss']
    loss.backward()
    torch.testing.assert_close(loss, formula, atol=tolerance, rtol=tolerance)
    gradients = torch.autograd.grad(formula, list(parameters.values()))
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in parameters.items()},
        dict(zip(parameters, gradients, strict=True)),
        atol=tolerance,
        rtol=tolerance,
    )


def assert_teacher_update(method, progress, tau):
    pairs = zip(
        method.teacher.parameters(), perturb(method.online).parameters(), strict=True
    )
    expected = [tau * own + (1 - tau) * online for own, online in pairs]
    method.teacher.update(progress)
    actual = list(method.teacher.parameters())
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)


def assert_jitter_probability(paper, options, probability):
    """Only jitter gives a dark, flat image a colour other than its own or its grey."""
    colour, grey = (100, 60, 20), 67
    image = np.full((48, 64, 3), colour, np.uint8)
    for pixels in views_of(paper, options, image, draws=40).values():
        middle = pixels.shape[2] // 2  # BYOL's blur darkens the edges.
        centres = pixels[:, :, middle, middle].astype(int)
        kept, greyed = (abs(centres - c).max(-1) <= 1 for c in (colour, grey))
        jittered = 1 - (kept | greyed).mean()
        assert jittered == pytest.approx(probability, rel=0.25)
        assert (np.ptp(centres, axis=-1) == 0).any()  # The next transform still runs.


def test_the_page_has_no_paper_without_checks():
    assert documented_rows().keys() == CONFIGS.keys()


@pytest.mark.parametrize(
    ('paper', 'options'),
    [(paper, row) for paper, rows in documented_rows().items() for row in rows],
)
def test_each_row_loads_and_builds_with_full_size_heads_and_views(paper, options):
    backbone = {'model.backbone': small_options(CONFIGS[paper])['model.backbone']}
    cfg = load_config(CONFIGS[paper], backbone, parsed(options)).to_dict()
    with torch.device('meta'):
        method = build_algorithm(cfg['model'])
    views = views_of(paper, options, picture(0))
    method.prepare({name: ViewShape(*x.shape[1:4]) for name, x in views.items()}, 50)
    groups = optimizer_of(method, cfg).param_groups
    assert sum(len(g['params']) for g in groups) == len(trained_parameters(method))
