"""No learning, shuffled labels and pure noise must show no gain, and chance."""

import re
import shutil

import helpers
import numpy as np
import pytest
import torch
from helpers import log_of, picture, save, train_small

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.engine.untrained_statistics import fit_statistics
from selfsup.models.backbones import ConvNet
from selfsup.transforms import Preprocess

NO_WORKERS = dict(num_workers=0)
NO_LEARNING = {'optim_wrapper.optimizer.lr': 0.0}
PROTOCOLS = helpers.PROTOCOLS | dict(saliency=dict(compare='random:byol/tiny'))


def faint_texture(kind, rng):
    """Stripes under a random tint. Unfitted batch norm statistics hide them."""
    wave = np.sin(
        np.mgrid[:32, :32][kind % 2] * (0.6, 1.5)[kind // 2] + rng.uniform(0, 7)
    )
    image = (
        80 + rng.normal(0, 8, 3) + 6 * wave[..., None] + rng.normal(0, 4, (32, 32, 3))
    )
    return image.astype(np.uint8)


def write_sets(root, make):
    rng = np.random.default_rng(0)
    for split in ('train', 'val'):
        for number in range(160):
            save(root / split / f'{number % 4}/{number}.png', make(number % 4, rng))
    return dict(data=root / 'train', val_data=root / 'val')


@pytest.fixture(scope='module')
def textures(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp('textures'), faint_texture)


@pytest.fixture(scope='module')
def chance_sets(tmp_path_factory):
    makers = dict(
        noise=lambda kind, rng: picture(rng.integers(2**32), 32, 32),
        shuffled=lambda kind, rng: faint_texture(rng.integers(4), rng),
    )
    return {
        n: write_sets(tmp_path_factory.mktemp(n), make) for n, make in makers.items()
    }


def train(sets, work_dir, options, **how):
    options = {'train_dataloader.num_workers': 0, 'micro_batch': None} | options
    how = dict(epochs=3, batch_size=20, precision='fp32') | how
    return selfsup.train(
        'simsiam/tiny', **sets, work_dir=work_dir, cfg_options=options, **how
    )


@pytest.fixture(scope='module')
def unlearned(textures, tmp_path_factory):
    return train(textures, tmp_path_factory.mktemp('unlearned'), NO_LEARNING, epochs=6)


def verdict_of(work_dir, capsys, **sets):
    capsys.readouterr()
    selfsup.report(work_dir, **sets, precision='fp32', cfg_options=NO_WORKERS)
    return capsys.readouterr().out.splitlines()[0]


def test_a_run_that_learns_nothing_makes_no_difference(unlearned, capsys):
    assert verdict_of(unlearned, capsys).startswith(
        'Pretraining made no clear difference'
    )
    first, *_, last = map(float, re.findall(r'knn_top1 ([\d.]+)', log_of(unlearned)))
    assert last - first < 5


@pytest.mark.slow
def test_nor_does_it_from_other_untrained_weights(textures, tmp_path, capsys):
    selfsup.convert(
        'random:simsiam/tiny', 'selfsup', start := tmp_path / 'w.pth', seed=5
    )
    verdict = verdict_of(
        train(textures, tmp_path / 'run', NO_LEARNING, init=start), capsys
    )
    assert 'no clear difference' in verdict and 'that it started from' in verdict


@pytest.mark.parametrize('protocol', PROTOCOLS)
@pytest.mark.slow
def test_it_scores_no_better_than_untrained_weights(
    protocol, unlearned, textures, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # In bf16, the two scores have differed by 5 points.
    how = dict(cfg_options=PROTOCOLS[protocol] | NO_WORKERS, precision='fp32')
    ours, untrained = (
        selfsup.evaluate(protocol, weights, **textures, **how)['top1']
        for weights in (unlearned, 'random:simsiam/tiny')
    )
    assert ours - untrained < 5


@pytest.mark.parametrize('kind', ['noise', 'shuffled'])
@pytest.mark.slow
def test_labels_that_say_nothing_give_chance(
    kind, chance_sets, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    sets = chance_sets[kind]
    run = train(sets, tmp_path / 'run', {})
    for protocol, options in PROTOCOLS.items():
        result = selfsup.evaluate(
            protocol, run, **sets, cfg_options=options | NO_WORKERS
        )
        assert abs(result['top1'] - 25) < 3 * 100 * (0.25 * 0.75 / 160) ** 0.5, protocol
    assert 'no clear difference' in verdict_of(run, capsys)


def test_fitted_statistics_are_those_of_the_test_views(images):
    network, view = ConvNet(channels=[4], strides=[2]), Preprocess(16, 16)
    source = ImageFolder(images)
    views = np.stack([view.test_view(source.read(n)) for n in range(len(source))])
    conv, norm = (m for m in network.modules() if hasattr(m, 'weight'))
    fit_statistics(network, source, view, torch.device('cpu'))
    var, mean = torch.var_mean(conv(view.normalize(torch.from_numpy(views))), (0, 2, 3))
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, var))
    assert norm.momentum == 0.1


def test_a_fine_tuned_run_is_compared_with_its_start(hard, tmp_path, capsys):
    start = train_small('byol/tiny', hard['data'], tmp_path / 'start')
    options = dict(lr=1e-9, epochs=1) | NO_WORKERS
    run = tmp_path / 'run'
    selfsup.evaluate('finetune', start, **hard, work_dir=run, cfg_options=options)
    verdict = verdict_of(run, capsys, **hard)
    assert 'helped' not in verdict and 'the weights that it started from' in verdict
    with pytest.raises(UserError, match='has learned from labels'):
        selfsup.report(run, data=hard['data'])
    (run / 'init.pth').unlink()
    assert verdict_of(run, capsys, **hard).startswith('It is open whether')


def test_one_rare_class_does_not_cut_the_others_labels(trained, hard, tmp_path, capsys):
    data = shutil.copytree(hard['data'], tmp_path / 'train')
    save(data / 'odd/0.png', picture(99))
    sets = dict(out=tmp_path / 'r.html', data=data, val_data=hard['val_data'])
    assert 'up to 10 labels for each of 4 classes' in verdict_of(
        trained, capsys, **sets
    )
    assert 'all that they have: odd' in sets['out'].read_text()


def test_a_report_on_many_classes_takes_some(
    trained, hard, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr('selfsup.evaluation.report.accuracy._MAX_CLASSES', 2)
    verdict = verdict_of(trained, capsys, out=tmp_path / 'r.html', **hard)
    assert 'each of 2 classes' in verdict
