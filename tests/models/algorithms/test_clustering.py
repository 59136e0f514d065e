"""SwAV, iBOT and DINOv2, against their formulas and against lightly."""

import lightly.loss as lightly_loss
import pytest
import torch
import torch.nn.functional as F
from helpers import build_small
from lightly.loss.swav_loss import sinkhorn as lightly_sinkhorn
from method_maths import UPDATE, B, assert_loss, cos, make

from selfsup import UserError
from selfsup.ops import prototype_loss
from selfsup.ops.regularizers import koleo
from selfsup.ops.schedules import Progress
from selfsup.structures import Mask

CROPS = dict(view1=1, view2=1, local=3)
TAU = 1 / 16  # exact in fp32, in which lightly stores it


def balanced(scores, temperature):
    q = (scores.detach() / temperature).exp()
    for _ in range(3):
        q = q / q.sum(0)
        q = q / q.sum(1, keepdim=True)
    return q


def between_crops(scores, targets):
    terms = [
        F.cross_entropy(s / 0.1, target)
        for i, target in enumerate(targets)
        for j, s in enumerate(scores)
        if i != j
    ]
    return sum(terms) / len(terms)


def pixels(batch):
    v1, v2, local = (view.images.flatten(0, 1) for view in batch['views'].values())
    return torch.cat([v1, v2]), local


@pytest.mark.parametrize('uses_queue', [False, True])
def test_swav_and_its_queue(uses_queue):
    options = {'model.queue_size': 12, 'model.queue_from_epoch': 0}
    swav, batch = make('swav/tiny', options, **CROPS)
    queue = swav.queue.copy_(F.normalize(torch.randn_like(swav.queue), dim=2)).clone()
    swav.progress = Progress(2 if uses_queue else 1, 1000, 10)  # Two batches fill it.
    swav.before_step(batch['index'])
    pooled = torch.cat([swav.online.backbone(x) for x in pixels(batch)])
    z, prototypes = F.normalize(swav.online.neck(pooled)), swav.prototypes.weight
    scores = (z @ prototypes.T).split(B)
    earlier = [queue[: 12 * uses_queue, crop] @ prototypes.T for crop in range(2)]
    codes = [balanced(torch.cat([scores[n], earlier[n]]), 0.05)[:B] for n in range(2)]
    theirs = lightly_loss.SwaVLoss()(scores[:2], scores[2:], earlier)[0]
    assert_loss(swav, batch, between_crops(scores, codes), theirs)

    prototypes.data *= 3
    swav.after_update(UPDATE)
    torch.testing.assert_close(prototypes.norm(dim=1), torch.ones(10).double())
    newest = torch.stack(z.split(B)[:2], dim=1)
    torch.testing.assert_close(swav.queue, torch.cat([newest, queue[:4]]))


def test_swavs_queue_waits_for_its_epoch():
    swav, used = build_small('swav/resnet50_b256'), []
    for updates in (149, 150):
        swav.progress = Progress(updates, 2000, 10)
        swav.before_step(torch.arange(B))
        used.append(swav.uses_queue)
    assert used == [False, True]


def scores_of(prototypes, embeddings):
    gain = 1 if prototypes.gain is None else prototypes.gain[:, 0]
    return cos(embeddings[..., None, :], prototypes.weight) * gain


def nearest_neighbour_term(rows):
    unit = F.normalize(rows)
    distances = [
        min((a - b + 1e-8).norm() for j, b in enumerate(unit) if i != j)
        for i, a in enumerate(unit)
    ]
    return -(torch.stack(distances) + 1e-8).log().mean()


