import json
import os
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import picture, quick_train, run, save

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.evaluation.report.accuracy import LowShotSplit, accuracy_gain
from selfsup.evaluation.report.run import Run
from selfsup.evaluation.report.verdict import Finding
from selfsup.metrics.collapse import signs_of_collapse

HOSTILE = [
    '<img src=x onerror=alert(1)>',
    '"><script>alert(2)<',
    '$\\frac{$ 猫 & {{7*7}}',
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self.text = set(), [], []
        self.feed(html)
        self.text = ' '.join(' '.join(self.text).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == 'img':
            self.images.append(dict(attributes))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(scope='module')
def hostile(tmp_path_factory):
    """A report on a run whose folder, classes and files have names that are code."""
    home = tmp_path_factory.mktemp('hostile')
    for number, name in enumerate(HOSTILE):
        for index in range(6):
            file = name + os.fsdecode(b'\xff') * (index == 0) + f'{index}.png'
            save(home / 'images' / name / file, picture([number, index]))
    return selfsup.report(quick_train(home / 'images', home / '<b>run'))


def assert_names_are_text(page):
    assert not page.tags & {'script', 'b', 'link', 'iframe'}
    assert all(image['src'].startswith('data:image/') for image in page.images)
    assert all(name in page.text for name in [*HOSTILE, '<b>run'])


def test_names_stay_text_and_the_page_needs_no_other_file(hostile):
    page = Page(hostile.read_text())
    assert_names_are_text(page)
    assert 'has seen them' in page.text and 'other half' in page.text


@pytest.mark.slow
def test_chromium_draws_the_page(hostile, tmp_path):
    quiet = ['--disable-background-networking', '--disable-component-update']
    sandbox = ['--no-sandbox'] * (os.getuid() == 0)
    browser = [
        'chromium',
        '--headless',
        f'--user-data-dir={tmp_path}',
        *quiet,
        *sandbox,
    ]
    assert_names_are_text(Page(run(*browser, '--dump-dom', hostile.as_uri()).stdout))
    shot = tmp_path / 'shot.png'
    run(*browser, '--window-size=1200,4000', f'--screenshot={shot}', hostile.as_uri())
    colourful = np.ptp(cv2.imread(str(shot)), axis=2) > 30
    assert colourful.sum() > 300_000  # Broken images would leave it nearly grey.


def test_runs_stand_beside_their_start_and_other_weights(
    trained, hard, tmp_path, capsys
):
    sets = dict(data=hard['data'], val_data=hard['val_data'])
    more = quick_train(**sets, work_dir=tmp_path / 'more', init=trained)
    out, others = tmp_path / 'r.html', ['random:byol/tiny', f'{more}/best.pth']
    options = ['--out', str(out), '--precision', 'fp32', '--compare', *others]
    capsys.readouterr()
    main(['report', str(more), str(trained), *options])
    page = Page(out.read_text())
    verdict = capsys.readouterr().out.splitlines()[0]
    assert page.text.index(verdict) < page.text.index('Accuracy with few labels')
    assert (
        'the best of 2 runs' in verdict and '10 labels for each of 3 classes' in verdict
    )
    for row in (
        'untrained',
        f'the start ({trained})',
        others[0],
        'best.pth (picked on these',
    ):
        assert row in page.text
    first_table = page.text.partition('Points gained over the start')[0]
    assert first_table.count('untrained (/') == 1  # The two runs share theirs.
    shown = ' '.join(image['alt'] for image in page.images)
    for part in (
        'loss',
        'kNN',
        'spread',
        'rank',
        'per second',
        'map',
        'saliency',
        'patch features',
        'misclassified',
        'views',
    ):
        assert part in shown
    settings = dict(shots=[1, 2, 5, 10], splits=5, l2=0.025, before_norm=False)
    levels = selfsup.evaluate(
        'lowshot', more, **sets, precision='fp32', cfg_options=settings
    )
    cells = [f'{x["top1"]:.1f} ± {x["top1_std"]:.1f}' for x in levels['shots'].values()]
    assert ' '.join([str(more), *cells]) in page.text


def test_without_labels_it_says_so(trained, images, tmp_path):
    out = selfsup.report(trained, tmp_path / 'r.html', data=images / 'red')
    text = Page(out.read_text()).text
    assert 'Accuracy was not measured' in text and 'Nearest neighbours' in text
    with pytest.raises(UserError, match='has no labels'):
        selfsup.report(trained, out, val_data=images / 'red')
    with pytest.raises(UserError, match='Pass the images to compare'):
        selfsup.report(images)


def test_the_verdict_needs_a_lead_beyond_the_noise():
    rng = np.random.default_rng(0)

    def verdict(ours, theirs, spread=1.0):
        hits = tuple(rng.random((1, 5, 400)) < share for share in (ours, theirs))
        exam = LowShotSplit(
            SimpleNamespace(classes='ab', labels=[0, 1] * 5), None, [5], None, '', False
        )
        return Finding(
            'run',
            'Pretraining',
            'it',
            signs_of_collapse(dict(spread=spread)),
            9,
            hits=hits,
        ).verdict(exam)

    assert verdict(0.7, 0.5)[1].startswith('Pretraining helped')
    assert verdict(0.5, 0.7)[1].startswith('Pretraining hurt')
    assert 'no clear difference' in verdict(0.505, 0.5)[1]
    mood, sentence = verdict(0.7, 0.5, spread=0.01)
    assert mood == 'bad' and 'collapse' in sentence
    # Equal encoders that find the same images hard are seldom told apart.
    trials = (rng.random((2, 5, 100)) < rng.random((2, 1, 100)) for _ in range(400))
    assert (
        np.mean([abs(a) > b for a, b in (accuracy_gain(*hits) for hits in trials)])
        < 0.06
    )


def test_curves_join_the_starts_of_a_run(trained, tmp_path):
    shutil.copy(trained / 'step_12.pth', tmp_path)
    for start, steps in {'1': [1, 5, 10], '2': [7, 12]}.items():
        lines = [json.dumps(dict(step=step, loss=int(start))) for step in steps]
        (tmp_path / start / 'vis_data').mkdir(parents=True)
        (tmp_path / start / 'vis_data/scalars.json').write_text(
            '\n'.join([*lines, '{"lo'])
        )
    assert Run(tmp_path, None).curves == {'loss': {1: 1, 5: 1, 7: 2, 12: 2}}


def test_nothing_that_a_work_dir_names_is_run(trained, images, tmp_path):
    checkpoint = torch.load(trained / 'step_12.pth')
    call = dict(type='os.mkdir', path=str(tmp_path / 'ran'))
    checkpoint['config']['views']['target']['transforms'] = [call]
    checkpoint['config']['train_dataloader']['dataset'] = call
    torch.save(checkpoint, tmp_path / 'step_12.pth')
    with pytest.raises(UserError, match='Pass them with --data'):
        selfsup.report(tmp_path)
    selfsup.report(tmp_path, data=images)
    assert not (tmp_path / 'ran').exists()
