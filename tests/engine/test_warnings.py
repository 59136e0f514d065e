"""Runs that would waste days say so in their first lines."""

import os
import re
import resource
import signal

import psutil
import pytest
from helpers import METHODS, build_small, log_of, quick_train, train_small, with_hook
from torch.multiprocessing import start_processes

from selfsup.config import load_config, shipped_configs
from selfsup.datasets import ImageFolder
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.engine.view_check import views_too_alike
from selfsup.errors import LoaderFailed
from selfsup.transforms import MultiView, Preprocess

FLIP, JITTER = (
    dict(type='RandomFlip'),
    dict(type='ColorJitter', brightness=0.4, contrast=0.4),
)


@pytest.mark.parametrize(
    ('transforms', 'words'),
    [([], 'identical'), ([FLIP], 'too alike'), ([FLIP, JITTER], 'too alike')],
)
def test_views_without_a_crop_are_too_easy(transforms, words, images, tmp_path):
    options = {f'views.view{n}.transforms': transforms for n in (1, 2)}
    log = log_of(train_small('simsiam/tiny', images, tmp_path, options, epochs=0.4))
    assert re.search(f'WARNING.*The views of an image are {words}', log)


@pytest.mark.slow
@pytest.mark.parametrize('method', METHODS)
def test_shipped_views_are_not_too_alike(method, images):
    for name in (each for each in shipped_configs() if each.startswith(f'{method}/')):
        views = MultiView(load_config(name).views)
        samples = SampleMaker(ImageFolder(images), views, Preprocess())
        assert views_too_alike(samples) is None, name


def test_simsiam_warns_of_the_batch_at_which_its_paper_fails():
    warnings = build_small('simsiam/resnet50').warnings
    assert [
        len([*warnings(*run)]) for run in [(4096, 'SGD'), (2048, 'SGD'), (4096, 'LARS')]
    ] == [1, 0, 0]


def test_pic_says_what_its_table_costs():
    lines = list(build_small('pic/tiny', images=100_000).describe())
    assert f'Table of 100,000 classes: {100_000 * 2 * 6 * 4 / 1e6} MB' in lines[-1]


def test_a_killed_worker_gets_a_message(images, tmp_path):
    def kill(self, runner, **step):
        if runner.iter == 1:
            os.kill(psutil.Process().children()[-1].pid, signal.SIGKILL)

    def train(rank):
        options = {'train_dataloader.num_workers': 1} | with_hook(after_train_iter=kill)
        with pytest.raises(LoaderFailed, match=r'memory.*--resume'):
            quick_train(images, tmp_path, options, epochs=50)

    start_processes(train, start_method='fork')


def test_a_small_set_maps_little_memory(images, tmp_path):
    def train(rank):
        room = psutil.Process().memory_info().vms + 2 * 10**9
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        assert 'kept in memory' in log_of(quick_train(images, tmp_path, epochs=1))

    start_processes(train, start_method='fork')
