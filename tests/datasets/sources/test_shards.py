import shutil

import numpy as np
import pyarrow
import pytest
from helpers import ROOT, assert_same_weights, picture, quick_train

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.datasets import ImageFolder
from selfsup.datasets.sources import shards
from selfsup.datasets.sources.build import open_dataset
from selfsup.errors import Unreadable


@pytest.fixture
def packed(images, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, '_BATCH_BYTES', 15_000)
    main(['pack', str(images), '--out', str(tmp_path / 'packed'), '--shard-gb', '5e-5'])
    return tmp_path / 'packed'


def test_shards_hold_the_files_unchanged_and_in_order(images, packed):
    folder, ours = ImageFolder(images), open_dataset(packed)
    assert len(ours.files) > 2 and ours.identity() == folder.identity()
    assert ours.classes == folder.classes and (ours.labels == folder.labels).all()
    rows = [
        row
        for f in ours.files
        for row in pyarrow.ipc.open_stream(f).read_all().to_pylist()
    ]
    for index in np.random.default_rng(0).permutation(24):
        image = rows[index]['image']
        assert image['bytes'] == (images / image['path']).read_bytes()
        assert (ours.read(index) == folder.read(index)).all()


def test_a_run_moves_from_a_folder_to_its_shards(images, packed, tmp_path):
    options = {'train_dataloader.num_workers': 2, 'train_dataloader.cache_gb': 0}
    whole = quick_train(images, tmp_path / 'whole')
    moved = shutil.copytree(whole, tmp_path / 'moved')
    (moved / 'step_6.pth').unlink()
    assert_same_weights(whole, quick_train(packed, moved, options, resume=True), atol=0)


def test_damage_is_named(images, packed):
    ours = open_dataset(packed)
    last = ours.files[-1]
    last.write_bytes(last.read_bytes()[:-3000])
    with pytest.raises(Unreadable, match=r'packed/red/7\.png .*truncated'):
        ours.read(23)
    with pytest.raises(UserError, match=f'{last} is truncated'):
        open_dataset(packed)
    last.unlink()
    with pytest.raises(UserError, match=rf'has \d of {len(ours.files)} shards'):
        open_dataset(packed)
    with pytest.raises(UserError, match='exists'):
        selfsup.pack(images, packed)


def test_version_1_opens_and_a_later_one_is_refused(monkeypatch):
    stored = open_dataset(ROOT / 'tests/assets/shards_1')
    assert (stored.classes, stored.labels.tolist()) == (['a', 'b'], [0, 1])
    assert (stored.read(1) == picture(1, 8, 8)).all()
    monkeypatch.setattr(shards, 'VERSION', 0)
    with pytest.raises(UserError, match='Upgrade selfsup'):
        open_dataset(stored.root)
