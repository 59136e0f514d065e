"""PIC's and MSN's rows of docs/ablations.md, against the papers' formulas."""

import math

import numpy as np
import pytest
import torch
from helpers import picture, pooled_from
from models.test_ablations import (
    PER_EPOCH,
    B,
    assert_jitter_probability,
    assert_loss_and_gradients,
    assert_teacher_update,
    batch_of,
    config_of,
    documented_rows,
    embed,
    method_of,
    mlp,
    progress_at,
    unit,
    views_of,
)

from selfsup.datasets.loader.samplers import build_sampler
from selfsup.models.algorithms import Update
from selfsup.ops.schedules import RunLength
from selfsup.transforms import ColorJitter, GaussianBlur, RandomGrayscale, RandomMask

PIC_LOSSES = {
    '': {},
    'model.head.cosine=False': dict(logits=lambda z, w: z @ w.T),
    'model.head.temperature=0.1': dict(logits=lambda z, w: unit(z) @ unit(w).T / 0.1),
    '"model.neck.hidden_channels=[]"': dict(head='FC6'),
    'views.small.count=0': dict(small_crops=0),
}
PIC_NEGATIVES = {  # K, and whether the classes outside the softmax also get SGD's step
    '': (65536, True),
    'model.head.negatives=None': (None, True),
    'model.head.negatives=4096': (4096, True),
    'model.head.negatives=4096 model.head.correct=False': (4096, False),
}
PIC_IMAGES = 2**18
PIC_ORDERS = {  # the images in a window, and how many of them the next one has too
    '': (131072, 131072 - 16384),
    'train_dataloader.sampler.window=65536 train_dataloader.sampler.stride=8192': (
        65536,
        65536 - 8192,
    ),
    "\"train_dataloader.sampler={'type':'EpochSampler'}\"": (PIC_IMAGES, PIC_IMAGES),
}
PIC_JITTER = {
    '': 0.8,
    'views.large.transforms.2.prob=0 views.small.transforms.2.prob=0': 0,
}

SAME_VIEW = 'views.focal.count=0 views.anchor.follow=target'
MSN_LOSSES = {  # halfway through the run, with 16 patches in a view
    '': {},
    'model.mask_ratio=0 views.focal.count=0': dict(kept=16, focal_crops=0),
    'views.anchor.count=0': dict(kept=None),
    'views.focal.count=0': dict(focal_crops=0),
    'model.mask_ratio=0.7': dict(kept=4),
    SAME_VIEW: dict(focal_crops=0),
    f'{SAME_VIEW} views.anchor.shared=2': dict(focal_crops=0),
    'model.head.sinkhorn_rounds=0': dict(rounds=0),
    'model.head.me_max_weight=5': dict(me_max_weight=5),
    'model.head.entropy_weight=1': dict(entropy_weight=1),
    'model.head.num_prototypes=512': dict(prototypes=512),
    'model.head.temperature=0.2': dict(temperature=0.2),
    # The released code's schedules end at 1.25 times the run.
    'model.head.sharpen.start=0.5 model.head.sharpen.end=0.25': dict(
        rho=0.5 - 0.25 * 0.5 / 1.25
    ),
}
MSN_SHARING = {  # whether the anchor has the target's crop and flip, and its colours
    '': (False, False),
    SAME_VIEW: (True, True),
    f'{SAME_VIEW} views.anchor.shared=2': (True, False),
}
MSN_MOMENTA = {'': 0.996, 'model.momentum=1': 1}


def test_every_row_has_a_check():
    rows = documented_rows()
    pic = PIC_LOSSES | PIC_NEGATIVES | PIC_ORDERS | PIC_JITTER
    assert {'', *rows['PIC']} == set(pic)
    assert {'', *rows['MSN']} == set(MSN_LOSSES | MSN_SHARING | MSN_MOMENTA)


def pic_loss(
    pic,
    batch,
    classes,
    candidates,
    head='FC16 ReLU FC6',
    logits=lambda z, w: unit(z) @ unit(w).T / 0.2,
    small_crops=3,
):
    views, terms = batch['views'], []
    crops = [(views['large'].images[0], classes)]
    crops += [(views['small'].images[i], classes.detach()) for i in range(small_crops)]
    for images, w in crops:
        z = embed(head, pic.online, images)
        own = logits(z, w[batch['index']]).diagonal()
        terms.append(logits(z, w[candidates]).exp().sum(1).log() - own)
    return torch.cat(terms).mean()


def assert_pics_steps(options, steps, negatives, correct, **switches):
    """Compare the losses, the gradients and the classes with dense momentum SGD's."""
    size, drawn = 8000, []
    pic, batch = method_of('PIC', options, size), batch_of('PIC', options)
    everything = torch.arange(size)
    classes = pic.head.table.check_out(everything).detach().clone()
    velocity = torch.zeros_like(classes)
    for step in range(steps):
        # As on one of many ranks, the loss sees only a part of the global batch.
        index, lr = torch.randperm(size)[:2500], 0.03 / (1 + step)
        batch['index'] = index[:B]
        candidates = torch.full([size], negatives is None)
        candidates[index] = True
        if negatives:
            candidates[drawn[-negatives:]] = True
        drawn += index.tolist()

        w = classes.clone().requires_grad_()
        formula = pic_loss(pic, batch, w, candidates, **switches)
        (gradient,) = torch.autograd.grad(formula, w, retain_graph=True)
        pic.before_step(index)
        assert_loss_and_gradients(pic, batch, formula)
        pic.after_update(Update(progress_at(step, 200), lr, loss_scale=1))
        moved = everything if correct else candidates
        velocity[moved] = (0.9 * velocity + gradient + 1e-4 * classes)[moved]
        classes[moved] -= lr * velocity[moved]
    ours = pic.head.table.check_out(everything)
    torch.testing.assert_close(ours, classes, atol=1e-11, rtol=0)


