"""The manual's examples, run as they are written."""

import csv
import re
import shlex

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    train_small,
)

import selfsup
from selfsup.cli.main import main
from selfsup.cli.parser import build_parser

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def commands_in(page):
    lines = re.findall('^selfsup (.*)', page.read_text().replace('\\\n', ''), re.M)
    return [shlex.split(line, comments=True) for line in lines if '[' not in line]


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for command in commands_in(page):
        build_parser().parse_args(command)
    for name, anchor in re.findall(r'\]\(([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            heads = re.findall('^#+ (.*)', target.read_text().lower(), re.M)
            assert anchor in [
                re.sub(r'[^\w -]', '', h).replace(' ', '-') for h in heads
            ]


def test_the_readmes_commands_run(images, hard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'labelled').mkdir()
    links = {
        'photos': images,
        'labelled/train': hard['data'],
        'labelled/val': hard['val_data'],
    }
    for name, folder in links.items():
        (tmp_path / name).symlink_to(folder)
    train_small('msn/vit_b', 'photos', 'run', epochs=0.3)
    for command in commands_in(PAGES[0]):
        if command[0] not in ('train', 'transfer'):  # They need minutes, or boxes.
            main(command)
    assert (tmp_path / 'run/report.html').exists()
    assert len(np.load('features.npz')['paths']) == 24
    assert selfsup.load('classifier').fingerprint() == selfsup.load('run').fingerprint()
    assert len((tmp_path / 'predictions.csv').read_text().splitlines()) == 1 + 24


def follow(page, sets, folder, changes):
    """Run a tutorial's commands in `folder`, and return its Python blocks."""
    (folder / 'labelled').mkdir()
    for name, images in sets.items():
        (folder / name).symlink_to(images)
    text = (ROOT / 'docs' / page).read_text()
    for name, code in re.findall(r'as `(\w+\.py)`:\n\n```python\n(.*?)```', text, re.S):
        (folder / name).write_text(code)
    for command in commands_in(ROOT / 'docs' / page):
        command = [changes.get(word, word) for word in command]
        main(
            command + ['--batch-size', '16', '--epochs', '1'] * (command[0] == 'train')
        )
    return re.findall('```python\n(.*?)```', text, re.S)


@pytest.mark.slow
def test_the_classifier_tutorial(images, hard, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets = {
        'photos': images,
        **{f'labelled/{x.name}': x for x in hard['data'].iterdir()},
    }
    changes = {
        'hf:facebook/dinov2-small': str(trained),
        'timm:resnet18.a1_in1k': 'random:simclr/tiny',
        '98': '32',
    }
    exec(follow('tutorial-classifier.md', sets, tmp_path, changes)[0], code := {})
    rows = list(csv.DictReader((tmp_path / 'predictions.csv').read_text().splitlines()))
    assert len(rows) == 24
    for row in rows:
        label, probability = code['classify'](row['path'])
        assert label == row['label'] or probability < 0.55
        assert probability == pytest.approx(float(row['probability']), abs=0.05)


@pytest.mark.slow
def test_the_method_tutorial(hard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets = {'labelled/train': hard['data'], 'labelled/val': hard['val_data']}
    follow('tutorial-method.md', sets, tmp_path, {'1': '0'})
    assert 'null' in (tmp_path / 'new/report.html').read_text()
    # With the baseline's seed, the null experiment is the baseline.
    assert_same_weights('null', 'baseline', atol=1e-4)
    assert 'variance' in log_of('new')


def test_the_example_of_own_components(images, tmp_path, monkeypatch, capsys):
    (tmp_path / 'docs').symlink_to(ROOT / 'docs')
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        '^selfsup (.*)', (ROOT / 'docs/extending.md').read_text(), re.M
    )
    assert [command.split()[0] for command in commands] == ['train', 'embed', 'eval']
    for command in commands:
        main(re.sub('TRAIN|VAL', str(images), command).split())
    output = capsys.readouterr().out
    assert f'Lowest loss: {last_checkpoint("run")["lowest_loss"]:.3f}' in output
    assert 'knn: top1' in output
    assert np.load('features.npz')['features'].shape == (24, 128)


def test_the_example_is_the_same_on_two_ranks(images, tmp_path, float64):
    def train(name):
        config, options = (
            ROOT / 'docs/example/my_config.py',
            dict(batch_size=8, epochs=1),
        )
        return selfsup.train(
            config, data=images, work_dir=tmp_path / name, precision='fp32', **options
        )

    on_ranks(2, tmp_path, train, 'two')
    assert_same_weights(train('one'), tmp_path / 'two', atol=1e-7)


def test_a_backbone_of_ones_own_is_asked_for_by_module(images, tmp_path, monkeypatch):
    (tmp_path / 'own_net.py').write_text(
        'from selfsup.models.backbones import ConvNet\n'
        'from selfsup.registry import MODELS\n'
        "MODELS.register_module('OwnNet', module=type('OwnNet', (ConvNet,), {}))\n"
    )
    monkeypatch.chdir(tmp_path)
    options = {'model.backbone': dict(type='OwnNet', channels=[4], strides=[2])}

    def train_elsewhere():
        train_small('byol/tiny', images, 'run', options, imports=['own_net'])

    on_ranks(1, tmp_path, train_elsewhere)
    with pytest.raises(selfsup.UserError, match=r"--import.*'own_net'"):
        selfsup.load('run')
    assert selfsup.load('run', imports=['own_net']).out_channels == 4
