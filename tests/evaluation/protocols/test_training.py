"""The protocols that train on our runner."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    SMALL_VIT,
    last_checkpoint,
    on_ranks,
    train_small,
    write_classes,
)
from mmpretrain.models import VisionTransformer

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.engine.optim import LARS
from selfsup.engine.optim.groups import param_groups
from selfsup.models.algorithms import Classifier
from selfsup.models.backbones import MaskedViT
from selfsup.models.heads import LinearHead

QUICK = dict(epochs=2, batch_size=12, num_workers=0)


@pytest.fixture(scope='module')
def resnet(images, tmp_path_factory):
    return train_small('byol/resnet18_cifar', images, tmp_path_factory.mktemp('resnet'))


def evaluate(protocol, weights, sets, work_dir, recipe=None, resume=False, **options):
    how = dict(work_dir=work_dir, recipe=recipe, resume=resume, precision='fp32')
    return selfsup.evaluate(
        protocol, weights, **sets, **how, cfg_options=QUICK | options
    )


def part(work_dir, prefix):
    state = last_checkpoint(work_dir)['state_dict']
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def test_a_probe_learns_the_same_with_folded_batch_norm(
    resnet, hard, tmp_path, monkeypatch
):
    evaluate('linear', resnet, hard, tmp_path / 'folded', lr=0.03)
    monkeypatch.setattr(
        'selfsup.engine.kernels.inference_kernels', lambda *_, **__: nullcontext()
    )
    evaluate('linear', resnet, hard, tmp_path / 'plain', lr=0.03)
    folded, plain = (
        part(tmp_path / name, 'heads.0.fc.') for name in ('folded', 'plain')
    )
    assert not torch.equal(folded['weight'], plain['weight'])
    torch.testing.assert_close(folded, plain)


def test_each_head_of_a_sweep_is_the_run_of_its_rate_alone(resnet, hard, tmp_path):
    rates, options = [0.03, 3.0], dict(labels=12, weight_decay=1e-3)
    result = evaluate('linear', resnet, hard, tmp_path / 'all', lr=rates, **options)
    alone = {}
    for number, rate in enumerate(rates):
        work_dir = tmp_path / str(number)
        alone[rate] = evaluate('linear', resnet, hard, work_dir, lr=rate, **options)
        swept = part(tmp_path / 'all', f'heads.{number}.')
        torch.testing.assert_close(swept, part(work_dir, 'heads.0.'))
    assert result['top1'] == alone[result['chosen']['lr']]['top1']
    assert (result['learned_from'], result['held_out']) == (36, 9)
    # BN's statistics too.
    before = selfsup.load(resnet).backbone.state_dict()
    after = part(tmp_path / 'all', 'online.backbone.')
    torch.testing.assert_close(after, dict(before), atol=0, rtol=0)


def test_msns_probe_is_scored_as_its_formula_says(trained, hard, tmp_path):
    result = evaluate('linear', trained, hard, tmp_path, 'msn', lr=500, epochs=20)
    encoder, images = selfsup.load(trained), ImageFolder(hard['val_data'])
    encoder.backbone.ln1 = torch.nn.Identity()
    inputs = torch.stack([encoder.preprocess(images.path(i)) for i in range(35)])
    head = part(tmp_path, 'heads.0.')
    x = F.layer_norm(encoder(inputs), [16], head['norm.weight'], head['norm.bias'])
    logits = F.linear(F.normalize(x), head['fc.weight'], head['fc.bias'])
    right = (logits.argmax(1).numpy() == images.labels).mean()
    assert result['top1'] == pytest.approx(100 * right) and right > 0.4


RECIPES = [
    (path.parent.name, path.stem)
    for protocol in ('linear', 'finetune')
    for path in sorted((ROOT / 'configs/benchmarks' / protocol).glob('*.py'))
]


@pytest.mark.parametrize(('protocol', 'recipe'), RECIPES)
@pytest.mark.slow
def test_each_shipped_recipe_trains(protocol, recipe, trained, resnet, hard, tmp_path):
    weights = trained if recipe.startswith('msn') else resnet
    options = dict(lr=[0.01, 0.1]) if recipe.startswith('byol') else {}
    if recipe.endswith('pct'):
        options['labels'] = '50%'
    if recipe == 'byol_transfer':
        options |= dict(epochs=None, steps=5, weight_decay=1e-4)
    result = evaluate(protocol, weights, hard, tmp_path, recipe, **options)
    assert result['recipe'] == recipe and 0 < result['top1'] <= 100
    tuned = selfsup.load(result.get('checkpoint', tmp_path))
    changed = tuned.fingerprint() != result['weights_fingerprint']
    assert changed == (protocol == 'finetune')
    if recipe == 'byol_transfer':
        refit = last_checkpoint(tmp_path / 'refit')
        assert (refit['step'], refit['data']['images']) == (5, 45)
        optimizer = refit['config']['optim_wrapper']['optimizer']
        assert optimizer['weight_decay'] == pytest.approx(1e-4 / optimizer['lr'])


def test_finetuning_learns_and_passes_over_a_rate_that_diverges(resnet, hard, tmp_path):
    options = {
        'lr': [3e-3, 1e30],
        'epochs': 12,
        'transforms': [dict(type='RandomResizedCrop', scale=(1, 1))],
    }
    result = evaluate('finetune', resnet, hard, tmp_path, **options)
    assert [point['score'] is None for point in result['sweep']] == [False, True]
    assert result['chosen']['lr'] == 3e-3 and result['top1'] > 50


@pytest.mark.parametrize('ranks', [2, 3])
@pytest.mark.slow
def test_ranks_change_neither_training_nor_score(
    ranks, resnet, hard, tmp_path, float64
):
    def score_both(name):
        results = [
            evaluate(protocol, resnet, hard, tmp_path / name / protocol, lr=rates)
            for protocol, rates in dict(linear=[0.1, 1], finetune=1e-3).items()
        ]
        kept = [
            [r[key] for key in ('top1', 'mean_per_class', 'chosen')] for r in results
        ]
        (tmp_path / f'{name}.json').write_text(json.dumps(kept))

    on_ranks(ranks, tmp_path, score_both, 'many')
    score_both('one')
    assert (tmp_path / 'one.json').read_text() == (tmp_path / 'many.json').read_text()
    for protocol in ('linear', 'finetune'):
        states = (part(tmp_path / name / protocol, '') for name in ('one', 'many'))
        torch.testing.assert_close(*states, atol=1e-6, rtol=1e-6)


def test_resuming_finds_the_same_job_and_refuses_other_weights(
    trained, hard, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    first = evaluate('linear', trained, hard, None)
    assert evaluate('linear', trained, hard, None, resume=True) == first
    (work_dir,) = Path('work_dirs').iterdir()
    with pytest.raises(UserError, match='already holds a run'):
        evaluate('linear', trained, hard, work_dir)
    with pytest.raises(UserError, match=r'Cannot resume.*weights was'):
        evaluate('linear', trained / 'step_3.pth', hard, work_dir, resume=True)


def test_a_finished_run_is_scored_again_among_fewer_classes(trained, images, tmp_path):
    for seed, name in enumerate(['red', 'blue'], 5):
        green = write_classes(tmp_path / name, 4, seed, names=['green']) / 'green'
        shutil.copytree(green, tmp_path / 'val' / name)
    sets = dict(data=images, val_data=tmp_path / 'val')
    job = ('linear', trained, sets, tmp_path / 'run')
    among_all = evaluate(*job)
    among_two = evaluate(*job, resume=True, only_scored_classes=True)
    assert among_two['top1'] > among_all['top1']
    with pytest.raises(UserError, match='Set `lr` in place of'):
        evaluate(*job, **{'optimizer.lr': 0.1})


def test_layer_decay_has_mmpretrains_depths():
    backbone = MaskedViT(SMALL_VIT, img_size=32, patch_size=8)
    model = Classifier(backbone, dict(type='LinearHead', num_classes=3))
    theirs = VisionTransformer(SMALL_VIT, img_size=32, patch_size=8)
    groups = param_groups(model, [], layer_decay=0.5)
    factors = {p: group['lr_mult'] for group in groups for p in group['params']}
    for name, parameter in model.named_parameters():
        depth, layers = theirs.get_layer_depth(name, 'online.backbone.')
        assert factors[parameter] == 0.5 ** (layers - depth - 1), name


def test_nesterov_with_the_rate_inside_the_momentum():
    weight = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    expected, velocity = weight.detach().clone(), 0
    groups = [dict(params=[weight], adapt=False)]
    optimizer = LARS(groups, lr=1, nesterov=True, lr_in_momentum=True)
    for lr in (1.0, 0.5, 0.1):
        gradient = torch.randn_like(weight)
        weight.grad, optimizer.param_groups[0]['lr'] = gradient.clone(), lr
        optimizer.step()
        velocity = 0.9 * velocity + lr * gradient
        expected -= lr * gradient + 0.9 * velocity
    torch.testing.assert_close(weight.detach(), expected)


def test_the_heads_losses_and_gradients_follow_their_formulas():
    head = LinearHead(5, 4, init_std=9, logit_limit=20, logit_penalty=0.01)
    x, y = torch.randn(6, 5), torch.randint(4, (6,))
    several = torch.randint(-1, 2, (6, 4), dtype=torch.int8)
    logits = 20 * torch.tanh((x @ head.fc.weight.T + head.fc.bias) / 20)
    signed = torch.where(several == 1, logits, -logits)
    formulas = [
        (y, -logits.log_softmax(1)[range(6), y].mean()),
        (several, -F.logsigmoid(signed)[several >= 0].sum() / 6),
    ]
    for target, formula in formulas:
        pair = head.loss(x, target), formula + 0.01 * (logits**2).mean()
        torch.testing.assert_close(*pair)
        gradients = (
            torch.autograd.grad(v, head.fc.weight, retain_graph=True) for v in pair
        )
        torch.testing.assert_close(*gradients)


def test_a_short_probe_keeps_nothing_of_its_initial_variance(trained, hard, tmp_path):
    plain = dict(transforms=[dict(type='RandomResizedCrop', scale=(1, 1))], lr=0.1)
    evaluate('linear', trained, hard, tmp_path, **plain, epochs=1, batch_size=45)
    actual = selfsup.embed(trained, hard['data'])['features'].var(0).mean()
    stored = last_checkpoint(tmp_path)['state_dict']['heads.0.norm.running_var']
    assert stored.mean() == pytest.approx(actual, rel=0.5) and actual < 0.3
