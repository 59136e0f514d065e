"""What an OpenMMLab user types without reading our docs."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    quick_train,
    run,
    small_options,
    train_small,
    with_hook,
)
from mmengine import Config, optim
from mmengine.evaluator import BaseMetric
from mmengine.registry import RUNNERS
from torch import nn

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.config import load_config
from selfsup.models.backbones import ConvNet

SGD = {
    'optim_wrapper.optimizer': dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.01)
}


@pytest.fixture
def cfg(images, tmp_path):
    """The run of `quick_train`, set up as in OpenMMLab's notebooks."""
    cfg = Config.fromfile(ROOT / 'configs/msn/tiny.py')
    cfg.merge_from_dict(QUICK)
    cfg.optim_wrapper.optimizer = QUICK['optim_wrapper.optimizer']
    cfg.train_dataloader.dataset.root = str(images)
    cfg.train_dataloader.batch_size, cfg.train_cfg.max_epochs = 8, 2
    cfg.precision, cfg.work_dir = 'fp32', str(tmp_path / 'runner')
    return cfg


def loader_of(folder):
    return dict(
        batch_size=7,
        num_workers=0,
        persistent_workers=True,
        sampler=dict(type='DefaultSampler', shuffle=False),
        dataset=dict(type='ImageFolder', root=str(folder)),
    )


def recording(values, read):
    """Options for a hook that appends `read(runner)` after each step."""
    return with_hook(
        after_train_iter=lambda _, runner, **step: values.append(read(runner))
    )


def test_a_config_inherits_from_the_package(tmp_path):
    (tmp_path / 'bases').mkdir()
    (tmp_path / 'bases/short.py').write_text(
        "_base_ = [\n  'selfsup::byol/resnet50.py',\n]\n"
        'train_cfg = dict(max_epochs=_base_.train_cfg.max_epochs // 10)\n'
        "work_dir = '{{ fileDirname }}/out'\n"
    )
    (tmp_path / 'mine.py').write_text(
        "from torch.optim import AdamW\n_base_ = 'bases/short.py'\n"
        "train_pipeline = [dict(type='RandomResizedCrop', size=64)]\n"
        'views = dict(view1=dict(transforms=train_pipeline))\n'
        'optim_wrapper = dict(optimizer=dict(_delete_=True, type=AdamW, lr=1))\n'
    )
    cfg = load_config(tmp_path / 'mine.py')
    assert (cfg.model.type, cfg.train_cfg.max_epochs) == ('BYOL', 100)
    assert cfg.work_dir == f'{tmp_path}/bases/out'
    assert cfg.views.view1.transforms[0].size == 64
    assert cfg.optim_wrapper.optimizer == dict(type='AdamW', lr=1)
    (tmp_path / 'mine.py').write_text("_base_ = 'selfsup::byol/resnet5.py'")
    with pytest.raises(UserError, match='byol/resnet50'):
        load_config(tmp_path / 'mine.py')


def test_the_runner_alone_does_what_the_command_does(cfg, images, trained, tmp_path):
    cfg.init = str(trained)
    RUNNERS.build(cfg).train()
    command = quick_train(images, tmp_path / 'command', init=trained)
    assert_same_weights(cfg.work_dir, command, atol=0)
    start = selfsup.load(f'{cfg.work_dir}/init.pth')
    assert start.fingerprint() == selfsup.load(trained).fingerprint()
    with pytest.raises(UserError, match='already holds a run'):
        RUNNERS.build(cfg).train()


def test_the_runner_measures_16_bit_images_as_the_command_does(cfg, tmp_path):
    for number in range(8):
        np.save(
            tmp_path / f'{number}.npy',
            np.random.randint(4000, size=(32, 32, 5), dtype='u2'),
        )
    cfg.train_dataloader.dataset.root = str(tmp_path)
    assert RUNNERS.build(cfg).algorithm.online.backbone.in_channels == 5


class MeanNorm(BaseMetric):
    default_prefix = 'own'

    def process(self, data_batch, data_samples):
        self.results += [each['feature'].norm() for each in data_samples]

    def compute_metrics(self, results):
        return dict(norm=torch.stack(results).mean())