@pytest.mark.parametrize('options', PIC_LOSSES)
def test_pics_loss(options, float64):
    assert_pics_steps(options, 1, *PIC_NEGATIVES[''], **PIC_LOSSES[options])


@pytest.mark.parametrize('options', PIC_NEGATIVES)
def test_pics_negatives_and_their_updates(options, float64):
    assert_pics_steps(options, 4, *PIC_NEGATIVES[options])


@pytest.mark.parametrize('options', PIC_ORDERS)
def test_pics_order_of_images(options):
    window, overlap = PIC_ORDERS[options]
    cfg = config_of('PIC', options)['train_dataloader']['sampler']
    sampler = build_sampler(cfg, range(PIC_IMAGES), 256, 0, RunLength(200))
    drawn = np.concatenate([sampler.batch(step) for step in range(3 * window // 256)])
    windows = drawn.reshape(3, window)
    visits = np.array([np.bincount(each, minlength=PIC_IMAGES) for each in windows])
    assert visits.max() == 1
    assert (visits[:-1] * visits[1:]).sum(1).tolist() == [overlap, overlap]
    # Each window is shuffled anew, so an image's two places are unrelated.
    _, *places = np.intersect1d(*windows[:2], assume_unique=True, return_indices=True)
    assert abs(np.corrcoef(*places)[0, 1]) < 0.05


@pytest.mark.parametrize('options', PIC_JITTER)
def test_pics_colour_jitter(options):
    assert_jitter_probability('PIC', options, PIC_JITTER[options])


def msn_loss(
    msn,
    views,
    kept=11,
    focal_crops=10,
    prototypes=10,
    temperature=0.1,
    rho=0.25,
    rounds=3,
    me_max_weight=1,
    entropy_weight=0,
):
    """`kept` is the number of patches that the anchor keeps, or None for no anchor."""
    head, backbone = 'FC16 BN GELU FC6', msn.online.backbone
    assert len(msn.head.prototypes) == prototypes

    def assign(z):
        return (unit(z) @ unit(msn.head.prototypes).T / temperature).softmax(1)

    anchors = []
    if kept:
        patches = RandomMask(1 - kept / 16)(views['anchor'].seeds[0], (4, 4)).kept
        features = pooled_from(backbone, views['anchor'].images[0], patches)
        anchors.append(mlp(head, msn.online.neck, features))
    if focal_crops:
        images = torch.cat([views['focal'].images[i] for i in range(focal_crops)])
        anchors.append(embed(head, msn.online, images))
    p = assign(torch.cat(anchors))

    target = assign(embed(head, msn.teacher.branch, views['target'].images[0]))
    target = target.detach() ** (1 / rho)
    target /= target.sum(1, keepdim=True)
    for _ in range(rounds):
        target /= target.sum(0, keepdim=True)
        target /= target.sum(1, keepdim=True)

    cross_entropy = -(target.repeat(len(p) // B, 1) * p.log()).sum(1).mean()
    me_max = math.log(prototypes) + p.mean(0) @ p.mean(0).log()
    entropy = -(p * p.log()).sum(1).mean()
    return cross_entropy + me_max_weight * me_max + entropy_weight * entropy


@pytest.mark.parametrize('options', MSN_LOSSES)
def test_msns_loss(options):
    msn, batch = method_of('MSN', options), batch_of('MSN', options, size=64)
    if focal := batch['views'].get('focal'):
        batch['views']['focal'] = focal._replace(images=focal.images[..., :32, :32])
    msn.progress = progress_at(300 * PER_EPOCH, 600)
    formula = msn_loss(msn, batch['views'], **MSN_LOSSES[options])
    assert_loss_and_gradients(msn, batch, formula)


@pytest.mark.parametrize('options', MSN_SHARING)
def test_what_msns_anchor_shares_with_the_target(options, monkeypatch):
    def same_pixels():
        views = views_of('MSN', options, picture(0), draws=12)
        return (views['anchor'] == views['target']).all(axis=(1, 2, 3, 4))

    same_crop, same_colours = MSN_SHARING[options]
    assert same_pixels().all() == same_colours
    for transform in (RandomGrayscale, GaussianBlur):
        monkeypatch.setattr(transform, 'apply', lambda self, image: image)
    assert same_pixels().all() == same_colours  # with jitter alone
    monkeypatch.setattr(ColorJitter, 'apply', lambda self, image: image)
    assert same_pixels().tolist() == [same_crop] * 12


@pytest.mark.parametrize('options', MSN_MOMENTA)
def test_msns_target_after_an_update(options):
    msn, start = method_of('MSN', options), MSN_MOMENTA[options]
    for epoch in (0, 200, 599):
        tau = start + (1 - start) * epoch / (1.25 * 600)
        assert_teacher_update(msn, progress_at(epoch * PER_EPOCH, 600), tau)
