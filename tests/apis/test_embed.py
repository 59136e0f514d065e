import json

import numpy as np
import pytest
import torch
from helpers import QUICK, last_checkpoint, write_classes
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.config import load_config
from selfsup.models.algorithms.base import build_algorithm


def test_load_gives_the_teacher_unless_asked_otherwise(trained):
    state = last_checkpoint(trained)['state_dict']
    tokens = {
        None: state['teacher.branch.backbone.cls_token'],
        'online': state['online.backbone.cls_token'],
    }
    assert not torch.equal(*tokens.values())
    for branch, token in tokens.items():
        encoder = selfsup.load(trained, branch=branch)
        assert torch.equal(encoder.backbone.cls_token, token)
        assert not encoder.training
    assert encoder.source.endswith('step_12.pth')  # not step_9
    with pytest.raises(UserError, match="Did you mean 'teacher'"):
        selfsup.load(trained, branch='teachr')


def test_random_weights_are_those_a_run_starts_from_and_leave_the_seed_alone(tmp_path):
    cfg = load_config('msn/tiny', QUICK | {'randomness.seed': 3})
    cfg.dump(tmp_path / 'small.py')
    before = torch.get_rng_state()
    encoder = selfsup.load(f'random:{tmp_path}/small.py')
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(3)
    start = build_algorithm(cfg.to_dict()['model']).online.backbone
    torch.testing.assert_close(encoder.backbone.state_dict(), start.state_dict())


def test_embed_writes_each_paths_own_feature(trained, images, tmp_path):
    out = tmp_path / 'new' / 'f.npz'
    options = ['--precision', 'fp32', '--cfg-options', 'batch_size=5', 'num_workers=2']
    main(['embed', str(trained), str(images), '--out', str(out), *options])
    saved, encoder = np.load(out), selfsup.load(trained)
    assert saved['paths'].tolist() == sorted(map(str, images.glob('*/*')))
    inputs = torch.stack([encoder.preprocess(Image.open(p)) for p in saved['paths']])
    np.testing.assert_allclose(saved['features'], encoder(inputs).detach(), atol=1e-5)
    alone = selfsup.embed(trained, saved['paths'][7], precision='fp32')['features']
    np.testing.assert_allclose(alone, saved['features'][7:8], atol=1e-5)


def test_knn_matches_classes_by_name(trained, images, tmp_path):
    val = write_classes(tmp_path / 'val', 15, seed=1, names=('green', 'red'))
    out = tmp_path / 'knn.json'
    sets = ['--data', str(images), '--val-data', str(val)]
    main(
        ['eval', 'knn', str(trained), *sets, '--out', str(out), '--cfg-options', 'k=5']
    )

    def named(folder):
        embedded = selfsup.embed(trained, folder)
        return embedded['features'], [path.split('/')[-2] for path in embedded['paths']]

    theirs = KNeighborsClassifier(
        5, metric='cosine', weights=lambda distance: np.exp(-distance / 0.07)
    ).fit(*named(images))
    result = json.loads(out.read_text())
    assert result['top1'] == pytest.approx(100 * theirs.score(*named(val)))
    assert (result['branch'], result['settings']['k']) == ('teacher', 5)
    with pytest.raises(UserError, match=r'no images of 1 class.*: blue'):
        selfsup.evaluate('knn', trained, data=val, val_data=images)


def test_scoring_a_set_against_itself_leaves_each_image_out(trained, images, tmp_path):
    for number, path in enumerate(images.glob('*/*')):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / 'only.png').symlink_to(path)
    assert (
        selfsup.evaluate('knn', trained, data=tmp_path, val_data=tmp_path)['top1'] == 0
    )


def test_mistakes_are_named(trained, images, tmp_path):
    with pytest.raises(UserError, match='has no labels'):
        selfsup.evaluate('knn', trained, data=images / 'red', val_data=images)
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        selfsup.evaluate(
            'knn', trained, data=images, val_data=images, cfg_options=dict(temprature=1)
        )
    with pytest.raises(UserError, match='holds no checkpoint'):
        selfsup.embed(tmp_path, images)
    with pytest.raises(UserError, match=r'must end with \.npz'):
        selfsup.embed(trained, images, trained / 'step_12.pth')