def test_val_and_test_score_as_eval_does(cfg, hard, images, trained):
    cfg.train_dataloader.dataset.root, cfg.load_from = str(hard['data']), str(trained)
    cfg.train_dataloader.batch_size = 4096  # Scoring needs no batch.
    cfg.val_dataloader, cfg.val_cfg = loader_of(hard['val_data']), dict()
    cfg.val_evaluator = [dict(type='Accuracy', topk=(1, 2)), dict(type=MeanNorm)]
    cfg.test_dataloader, cfg.test_cfg = loader_of(images), dict(type='TestLoop')
    runner, how = RUNNERS.build(cfg), dict(data=hard['data'], precision='fp32')
    for metrics, folder in ((runner.val(), hard['val_data']), (runner.test(), images)):
        expected = selfsup.evaluate('knn', trained, val_data=folder, **how)['top1']
        assert metrics['knn_top1'] == expected
        assert metrics['accuracy/top1'] == pytest.approx(expected)
        features = selfsup.embed(trained, folder, precision='fp32')['features']
        assert metrics['own/norm'] == pytest.approx(
            np.linalg.norm(features, axis=1).mean()
        )


def test_training_validates_at_its_interval_and_val_follows_it(cfg, hard):
    seen = []
    cfg.train_cfg = dict(by_epoch=False, max_iters=7, val_interval=2, val_begin=4)
    cfg.val_dataloader = loader_of(hard['val_data'])
    cfg.merge_from_dict(
        with_hook(
            after_val_epoch=lambda _, runner, metrics: seen.append(
                (runner.iter, metrics)
            )
        )
    )
    runner = RUNNERS.build(cfg)
    runner.train()
    assert [step for step, _ in seen] == [4, 6, 7]
    assert runner.val() == seen[2][1]
    assert (
        runner.message_hub.get_scalar('val/knn_top1').current()
        == seen[2][1]['knn_top1']
    )


def test_load_from_takes_the_whole_model_and_starts_at_step_0(
    images, trained, tmp_path
):
    still = {'optim_wrapper.optimizer.lr': 0, 'load_from': str(trained)}
    state = last_checkpoint(quick_train(images, tmp_path / 'a', still))
    assert state['step'] == 6
    for key in (
        'head.prototypes',
        'online.neck.layers.0.weight',
        'online.backbone.pos_embed',
    ):
        assert torch.equal(
            state['state_dict'][key], last_checkpoint(trained)['state_dict'][key]
        )
    with pytest.raises(UserError, match='set init'):
        selfsup.train(
            'byol/tiny',
            data=images,
            work_dir=tmp_path / 'b',
            cfg_options={'load_from': trained},
        )


def test_resume_with_load_from_continues_that_checkpoint(cfg, trained):
    cfg.train_cfg.max_epochs = 4
    cfg.resume, cfg.load_from = True, str(trained / 'step_6.pth')
    RUNNERS.build(cfg).train()
    assert 'Resumed at step 6' in log_of(cfg.work_dir)
    assert_same_weights(cfg.work_dir, trained, atol=0)
    with pytest.raises(UserError, match=r'step_12\.pth'):  # It would lose those steps.
        RUNNERS.build(cfg)


@pytest.mark.parametrize(
    'words', [['--resume', 'auto'], ['--resume'], ['--resume', 'FILE']]
)
def test_the_command_resumes_in_each_spelling(words, cfg, trained, tmp_path):
    cfg.train_cfg.max_epochs = 4
    cfg.dump(tmp_path / 'mine.py')
    (tmp_path / 'runner').mkdir()
    if 'FILE' not in words:
        shutil.copy(trained / 'step_9.pth', cfg.work_dir)
    words = [str(trained / 'step_9.pth') if word == 'FILE' else word for word in words]
    main(['train', *words, str(tmp_path / 'mine.py')])
    assert 'Resumed at step 9' in log_of(cfg.work_dir)


def test_amp_asks_for_16_bits(cfg, tmp_path):
    cfg.dump(tmp_path / 'mine.py')
    main(['train', str(tmp_path / 'mine.py'), '--amp', '--epochs', '0.3'])
    assert 'cpu, bf16' in log_of(cfg.work_dir)
    cfg.optim_wrapper.update(
        type='AmpOptimWrapper', dtype='float16', loss_scale='dynamic'
    )
    assert RUNNERS.build(cfg).precision == 'fp16'


