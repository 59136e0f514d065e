import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import on_ranks, save, stream_of
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dist import get_rank

from selfsup import UserError
from selfsup.datasets import EpochSampler, ImageFolder
from selfsup.datasets.loader.cache import DecodedCache
from selfsup.datasets.loader.workers import map_in_workers
from selfsup.distributed.host_group import gather_objects
from selfsup.distributed.node_memory import build_once_per_node


def noise(results):
    """Stands for other libraries' transforms, which use NumPy's or torch's seed."""
    shift = np.random.randint(9) + int(torch.randint(9, ()))
    return results | dict(img=results['img'] + np.uint8(shift))


def stream(root, seed=0, crop=True, **options):
    steps = [dict(type='RandomResizedCrop', size=8), noise] if crop else []
    views = dict(a=dict(transforms=steps), b=dict(transforms=steps, count=3))
    options = dict(batch_size=6, num_workers=0) | options
    return stream_of(views, root, seed, **options)


def assert_equal(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 5))
def test_an_epoch_draws_no_image_twice(size, batch_size, epoch):
    sampler = EpochSampler(size + batch_size - 1, batch_size, seed=1, epochs=1)
    steps = range(
        epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch
    )
    drawn = np.concatenate([sampler.batch(step) for step in steps])
    assert len(set(drawn)) == len(drawn) > sampler.size - batch_size


def test_workers_cache_and_starting_point_do_not_change_the_stream(images):
    everything = [*map(vars, stream(images, cache_gb=0).batches(range(10)))]
    rest = [*map(vars, stream(images, num_workers=2).batches(range(3, 10)))]
    assert_equal(rest, everything[3:])


def test_seed_and_epoch_change_order_and_augmentation(images):
    first, second = stream(images, batch_size=24).batches(range(2))
    (other,) = stream(images, seed=1, batch_size=24).batches(range(1))
    for batch in (second, other):
        assert not torch.equal(batch.index, first.index)
        crops = [b.images['a'][0, b.index.argsort()] for b in (first, batch)]
        assert (crops[0] != crops[1]).flatten(1).any(1).all()
    seeds = [s.flatten() for b in (first, second, other) for s in b.seeds.values()]
    assert len(torch.cat(seeds).unique()) == 3 * 24 * 4


def test_crops_line_up_with_their_index_and_label(images):
    (batch,) = stream(images, crop=False).batches(range(1))
    folder = ImageFolder(images)
    expected = torch.from_numpy(np.stack([folder.read(i) for i in batch.index]))
    assert_equal(batch.images['b'], expected.expand(3, -1, -1, -1, -1))
    assert batch.label.tolist() == (batch.index // 8).tolist()


def test_ranks_split_the_same_global_batch(images, tmp_path):
    (whole,) = stream(images).batches(range(5, 6))

    def check():
        (mine,) = stream(images).batches(range(5, 6))
        assert_equal(mine.index, whole.index[get_rank() :: 3])
        for key in ('images', 'seeds'):
            assert_equal(
                vars(mine)[key]['b'], vars(whole)[key]['b'][:, get_rank() :: 3]
            )

    on_ranks(3, tmp_path, check)


def test_one_workers_decoding_serves_the_whole_node(images, tmp_path, monkeypatch):
    monkeypatch.delattr('os.memfd_create', raising=False)  # as in conda's Python
    root = shutil.copytree(images, tmp_path / 'copy')
    expected = ImageFolder(images).read(5)

    def check():
        folder = build_once_per_node(lambda: ImageFolder(root))
        cache = DecodedCache(folder, budget=10**6)
        if get_rank() == 1:
            list(map_in_workers(lambda i: cache.read(i).shape, range(24), workers=2))
            shutil.rmtree(root)
            folder.labels[0] = 77
        gather_objects(None)
        assert (cache.read(5) == expected).all()
        assert folder.labels[0] == 77

    on_ranks(2, tmp_path, check)


def test_the_cache_keeps_to_its_budget(images):
    folder = ImageFolder(images)
    cache = DecodedCache(folder, budget=50_000)
    for index in [*range(24)] * 2:
        assert (cache.read(index) == folder.read(index)).all()
    assert 40_000 < cache.used_bytes <= 50_000
    assert not stream(images, cache_gb=1e-4).cached


def test_data_that_vanishes_under_a_worker_gives_a_plain_message(images, tmp_path):
    root = shutil.copytree(images, tmp_path / 'copy')
    batches = stream(root, num_workers=1, cache_gb=0).batches(range(4))
    shutil.rmtree(root)
    with pytest.raises(
        UserError, match=r'^50 images in a row[^\n]*png cannot be read[^\n]*$'
    ):
        list(batches)


def test_a_large_photograph_gives_the_views_that_it_would_whole(tmp_path, monkeypatch):
    grain = np.random.default_rng(0).integers(0, 255, (150, 200, 3), np.uint8)
    save(tmp_path / 'a.jpg', cv2.resize(grain, (2000, 1500)))
    crop = dict(type='RandomResizedCrop', size=128, interpolation='bicubic')
    views, scales = dict(a=dict(transforms=[crop], count=2)), set()

    def batches(**options):
        source = stream_of(
            views, tmp_path, epochs=9, batch_size=1, num_workers=0, **options
        )
        return torch.cat([b.images['a'] for b in source.batches(range(9))]).float()

    reduced = batches()
    assert_equal(batches(cache_gb=0), reduced)
    original = cv2.imdecode

    def full_size(data, flags):
        scales.add(len(original(data, flags)))
        return original(data, cv2.IMREAD_COLOR_RGB)

    monkeypatch.setattr(cv2, 'imdecode', full_size)
    expected = batches()
    assert {375, 750} <= scales and (
        reduced - expected
    ).abs().mean() < 0.3 * expected.std()
    assert reduced.diff(dim=2).std() > 0.9 * expected.diff(dim=2).std()  # as sharp
