"""Each method's loss and gradients, against its formula and against lightly."""

import lightly.loss as lightly_loss
import pytest
import torch
import torch.nn.functional as F
from helpers import random_view
from method_maths import UPDATE, B, assert_loss, cos, embed, make

from selfsup.models.heads import BYOLHead
from selfsup.ops.schedules import Progress


@pytest.mark.parametrize('target', ['teacher', 'stop_gradient', 'online'])
def test_byol(target):
    byol, batch = make('byol/tiny', {'model.target': target})
    views = batch['views'].values()
    z = [embed(byol.online, view) for view in views]
    p1, p2 = map(byol.head.predictor, z)
    if target == 'teacher':
        z = [embed(byol.teacher.branch, view) for view in views]
    t1, t2 = z if target == 'online' else (value.detach() for value in z)
    formula = (2 - 2 * cos(p1, t2) + 2 - 2 * cos(p2, t1)).mean()
    negative = lightly_loss.NegativeCosineSimilarity()
    assert_loss(byol, batch, formula, 4 + 2 * (negative(p1, t2) + negative(p2, t1)))


def test_byols_negatives():
    inputs = z1, z2, t1, t2 = [
        torch.randn(B, 5).double().requires_grad_() for _ in range(4)
    ]
    terms = []
    for z, other, same in [(z1, t2, t1), (z2, t1, t2)]:
        for i in range(B):
            rivals = [same[j] for j in range(B) if j != i] + list(other)
            total = sum((cos(z[i], rival) / 0.1).exp() for rival in rivals)
            terms.append(2 - 2 * cos(z[i], other[i]) + 2 * 0.1 * 0.5 * total.log())
    losses = BYOLHead(5, None, negatives_weight=0.5)(*inputs), sum(terms) / B
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss, inputs)) for loss in losses)
    )


@pytest.mark.parametrize(
    ('name', 'axis'), [('layer', 1), ('batch', 0), ('plain', None)]
)
def test_byols_other_normalisations(name, axis):
    def normalize(x):
        if axis is None:
            return x
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) / ((variance + 1e-5) * 5).sqrt()

    z, target = torch.randn(2, B, 5)
    expected = (normalize(z) - normalize(target)).square().sum() / B
    loss = BYOLHead(5, None, name)(z, z, target, target)
    torch.testing.assert_close(loss, 2 * expected)


def test_byols_closed_form_predictor_is_least_squares():
    z, target = torch.randn(2, 20, 5).double()
    p = z @ torch.linalg.lstsq(z, target).solution
    loss = BYOLHead(5, 'closed_form')(z, z, target, target)
    torch.testing.assert_close(loss, 2 * (2 - 2 * cos(p, target)).mean())


@pytest.mark.parametrize('stop', [True, False])
def test_simsiam(stop):
    simsiam, batch = make('simsiam/tiny', {'model.stop_gradient': stop})
    z = [embed(simsiam.online, view) for view in batch['views'].values()]
    p1, p2 = map(simsiam.head.predictor, z)
    t1, t2 = (value.detach() for value in z) if stop else z
    negative = lightly_loss.NegativeCosineSimilarity()
    formula = -(cos(p1, t2) + cos(p2, t1)).mean() / 2
    assert_loss(simsiam, batch, formula, (negative(p1, t2) + negative(p2, t1)) / 2)


def test_simsiam_asymmetric_with_two_pairs_and_cross_entropy():
    options = {'model.symmetric': False, 'model.head.distance': 'cross_entropy'}
    simsiam, batch = make('simsiam/tiny', options, view1=2, view2=2)
    z1, z2 = (
        [embed(simsiam.online, c) for c in v.crops()] for v in batch['views'].values()
    )
    p = torch.cat([simsiam.head.predictor(z) for z in z1])
    assert_loss(simsiam, batch, F.cross_entropy(p, torch.cat(z2).detach().softmax(1)))


@pytest.mark.parametrize(('interval', 'copies'), [(3, [2, 5, 8]), ('epoch', [4, 9])])
def test_simsiams_alternating_targets_are_snapshots(interval, copies):
    simsiam, _ = make('simsiam/tiny', {'model.target_interval': interval})
    own, theirs = (next(m.parameters()).data for m in (simsiam.online, simsiam.teacher))
    for update in range(10):
        own += 1
        simsiam.teacher.update(Progress(update, 10, per_epoch=5))
        assert torch.equal(own, theirs) == (update in copies)


def test_simsiams_bank_averages_each_images_targets():
    options = {
        'model.bank_momentum': 0.8,
        'model.symmetric': False,
        'model.head.predictor': None,
    }
    simsiam, first = make('simsiam/tiny', options)
    _, second = make('simsiam/tiny')
    simsiam(first)
    simsiam.after_update(UPDATE)
    old, new = (
        embed(simsiam.online, b['views']['view2']).detach() for b in (first, second)
    )
    z = embed(simsiam.online, second['views']['view1'])
    assert_loss(simsiam, second, -cos(z, 0.8 * old + 0.2 * new).mean())