def test_a_scheduler_list_follows_mmengines_own_loop_and_resumes(images, tmp_path):
    schedulers = [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, begin=0, end=4),
        dict(type='CosineAnnealingLR', T_max=2, eta_min=0.01, begin=1, end=3),
        dict(
            type='CosineAnnealingMomentum',
            eta_min=0.5,
            begin=0,
            end=3,
            convert_to_iter_based=True,
        ),
        dict(
            type='LinearParamScheduler',
            param_name='weight_decay',
            start_factor=0.5,
            by_epoch=False,
        ),
    ]
    theirs = torch.optim.SGD([torch.zeros(1)], 0.1, 0.9, weight_decay=0.01)
    built = [
        optim.LinearLR(theirs, 0.1, by_epoch=False, end=4),
        optim.CosineAnnealingLR(theirs, T_max=2, eta_min=0.01, begin=1, end=3),
        optim.CosineAnnealingMomentum(theirs, eta_min=0.5, end=9, by_epoch=False),
        optim.LinearParamScheduler(theirs, 'weight_decay', 0.5, end=9, by_epoch=False),
    ]
    keys, expected, seen = ('lr', 'momentum', 'weight_decay'), [], []
    for step in range(1, 10):
        lr, momentum, decay = map(theirs.param_groups[0].get, keys)
        expected.append([(lr, momentum, 0), (lr, momentum, decay)])
        theirs.step()
        for each in built:
            if not each.by_epoch or step % 3 == 0:
                each.step()
    options = SGD | {
        'param_scheduler': schedulers,
        'default_hooks.param_scheduler': dict(type='ParamSchedulerHook'),
        'auto_scale_lr.enable': False,
        'accumulate': 2,
    }
    read = recording(
        seen,
        lambda r: sorted(
            {tuple(map(g.get, keys)) for g in r.optim_wrapper.param_groups}
        ),
    )
    first = quick_train(images, tmp_path / 'first', options | read, epochs=3)
    np.testing.assert_allclose(seen, expected)
    (rest := tmp_path / 'rest').mkdir()
    shutil.copy(first / 'step_6.pth', rest)
    assert_same_weights(
        first, quick_train(images, rest, options, epochs=3, resume=True), 0
    )


@pytest.mark.parametrize(
    'more', [{}, dict(bias_decay_mult=0.5), dict(flat_decay_mult=0.2)]
)
def test_paramwise_cfg_gives_mmengines_groups(more, cfg, monkeypatch):
    monkeypatch.setattr('pkgutil.find_loader', lambda name: None, raising=False)
    paramwise = dict(
        **more,
        norm_decay_mult=0,
        bias_lr_mult=2,
        custom_keys={
            'backbone': dict(lr_mult=0.1),
            'backbone.pos_embed': dict(decay_mult=0),
        },
    )
    optimizer = SGD['optim_wrapper.optimizer']
    cfg.optim_wrapper = dict(
        type='OptimWrapper', optimizer=optimizer, paramwise_cfg=paramwise
    )
    cfg.auto_scale_lr = cfg.param_scheduler = None
    setup = RUNNERS.build(cfg).prepare_training()
    setup.optim_wrapper.set_progress(setup.plan.progress(0))
    theirs = optim.build_optim_wrapper(setup.algorithm, cfg.optim_wrapper)
    ours, expected = (
        {
            p: (g['lr'], g['weight_decay'])
            for g in each.optimizer.param_groups
            for p in g['params']
            if p.requires_grad
        }
        for each in (setup.optim_wrapper, theirs)
    )
    assert ours == expected and len(set(ours.values())) == 4


SPELLINGS = {
    'clip_grad': (
        {'optim_wrapper.clip_grad': dict(max_norm=0.1, norm_type=2)},
        {'optim_wrapper.max_grad_norm': 0.1},
    ),
    'accumulative_counts': (
        {'optim_wrapper.accumulative_counts': 2, 'train_dataloader.batch_size': 4},
        {'accumulate': 2},
    ),
    'max_iters': ({'train_cfg': dict(type='IterBasedTrainLoop', max_iters=6)}, {}),
    'defaults spelled out': (
        {
            'norm_eval': False,
            'model.head.temperature': 0.1,
            'model.type': 'selfsup.MSN',
            'views.target.count': 1,
            'preprocess.squash': False,
            'train_dataloader.sampler': dict(type='DefaultSampler', shuffle=True),
            'default_scope': 'selfsup',
        },
        {},
    ),
}


