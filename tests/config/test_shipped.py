import pytest
import torch
from helpers import build_small, last_checkpoint, train_small
from torch.autograd.graph import saved_tensors_hooks

import selfsup
from selfsup import UserError
from selfsup.config import load_config, shipped_configs
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.optim.scaling import LrScaling
from selfsup.models.algorithms.base import build_algorithm
from selfsup.models.backbones import MaskedViT
from selfsup.ops import attention
from selfsup.ops.precision import autocast
from selfsup.ops.schedules import Progress

MSN_SIZES = {
    'vit_s': (384, 12, 16, 0.15, 800),
    'vit_b': (768, 12, 16, 0.3, 600),
    'vit_b8': (768, 12, 8, 0.3, 600),
    'vit_b4': (768, 12, 4, 0.7, 300),
    'vit_l': (1024, 24, 16, 0.5, 600),
    'vit_l7': (1024, 24, 7, 0.7, 200),
}
BYTES_PER_ACTIVATION = 32  # for each token, layer and channel


@pytest.mark.parametrize('name', shipped_configs())
def test_every_shipped_config_steps(name, images, tmp_path):
    model = {'backbone': dict(type='MaskedViT'), **load_config(name).to_dict()['model']}
    if 'teacher' not in model:  # A teacher has to be loaded.
        with torch.device('meta'):
            build_algorithm(model)  # at its full size
    train_small(name, images, tmp_path, batch_size=4, epochs=0.1, precision='auto')
    assert last_checkpoint(tmp_path)['updates'] >= 1
    assert selfsup.embed(tmp_path, images / 'red/0.png')['features'].any()


def test_a_block_does_not_save_what_it_can_recompute_cheaply(monkeypatch):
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
def test_msn_sizes_are_the_papers(name):
    cfg = load_config(f'msn/{name}')
    with torch.device('meta'):
        msn = build_algorithm(cfg.to_dict()['model'])
    vit, ratio = msn.online.backbone, cfg.model.mask_ratio
    width, depth = vit.out_channels, len(vit.layers)
    assert (width, depth, vit.patch_size, ratio, cfg.train_cfg.max_epochs) == MSN_SIZES[
        name
    ]


def recipe(name, batch_size=None):
    """Return a shrunk method, and the optimizer that its config gives it."""
    cfg, method = load_config(name), build_small(name)
    scaling = LrScaling(**cfg.get('auto_scale_lr', {}))
    batch_size = batch_size or cfg.train_dataloader.batch_size
    return method, ScheduledOptimWrapper(
        method,
        cfg.get('param_scheduler'),
        Progress(0, 1, 1),
        scaling,
        batch_size,
        'fp32',
        **cfg.optim_wrapper,
    )


def settings_at(wrapper, parameter, epoch, epochs):
    wrapper.set_progress(Progress(round(epoch * 1000), epochs * 1000, 1000))
    (group,) = (
        g for g in wrapper.param_groups if any(p is parameter for p in g['params'])
    )
    return group['lr'], group['weight_decay']


@pytest.mark.parametrize(
    ('name', 'epochs', 'peak', 'decay', 'tau'),
    [
        ('resnet50_40e', 40, 0.45 * 16, 1e-6, 0.97),
        ('resnet50_100e', 100, 0.45 * 16, 1e-6, 0.99),
        ('resnet50_300e', 300, 0.3 * 16, 1e-6, 0.99),
        ('resnet50', 1000, 0.2 * 16, 1.5e-6, 0.996),
        ('resnet50_b512', 1000, 0.4 * 2, 1.5e-6, 0.9995),
    ],
)
def test_byols_presets_are_the_papers(name, epochs, peak, decay, tau):
    byol, wrapper = recipe(f'byol/{name}')
    assert load_config(f'byol/{name}').train_cfg.max_epochs == epochs
    resnet, warm = byol.online.backbone, min(10, epochs / 10)
    assert settings_at(wrapper, resnet.conv1.weight, 0, epochs) == (0, decay)
    assert settings_at(wrapper, resnet.bn1.bias, warm, epochs) == pytest.approx(
        (peak, 0)
    )
    halfway = Progress(50_000, 100_000, 1)
    assert byol.teacher.momentum(halfway) == pytest.approx((1 + tau) / 2)
    assert (
        byol.online.neck.layers[-1].bias is byol.head.predictor.layers[-1].bias is None
    )


