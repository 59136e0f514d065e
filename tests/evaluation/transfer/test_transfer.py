import json

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_weights,
    last_checkpoint,
    on_ranks,
    scrambled,
)
from quick_transfer import transfer

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats.selfsup import write_encoder
from selfsup.cli.main import main
from selfsup.config import load_transfer_config, shipped_benchmarks
from selfsup.evaluation.transfer.models.depth import UpProjection, reverse_huber
from selfsup.evaluation.transfer.models.segmentation import at_cell_centres
from selfsup.models.backbones import ResNet
from selfsup.ops.schedules import Progress, Schedule

DATA = dict(
    detection='voc',
    instances='coco',
    segmentation='maps',
    depth='depth',
    coco='coco',
    cityscapes='cityscapes',
)


@pytest.mark.parametrize('config', shipped_benchmarks('transfer'))
@pytest.mark.slow
def test_each_shipped_config_runs_with_its_own_transforms(
    config, layout, small, tmp_path
):
    cfg = load_transfer_config(config).to_dict()
    for transform in cfg['pipeline']:
        for key in {'size', 'min_size', 'long_side'} & set(transform):
            transform[key] = (40, 48)
    if 'short_side' in cfg['test_view']:
        cfg['test_view']['short_side'] = 56
    options = {key: cfg[key] for key in ('pipeline', 'test_view')}
    if cfg['model']['type'] == 'PyramidDetector':  # Some CPUs only emulate bf16.
        options |= {'model.channels': 16, 'model.hidden': 32}
    data = layout(
        next((DATA[word] for word in config.split('_') if word in DATA), 'voc')
    )
    weights = small['vit' if 'vit' in config else 'resnet']
    result = transfer(
        config, weights, data, tmp_path / 'run', 2, options, precision='bf16'
    )
    assert {'AP50', 'mIoU', 'rms'} & set(result) and result['val_data']['images'] == 7
    assert ('mask_AP' in result) == (config.startswith('coco') or 'instances' in config)
    assert len(list(tmp_path.glob('run/predictions/*.jpg'))) == 7
    assert json.loads((tmp_path / 'run/result.json').read_text()) == result
    assert selfsup.load(tmp_path / 'run').fingerprint() != result['weights_fingerprint']


@pytest.mark.parametrize(
    ('config', 'kind', 'score'),
    [
        ('small_instances', 'coco', 'mask_AP'),
        ('small_segmentation', 'maps', 'mIoU'),
        ('small_depth', 'depth', 'rms'),
    ],
)
@pytest.mark.slow
def test_each_task_runs_on_a_gpu(config, kind, score, gpus, layout, small, tmp_path):
    def check():
        weights = small['resnet']
        options = {'train_dataloader.num_workers': 1}
        result = transfer(config, weights, layout(kind), tmp_path / 'run', 2, options)
        assert result[score] >= 0

    gpus.run(check)


LIGHT = {'model.channels': 16, 'model.hidden': 64, 'optim_wrapper.optimizer.lr': 8e-3}
C4 = {
    'model.anchors': [28],
    'optim_wrapper.optimizer': dict(type='AdamW', lr=0.01),
    'param_scheduler.lr': dict(_delete_=True, warmup_share=0.1, end=0),
}


@pytest.mark.parametrize(
    ('config', 'kind', 'steps', 'options', 'least'),
    [
        ('small_instances', 'coco', 120, LIGHT, dict(AP50=70, mask_AP50=70)),
        ('coco_c4', 'coco', 90, C4, dict(AP50=60, mask_AP50=60)),
        (
            'small_segmentation',
            'maps',
            60,
            {'optim_wrapper.optimizer.lr': 0.01},
            dict(mIoU=75),
        ),
        (
            'small_depth',
            'depth',
            90,
            {'model.channels': [32, 16, 8], 'optim_wrapper.optimizer.lr': 0.03},
            dict(delta1=75),
        ),
    ],
)
@pytest.mark.slow
def test_each_task_learns(config, kind, steps, options, least, layout, small, tmp_path):
    # Trained at one size and scored at another, so predictions must be scaled back.
    larger = {
        'pipeline': [dict(type='RandomScale', factor=(1.1, 1.3))],
        'test_view': dict(_delete_=True, scale=1.2),
    }
    result = transfer(
        config, small['resnet'], layout(kind), tmp_path / 'run', steps, options | larger
    )
    assert all(result[key] > value for key, value in least.items()), result


@pytest.mark.parametrize(
    ('config', 'kind'),
    [
        ('coco_c4', 'coco'),
        ('small_detection', 'xml'),
        ('small_segmentation', 'maps'),
        ('small_depth', 'depth'),
    ],
)
@pytest.mark.slow
def test_weights_trained_on_two_ranks_score_the_same_on_one(
    config, kind, layout, small, tmp_path
):
    # Batches of two, so that a rank may hold only an image without objects.
    options = {'model.rcnn.box_score_thresh': 0} if kind in ('coco', 'xml') else {}
    job = (config, small['resnet'], layout(kind), tmp_path / 'run', 12, options)
    on_ranks(
        2, tmp_path, lambda: transfer(*job, batch_size=2, out=tmp_path / 'two.json')
    )
    two = json.loads((tmp_path / 'two.json').read_text())
    assert last_checkpoint(tmp_path / 'run')['updates'] == 12
    assert transfer(*job, batch_size=2, resume=True) == two


