import sys
from importlib import metadata

import numpy as np
import pytest
from helpers import log_of, quick_train, run

import selfsup
from selfsup import UserError, environment
from selfsup.cli.main import main


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--data nowhere', "nowhere'. Pass --data"),
        ('--batch-size 25', 'Pass --batch-size 24 or less'),
        ('--batch-size 1', 'Raise --batch-size'),
        ('--epochs 0', 'max_epochs must be'),
        ('--seed -1', 'seed must be'),
        ('--epoks 3', 'unrecognized arguments'),
        ('--import not_a_module', "Cannot import 'not_a_module'"),
        ('--cfg-options oops', 'KEY=VALUE'),
        ('--cfg-options model.neck={a:1}', 'not a Python literal'),
        ("--cfg-options model.neck={'type':'MLP'}", "registered as 'MLP'"),
        ('--cfg-options modle.mask_ratio=0', "Did you mean 'model'"),
        ('--cfg-options model.mask_raito=0', "Did you mean 'mask_ratio'"),
        ('--cfg-options model.mask_ratio=half', 'mask_ratio must be'),
        ('--cfg-options model.mask_ratio=0.98', 'leaves none'),
        ('--cfg-options model.type=MSM', "Did you mean 'MSN'"),
        ('--cfg-options model.neck.hidden_norm=off', 'True or False'),
        ('--cfg-options model.backbone=vit', 'dict(type=...)'),
        ('--cfg-options views.focal.transforms.9.prob=0', 'Cannot set'),
        ('--cfg-options views.target.count=2', "one 'target' view"),
        ('--cfg-options train_dataloader.workers=1', "Did you mean 'num_workers'"),
        ('--cfg-options train_cfg.epochs=1', "Did you mean 'max_epochs'"),
        ('--cfg-options optim_wrapper.optimizer.type=Adamw', "Did you mean 'AdamW'"),
        ('--cfg-options optim_wrapper.optimizer.lrr=1', "Did you mean 'lr'"),
        ('--cfg-options param_scheduler.lr.warmup=1', 'param_scheduler.lr: Unknown'),
        ('--cfg-options default_hooks.logger.intervall=1', "Did you mean 'interval'"),
        ('--cfg-options visualizer.vis_backends.0.type=Local', "registered as 'Local'"),
        ('--cfg-options preprocess.std=58,57,57', '0.229, not 58.4'),
        (
            '--cfg-options model.backbone.in_channels=1',
            'channel(s), and preprocess.mean',
        ),
        (
            '--cfg-options preprocess.mean=[0.5] preprocess.std=[0.2]',
            'channel(s), and preprocess.mean',
        ),
        ('--cfg-options preprocess.crop=4', 'smaller than a patch'),
        ('--cfg-options accumulate=3', 'multiple of 3'),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    arguments, message, images, tmp_path, capsys
):
    data = '' if '--data' in arguments else f'--data {images}'
    usual = f'train msn/tiny {data} --work-dir {tmp_path}/run --batch-size 8'
    with pytest.raises(SystemExit) as stop:
        main(f'{usual} {arguments}'.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert stop.value.code == 1
    assert not (tmp_path / 'run').exists()


def test_help_does_not_wait_for_torch():
    done = run(sys.executable, '-X', 'importtime', '-m', 'selfsup', '--help')
    assert 'pretrain an encoder' in done.stdout
    assert 'torch' not in done.stderr


def test_clashing_mmcv_packages_are_named(monkeypatch):
    monkeypatch.setattr(metadata, 'distributions', lambda name: [name != 'mmcv-full'])
    with pytest.raises(UserError, match='pip uninstall mmcv mmcv-lite onedl-mmcv'):
        environment.check_installation()


def test_a_missing_libgl_is_explained(monkeypatch):
    def fail(name):
        raise ImportError('libGL.so.1: cannot open shared object file')

    monkeypatch.setattr(environment, 'import_module', fail)
    with pytest.raises(UserError, match='apt-get install libgl1'):
        environment.check_installation()


def test_options_mean_the_same_on_other_verbs(trained, images, tmp_path):
    common = ['--data', str(images), '--batch-size', '5', '--device', 'cpu']
    main(['embed', str(trained), *common, '--out', f'{tmp_path}/a.npz'])
    assert len(np.load(tmp_path / 'a.npz')['paths']) == 24
    run = quick_train(images, tmp_path / 'run', lr=0.0123, epochs=0.4, device='cpu')
    assert 'from 0.0123 at batch' in log_of(run)
    for device, message in dict(cuda='sees none', gpu='cpu, cuda or cuda:N').items():
        with pytest.raises(selfsup.UserError, match=message):
            selfsup.embed(trained, images, device=device)


def test_the_console_is_short_and_the_log_has_everything(images, tmp_path, capsys):
    log, printed = log_of(quick_train(images, tmp_path)), capsys.readouterr().out
    for detail in ('grad_norm', 'Momentum of teacher', 'feature_rank'):
        assert detail in log and detail not in printed
    assert ' loss ' in printed and printed.endswith(f'selfsup report {tmp_path}\n')


def test_config_lists_the_shipped_configs_and_starts_with_the_model(capsys):
    main(['config'])
    listed = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert 'MSN' in listed['msn/vit_b'] and 'R-CNN' in listed['small_detection']
    main(['config', 'msn/vit_b'])
    assert capsys.readouterr().out.startswith('model = dict(')