@pytest.mark.parametrize('batch_size', [512, 2048])
def test_simsiams_predictor_keeps_the_scaled_rate_and_only_large_batches_warm_up(
    batch_size,
):
    simsiam, wrapper = recipe('simsiam/resnet50', batch_size)
    peak = 0.05 * batch_size / 256
    bias, predictor = (
        simsiam.online.backbone.bn1.bias,
        simsiam.head.predictor.layers[0].weight,
    )
    for epoch in (0, 5, 99):
        assert settings_at(wrapper, predictor, epoch, 100) == pytest.approx(
            (peak, 1e-4)
        )
    rates = [
        settings_at(wrapper, bias, epoch, 100)[0] / peak for epoch in (0, 50.9, 55.9)
    ]
    if batch_size == 512:
        assert rates[:2] == pytest.approx([1, 0.5])
    else:
        assert rates[::2] == pytest.approx([0, 0.5])


def test_pic_warms_up_over_a_fortieth_of_any_run():
    pic, wrapper = recipe('pic/resnet50')
    bias = pic.online.backbone.bn1.bias
    rates = [settings_at(wrapper, bias, epoch, 400)[0] for epoch in (0, 10, 400)]
    assert rates == pytest.approx([3e-4, 0.03, 1e-6])


def test_msns_schedules_and_groups_are_the_released_codes():
    msn, wrapper = recipe('msn/vit_b')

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

    assert optimizer(dict(lr=1)) == dict(type='Muon', lr=1, weight_decay=0.04, eps=1e-4)
    assert optimizer(dict(type='SGD', lr=1)) == dict(type='SGD', lr=1)


def test_an_option_changes_one_view_of_those_that_share_a_list():
    views = load_config('msn/vit_b', {'views.anchor.transforms.1.prob': 0}).views
    assert [view.transforms[1].prob for view in views.values()] == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ('name', 'epochs', 'rates'),
    [
        ('swav/resnet50', 800, {0: 0.3, 10: 4.8, 800: 0.0048}),
        ('swav/resnet50_b256', 200, {0: 0.6, 200: 0.0006}),
        ('vicreg/resnet50', 1000, {0: 0, 10: 1.6, 1000: 0.0016}),
        ('barlow_twins/resnet50', 1000, {0: 0, 10: 1.6, 1000: 0.0016}),
        ('mocov3/resnet50', 100, {5: 4.8, 10: 9.6, 100: 0}),
        ('mocov3/vit_b', 300, {20: 1.2e-3, 40: 2.4e-3, 300: 0}),
        ('ibot/vit_s', 800, {10: 2e-3, 800: 1e-6}),
        ('dinov2/vit_l', 200, {20: 4e-3 * 2**0.5, 200: 1e-6}),
        ('dinov2/vit_l14_long', 100, {16: 2e-4 * 3**0.5, 100: 1e-6}),
        ('supervised/resnet50', 90, {29: 0.1, 30: 0.01, 60: 0.001}),
    ],
)
def test_a_recipes_learning_rates_are_its_sources(name, epochs, rates):
    _, wrapper = recipe(name)
    found = {
        epoch: wrapper.set_progress(Progress(100 * epoch, 100 * epochs, 100))['lr']
        for epoch in rates
    }
    assert found == pytest.approx(rates, rel=0.04)


def test_dinov2s_layer_decay_and_teacher_temperature():
    method, wrapper = recipe('dinov2/vit_l')
    vit = method.online.backbone  # with two blocks
    probes = [vit.patch_embed.projection.weight, vit.mask_token, vit.ln1.weight]
    probes += [block.attn.gamma1.weight for block in vit.layers]
    rates, decays = zip(
        *(settings_at(wrapper, p, 20, 200) for p in probes), strict=True
    )
    expected = [0.2 * 0.9**3, 0.9**3, 1, 0.9**2, 0.9]
    assert [rate / rates[2] for rate in rates] == pytest.approx(expected)
    assert [decay > 0 for decay in decays] == [True, True, False, False, False]
    steps = (Progress(step, 125_000, 625) for step in (0, 18_750, 37_500))
    temperatures = [*map(method.head.teacher_temperature, steps)]
    assert temperatures == pytest.approx([0.04, 0.055, 0.07])
