"""Helpers that compare a method's loss and gradients with a formula's."""

import torch
from helpers import build_small, random_view

from selfsup.models.algorithms import Update
from selfsup.ops.schedules import Progress

B = 8
UPDATE = Update(Progress(0, 1000, 10), lr=0.1, loss_scale=1)


def make(config, options=None, **crops):
    """Return a method whose teacher differs from its student, and a batch."""
    method = build_small(config, options)
    for teacher in method.teachers().values():
        for parameter in teacher.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    crops = crops or dict(view1=1, view2=1)
    views = {name: random_view(n, B, 16, torch.float64) for name, n in crops.items()}
    return method, dict(views=views, index=torch.arange(B) * 3)


def embed(branch, *views):
    """One pass over the given views' crops, with none of Branch's own logic."""
    return branch.neck(
        branch.backbone(torch.cat([v.images.flatten(0, 1) for v in views]))
    )


def cos(a, b):
    return (a * b).sum(-1) / (a.square().sum(-1) * b.square().sum(-1)).sqrt()


def assert_loss(method, batch, *expected, rtol=1e-7):
    parameters = [p for p in method.parameters() if p.requires_grad]
    ours, *others = (
        (loss, torch.autograd.grad(loss, parameters, retain_graph=True))
        for loss in (method(batch)['loss'], *expected)
    )
    for other in others:
        torch.testing.assert_close(ours, other, atol=rtol / 100, rtol=rtol)
