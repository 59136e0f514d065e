"""Frozen blocks, fixed views, neighbours and blends: the parts of `adapt` recipes."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_VIT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    picture,
    save,
    stream_of,
    train_small,
    with_hook,
    write_classes,
)
from scipy.linalg import fractional_matrix_power
from sklearn.neighbors import NearestNeighbors

import selfsup
from selfsup import UserError
from selfsup.engine.hooks import blend
from selfsup.engine.optim.groups import param_groups
from selfsup.engine.outlook import Outlook, measure_outlook
from selfsup.evaluation.report.run import Run
from selfsup.metrics.few_labels import selection_score
from selfsup.metrics.neighbours import nearest_after_whitening
from selfsup.models import ModuleBackbone
from selfsup.models.backbones import build_backbone
from selfsup.models.output_cache import OutputCache
from selfsup.structures import CROP_ID
from selfsup.transforms import Preprocess

BACKBONES = dict(
    vit=dict(type='MaskedViT', arch=dict(SMALL_VIT, num_layers=3), patch_size=8),
    rope=dict(type='MaskedViT', arch=SMALL_VIT, patch_size=8, rope_base=100),
    resnet=dict(type='ResNet', depth=18, width=1 / 16, zero_init_residual=False),
    convnext=dict(type='timm.test_convnext'),
    mobilenet=dict(type='timm.mobilenetv3_small_050'),
)
VIEW = [dict(type='RandomResizedCrop', size=16), dict(type='RandomFlip')]
NO_BLEND = {'default_hooks.blend': None}


def adapt(data, work_dir, init, options=None, config='simclr/adapt', **how):
    """Train with the backbone of `init`, which `small_options` would replace."""
    options = {
        'model.backbone': {},
        'model.neck.hidden_channels': [16],
        'optim_wrapper.optimizer.eps': 1e-3,
    } | (options or {})
    return train_small(config, data, work_dir, options, init=init, image_size=32, **how)


def start_of(name):
    return selfsup.load(build_backbone(BACKBONES[name]))


@pytest.mark.parametrize('name', BACKBONES)
def test_only_the_last_blocks_are_trained(name, images, tmp_path):
    start = start_of(name)
    options = NO_BLEND | {'norm_eval': False}
    after = selfsup.load(adapt(images, tmp_path, start, options)).backbone
    old, blocks = start.backbone.state_dict(), after.blocks()
    changed = {k for k, v in after.state_dict().items() if not torch.equal(v, old[k])}
    first_trained = blocks[-1]
    prefix = next(n for n, m in after.named_modules() if m is first_trained)
    keys = list(old)
    boundary = next(n for n, key in enumerate(keys) if key.startswith(f'{prefix}.'))
    assert not changed & set(keys[:boundary])  # BN statistics included
    assert any(key.startswith(prefix) for key in changed)
    trained = [n for n, _ in after.named_parameters() if n in keys[boundary:]]
    state = last_checkpoint(tmp_path)
    neck = [
        k for k in state['state_dict'] if 'neck' in k and k[-4:] in ('ight', 'bias')
    ]
    assert len(state['optimizer']['state']) == len(trained) + len(neck)


def test_a_module_without_blocks_trains_its_last_layers():
    backbone = ModuleBackbone(
        torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 1) for _ in range(4)))
    )
    backbone.train_last_blocks(0.3)
    assert [p.requires_grad for p in backbone.parameters()] == [False] * 4 + [True] * 4


def test_a_first_layer_for_other_bands_is_trained():
    backbone = build_backbone(BACKBONES['vit'] | dict(in_channels=5))
    backbone.train_last_blocks(1)
    assert backbone.patch_embed.projection.weight.requires_grad
    assert not (backbone.pos_embed.requires_grad or backbone.can_split)


def test_random_blocks_are_not_frozen(images, tmp_path):
    with pytest.raises(UserError, match='leave the other blocks random'):
        train_small('simclr/adapt', images, tmp_path, {'trained_blocks': 1})


@pytest.mark.parametrize('name', ['vit', 'rope', 'resnet'])
def test_reusing_frozen_outputs_changes_only_the_work(
    name, images, tmp_path, float64, monkeypatch
):
    start, rows = start_of(name), []
    kind = type(start.backbone)
    frozen = kind.forward_frozen

    def counted(self, images):
        rows.append(len(images) * bool(self.frozen_blocks))
        return frozen(self, images)

    options = NO_BLEND | {'default_hooks.monitor': None}
    monkeypatch.setattr(kind, 'forward_frozen', counted)
    monkeypatch.setattr('selfsup.models.output_cache._CHUNK', 1)
    reused = adapt(images, tmp_path / 'reused', start, options, epochs=6)
    assert 0 < sum(rows) <= 3 * 24  # of 6 × 2 × 24 crops
    monkeypatch.setattr(kind, 'can_split', False)
    plain = adapt(images, tmp_path / 'plain', start, options, epochs=6)
    assert_same_weights(reused, plain, atol=1e-9)


def test_a_full_cache_computes_the_rest_each_time():
    cache, inputs = OutputCache(max_bytes=2 * 12), torch.randn(5, 3)
    assert torch.equal(cache(torch.neg, inputs, torch.arange(5)), -inputs)
    again = cache(torch.abs, inputs, torch.arange(5))
    assert torch.equal(again, torch.cat([-inputs[:2], inputs[2:].abs()]))


@pytest.mark.parametrize('config', ['simclr/adapt', 'byol/adapt'])
def test_adapting_resumes_exactly(config, images, tmp_path):
    start, keep = start_of('resnet'), {'default_hooks.checkpoint.max_keep_ckpts': None}
    first = adapt(images, tmp_path / 'first', start, keep, config, epochs=3)
    (second := tmp_path / 'second').mkdir()
    shutil.copy(first / 'step_3.pth', second)
    for _ in range(2):  # The second time, the run has already finished.
        adapt(images, second, start, None, config, epochs=3, resume=True)
        assert_same_weights(first, second, atol=0)
    assert last_checkpoint(first)['blend'] == last_checkpoint(second)['blend']


def test_adapting_is_the_same_on_two_ranks(trained, images, hard, tmp_path, float64):
    def run(name):
        how = dict(config='byol/adapt', val_data=hard['val_data'])
        return adapt(images, tmp_path / name, trained, **how)

    after, start = selfsup.load(run('one'), branch='trained'), selfsup.load(trained)
    assert [*start.buffers()]
    torch.testing.assert_close([*after.buffers()], [*start.buffers()], atol=0, rtol=0)
    assert after.preprocessing.mean == start.preprocessing.mean
    on_ranks(2, tmp_path, run, 'two')
    assert_same_weights(tmp_path / 'one', tmp_path / 'two', atol=1e-7)


def test_fixed_views_repeat_their_crops_and_others_do_not(images):
    fixed = dict(transforms=VIEW, fixed=3)
    views = dict(a=fixed, b=fixed, fresh=dict(transforms=VIEW))
    stream = stream_of(views, images, epochs=12, batch_size=24, num_workers=0)
    by_id, by_image, fresh = defaultdict(set), defaultdict(set), set()
    for batch in stream.batches(range(12)):
        assert (batch.extras['a'][CROP_ID] != batch.extras['b'][CROP_ID]).all()
        for name in 'ab':
            crops = batch.index, batch.extras[name][CROP_ID][0], batch.images[name][0]
            for index, crop_id, pixels in zip(*crops, strict=True):
                by_id[int(crop_id)].add(pixels.numpy().tobytes())
                by_image[int(index)].add(int(crop_id))
        fresh |= {pixels.numpy().tobytes() for pixels in batch.images['fresh'][0]}
    assert {len(each) for each in by_id.values()} == {1} and len(by_id) == 3 * 24
    assert {len(each) for each in by_image.values()} == {3}
    assert len(fresh) > 0.95 * 12 * 24


def test_neighbours_equal_scikit_learns_after_whitening():
    features = torch.randn(60, 6).double() * torch.arange(1, 7) + 5
    unit = torch.nn.functional.normalize(features - features.mean(0)).numpy()
    whitened = unit @ fractional_matrix_power(unit.T @ unit, -0.3 / 2)
    search = NearestNeighbors(n_neighbors=4, metric='cosine').fit(whitened)
    expected = search.kneighbors(return_distance=False)
    assert (nearest_after_whitening(features, 4, 0.3).numpy() == expected).all()


def test_the_second_view_is_of_a_similar_readable_image(tmp_path):
    data, colours = write_classes(tmp_path / 'data', 8, lean=120), []
    (data / 'red' / '3.png').write_bytes(b'broken')

    def note(self, runner, batch_idx, data_batch):
        views = data_batch['views'].values()
        colours.append([view.images[0].mean((2, 3)).argmax(1) for view in views])

    start = ModuleBackbone(torch.nn.Conv2d(3, 8, 1))
    crop = [dict(type='RandomResizedCrop', size=32)]
    options = {f'views.view{n}.transforms': crop for n in (1, 2)}
    adapt(data, tmp_path / 'run', start, options | with_hook(before_train_iter=note))
    assert all(torch.equal(*pair) for pair in colours)
    table, broken = last_checkpoint(tmp_path / 'run')['neighbours'][:, 0], 16 + 3
    assert (table == torch.arange(24)).nonzero().tolist() == [[broken]]
    assert (table == broken).sum() == 1


def test_two_clusters_are_no_collapse(tmp_path):
    data = write_classes(tmp_path / 'data', 16, names=('blue', 'red'), lean=120)
    options = {f'views.view{n}.transforms': VIEW for n in (1, 2)}
    options |= {'default_hooks.collapse.interval': 5, 'model.neck.out_channels': 2}
    start = ModuleBackbone(torch.nn.Conv2d(3, 8, 1))
    folder = adapt(data, tmp_path / 'run', start, options, batch_size=32, epochs=20)
    stored = last_checkpoint(folder)
    rows = map(json.loads, next(folder.glob('*/vis_data/scalars.json')).open())
    assert [x['embedding_rank'] for x in rows if 'embedding_rank' in x][-1] < 2
    assert stored['expects_low_rank'] and 'direction(s)' not in log_of(folder)


def test_a_report_ignores_a_low_rank_that_the_run_expects(images, tmp_path):
    run = Run(adapt(images, tmp_path, start_of('vit')), None)
    run.curves |= dict(embedding_rank={1: 1.0}, spread={1: 0.1})
    (sign,) = run.signs_of_collapse()
    assert 'spread' in sign


def test_the_rate_follows_the_size_of_the_weights():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model[0].weight, -0.25)
    groups = param_groups(model, [dict(name='0', lr_mult=10, lr_by_rms=True)])
    assert [(len(g['params']), g['lr_mult']) for g in groups] == [(2, 2.5), (2, 1)]


def test_the_selection_score_is_chance_for_noise():
    labels = torch.arange(4).repeat(100)
    noise = torch.randn(400, 16)
    assert selection_score(noise, labels) == pytest.approx(25, abs=5)
    assert selection_score(noise + 9 * torch.eye(16)[labels], labels) == 100


def test_the_start_wins_when_training_damages_it(tmp_path):
    data = write_classes(tmp_path / 'data', 8, lean=120)

    def damage(self, runner, **step):
        for weight in runner.algorithm.online.backbone.ln1.parameters():
            weight.data[2:] = 1000 * torch.randn(14) * (weight.data[2:].mean() < 0.5)

    start = start_of('vit')
    options = with_hook(after_train_iter=damage)
    run = adapt(data, tmp_path / 'run', start, options)
    assert selfsup.load(run).fingerprint() == start.fingerprint()
    assert selfsup.load(run, branch='trained').fingerprint() != start.fingerprint()
    assert 'The start wins' in log_of(run)
    assert 'The start wins' in selfsup.report(run).read_text()


@pytest.mark.parametrize('retrieval, fraction', [(0.5, 1), (0.8, 0.5), (0.95, 0)])
def test_without_labels_the_outlook_chooses(
    retrieval, fraction, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(blend, 'measure_outlook', lambda *_: Outlook(retrieval))
    start = start_of('vit')
    run = adapt(images / 'red', tmp_path, start)
    trained, result = selfsup.load(run, branch='trained'), selfsup.load(run)
    pairs = zip(start.parameters(), trained.parameters(), strict=True)
    expected = [(1 - fraction) * old + fraction * new for old, new in pairs]
    torch.testing.assert_close([*result.parameters()], expected)
    assert trained.fingerprint() != start.fingerprint()


@pytest.mark.parametrize(('after', 'kept'), [(0.19, False), (0.21, True)])
def test_a_student_that_has_lost_much_gives_way_to_its_start(
    after, kept, images, tmp_path, monkeypatch
):
    outlooks = iter([Outlook(0.4), Outlook(after)])
    monkeypatch.setattr(blend, 'measure_outlook', lambda *_: next(outlooks))
    start = start_of('resnet')
    options = {'model.backbone': {}, 'model.teacher.input_size': 32}
    how = dict(init=start, teacher='random:simclr/tiny', image_size=32)
    run = train_small('distill/adapt', images / 'red', tmp_path, options, **how)
    assert (selfsup.load(run).fingerprint() != start.fingerprint()) == kept


def test_folders_that_are_not_classes_do_not_choose(tmp_path):
    for number in range(120):
        save(tmp_path / f'data/day{number % 2}/{number}.png', picture(number))
    run = adapt(tmp_path / 'data', tmp_path / 'run', start_of('vit'), epochs=0.2)
    assert 'Without labels' in log_of(run)


def test_validation_images_never_choose(tmp_path):
    data = write_classes(tmp_path / 'data', 8, lean=120)
    copies = write_classes(tmp_path / 'val', 3, lean=120)
    run = adapt(data, tmp_path / 'run', start_of('vit'), val_data=copies)
    assert 'On 15 labelled training images' in log_of(run)


def test_the_outlook_tells_a_fitting_encoder_from_a_blind_one(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        save(
            tmp_path / f'{number}.png',
            np.full((32, 32, 3), rng.integers(0, 256, 3), 'u1'),
        )
    inputs = selfsup.datasets.ImageFolder(tmp_path), Preprocess(32, 32)
    colour, blind = (ModuleBackbone(torch.nn.Conv2d(3, 8, 1)) for _ in range(2))
    blind.network.weight.data.zero_()
    outlooks = [
        measure_outlook(x, *inputs, torch.device('cpu')) for x in (colour, blind)
    ]
    assert outlooks[0].retrieval > 0.25 and outlooks[1].retrieval == pytest.approx(
        1 / 40
    )
    assert 'is likely to help' in str(outlooks[1])


def test_check_foretells(trained, images, tmp_path, capsys):
    how = dict(data=images, init=trained, batch_size=8, image_size=32, seconds=0.1)
    found = selfsup.check('simclr/adapt', out=tmp_path / 'views.jpg', **how)
    assert str(Outlook(found['retrieval'])) in capsys.readouterr().out
