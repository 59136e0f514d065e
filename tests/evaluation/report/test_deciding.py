"""The report's recommendation, its commands and its account of mistakes."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import quick_train, write_classes
from sklearn.metrics import confusion_matrix, recall_score

import selfsup
from selfsup.cli.arguments import parse_arguments
from selfsup.cli.main import main
from selfsup.engine.features import FeatureExtractor
from selfsup.engine.outlook import Outlook
from selfsup.evaluation.report.accuracy import Predictions, deciding_level
from selfsup.evaluation.report.advice import recommend
from selfsup.evaluation.report.comparison import Comparison
from selfsup.evaluation.report.entry import Entry
from selfsup.evaluation.report.known_features import RememberingExtractor
from selfsup.evaluation.report.mistakes import class_accuracies, confusions
from selfsup.visualization.pictures import patch_colours


def entry(name, accuracy, speed, picked=False):
    hits = np.tile(np.arange(1000) < 10 * accuracy, (1, 5, 1))
    return Entry(name, name, '', Predictions(hits, hits, hits), picked, 0, speed)


@pytest.mark.parametrize(
    'rival, winner',
    [
        (entry('rival', 70, speed=9), 'best'),
        (entry('rival', 79.9, speed=1.2), 'best'),
        (entry('rival', 79.9, speed=2), 'rival'),
        (entry('rival', 90, speed=1, picked=True), 'best'),
    ],
)
def test_speed_decides_only_between_equals(rival, winner):
    assert recommend([entry('best', 80, speed=1), rival], 0)[0].name == winner


def test_the_most_labels_that_leave_mistakes_decide():
    def hits(*percents):
        return np.array([[np.arange(100) < percent] for percent in percents])

    assert deciding_level([hits(80, 96, 99), hits(90, 99, 99)]) == 1
    assert deciding_level([hits(98, 99), hits(97, 100)]) is None


def test_mistakes_equal_scikit_learns():
    rng = np.random.default_rng(0)
    images = SimpleNamespace(labels=rng.integers(0, 3, 50), classes='abc')
    predicted, truth = rng.integers(0, 3, (4, 50)), np.tile(images.labels, 4)
    matrix = 100 * confusion_matrix(truth, predicted.ravel(), normalize='true')
    found = {
        (r['truth'], r['predicted']): r['percent']
        for r in confusions(images, predicted)
    }
    pairs = [(a, b) for a in range(3) for b in range(3) if a != b]
    assert found == pytest.approx(
        {('abc'[a], 'abc'[b]): matrix[a, b] for a, b in pairs}
    )
    rows = class_accuracies(images, [predicted == images.labels], 0)
    recalls = 100 * recall_score(truth, predicted.ravel(), average=None)
    assert [row['scores'][0] for row in rows] == pytest.approx(sorted(recalls))


def test_equal_patches_get_equal_colours():
    maps = np.random.default_rng(0).normal(size=(2, 8, 2, 2))
    maps[1, :, 1, 1] = maps[0, :, 0, 0]
    first, second = patch_colours(maps, 4, 4)
    assert np.abs(first[0, 0].astype(int) - second[3, 3]).max() <= 1
    assert len(np.unique(first.reshape(-1, 3), axis=0)) == 4


def test_weights_alone_are_compared_at_one_size(
    trained, hard, tmp_path, capsys, monkeypatch
):
    sizes, extractor = set(), Comparison.extractor

    def spy(self, encoder):
        sizes.add((extract := extractor(self, encoder)).preprocess.crop)
        return extract

    monkeypatch.setattr(Comparison, 'extractor', spy)
    (weights := tmp_path / "it's $HOME.pth").symlink_to(trained / 'step_12.pth')
    sets = ['--data', str(hard['data']), '--val-data', str(hard['val_data'])]
    out = ['--out', str(tmp_path / 'r.html'), '--image-size', '40']
    main(['report', str(weights), 'random:byol/tiny', *sets, *out])
    lines = capsys.readouterr().out.splitlines()
    assert sizes == {40} and lines[0].startswith('Use ')
    commands = [shlex.split(line) for line in lines if line.startswith('  selfsup')]
    parsed = [parse_arguments(command[1:]) for command in commands]
    (finetune,) = (each for each in parsed if each['function'] == 'evaluate')
    assert lines[0].startswith(f'Use {finetune["weights"]}:')
    assert finetune['val_data'] == sets[3] and finetune['image_size'] == '40'


def test_an_easy_task_is_called_so(trained, tmp_path, capsys):
    data = write_classes(tmp_path / 'data', 8, lean=127)
    selfsup.report(trained, tmp_path / 'r.html', data=data)
    assert capsys.readouterr().out.startswith('The task is too easy to tell')


def test_weights_without_labels_get_an_outlook(images, tmp_path):
    out = selfsup.report('random:byol/tiny', tmp_path / 'r.html', data=images / 'red')
    text = out.read_text()
    assert 'crops to their own image' in text and 'It cannot show' in text


def test_a_run_that_learned_nothing_is_not_recommended(hard, tmp_path, capsys):
    options = {'optim_wrapper.optimizer.lr': 0}
    selfsup.report(quick_train(**hard, work_dir=tmp_path, options=options))
    said = capsys.readouterr().out
    assert 'clearly beat an untrained network' in said and 'Use /' not in said


def test_each_image_is_embedded_once_and_advice_keeps_the_split(
    trained, hard, tmp_path, monkeypatch, capsys
):
    for name, folder in zip(('train', 'val'), hard.values(), strict=True):
        (tmp_path / name).symlink_to(folder)
    counts, extract = [], FeatureExtractor.__call__

    def counting(self, images, *others, **options):
        counts.append(len(images) * isinstance(self, RememberingExtractor))
        return extract(self, images, *others, **options)

    monkeypatch.setattr(FeatureExtractor, '__call__', counting)
    monkeypatch.setattr(Outlook, 'safe_fraction', 1)
    selfsup.report(trained / 'step_12.pth', tmp_path / 'a.html', data=tmp_path)
    assert 35 < sum(counts) <= 45 + 35
    assert f'step_12.pth --data {tmp_path}/train ' in capsys.readouterr().out
