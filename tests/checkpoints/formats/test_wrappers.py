"""A backbone is found in any wrapper, and never chosen from several by a guess."""

import copy

import pytest
import timm
import torch
from foreign_weights import IMAGES, check, check_sizes, resnet, under, vit
from helpers import scrambled
from torch import nn

import selfsup
from selfsup import UserError


def sequential(network):
    return nn.Sequential(*list(network.children())[:-1])


def compiled(network):
    return nn.ModuleDict(dict(_orig_mod=network))  # The real one is slow to import.


WRAPPERS = dict(
    parallel=nn.DataParallel,  # It has DDP's keys, and needs no process group.
    compiled=compiled,
    sequential=sequential,
    mixed=lambda network: compiled(
        nn.DataParallel(
            nn.ModuleDict(dict(net=compiled(sequential(network)), head=nn.Linear(2, 2)))
        )
    ),
)


@pytest.mark.parametrize('wrapper', WRAPPERS)
def test_wrappers_do_not_matter(wrapper, saved):
    state = WRAPPERS[wrapper](network := resnet()).state_dict()
    check_sizes(saved(dict(epoch=1, model_state_dict=state)), network)


@pytest.mark.slow
def test_lightning_with_a_compiled_backbone_and_its_momentum_copy(tmp_path):
    import pytorch_lightning as pl

    online, target = resnet(), resnet()
    model = pl.LightningModule()
    model.backbone = torch.compile(sequential(online))
    model.backbone_momentum, model.classifier = sequential(target), nn.Linear(2, 2)
    trainer = pl.Trainer(accelerator='cpu', logger=False, enable_checkpointing=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(path := tmp_path / 'last.ckpt')
    check_sizes(path, online)
    check(path, target, 'teacher')


def test_several_backbones_need_a_prefix(saved):
    left, right = resnet(), resnet()
    path = saved(under('left.', left) | under('module.right.', right))
    with pytest.raises(UserError, match=r'#prefix=left\. or #prefix=right\.'):
        selfsup.load(path)
    check(f'{path}#prefix=right', right)
    with pytest.raises(UserError, match=r"starts with 'middle\.'"):
        selfsup.load(f'{path}#prefix=middle')
    check(saved(under('left.', left) | under('alias.', copy.deepcopy(left))), left)


def test_a_distilled_teacher_is_not_taken_for_an_average(saved):
    student = resnet()
    path = saved(under('student.', student) | under('teacher.', vit()))
    with pytest.raises(UserError, match='several backbones'):
        selfsup.load(path)
    check(path, student, 'online')


def test_a_named_timm_model_in_wrappers(saved):
    network = scrambled(timm.create_model('test_efficientnet', num_classes=0))
    path = saved(dict(state_dict=under('model._orig_mod.module.', network)))
    with pytest.raises(UserError, match=r'It has model\.conv_stem\.weight, .*#arch='):
        selfsup.load(path)
    check(f'{path}#arch=test_efficientnet', network)


def test_an_anti_aliased_resnet_is_noticed_in_a_sequential(saved):
    network = scrambled(timm.create_model('resnetblur18', num_classes=0))
    path = saved(compiled(sequential(network)).state_dict())
    with pytest.raises(UserError, match='anti-aliased'):
        selfsup.load(path)
    check(f'{path}#arch=resnetblur18', network)


def test_a_saved_module_and_a_dict_that_contains_itself_are_refused(saved):
    with pytest.raises(UserError, match=r'Linear.*state_dict\(\)'):
        selfsup.load(saved(nn.Linear(1, 1)))
    contents = dict(images=IMAGES)
    contents['again'] = contents
    with pytest.raises(UserError, match='It has images'):
        selfsup.load(saved(contents))
