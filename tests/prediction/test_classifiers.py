"""From `eval` to predictions and exports."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from helpers import (
    PROTOCOLS,
    SMALL_VIT,
    on_ranks,
    picture,
    save,
)
from PIL import Image
from sklearn import metrics

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.cli.main import main
from selfsup.config import load_config
from selfsup.evaluation.keep_best import KeepBestHook

WEIGHTS = 'random:simclr/tiny'


def evaluate(protocol, work_dir, sets, weights=WEIGHTS, options=None, **arguments):
    options = PROTOCOLS[protocol] | dict(num_workers=0) | (options or {})
    return selfsup.evaluate(
        protocol, weights, **sets, work_dir=work_dir, cfg_options=options, **arguments
    )


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture(scope='module')
def model(hard, tmp_path_factory):
    evaluate('logistic', folder := tmp_path_factory.mktemp('model'), hard)
    return folder


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('protocol', ['logistic', 'linear', 'finetune'])
def test_predictions_reproduce_the_scores(protocol, precision, hard, tmp_path):
    result = evaluate(protocol, tmp_path / 'm', hard, precision=precision)
    main(
        [
            'predict',
            f'{tmp_path}/m',
            str(hard['val_data']),
            '--out',
            f'{tmp_path}/p.csv',
            '--precision',
            precision,
        ]
    )
    rows = rows_of(tmp_path / 'p.csv')
    assert list(rows[0]) == ['path', 'label', 'probability'] and len(rows) == 35
    truth, predicted = (
        [x['path'].split('/')[-2] for x in rows],
        [x['label'] for x in rows],
    )
    assert result['top1'] == pytest.approx(
        100 * metrics.accuracy_score(truth, predicted)
    )
    assert result['balanced_accuracy'] == pytest.approx(
        100 * metrics.balanced_accuracy_score(truth, predicted)
    )
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        truth, predicted, zero_division=0
    )
    ours = [[x['precision'] or 0, x['recall']] for x in result['by_class']]
    np.testing.assert_allclose(ours, 100 * np.c_[precisions, recalls])
    confusions = {
        (x['true'], x['predicted']): int(x['count'])
        for x in rows_of(tmp_path / 'm/confusions.csv')
    }
    pairs = list(zip(truth, predicted, strict=True))
    assert confusions == {pair: pairs.count(pair) for pair in pairs}
    assert json.loads((tmp_path / 'm/result.json').read_text()) == result
    assert (tmp_path / 'm/mistakes.jpg').exists() == (result['top1'] < 100)


def test_a_loaded_model_predicts_and_is_still_an_encoder(model, hard):
    loaded, file = selfsup.load(model), hard['val_data'] / 'red/1.png'
    (listed,) = selfsup.predict(model, file, precision='fp32')
    for image in (file, Image.open(file), np.array(Image.open(file))):
        assert loaded.predict(image)['probabilities'] == pytest.approx(
            listed['probabilities'],
            abs=1e-6,  # Only `selfsup.predict` folds BN.
        )
    assert sum(listed['probabilities'].values()) == pytest.approx(1)
    features = selfsup.embed(model, file, precision='fp32')['features']
    np.testing.assert_allclose(
        loaded(loaded.preprocess(file)[None]).detach(), features, atol=1e-5
    )


def test_odd_names_stay_text_and_bad_files_are_named(
    hard, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for old, new in dict(red='=1+1', green='@a$\\x$', blue='-b,"c"').items():
        for role, folder in hard.items():
            shutil.copytree(folder / old, f'{role}/{new}')
    evaluate('logistic', 'model', dict(data='data', val_data='val_data'))
    for name in ('=cmd.png', '=cmd.jpg', '+sub/a.png'):
        save(tmp_path / 'new' / name, picture(0))
    (tmp_path / 'new/cut.png').write_bytes(b'')
    monkeypatch.chdir('new')
    selfsup.predict('../model', '.', 'p.csv', overlays='drawn')
    assert 'cut.png is empty' in capsys.readouterr().err
    rows = rows_of(tmp_path / 'new/p.csv') + rows_of(tmp_path / 'model/confusions.csv')
    assert not any(cell.startswith(tuple('=+-@')) for x in rows for cell in x.values())
    assert len(list(tmp_path.glob('new/drawn/**/*.jpg'))) == 3
    assert len(selfsup.predict('../model', '.')) == 3  # The overlays are not data.


def test_inputs_are_not_replaced_and_mistakes_are_named(
    model, trained, images, tmp_path
):
    (listed := tmp_path / 'list.csv').write_text(f'path\n{images}/red/0.png\n')
    cases = [
        ('which is an input', lambda: selfsup.predict(model, listed, listed)),
        ('only an encoder', lambda: selfsup.predict(trained, images)),
        (
            r'must be a \.csv file',
            lambda: selfsup.predict(model, images, tmp_path / 'maps'),
        ),
        ('take a threshold', lambda: selfsup.predict(model, images, threshold=0.5)),
        (
            'holds a pretraining run',
            lambda: evaluate('logistic', trained, dict(data=images)),
        ),
    ]
    for message, call in cases:
        with pytest.raises(UserError, match=message):
            call()


def test_the_format_has_a_version_and_imports_nothing(model, tmp_path):
    for message, change in [
        ('version 2', lambda entry: entry.update(version=2)),
        (
            'not registered',
            lambda entry: entry['settings']['head'].update(type='os.system'),
        ),
    ]:
        contents = read_checkpoint(model / 'model.pth')
        change(contents['model'])
        torch.save(contents, tmp_path / 'changed.pth')
        with pytest.raises(UserError, match=message):
            selfsup.load(tmp_path / 'changed.pth')


def test_another_model_in_the_work_dir_is_kept(hard, tmp_path):
    for l2 in (0.1, 0.1, 10):
        evaluate('logistic', tmp_path, hard, options=dict(l2=l2))
    assert sorted(x.name for x in tmp_path.glob('*_[0-9].*')) == [
        'model_1.pth',
        'result_1.json',
    ]


def test_two_ranks_write_the_same_file(model, images, tmp_path):
    options = dict(cfg_options=dict(batch_size=5, num_workers=0))
    selfsup.predict(model, images, tmp_path / 'one.json', **options)
    on_ranks(
        2,
        tmp_path,
        lambda: selfsup.predict(model, images, tmp_path / 'two.json', **options),
    )
    one, two = (
        json.loads((tmp_path / f'{x}.json').read_text()) for x in ('one', 'two')
    )
    assert one == two and len(one['predictions']) == 24


def test_several_labels_are_scored_by_map(hard, tmp_path):
    sets = {role: tmp_path / f'{role}.csv' for role in hard}
    for role, folder in hard.items():
        flags = {
            x: [x.parent.name != 'red', x.parent.name == 'blue', len(x.stem) > 1]
            for x in sorted(folder.rglob('*.png'))
        }
        lines = [f'{path},{",".join(map(str, row))}' for path, row in flags.items()]
        sets[role].write_text('\n'.join(['path,cold,blue,late', *lines]))
    for protocol in ('logistic', 'finetune'):
        result = evaluate(protocol, tmp_path / protocol, sets)
        rows = rows_of(
            selfsup.predict(tmp_path / protocol, sets['val_data'], tmp_path / 'p.csv')
        )
        scores = [
            [float(x[f'probability_{c}']) for c in ('cold', 'blue', 'late')]
            for x in rows
        ]
        expected = 100 * metrics.average_precision_score(
            list(flags.values()), scores, average=None
        )
        np.testing.assert_allclose([x['AP'] for x in result['by_class']], expected)
        assert result['mAP'] == pytest.approx(expected.mean())
        assert all(
            ('cold' in x['label']) == (s[0] >= 0.5)
            for x, s in zip(rows, scores, strict=True)
        )


def test_the_best_step_is_kept_also_through_a_resume(hard, tmp_path, monkeypatch):
    seen, validate = {}, KeepBestHook._validate

    def scripted(self, runner, step):
        seen[step] = runner.algorithm.heads[0].fc.weight.clone()
        self.measure = lambda _: dict(top1=-abs(step - 4) + 50.0)
        validate(self, runner, step)

    monkeypatch.setattr(KeepBestHook, '_validate', scripted)
    how = dict(options=dict(lr=0.01, batch_size=8), epochs=2)
    for resume in (False, True):
        result = evaluate('finetune', tmp_path, hard, resume=resume, **how)
        assert (
            result['validation']['best_step']
            == 4
            < result['validation']['curve'][-1]['step']
        )
        assert torch.equal(selfsup.load(tmp_path).head.fc.weight, seen[4])
    assert result['learned_from'] + result['validation']['images'] == 45


@pytest.mark.parametrize('lr', [0.01, [0.001, 0.01]])
@pytest.mark.slow
def test_a_finished_run_trains_longer(lr, hard, tmp_path):
    short, longer = (
        evaluate(
            'finetune',
            tmp_path,
            hard,
            options=dict(lr=lr, batch_size=8),
            epochs=n,
            resume=True,
        )
        for n in (1, 2)
    )
    logs = ''.join(path.read_text() for path in tmp_path.rglob('*.log'))
    assert logs.count('Resumed at step 5 of 10') == np.size(lr)
    assert [x['validation']['curve'][-1]['step'] for x in (short, longer)] == [5, 10]


BACKBONES = dict(
    resnet=dict(type='ResNet', depth=18, zero_init_residual=False),
    vit=dict(type='MaskedViT', arch=SMALL_VIT, img_size=32, patch_size=8),
    dinov2=dict(
        type='MaskedViT', arch=SMALL_VIT, img_size=32, patch_size=8, layer_scale=0.5
    ),
    efficientnet=dict(type='timm.test_efficientnet'),
)


@pytest.mark.parametrize(
    ('backbone', 'protocol', 'to'),
    [
        ('resnet', 'linear', 'timm'),
        ('resnet', 'logistic', 'transformers'),
        ('vit', 'finetune', 'timm'),
        ('vit', 'linear', 'transformers'),
        ('dinov2', 'logistic', 'transformers'),
        ('efficientnet', 'logistic', 'timm'),
        pytest.param('vit', 'msn', 'onnx', marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_exports_give_the_same_answers(backbone, protocol, to, hard, tmp_path):
    load_config('byol/tiny', {'model.backbone': BACKBONES[backbone]}).dump(
        tmp_path / 'c.py'
    )
    options = dict(normalize=True, before_norm=True) if protocol == 'msn' else {}
    evaluate(
        protocol.replace('msn', 'logistic'),
        tmp_path / 'm',
        hard,
        f'random:{tmp_path}/c.py',
        options,
    )
    out, model = (
        tmp_path / ('a.onnx' if to == 'onnx' else 'out'),
        selfsup.load(tmp_path / 'm'),
    )
    assert selfsup.convert(tmp_path / 'm', to, out)['errors']
    ours = selfsup.predict(tmp_path / 'm', hard['val_data'], precision='fp32')
    batch = torch.stack([model.preprocess(each['path']) for each in ours])
    if to == 'onnx':
        session = onnxruntime.InferenceSession(out)
        classes = json.loads(session.get_modelmeta().custom_metadata_map['classes'])
        theirs = session.run(['probabilities'], dict(images=batch.numpy()))[0]
        with pytest.raises(UserError, match='one linear layer'):
            selfsup.convert(tmp_path / 'm', 'timm', tmp_path / 'refused')
    elif to == 'timm':
        network = timm.create_model(f'local-dir:{out}', pretrained=True).eval()
        classes, theirs = (
            network.pretrained_cfg['label_names'],
            network(batch).softmax(1).detach(),
        )
    else:
        network = transformers.AutoModelForImageClassification.from_pretrained(out)
        classes, theirs = (
            network.config.id2label.values(),
            network(batch).logits.softmax(1).detach(),
        )
    expected = [[each['probabilities'][name] for name in classes] for each in ours]
    np.testing.assert_allclose(theirs, expected, atol=1e-3)
    assert (
        selfsup.load(out if to != 'onnx' else tmp_path / 'm').out_channels
        == model.out_channels
    )


def test_finetuning_starts_from_a_probe_and_falls_back_on_it(hard, tmp_path):
    ruinous = dict(lr=1.0, epochs=1, holdout=0.3)
    probed = evaluate('finetune', tmp_path / 'a', hard, options=ruinous)
    plain = evaluate(
        'finetune', tmp_path / 'b', hard, options=dict(ruinous, probe_first=False)
    )
    assert probed['validation']['best_step'] == 0
    assert probed['top1'] > 70 > plain['top1']


def test_an_edited_table_is_kept(model, hard, tmp_path):
    (table := tmp_path / 'p.csv').write_text('my own labels')
    selfsup.predict(model, hard['val_data'], table)
    assert (tmp_path / 'p_1.csv').read_text() == 'my own labels'
    assert len(rows_of(table)) == 35


def test_mistaken_arguments_are_explained(model, hard, tmp_path):
    with pytest.raises(UserError, match='modle does not exist'):
        selfsup.predict(tmp_path / 'modle', hard['val_data'])
    (tmp_path / 'model.onnx').touch()
    with pytest.raises(UserError, match='runs in onnxruntime'):
        selfsup.predict(tmp_path / 'model.onnx', hard['val_data'])
    with pytest.raises(UserError, match='logistic takes no --epochs'):
        evaluate('logistic', tmp_path / 'm', hard, epochs=2)
    (tmp_path / 'result.json').write_text(
        '{"selfsup": "0.2.0", "config": "small_detection"}'
    )
    with pytest.raises(UserError, match='holds a transfer run'):
        evaluate('logistic', tmp_path, hard)
