"""`micro_batch='auto'` on simulated cards that run out of memory as real ones do."""

import re
import shutil

import pytest
import torch
from helpers import (
    METHODS,
    SMALL_VIT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    train_small,
    with_hook,
    write_classes,
)

SGD = {
    'optim_wrapper.optimizer': dict(type='SGD', lr=0.01, momentum=0.9),
    'default_hooks.monitor': None,
    'micro_batch': 'auto',
}
VIT = {f'views.{name}.transforms.0.size': 64 for name in ('target', 'anchor')} | {
    'views.focal.transforms.0.size': 32,
    'model.backbone': dict(arch=SMALL_VIT, patch_size=4, img_size=64),
}
RESNET = {f'views.view{n}.transforms.0.size': 48 for n in (1, 2)} | {
    'model.backbone': dict(depth=10, width=1 / 8, cifar_stem=True)
}


@pytest.fixture(scope='module')
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp('data'), per_class=16)


@pytest.fixture
def train_on(simulated, data, tmp_path):
    """Train two steps of 24 images on a card of some MB, and return the work dir."""

    def train(megabytes, config, options, ranks=1, name=None):
        work_dir = tmp_path / (name or f'{megabytes}_{ranks}')
        how = dict(batch_size=24, epochs=1, resume=True)
        simulated.run(
            lambda: train_small(config, data, work_dir, SGD | options, **how),
            ranks,
            memory=int(megabytes * 1e6),
        )
        return work_dir

    return train


def chunk_of(work_dir):
    return int(re.search(r'chunks of up to (\d+)', log_of(work_dir))[1])


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.slow
def test_the_prediction_is_close_to_the_real_peak(method, simulated, data, tmp_path):
    def check():
        from simulated_cuda import GPU

        def start(self, runner, **step):
            torch.cuda.reset_peak_memory_stats()

        def compare(self, runner, **step):
            if runner.iter == 1:  # The optimizer now has its state.
                assert 0.9 < runner.setup.chunking.needed_bytes / GPU.peak < 1.2

        hook = with_hook(before_train_iter=start, after_train_iter=compare)
        how = dict(batch_size=24, epochs=1.5)
        train_small(f'{method}/tiny', data, tmp_path, SGD | hook, **how)

    simulated.run(check)


@pytest.mark.slow
def test_a_vit_gets_the_largest_chunks_that_fit_and_the_same_weights(train_on):
    large, small = (train_on(size, 'msn/vit_b', VIT) for size in (1000, 30))
    assert 'chunks' not in log_of(large) and 1 < chunk_of(small) < 24
    assert_same_weights(large, small, atol=1e-5)
    with pytest.raises(Exception, match='ran out of memory'):
        train_on(30, 'msn/vit_b', VIT | {'micro_batch': 2 * chunk_of(small)}, name='x')


@pytest.mark.slow
def test_ranks_take_the_chunks_of_the_smallest_card(simulated, data, tmp_path):
    def train():
        from simulated_cuda import GPU

        GPU.memory = [10**9, 20 * 10**6][GPU.index]
        train_small('msn/vit_b', data, tmp_path, SGD | VIT, batch_size=24, epochs=0.5)

    simulated.run(train, ranks=2)
    assert chunk_of(tmp_path) < 12


@pytest.mark.slow
@pytest.mark.parametrize(('ranks', 'sizes'), [(1, (1000, 35, 22)), (2, (1000, 20, 12))])
def test_batch_norm_keeps_its_group_on_every_card(ranks, sizes, train_on):
    runs = [train_on(size, 'byol/resnet50', RESNET, ranks) for size in sizes]
    ways = [re.search(r'per rank(.*); the', log_of(each))[1] for each in runs]
    by_view = ', backbone recomputed view by view'
    assert ways == ['', by_view, f'{by_view} and block by block']
    for each in runs:
        assert last_checkpoint(each)['norm_group'] == 24
        assert_same_weights(runs[0], each, atol=1e-4)


@pytest.mark.slow
def test_a_group_that_cannot_fit_is_not_changed_in_silence(train_on):
    with pytest.raises(Exception, match=r'micro_batch=12.*then sees fewer images'):
        train_on(12, 'byol/resnet50', RESNET)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_stored_group_on_another_card(train_on, tmp_path):
    every_step = {'default_hooks.checkpoint.minutes': 0}
    first = train_on(1000, 'byol/resnet50', RESNET | every_step | {'micro_batch': 6}, 2)
    (shutil.copytree(first, tmp_path / 'moved') / 'step_2.pth').unlink()
    moved = train_on(30, 'byol/resnet50', RESNET | {'micro_batch': 'auto'}, 1, 'moved')
    assert 'chunks of up to 12' in log_of(moved)
    assert_same_weights(first, moved, atol=1e-4)
