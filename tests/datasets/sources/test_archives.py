"""Tar, zip and parquet files, written by their own libraries."""

import shutil
import tarfile
import zipfile

import datasets
import numpy as np
import pyarrow
import pytest
import webdataset
from helpers import assert_same_weights, on_ranks, quick_train, with_hook
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.datasets.declared_splits import open_declared_splits
from selfsup.datasets.sources.build import open_dataset


def contents_of(images):
    """Each image's class name and bytes, in sorted order."""
    indices = range(len(images))
    return sorted(
        (images.label_text(n), images.encoded(n, images.path(n))) for n in indices
    )


def write_webdataset(images, folder):
    folder.mkdir()
    with webdataset.ShardWriter(
        f'{folder}/part-%03d.tar', maxcount=10, verbose=0
    ) as writer:
        for n in range(len(images)):
            sample = dict(
                png=images.encoded(n, images.path(n)), cls=int(images.labels[n])
            )
            writer.write({'__key__': f'{n:04}', **sample, 'seg.png': b'x', 'json': {}})
    return folder


def write_parquet(images, file):
    rows = dict(
        image=[
            dict(bytes=images.encoded(n, images.path(n)), path=None)
            for n in range(len(images))
        ],
        label=images.labels.tolist(),
    )
    features = dict(
        image=datasets.Image(), label=datasets.ClassLabel(names=images.classes)
    )
    file.parent.mkdir(exist_ok=True)
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(
        file, batch_size=7
    )
    return file


@pytest.mark.parametrize('kind', ['tar', 'zip', 'stored zip', 'parquet'])
def test_an_archive_has_the_images_and_classes_of_its_folder(kind, images, tmp_path):
    folder, file = ImageFolder(images), tmp_path / f'a.{kind.split()[-1]}'
    if kind == 'parquet':
        write_parquet(folder, file)
    elif kind == 'stored zip':
        with zipfile.ZipFile(file, 'w') as archive:
            for path in images.rglob('*.png'):
                archive.write(path, f'photos/{path.relative_to(images)}')
            archive.writestr('__MACOSX/photos/red/._0.png', b'x')
    else:
        shutil.make_archive(tmp_path / 'a', kind, images)
    assert contents_of(open_dataset(file)) == contents_of(folder)
    assert len(open_dataset(tmp_path)) == 24


def test_webdataset_shards(images, tmp_path):
    root = write_webdataset(folder := ImageFolder(images), tmp_path / 'shards')
    for path in (root, root / 'part-{000..002}.tar', root / 'part-*.tar'):
        ours = open_dataset(path)
        assert ours.classes == ['0', '1', '2'] and (ours.labels == folder.labels).all()
        assert all((ours.read(n) == folder.read(n)).all() for n in range(24))
    with pytest.raises(UserError, match=r'part-003\.tar, which does not exist'):
        open_dataset(root / 'part-{000..003}.tar')


@given(
    seed=st.integers(0, 999),
    compression=st.sampled_from(['none', 'snappy', 'zstd', 'gzip', 'lz4', 'brotli']),
    use_dictionary=st.booleans(),
    data_page_version=st.sampled_from(['1.0', '2.0']),
    row_group_size=st.sampled_from([3, 100]),
    write_batch_size=st.sampled_from([2, 1024]),
)
def test_parquet_is_read_however_pyarrow_writes_it(tmp_path_factory, seed, **options):
    rng = np.random.default_rng(seed)
    values = [
        rng.bytes(rng.integers(1, 90_000)) + b'header' * rng.integers(20_000)
        for _ in range(9)
    ]
    values += [values[2], None, values[0][:50], values[2]]
    file = tmp_path_factory.getbasetemp() / 'any.parquet'
    table = pyarrow.table(dict(text=['a'] * 13, jpg=values))
    parquet.write_table(table, file, data_page_size=50_000, **options)
    images = open_dataset(file)
    assert [images.encoded(n, '') for n in range(13)] == [x or b'' for x in values]


def test_snappy_parquet_reads_little_more_than_one_image(tmp_path):
    values = [np.random.default_rng(n).bytes(100_000) for n in range(100)]
    parquet.write_table(pyarrow.table(dict(image=values)), tmp_path / 'a.parquet')
    images, sizes = open_dataset(tmp_path / 'a.parquet'), []
    read = images.reader.read
    images.reader.read = lambda *place: sizes.append(place[2]) or read(*place)
    assert images.encoded(50, '') == values[50] and sum(sizes) < 200_000


def test_splits_in_archives(hard, tmp_path):
    train, val = (ImageFolder(folder) for folder in hard.values())
    write_parquet(train, tmp_path / 'hub/train-00000-of-00001.parquet')
    write_parquet(val, tmp_path / 'hub/validation-00000-of-00001.parquet')
    for name, folder in zip(('train', 'valid'), hard.values(), strict=True):
        shutil.copytree(folder, tmp_path / 'kaggle/set' / name)
    archive = shutil.make_archive(tmp_path / 'a', 'zip', tmp_path / 'kaggle')
    for root in (tmp_path / 'hub', archive):
        assert 'split' in open_dataset(root).unlabelled_because
        found = [contents_of(each.images) for each in open_declared_splits(root)]
        assert found == [contents_of(train), contents_of(val)]
    assert contents_of(open_dataset(f'{archive}/set/valid')) == contents_of(val)


def test_damaged_archives_are_refused(images, tmp_path):
    whole = {
        'tar': shutil.make_archive(tmp_path / 'a', 'tar', images),
        'zip': shutil.make_archive(tmp_path / 'a', 'zip', images),
        'parquet': write_parquet(ImageFolder(images), tmp_path / 'a.parquet'),
    }
    with tarfile.open(whole['tar']) as archive:
        between_members = archive.getmembers()[9].offset
    for suffix in whole:
        for size in (between_members, between_members + 2000):
            cut = tmp_path / f'cut.{suffix}'
            cut.write_bytes((tmp_path / f'a.{suffix}').read_bytes()[:size])
            with pytest.raises(UserError, match=f'cut.{suffix} is truncated'):
                open_dataset(cut)
    with pytest.raises(UserError, match='compressed as a whole'):
        open_dataset(shutil.make_archive(tmp_path / 'b', 'gztar', images))


@pytest.mark.parametrize('kind', ['tar', 'parquet'])
@pytest.mark.slow
def test_a_run_on_archives_resumes_exactly_on_two_ranks(
    kind, images, tmp_path, float64
):
    write = write_webdataset if kind == 'tar' else write_parquet
    data = write(
        ImageFolder(images), tmp_path / ('data' if kind == 'tar' else 'a.parquet')
    )

    def stop(self, runner, **_):
        runner.train_loop.stop_training = runner.iter == 1

    options = {'train_dataloader.num_workers': 1, 'train_dataloader.cache_gb': 0}
    quick_train(data, tmp_path / 'broken', options | with_hook(after_train_iter=stop))
    on_ranks(2, tmp_path, lambda: quick_train(data, tmp_path / 'broken', resume=True))
    assert_same_weights(
        quick_train(images, tmp_path / 'loose'), tmp_path / 'broken', 1e-7
    )