@pytest.mark.parametrize(
    ('config', 'kind'), [('voc_fcn', 'maps'), ('small_depth', 'depth')]
)
@pytest.mark.slow
def test_ranks_do_not_change_what_pixels_teach(
    config, kind, layout, small, tmp_path, float64
):
    def train(name):
        options = {'pipeline': [dict(type='torchvision.RandomCrop', size=64)]}
        transfer(config, small['resnet'], data, tmp_path / name, 3, options)

    data = layout(kind)
    on_ranks(2, tmp_path, train, 'two')
    train('one')
    assert_same_weights(tmp_path / 'one', tmp_path / 'two', atol=1e-6)


@pytest.mark.parametrize('config', ['voc_c4', 'voc_fcn', 'small_detection'])
def test_a_frozen_backbone_stays_as_it_is(config, layout, small, tmp_path):
    write_encoder(scrambled(selfsup.load(small['resnet'])), tmp_path / 'start.pth')
    result = transfer(
        config,
        tmp_path / 'start.pth',
        layout('voc'),
        tmp_path / 'run',
        2,
        {'model.frozen': True},
    )
    assert selfsup.load(tmp_path / 'run').fingerprint() == result['weights_fingerprint']


@pytest.mark.parametrize('config', ['small_detection', 'small_segmentation'])
@pytest.mark.slow
def test_a_run_of_ours_goes_through_the_command(
    config, trained, layout, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main(['config', config, '--out', 'mine.py'])
    for weights in (trained, 'random:byol/tiny'):
        how = [
            '--epochs',
            '0.2',
            '--batch-size',
            '2',
            '--cfg-options',
            'pipeline=[]',
            'test_view.short_side=64',
        ]
        main(['transfer', 'mine.py', str(weights), '--data', str(layout('voc')), *how])
        assert '7 images of val' in capsys.readouterr().out


def test_mistakes_are_named(layout, small, tmp_path):
    job = (layout('voc'), tmp_path / 'run', 1)
    with pytest.raises(UserError, match='C4 needs a plain ResNet'):
        transfer('voc_c4', small['vit'], *job)
    with pytest.raises(UserError, match="Did you mean 'box_nms_thresh'"):
        transfer('voc_c4', small['resnet'], *job, {'model.rcnn.box_nms_tresh': 1})
    with pytest.raises(UserError, match=r'no training split.*COCO'):
        transfer('coco_fpn', small['resnet'], *job)
    with pytest.raises(UserError, match=r'WEIGHTS.*drop_path_rate'):
        transfer('voc_fcn', small['resnet'], *job, {'model.backbone.depth': 18})
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize(
    'options', [dict(depth=18), dict(depth=50), dict(depth=50, style='caffe')]
)
def test_dilation_computes_the_same_features_twice_as_densely(options):
    resnet, images = (
        scrambled(ResNet(**options, width=1 / 16)),
        torch.randn(1, 3, 128, 96),
    )
    coarse = resnet.feature_maps(images)[32]
    resnet.dilate_last_stage()
    torch.testing.assert_close(
        resnet.feature_maps(images)[16][..., ::2, ::2], coarse, atol=1e-4, rtol=1e-4
    )


def test_an_up_projection_is_unpooling_and_a_convolution():
    block, x = UpProjection(3, 2), torch.randn(2, 3, 4, 5)
    unpooled = torch.zeros(2, 3, 8, 10)
    unpooled[..., ::2, ::2] = x
    kernel = block.both.weight.transpose(0, 1).flip(2, 3)
    torch.testing.assert_close(block.both(x), F.conv2d(unpooled, kernel, padding=2))


def test_reverse_huber_and_its_gradient():
    predicted = torch.tensor([1.5, 7.0, 1.0, 99.0], requires_grad=True)
    loss = reverse_huber(predicted, torch.tensor([2.0, 2.0, 3.0, -1.0]))  # c is 1
    loss.backward()
    assert loss.item() == pytest.approx((0.5 + 13 + 2.5) / 3)
    assert predicted.grad.tolist() == pytest.approx([-1 / 3, 5 / 3, -2 / 3, 0])


def test_the_rate_drops_at_the_papers_steps():
    schedule = Schedule(**load_transfer_config('voc_c4').param_scheduler.lr)
    steps = [0, 100, 17_999, 18_000, 21_999, 22_000]
    values = [schedule(Progress(step, 24_000, 1034)) for step in steps]
    assert values == pytest.approx([0.001, 1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize('size', [(33, 49), (32, 64)])
def test_a_resnets_cells_are_put_back_on_their_own_pixels(size):
    columns = torch.arange(size[1]).float().expand(1, 1, *size)
    coarse = columns[..., ::16, ::16]
    expected = columns.clamp_max(coarse.max())
    torch.testing.assert_close(at_cell_centres(coarse, 16, size), expected)


def test_a_smaller_batch_sees_as_many_images(layout, small, tmp_path):
    cfg = load_transfer_config(
        'small_depth',
        {'train_cfg.max_steps': 1, 'pipeline': [], 'data.metres_per_unit': 1e-3},
    )
    cfg.pop('micro_batch'), cfg.pop('fsdp')
    cfg.dump(tmp_path / 'short.py')
    how = dict(data=layout('depth'), work_dir=tmp_path / 'run', batch_size=2)
    selfsup.transfer(tmp_path / 'short.py', small['resnet'], **how)
    assert last_checkpoint(tmp_path / 'run')['step'] == 4