def test_simclr():
    simclr, batch = make('simclr/tiny', {'model.temperature': 0.3})
    z = embed(simclr.online, *batch['views'].values())
    scores = (cos(z[:, None], z) / 0.3).exp() * (1 - torch.eye(2 * B))
    partners = scores[torch.arange(2 * B), torch.arange(2 * B).roll(B)]
    formula = -(partners / scores.sum(1)).log().sum() / B
    assert_loss(simclr, batch, formula, 2 * lightly_loss.NTXentLoss(0.3)(*z.chunk(2)))


def test_moco_and_its_queue():
    moco, batch = make('moco/tiny', {'model.queue_size': 20})
    v1, v2 = batch['views'].values()
    even, odd = (embed(moco.online, v1.part(slice(i, None, 2))) for i in (0, 1))
    q = torch.stack([row for pair in zip(even, odd, strict=True) for row in pair])
    k = torch.cat(
        [embed(moco.teacher.branch, v2.part(slice(i, i + 4))) for i in (0, 4)]
    )
    old = moco.queue.clone()
    positive, negatives = (cos(q, k) / 0.2).exp(), (F.normalize(q) @ old.T / 0.2).exp()
    formula = -(positive / (positive + negatives.sum(1))).log().mean()
    theirs = lightly_loss.NTXentLoss(0.2, memory_bank_size=(20, 6))
    theirs.memory_bank.bank = old.clone()
    assert_loss(moco, batch, formula, theirs(q, k))
    assert torch.equal(moco.queue, old)
    moco.after_update(UPDATE)
    torch.testing.assert_close(moco.queue, torch.cat([F.normalize(k), old[:12]]))


def test_a_moco_query_and_its_key_share_few_images_batch_statistics():
    moco, _ = make('moco/tiny', {'model.norm_groups': 4})
    view = random_view(1, 16, 16, torch.float64)

    def same_pass(network):
        """[i, j] is true if images i and j go through `network` together."""
        together = torch.zeros(16, 16, dtype=torch.bool)

        def note(module, inputs):
            inside = torch.isin(view.seeds[0], inputs[0].seeds)
            together[inside[:, None] & inside] = True

        with network.register_forward_pre_hook(note):
            moco({'views': dict(view1=view, view2=view)})
        return together

    queries, keys = same_pass(moco.online), same_pass(moco.teacher)
    assert queries.sum(1).tolist() == keys.sum(1).tolist() == [4] * 16
    assert torch.equal(queries & keys, torch.eye(16, dtype=torch.bool))


def test_dino_and_its_centre():
    dino, batch = make(
        'dino/tiny',
        {'model.head.teacher_temperature': 1 / 16},
        view1=1,
        view2=1,
        local=3,
    )
    v1, v2, local = batch['views'].values()
    dino.head.center.normal_(std=0.1)
    center = dino.head.center.clone()
    z = torch.cat([embed(dino.online, v1, v2), embed(dino.online, local)])
    student = cos(z[:, None], dino.head.prototypes.weight).split(B)
    target = embed(dino.teacher.branch, v1, v2)
    teacher = cos(target[:, None], dino.teacher_prototypes.branch.weight).split(B)
    terms = [
        F.cross_entropy(s / 0.1, ((t - center) * 16).softmax(1))
        for i, t in enumerate(teacher)
        for j, s in enumerate(student)
        if i != j
    ]
    theirs = lightly_loss.DINOLoss(10, 1 / 16, 1 / 16, 0).double()
    theirs.center.copy_(center)
    assert_loss(dino, batch, sum(terms) / 8, theirs(list(teacher), list(student)))
    dino.after_update(UPDATE)
    torch.testing.assert_close(
        dino.head.center, 0.9 * center + 0.1 * torch.cat(teacher).mean(0)
    )


@pytest.mark.parametrize('cosine', [True, False])
def test_pic_with_the_full_softmax_and_small_crops(cosine, float64):
    options = {'model.head': dict(negatives=None, cosine=cosine, temperature=0.2)}
    options['model.head'] |= dict(lr_mult=1, weight_decay=1e-4)
    pic, batch = make('pic/tiny', options, large=1, small=3)
    classes = pic.head.table.shard[:, 0].clone().requires_grad_()
    crops = [crop for view in batch['views'].values() for crop in view.crops()]
    terms = []
    for number, crop in enumerate(crops):
        z, w = embed(pic.online, crop), classes.detach() if number else classes
        scores = (cos(z[:, None], w) / 0.2 if cosine else z @ w.T).exp()
        terms.append(
            -(scores[torch.arange(B), batch['index']] / scores.sum(1)).log().mean()
        )
    formula = sum(terms) / 4
    pic.before_step(batch['index'])
    assert_loss(pic, batch, formula)
    pic(batch)['loss'].backward()
    pic.after_update(UPDATE)  # The first step of SGD shows the classes' gradient.
    step = torch.autograd.grad(formula, classes)[0] + 1e-4 * classes
    torch.testing.assert_close(pic.head.table.shard[:, 0], classes - UPDATE.lr * step)
