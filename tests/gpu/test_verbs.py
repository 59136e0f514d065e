"""The verbs that compute, on a GPU. `transfer` is in tests/evaluation/transfer."""

from importlib.util import find_spec

import numpy as np
import pytest
from helpers import PROTOCOLS, quick_train, train_small

import selfsup

QUICK_PROTOCOLS = {name: dict(options) for name, options in PROTOCOLS.items()}
QUICK_PROTOCOLS['lowshot']['mask_ratio'] = 0.5
for name in ('linear', 'finetune'):
    QUICK_PROTOCOLS[name] |= dict(epochs=1, compile=False)
# mmpretrain's models need einops, and an offline image may lack it.
if find_spec('einops'):
    QUICK_PROTOCOLS['finetune']['batch_augments'] = [dict(type='Mixup', alpha=1.0)]


@pytest.mark.slow
def test_every_verb_runs(gpus, images, hard, tmp_path, monkeypatch):
    def check():
        options = {'compile': False, 'default_hooks.monitor.probe': True}
        options['micro_batch'] = 'auto'
        run = quick_train(
            hard['data'], 'run', options, val_data=hard['val_data'], epochs=1
        )
        for protocol, options in QUICK_PROTOCOLS.items():
            result = selfsup.evaluate(protocol, run, **hard, cfg_options=options)
            assert 0 <= result['top1'] <= 100
        assert selfsup.evaluate('masking', run, **hard)['similarity']
        selfsup.evaluate('saliency', run, **hard, compare='random:msn/tiny')
        assert 'kNN' in selfsup.report(run).read_text()

        found = selfsup.check('byol/tiny', data=images, batch_size=8, seconds=1)
        assert not found['problems'] and found['needed_gb'] > 0

        selfsup.convert(run, to='selfsup', out='backbone.pth')
        options = dict(batch_size=5, num_workers=2)
        rows = selfsup.embed(
            'backbone.pth', images, precision='fp32', cfg_options=options
        )
        np.save('features.npy', rows['features'])

    monkeypatch.chdir(tmp_path)
    gpus.run(check)
    gpus.on_cpu(
        lambda: np.testing.assert_allclose(
            np.load('features.npy'),
            selfsup.embed('run', images, precision='fp32')['features'],
            atol=1e-3,
        )
    )


@pytest.mark.slow
def test_adapting_and_distilling_run(gpus, hard, tmp_path, monkeypatch):
    def check():
        options = {'compile': False, 'model.backbone': {}}
        how = dict(init='random:msn/tiny', image_size=32, epochs=1)
        for data in (hard['data'], hard['data'] / 'red'):  # with and without labels
            run = train_small('simclr/adapt', data, data.name, options, **how)
            assert selfsup.load(run, branch='trained').out_channels
        train_small('distill/adapt', hard['data'], 'small', options, teacher=run, **how)
        assert 'Mistakes' in selfsup.report('small', **hard).read_text()

    monkeypatch.chdir(tmp_path)
    gpus.run(check)