@pytest.mark.parametrize('name', SPELLINGS)
def test_either_spelling_is_the_same_run_and_resumes_the_other(
    name, cfg, images, tmp_path
):
    theirs, ours = SPELLINGS[name]
    unbroken = quick_train(images, tmp_path / 'ours', ours)
    (tmp_path / 'runner').mkdir()
    shutil.copy(unbroken / 'step_3.pth', cfg.work_dir)
    cfg.merge_from_dict(theirs | dict(resume=True))
    RUNNERS.build(cfg).train()
    assert_same_weights(cfg.work_dir, unbroken, atol=0)


def test_an_option_of_none_is_not_taken_for_its_default(images, tmp_path):
    train_small(
        'pic/tiny',
        images,
        tmp_path,
        {'model.head': dict(_delete_=True, type='PICHead')},
        epochs=0.3,
    )
    every = {'model.head': dict(_delete_=True, type='PICHead', negatives=None)}
    with pytest.raises(UserError, match='negatives'):
        train_small('pic/tiny', images, tmp_path, every, epochs=0.3, resume=True)


class Unregistered(ConvNet):
    pass


@pytest.mark.parametrize(
    ('backbone', 'stored'),
    [
        (dict(type=ConvNet, channels=[4], strides=[2]), 'ConvNet'),
        (
            dict(type=Unregistered, channels=[4], strides=[2]),
            f'{__name__}.Unregistered',
        ),
        (
            dict(
                type='ResNet_CIFAR',
                _scope_='mmpretrain',
                depth=18,
                base_channels=2,
                stem_channels=2,
            ),
            'mmpretrain.ResNet_CIFAR',
        ),
    ],
)
def test_a_class_or_a_scope_names_a_type(backbone, stored, images, tmp_path):
    options = {
        'model.backbone': backbone,
        'optim_wrapper.optimizer': dict(type=torch.optim.SGD, lr=0.1),
    }
    train_small('byol/tiny', images, tmp_path, options, epochs=0.3)
    assert last_checkpoint(tmp_path)['config']['model']['backbone']['type'] == stored
    assert isinstance(selfsup.load(tmp_path), nn.Module)


def test_mmengines_default_runtime_works(cfg, capsys):
    cfg.merge_from_dict(
        dict(
            env_cfg=dict(
                cudnn_benchmark=True,
                mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
                dist_cfg=dict(backend='nccl'),
            ),
            default_hooks=dict(
                timer=dict(type='IterTimerHook'),
                sampler_seed=dict(type='DistSamplerSeedHook'),
            ),
            log_level='WARNING',
            load_from=None,
            resume=False,
            randomness=dict(seed=None, deterministic=False),
        )
    )
    runner = RUNNERS.build(cfg)
    runner.train()
    assert torch.backends.cudnn.benchmark and 'loss' not in capsys.readouterr().out
    cfg.resume = True
    assert RUNNERS.build(cfg).seed == runner.seed


REFUSED = [
    ('ParamSchedulerHook', {'custom_hooks': [dict(type='ParamSchedulerHook')]}),
    ('NaiveVisualizationHook', {'custom_hooks': [dict(type='NaiveVisualizationHook')]}),
    ('ReduceOnPlateauLR', {'param_scheduler': [dict(type='ReduceOnPlateauLR')]}),
    ('_delete_|list', {'param_scheduler': dict(type='StepLR', step_size=1, lr={})}),
    ('norm_type', {'optim_wrapper.clip_grad': dict(max_norm=1, norm_type=1)}),
    ("type='value'", {'optim_wrapper.clip_grad': dict(type='value', clip_value=1)}),
    (
        'layer_decay',
        {'optim_wrapper.constructor': 'LearningRateDecayOptimWrapperConstructor'},
    ),
    (
        'backbon3',
        {'optim_wrapper.paramwise_cfg.custom_keys': dict(backbon3=dict(lr_mult=0))},
    ),
    ('dcn_offset', {'optim_wrapper.paramwise_cfg.dcn_offset_lr_mult': 1}),
    ('mp_start_method', {'env_cfg.mp_cfg.mp_start_method': 'spawn'}),
    ('diff_rank_seed', {'randomness.diff_rank_seed': True}),
    (
        'shuffle',
        {'train_dataloader.sampler': dict(type='DefaultSampler', shuffle=False)},
    ),
    ('drop_last', {'train_dataloader.drop_last': False}),
    ('max_iters', {'train_cfg.by_epoch': False}),
    ('fp16', {'val_cfg.fp16': True}),
    ('out_dir', {'default_hooks.checkpoint.out_dir': 'elsewhere'}),
    ('log_processor', {'log_processor.window_size': 5}),
    ('default_scope', {'default_scope': 'mmdet'}),
    ('--val-data', {'val_evaluator': dict(type='Accuracy')}),
    ('--val-data', {'default_hooks.checkpoint.save_best': 'auto'}),
    (
        '--val-data',
        {'custom_hooks': [dict(type='EarlyStoppingHook', monitor='knn_top1')]},
    ),
]


