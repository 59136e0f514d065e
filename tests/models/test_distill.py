"""Distillation: its loss, its students and its teacher."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SMALL_VIT,
    build_small,
    last_checkpoint,
    random_view,
    train_small,
    with_hook,
)

import selfsup
from selfsup import UserError
from selfsup.checkpoints.frozen_encoder import FrozenEncoder
from selfsup.cli.main import main
from selfsup.models.backbones import build_backbone
from selfsup.structures import ViewShape
from selfsup.transforms import Preprocess


def test_the_loss_and_its_gradient_equal_the_formula(float64):
    options = {'model.patch_weight': 0.5, 'model.backbone.cifar_stem': True}
    method = build_small('distill/resnet18', options)
    method.teacher._scale = 1.5  # so that the two grids differ
    method.prepare(dict(image=ViewShape(1, 32, 32)), 6)
    view = random_view(1, 6, 32, torch.float64)
    loss = method.loss(dict(views=dict(image=view)))['loss']

    def distance(neck, ours, theirs):
        norm, linear = neck
        ours = (ours - ours.mean(0)) / (ours.var(0, correction=0) + 1e-5).sqrt()
        ours = (ours * norm.weight + norm.bias) @ linear.weight.T + linear.bias
        if len(ours) != len(theirs):
            maps = ours.view(6, 4, 4, -1).permute(0, 3, 1, 2)
            maps = F.interpolate(maps, 6, mode='bilinear')
            ours = maps.permute(0, 2, 3, 1).flatten(0, 2)
        theirs = theirs - theirs.mean(0)
        cosines = (ours * theirs).sum(1) / ours.norm(dim=1) / theirs.norm(dim=1)
        return 1 - cosines.mean()

    maps = method.online.backbone.feature_maps(view.images[0])[8]
    teacher = method.teacher.extract(view, 'pooled', 'patches')
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2)
    expected = distance(method.online.neck, maps.mean((2, 3)), teacher.pooled)
    expected += 0.5 * distance(method.patch_neck, rows, teacher.patches.flatten(0, 1))
    weights = [p for p in method.parameters() if p.requires_grad]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights)
    )


@pytest.mark.parametrize(
    'student',
    [
        dict(type='MaskedViT', arch=SMALL_VIT, patch_size=8),
        dict(type='timm.test_convnext'),
        dict(type='timm.mobilenetv3_small_050'),
    ],
)
def test_any_student_learns_from_a_run(student, trained, images, tmp_path):
    losses = []

    def note(self, runner, outputs, **step):
        losses.append([outputs['pooled_loss'], outputs['patch_loss']])

    options = with_hook(after_train_iter=note) | {'model.backbone': {}}
    how = dict(init=build_backbone(student), teacher=trained, image_size=64, epochs=8)
    run = train_small('distill/adapt', images, tmp_path, options, **how)
    assert (np.mean(losses[-3:], 0) < np.mean(losses[:3], 0) - 0.05).all()
    stored = last_checkpoint(run)['state_dict']
    assert [key for key in stored if 'teacher' in key] == ['teacher._extra_state']


@pytest.mark.parametrize(
    'name', ['test_convnext', 'mobilenetv3_small_050', 'test_resnet']
)
def test_timm_gives_pooled_and_patch_features_in_one_pass(name):
    backbone, images = (
        build_backbone(dict(type=f'timm.{name}')),
        torch.randn(2, 3, 64, 64),
    )
    both = backbone.eval().extract(images, ['pooled', 'maps'])
    torch.testing.assert_close(both['pooled'], backbone(images))
    torch.testing.assert_close(both['maps'], backbone.feature_maps(images))


@pytest.mark.parametrize('run, teacher', [(224, 224), (112, 112), (32, 98), (448, 224)])
def test_the_teacher_shrinks_only_for_small_views(run, teacher):
    encoder = selfsup.load(torch.nn.Conv2d(3, 4, 1))
    frozen = FrozenEncoder(encoder, input_size='auto')
    frozen.set_preprocess(Preprocess(run, run))
    assert frozen._converted(torch.zeros(1, 3, run, run)).shape[-1] == teacher


def test_a_teacher_goes_only_with_a_distill_config(trained, images, tmp_path, capsys):
    with pytest.raises(UserError, match=r'needs a teacher\. Pass --teacher'):
        selfsup.train('distill/tiny', data=images, work_dir=tmp_path)
    with pytest.raises(SystemExit):
        main(['train', 'byol/tiny', '--data', str(images), '--teacher', str(trained)])
    assert 'takes no --teacher' in capsys.readouterr().err