@pytest.mark.parametrize(
    'config', ['ibot/vit_s', 'ibot/tiny', 'dinov2/vit_l', 'dinov2/vit_l14_long']
)
def test_ibot_and_dinov2(config, monkeypatch):
    monkeypatch.setattr(prototype_loss, '_BLOCK_VALUES', 70)  # several blocks
    options = {
        'model.head.teacher_temperature': TAU,
        'model.backbone.patch_size': 4,
        'model.backbone.drop_path_rate': 0,
        'model.backbone.layer_scale': 0.5,
        'model.mask.min_patches': 2,
        'model.head.center_momentum': 0.9,
    }
    method, batch = make(config, options, **CROPS)
    method.grid, is_v2 = (4, 4), config.startswith('dinov2')
    heads, vit, ema = (
        (method.head, method.patch_head),
        method.online.backbone,
        method.teacher.branch,
    )
    centers = [head.center.normal_(std=0.1).clone() for head in heads]
    (large, local), views = pixels(batch), batch['views']
    seeds = torch.cat([views['view1'].seeds, views['view2'].seeds]).flatten()
    hidden = method.mask(seeds, (4, 4)).hidden
    assert 0 < hidden.any(1).sum() < 2 * B

    outputs, mask = ['pooled', 'patches'], Mask(hidden).with_token(vit.mask_token)
    student, teacher = (
        vit.extract(large, outputs, mask),
        ema.backbone.extract(large, outputs),
    )
    z = torch.cat([*map(method.online.neck, (student['pooled'], vit(local)))])
    s_cls = scores_of(method.head.prototypes, z).split(B)
    t_cls = scores_of(method.teacher_prototypes.branch, ema.neck(teacher['pooled']))
    parts = (method.online.neck, ema.neck, method.teacher_prototypes.branch)
    if method.patch_neck is not None:
        teachers = (method.teacher_patch_neck, method.teacher_patch_prototypes)
        parts = (method.patch_neck, *(each.branch for each in teachers))
    s_patches = scores_of(method.patch_head.prototypes, parts[0](student['patches']))
    t_patches = scores_of(parts[2], parts[1](teacher['patches']))

    if method.head.sinkhorn_rounds:
        targets = [balanced(t, TAU) for t in (t_cls, t_patches[hidden])]
        torch.testing.assert_close(targets[0], lightly_sinkhorn(t_cls, 3, TAU))
    else:
        pairs = zip((t_cls, t_patches[hidden]), centers, strict=True)
        targets = [((t - center) / TAU).softmax(1) for t, center in pairs]
    by_crop = zip(
        s_patches, hidden, targets[1].split(hidden.sum(1).tolist()), strict=True
    )
    patch_terms = [F.cross_entropy(s[h] / 0.1, t) for s, h, t in by_crop if h.any()]
    crops = student['pooled'].split(B)
    expected = [
        between_crops(s_cls, targets[0].split(B))
        + sum(patch_terms) / (2 * B)
        + 0.1 * is_v2 * sum(map(nearest_neighbour_term, crops))
    ]
    if not method.head.sinkhorn_rounds:
        dino = lightly_loss.DINOLoss(10, TAU, TAU, 0).double()
        ibot = lightly_loss.IBOTPatchLoss(10, TAU).double()
        dino.center.copy_(centers[0]), ibot.center.center.copy_(centers[1])
        expected.append(
            dino(list(t_cls.split(B)), list(s_cls))
            + ibot(t_patches[hidden], s_patches[hidden], hidden.view(-1, 4, 4))
            + 0.1 * is_v2 * sum(map(lightly_loss.KoLeoLoss(), crops))
        )
    assert_loss(method, batch, *expected, rtol=1e-5)  # lightly's weights are fp32.

    method.after_update(UPDATE)
    averaged = t_cls, t_patches[hidden] if is_v2 else t_patches.flatten(0, 1)
    for head, center, rows in zip(heads, centers, averaged, strict=True):
        torch.testing.assert_close(head.center, 0.9 * center + 0.1 * rows.mean(0))


@pytest.mark.parametrize('config', ['dinov2/vit_l', 'dinov2/vit_l14_long'])
def test_a_batch_without_masked_patches_trains_and_keeps_the_patch_centre(config):
    method, batch = make(config, {'model.mask.prob': 0}, **CROPS)
    method.grid = (1, 1)
    center, scalars = method.patch_head.center.normal_().clone(), method(batch)
    scalars['loss'].backward()
    trained = [p for p in method.parameters() if p.requires_grad]
    assert scalars['patch_loss'] == 0 and all(p.grad.isfinite().all() for p in trained)
    method.after_update(UPDATE)
    torch.testing.assert_close(method.patch_head.center, center)


def test_koleo_searches_within_equal_groups():
    rows = torch.randn(10, 4, dtype=torch.float64)
    halves = sum(map(nearest_neighbour_term, rows.split(5))) / 2
    torch.testing.assert_close(koleo(rows, 8), halves)


def test_batch_norm_over_masked_patches_is_refused():
    with pytest.raises(UserError, match='hidden_norm=False'):
        build_small('ibot/vit_s', {'model.neck.hidden_norm': True})
