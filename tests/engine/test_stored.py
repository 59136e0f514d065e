"""What earlier versions stored: loss curves that catch drift, and checkpoints."""

import json
import lzma
import shutil

import numpy as np
import pytest
from assets import make_stored_runs as stored_runs
from helpers import ROOT, last_checkpoint, train_small
from mmengine.config import Config

import selfsup

ASSETS = ROOT / 'tests/assets'
CURVES = json.loads((ASSETS / 'loss_curves.json').read_text())
RELEASED = json.loads((ASSETS / 'runs_0.1.1/losses.json').read_text())
# The curves were stored before DINO's recipe got its own initialisation.
OLD_INIT = {'dino': {'model.backbone.init': 'normal'}}


def loss_curve(config, images, work_dir):
    options = OLD_INIT.get(config.split('/')[0], {}) if 'vit' in config else {}
    train_small(
        config, images, work_dir, options | {'default_hooks.logger.interval': 1}
    )
    (log,) = work_dir.glob('*/vis_data/scalars.json')
    rows = map(json.loads, log.read_text().splitlines())
    return [row['loss'] for row in rows if 'loss' in row]


@pytest.mark.parametrize('config', CURVES)
def test_losses_have_not_drifted(config, images, tmp_path, float64, monkeypatch):
    # Releases of torch draw a truncated normal in different ways.
    monkeypatch.setattr(
        'torch.nn.init.trunc_normal_', lambda w, std, a, b: w.data.normal_(0, std)
    )
    # Releases of OpenCV may round a pixel differently.
    np.testing.assert_allclose(
        loss_curve(config, images, tmp_path), CURVES[config], atol=0.02
    )


def test_a_version_1_checkpoint_embeds_and_resumes(images, tmp_path):
    stored = ASSETS / 'version_1'
    features = selfsup.embed(stored, images / 'red/0.png', precision='fp32')['features']
    np.testing.assert_allclose(features, np.load(stored / 'features.npy'), atol=1e-3)
    work_dir = shutil.copytree(stored, tmp_path / 'run')
    config = Config(last_checkpoint(work_dir)['config'])
    config.dump(tmp_path / 'config.py')
    selfsup.train(tmp_path / 'config.py', data=images, work_dir=work_dir, resume=True)
    assert last_checkpoint(work_dir)['updates'] == 6


@pytest.fixture(scope='module')
def float_images(tmp_path_factory):
    return stored_runs.write_images(tmp_path_factory.mktemp('floats'))


@pytest.mark.parametrize('method', RELEASED)
def test_a_paper_recipe_gives_the_losses_of_the_release(
    method, float_images, tmp_path, monkeypatch
):
    monkeypatch.setattr('torch.nn.init.trunc_normal_', stored_runs.plain_normal_)
    losses = stored_runs.train(
        method, float_images, tmp_path, changes=OLD_INIT.get(method)
    )
    np.testing.assert_allclose(losses, RELEASED[method], atol=5e-4)


@pytest.mark.parametrize('method', RELEASED)
def test_a_half_finished_run_of_the_release_resumes(method, float_images, tmp_path):
    packed = (ASSETS / f'runs_0.1.1/{method}.pth.xz').read_bytes()
    (tmp_path / f'step_{stored_runs.HALF}.pth').write_bytes(lzma.decompress(packed))
    losses = stored_runs.train(method, float_images, tmp_path, resume=True)
    np.testing.assert_allclose(losses, RELEASED[method][stored_runs.HALF :], atol=5e-4)
