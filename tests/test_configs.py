import pytest
import torch
from helpers import SMALL_VIT, last_checkpoint, quick_train
from torch.autograd.graph import saved_tensors_hooks

import selfsup
from selfsup import UserError
from selfsup.config import load_config, shipped_configs
from selfsup.models.algorithms.base import build_algorithm
from selfsup.models.backbones import MaskedViT
from selfsup.ops import attention
from selfsup.ops.precision import autocast
from selfsup.ops.schedules import Progress
from selfsup.optim import ScheduledOptimWrapper

MSN_SIZES = {
    'vit_s': (384, 12, 16, 0.15, 800),
    'vit_b': (768, 12, 16, 0.3, 600),
    'vit_b8': (768, 12, 8, 0.3, 600),
    'vit_b4': (768, 12, 4, 0.7, 300),
    'vit_l': (1024, 24, 16, 0.5, 600),
    'vit_l7': (1024, 24, 7, 0.7, 200),
}
BYTES_PER_ACTIVATION = 32  # for each token, layer and channel; see docs/msn.md


@pytest.mark.parametrize('name', shipped_configs())
def test_every_shipped_config_steps(name, images, tmp_path):
    options = {'model.backbone.arch': SMALL_VIT, 'train_dataloader.num_workers': 0}
    selfsup.train(
        name,
        data=images,
        work_dir=tmp_path,
        batch_size=2,
        epochs=0.1,
        cfg_options=options,
    )
    assert last_checkpoint(tmp_path)['updates'] == 1


def test_a_block_saves_no_more_than_the_memory_arithmetic_assumes(monkeypatch):
    monkeypatch.setattr(attention, '_MAX_EXPLICIT_TOKENS', 0)  # as on a GPU
    block, saved = MaskedViT('deit-tiny').layers[0], {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    tokens = torch.randn(32, 197, 192, requires_grad=True)
    with saved_tensors_hooks(note, lambda _: None), autocast(tokens.device, 'bf16'):
        block(tokens)
    per_value = sum(storage.nbytes() for storage in saved.values()) / tokens.numel()
    assert 0.8 * BYTES_PER_ACTIVATION < per_value <= BYTES_PER_ACTIVATION


@pytest.mark.parametrize('name', MSN_SIZES)
def test_msn_sizes_are_the_papers_and_fit_80_gb(name):
    cfg = load_config(f'msn/{name}')
    with torch.device('meta'):
        msn = build_algorithm(cfg.to_dict()['model'])
    vit, ratio = msn.online.backbone, cfg.model.mask_ratio
    width, depth = vit.out_channels, len(vit.layers)
    assert (width, depth, vit.patch_size, ratio, cfg.train_cfg.max_epochs) == MSN_SIZES[
        name
    ]
    tokens = 1 + int(vit.count_patches(224, 224) * (1 - ratio))
    tokens += 10 * (1 + vit.count_patches(96, 96))
    activations = cfg.micro_batch * tokens * depth * width * BYTES_PER_ACTIVATION
    state = 28 * sum(p.numel() for p in msn.online.parameters())
    views = 1024 * 5 * 3 * (2 * 224**2 + 10 * 96**2)
    assert activations + state + views < 65e9


def test_msns_schedules_and_groups_are_the_released_codes():
    cfg = load_config('msn/vit_b', {'model.backbone.arch': SMALL_VIT})
    msn = build_algorithm(cfg.to_dict()['model'])
    wrapper = ScheduledOptimWrapper(
        msn, cfg.param_scheduler, 1, False, **cfg.optim_wrapper
    )

    def at(epoch):
        progress = Progress(epoch * 1251, 600 * 1251, 1251)
        return *wrapper.set_progress(progress).values(), msn.teacher.momentum(progress)

    assert at(0) == pytest.approx((2e-4, 0.04, 0.996))
    assert at(15)[0] == pytest.approx(1e-3)
    assert at(600)[:2] == pytest.approx((1e-4, 0.366), rel=0.01)
    assert at(600)[2] == pytest.approx(0.9992)
    assert at(750) == pytest.approx((1e-6, 0.4, 1))
    groups = {p: g for g in wrapper.param_groups for p in g['params']}
    vit = msn.online.backbone
    probes = [vit.cls_token, vit.pos_embed, vit.ln1.weight, msn.head.prototypes]
    settings = [(groups[p]['weight_decay'] > 0, groups[p]['clip']) for p in probes]
    assert settings == [(True, True), (True, True), (False, True), (False, False)]


@pytest.mark.parametrize(
    'options',
    [
        {'model.mask_ratio': 0, 'views.focal.count': 0},
        {'views.anchor.count': 0},
        {'views.anchor.follow': 'target'},
        {'views.anchor.follow': 'target', 'views.anchor.shared': 2},
        {'views.focal.transforms.2.prob': 0},
        {'model.head.sinkhorn_rounds': 0},
        {'model.head.me_max_weight': 5},
        {'model.head.entropy_weight': 1},
        {'model.head.num_prototypes': 16},
        {'model.head.sharpen': 1},
    ],
    ids=str,
)
def test_each_msn_ablation_changes_the_run(options, images, trained, tmp_path):
    quick_train(images, tmp_path, options, epochs=4)
    key = 'online.backbone.cls_token'
    tokens = [last_checkpoint(run)['state_dict'][key] for run in (trained, tmp_path)]
    assert (tokens[0] - tokens[1]).abs().max() > 1e-5


def test_a_written_config_stands_alone_and_is_not_overwritten(tmp_path):
    path = selfsup.write_config('msn/vit_s', tmp_path / 'mine.py')
    assert '_base_' not in path.read_text()
    assert load_config(path).to_dict() == load_config('msn/vit_s').to_dict()
    with pytest.raises(UserError, match='exists'):
        selfsup.write_config('msn/tiny', path)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (
            'micro_bach = 3',
            "'micro_bach', which nothing reads. Did you mean 'micro_batch'",
        ),
        ('model = dict(', 'Cannot read the config'),
        ('model = dict()', 'lacks views'),
    ],
)
def test_a_faulty_config_file_is_explained(tmp_path, text, message):
    (tmp_path / 'mine.py').write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / 'mine.py')


def test_a_dict_option_merges_unless_it_names_another_type():
    def optimizer(value):
        options = {'optim_wrapper.optimizer': value}
        return load_config('msn/tiny', options).optim_wrapper.optimizer

    assert optimizer(dict(lr=1)) == dict(type='AdamW', lr=1, weight_decay=0.04)
    assert optimizer(dict(type='SGD', lr=1)) == dict(type='SGD', lr=1)


def test_an_option_changes_one_view_of_those_that_share_a_list():
    views = load_config('msn/vit_b', {'views.anchor.transforms.1.prob': 0}).views
    assert [view.transforms[1].prob for view in views.values()] == [0.5, 0, 0.5]
