"""Starting a run from weights."""

import shutil

import pytest
import torch
from helpers import quick_train

import selfsup
from selfsup import UserError


def test_init_starts_every_branch_from_the_weights(trained, images, tmp_path):
    def train(**arguments):
        options = {'optim_wrapper.optimizer.lr': 0, 'train_dataloader.num_workers': 0}
        how = dict(batch_size=8, epochs=1, cfg_options=options, init=start)
        selfsup.train('byol/tiny', data=images, work_dir=tmp_path, **how, **arguments)

    start = shutil.copy(trained / 'step_12.pth', tmp_path / 'start.pth')
    train()
    expected = dict(selfsup.load(start).backbone.named_parameters())
    for weights, branch in [
        (tmp_path, 'online'),
        (tmp_path, 'teacher'),
        (tmp_path / 'init.pth', None),
    ]:
        own = selfsup.load(weights, branch=branch).backbone.named_parameters()
        torch.testing.assert_close(dict(own), expected)
    start.unlink()
    train(resume=True)


def test_initial_weights_that_do_not_fit_are_refused(trained, images, tmp_path):
    options = {'model.backbone.arch.num_layers': 3}
    with pytest.raises(UserError, match=r'do not fit.*layers\.2'):
        quick_train(images, tmp_path, options, init=trained)
    assert not list(tmp_path.iterdir())


def test_an_adapt_config_does_not_start_from_nothing(images, tmp_path):
    with pytest.raises(UserError, match=r'no backbone.*--init'):
        selfsup.train('byol/adapt', data=images, work_dir=tmp_path / 'run')
    with pytest.raises(UserError, match='no backbone'):
        selfsup.load('random:byol/adapt')
    assert not list(tmp_path.iterdir())
