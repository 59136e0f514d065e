import functools
import os
import random
from importlib.util import find_spec
from pathlib import Path

# MMEngine asks for a GPU as it is imported. Asking CUDA itself would bar the forked
# processes of the GPU tests from using it.
os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'

import pytest
import torch
from gpu_runner import Gpus
from helpers import quick_train, run, write_classes

import selfsup
from selfsup.environment import prepare_mmpretrain
from selfsup.transforms import Preprocess

if find_spec('hypothesis'):  # tests/gpu also runs on images that have only pytest.
    from hypothesis import settings

    settings.register_profile('quick', max_examples=40, deadline=None, derandomize=True)
    settings.load_profile('quick')


def pytest_configure(config):
    prepare_mmpretrain()  # The tests import it too.
    torch.set_num_threads(1)  # A forked rank would hang on its parent's thread pool.
    if config.option.markexpr != 'gpu':
        os.environ['CUDA_VISIBLE_DEVICES'] = ''
        # After an ONNX export, a first backward would start threads that bar forking.
        (2 * torch.ones((), requires_grad=True)).backward()


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr != 'gpu':  # `-m slow` must not pick a slow GPU test.
        on_gpu = [item for item in items if item.get_closest_marker('gpu')]
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if item not in on_gpu]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=['simulated', pytest.param('real', marks=pytest.mark.gpu)])
def gpus(request):
    """The simulated GPU by default, and real ones with `-m gpu`."""
    return Gpus(simulated=request.param == 'simulated')


@pytest.fixture
def simulated():
    return Gpus(simulated=True)


@pytest.fixture
def real():
    return Gpus(simulated=False)


@pytest.fixture
def float64(monkeypatch):
    """Run all in float64, where rounding cannot hide a fault or tip a ReLU over."""
    normalize = Preprocess.normalize
    monkeypatch.setattr(
        Preprocess, 'normalize', lambda *inputs: normalize(*inputs).double()
    )
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope='session')
def images(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp('images'), per_class=8)


@pytest.fixture(scope='session')
def hard(tmp_path_factory):
    """45 and 35 images whose classes overlap, so that scores tell classifiers apart."""
    train, val = (tmp_path_factory.mktemp(name) for name in ('train', 'val'))
    write_classes(train, per_class=15, seed=2, lean=16)
    write_classes(val, per_class=12, seed=3, lean=16)
    (val / 'red' / '0.png').unlink()
    return dict(data=train, val_data=val)


@pytest.fixture(scope='session')
def trained(images, tmp_path_factory):
    """A finished run, whose teacher and online network differ. Do not change it."""
    options = {'default_hooks.checkpoint.max_keep_ckpts': None}
    return quick_train(images, tmp_path_factory.mktemp('trained'), options, epochs=4)


@pytest.fixture(scope='session')
def environment():
    """Run Python in one of the environments of tools/downstream/check.sh."""

    def named(name):
        def call(*arguments, **options):
            done = run(call.python, *arguments, **options)
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
            return done.stdout

        call.python = Path(os.environ['SELFSUP_ENVS'], name, 'bin', 'python')
        return call

    return named


@pytest.fixture(scope='session')
def pretrained(images, tmp_path_factory):
    """Give WEIGHTS: 'our resnet' and 'our vit' are full-size, and briefly trained."""

    @functools.cache
    def named(name):
        configs = {'our resnet': 'simsiam/resnet50', 'our vit': 'msn/vit_s'}
        if name not in configs:
            return name
        how = dict(
            data=images,
            batch_size=4,
            epochs=0.5,
            work_dir=tmp_path_factory.mktemp('full'),
        )
        return selfsup.train(
            configs[name], **how, cfg_options={'default_hooks.monitor': None}
        )

    return named
