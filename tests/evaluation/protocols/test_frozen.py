"""The protocols that work on features extracted once."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import on_ranks, picture, quick_train, save
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.datasets import ImageFolder
from selfsup.datasets.splits import hold_out
from selfsup.evaluation.report.run import Run


def features(weights, folder, before_norm=False):
    """Encode by hand, without the extractor."""
    encoder, images = selfsup.load(weights), ImageFolder(folder)
    if before_norm:
        encoder.backbone.ln1 = torch.nn.Identity()
    inputs = [encoder.preprocess(images.path(index)) for index in range(len(images))]
    return encoder(torch.stack(inputs)).detach().double().numpy(), images.labels


def regression(l2, **options):
    return LogisticRegression(alpha=l2, tol=1e-9, max_iter=10_000, **options)


def evaluate(protocol, weights, sets, **options):
    return selfsup.evaluate(
        protocol, weights, **sets, precision='fp32', cfg_options=options
    )


def test_logistic_chooses_on_held_out_images_and_refits_on_all(trained, hard):
    result = evaluate('logistic', trained, hard, l2=[1e-2, 1, 1e3], holdout=0.3)
    x, y = features(trained, hard['data'])
    held = np.isin(range(len(y)), hold_out(ImageFolder(hard['data']), 14))
    for point in result['sweep']:
        fit = regression(point['l2']).fit(x[~held], y[~held])
        assert point['score'] == pytest.approx(100 * fit.score(x[held], y[held]))
    scores = {point['l2']: point['score'] for point in result['sweep']}
    assert scores[result['chosen']['l2']] == max(scores.values()) > min(scores.values())
    fit = regression(result['chosen']['l2']).fit(x, y)
    expected = 100 * fit.score(*features(trained, hard['val_data']))
    assert result['top1'] == pytest.approx(expected)
    assert (result['held_out'], result['learned_from']) == (14, 45)


def test_lowshot_from_split_files_is_msns_regression(trained, hard, tmp_path):
    def unit(rows, labels):
        return normalize(rows - rows.mean(1, keepdims=True)), labels

    x, y = unit(*features(trained, hard['data'], before_norm=True))
    scored = unit(*features(trained, hard['val_data'], before_norm=True))
    images, expected = ImageFolder(hard['data']), []
    for number in range(3):
        chosen = [15 * c + 2 * number + i for c in range(3) for i in range(2)]
        lines = ['/'.join(images.path(index).split('/')[-2:]) for index in chosen]
        (tmp_path / f'{number}.txt').write_text('\n'.join(lines))
        fit = regression(0.075, fit_intercept=False).fit(x[chosen], y[chosen])
        expected.append(100 * fit.score(*scored))
    files = [str(path) for path in sorted(tmp_path.glob('*.txt'))]
    result = evaluate('lowshot', trained, hard, split_files=files, l2=0.075)
    level = result['shots']['2']
    assert [split['top1'] for split in level['splits']] == pytest.approx(expected)
    assert level['top1'] == result['top1'] == pytest.approx(np.mean(expected))
    assert level['top1_std'] == pytest.approx(np.std(expected, ddof=1))
    assert result['feature'] == 'before the final norm'


def test_the_scored_set_has_no_say_in_any_choice(trained, hard, tmp_path):
    for name, other in [('red', 'green'), ('green', 'blue'), ('blue', 'red')]:
        shutil.copytree(hard['val_data'] / name, tmp_path / other)
    swapped = dict(hard, val_data=tmp_path)
    one, other = (evaluate('logistic', trained, sets) for sets in (hard, swapped))
    assert one['sweep'] == other['sweep'] and one['top1'] > other['top1']
    one, other = (
        evaluate('lowshot', trained, sets, shots=2)['shots']['2']['splits']
        for sets in (hard, swapped)
    )
    assert [split['l2'] for split in one] == [split['l2'] for split in other]
    assert {split['held_out'] for split in one} == {45 - 6}


def test_the_result_file_names_how_it_was_made(trained, hard, tmp_path):
    sets = ['--data', str(hard['data']), '--val-data', str(hard['val_data'])]
    out = ['--out', str(tmp_path / 'r.json'), '--recipe', 'msn', '--branch', 'online']
    main(['eval', 'logistic', str(trained), *sets, *out, '--cfg-options', 'labels=4'])
    result = json.loads((tmp_path / 'r.json').read_text())
    assert (result['protocol'], result['recipe']) == ('logistic', 'msn')
    assert (result['weights'], result['branch']) == (f'{trained}/step_12.pth', 'online')
    assert result['settings']['labels'] == 4 and result['settings']['normalize']
    assert (result['learned_from'], result['held_out']) == (12, 33)
    assert result['val_data']['path'] == sets[3] and result['val_data']['images'] == 35


@pytest.mark.parametrize('ranks', [2, 3])
def test_ranks_do_not_change_a_score(ranks, trained, hard, tmp_path):
    def score_all(name):
        # 45 and 35 images; with batches of 32, a third rank has none.
        results = [
            evaluate('knn', trained, hard, batch_size=4),
            evaluate('knn', trained, hard, batch_size=32),
            evaluate('logistic', trained, hard, batch_size=4, l2=[0.1, 10]),
            evaluate('lowshot', trained, hard, batch_size=4, shots=2, mask_ratio=0.5),
        ]
        (tmp_path / f'{name}.json').write_text(json.dumps(results))
        options = dict(precision='fp32', cfg_options=dict(batch_size=4))
        selfsup.embed(trained, hard['val_data'], tmp_path / f'{name}.npz', **options)

    on_ranks(ranks, tmp_path, score_all, 'many')
    score_all('one')
    assert (tmp_path / 'one.json').read_text() == (tmp_path / 'many.json').read_text()
    one, many = (np.load(tmp_path / f'{name}.npz') for name in ('one', 'many'))
    assert one['paths'].tolist() == many['paths'].tolist()
    np.testing.assert_array_equal(one['features'], many['features'])


def test_masking_compares_each_image_with_its_own_masked_view(trained, hard):
    rows = evaluate('masking', trained, hard, mask_ratios=[1e-9, 0.5])['similarity']
    x = normalize(features(trained, hard['val_data'])[0])
    others = (x @ x.T)[~np.eye(len(x), dtype=bool)].mean()
    assert rows[0] == pytest.approx(
        dict(mask_ratio=1e-9, cosine=1, other_images=others)
    )
    assert rows[1]['other_images'] < rows[1]['cosine'] < 0.9999
    with pytest.raises(UserError, match='plain ViT'):
        evaluate('masking', 'random:byol/tiny', hard)


def test_saliency_follows_a_runs_checkpoints(trained, hard, tmp_path):
    options = dict(compare=trained, out=tmp_path / 's.json', precision='fp32')
    points = selfsup.evaluate('saliency', trained, **hard, **options)['checkpoints']
    assert [point['step'] for point in points] == [3, 6, 9, 12]
    assert points[0]['overlap'] < points[-1]['overlap'] == pytest.approx(1)
    assert points[0]['top1'] == evaluate('knn', trained / 'step_3.pth', hard)['top1']
    assert {path.suffix for path in tmp_path.iterdir()} == {'.json', '.svg', '.jpg'}


def test_copies_of_scored_images_are_not_learned_from(trained, hard, tmp_path):
    mixed = shutil.copytree(hard['data'], tmp_path / 'mixed')
    for path in hard['val_data'].glob('*/1?.png'):
        shutil.copy(path, mixed / path.parent.name / f'copy {path.name}')
    sets = dict(hard, data=mixed)
    assert evaluate('knn', trained, sets)['val_data']['images'] == 35 - 6
    run = quick_train(**sets, work_dir=tmp_path / 'run')
    assert Run(run, None).last('knn_top1') == evaluate('knn', run, hard)['top1']


def test_mistakes_are_named(trained, hard, tmp_path):
    with pytest.raises(UserError, match="Class 'blue' has 15 training image"):
        evaluate('lowshot', trained, hard, shots=[1, 16])
    with pytest.raises(UserError, match=r'The 0 training image.* left over'):
        evaluate('lowshot', trained, hard, shots=15)
    with pytest.raises(UserError, match='the same images'):
        evaluate('logistic', trained, dict(hard, val_data=hard['data']))
    with pytest.raises(UserError, match="Did you mean 'byol'"):
        selfsup.evaluate('logistic', trained, **hard, recipe='boyl')
    with pytest.raises(UserError, match='Pass --data'):
        selfsup.evaluate('knn', trained, val_data=hard['data'])
    for name in ('red', 'green'):
        save(tmp_path / name / '0.png', picture(0))
    (tmp_path / 'blue').mkdir()
    (tmp_path / 'blue' / 'Thumbs.db').touch()
    for role in hard:
        with pytest.raises(UserError, match=r'1 class folder.* empty: blue'):
            evaluate('knn', trained, {**hard, role: tmp_path})