@pytest.mark.parametrize(
    ('named', 'options'), REFUSED, ids=[name for name, _ in REFUSED]
)
def test_what_cannot_be_honoured_is_refused_by_name(named, options, images, tmp_path):
    with pytest.raises(UserError, match=named):
        quick_train(images, tmp_path, options)
    assert not list(tmp_path.glob('*.pth'))


@pytest.mark.slow
def test_importing_the_registry_finds_every_component():
    code = (
        'from selfsup.registry import MODELS, PROTOCOLS\n'
        'import sys\n'
        "assert MODELS.get('BYOL') and 'torchvision' not in sys.modules\n"
        "assert 'FCN' in MODELS and 'PyramidDetector' in MODELS.module_dict\n"
        'print(sorted(PROTOCOLS.module_dict))'
    )
    done = run(sys.executable, '-c', code)
    assert "'finetune', 'knn'" in done.stdout, done.stderr


def test_tools_test_scores_a_checkpoint(cfg, hard, trained, tmp_path):
    cfg.train_dataloader.dataset.root = str(hard['data'])
    cfg.val_dataloader = loader_of(hard['val_data'])
    cfg.dump(config := tmp_path / 'mine.py')
    main(['test', str(config), str(trained), '--out', str(tmp_path / 'one.json')])
    expected = selfsup.evaluate('knn', trained, **hard, precision='fp32')['top1']
    assert json.loads((tmp_path / 'one.json').read_text())['knn_top1'] == expected


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [1, 2])
def test_the_test_scripts_run(ranks, hard, trained, tmp_path):
    command = ['bash', ROOT / 'tools/dist_test.sh', 'msn/tiny', trained, ranks]
    if ranks == 1:
        command = [sys.executable, ROOT / 'tools/test.py', 'msn/tiny', trained]
    command += [
        '--data',
        hard['data'],
        '--val-data',
        hard['val_data'],
        '--precision',
        'fp32',
    ]
    done = run(*command)
    expected = selfsup.evaluate('knn', trained, **hard, precision='fp32')['top1']
    assert f'knn_top1 {expected:.4g}' in done.stdout, done.stderr


@pytest.mark.slow
def test_wandb_and_mlflow_get_the_scalars_and_the_config(images, tmp_path):
    """Both work offline here, in a process of their own."""
    backends = [
        dict(type='WandbVisBackend', init_kwargs=dict(mode='offline')),
        dict(
            type='MLflowVisBackend',
            exp_name='mine',
            tracking_uri=f'file://{tmp_path}/ml',
        ),
    ]
    options = small_options('byol/tiny') | {'visualizer.vis_backends': backends}
    load_config('byol/tiny', options).dump(tmp_path / 'mine.py')
    quiet = dict(
        WANDB_ERROR_REPORTING='false', WANDB_MODE='offline', HOME=str(tmp_path)
    )
    quiet |= dict(MLFLOW_DISABLE_TELEMETRY='true', MLFLOW_ALLOW_FILE_STORE='true')
    command = ['train', 'mine.py', '--data', images, '--batch-size=8', '--epochs=1']
    done = run(sys.executable, '-m', 'selfsup', *command, cwd=tmp_path, env=quiet)
    assert done.returncode == 0, done.stderr
    (losses,) = tmp_path.glob('ml/*/*/metrics/loss')
    assert [line.split()[2] for line in losses.read_text().splitlines()] == ['1', '3']
    assert next(tmp_path.glob('ml/*/*/params/model.type')).read_text() == 'BYOL'
    (history,) = tmp_path.glob('work_dirs/**/offline-run-*/*.wandb')
    assert b'grad_norm' in history.read_bytes() and b'BYOLHead' in history.read_bytes()
