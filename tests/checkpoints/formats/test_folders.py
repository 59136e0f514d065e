"""Sharded model folders, on a disk and on the Hub."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from foreign_weights import VIT, check, check_sizes, resnet
from helpers import scrambled

import selfsup
from selfsup import UserError

INDEX = 'model.safetensors.index.json'


@pytest.fixture
def sharded(tmp_path):
    """Save a ViT in several shards, and return the folder and its features."""
    config = transformers.ViTConfig(**VIT, intermediate_size=24)
    model = scrambled(transformers.ViTModel(config))
    model.save_pretrained(folder := tmp_path / 'model', max_shard_size='8KB')
    assert len(list(folder.glob('*.safetensors'))) > 1
    return folder, lambda x: model(x, interpolate_pos_encoding=True)[0][:, 0]


def test_a_sharded_folder(sharded):
    folder, features = sharded
    check_sizes(folder, features)
    check(folder / INDEX, features)


def test_the_hub_is_asked_only_for_configs_and_weights(sharded, tmp_path, monkeypatch):
    (remote, features), cache = sharded, tmp_path / 'cache'
    cache.mkdir()
    (remote / 'modeling.py').touch()

    def download(name, revision, allow_patterns, tqdm_class):
        for file in allow_patterns:
            if (remote / file).exists():
                shutil.copy(remote / file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, 'snapshot_download', download)
    check('hf:someone/vit', features)
    assert not (cache / 'modeling.py').exists()


def test_shards_without_a_config(tmp_path):
    network = resnet()
    huggingface_hub.save_torch_model(network, tmp_path, max_shard_size='10MB')
    assert (tmp_path / INDEX).exists()
    check(tmp_path, network)


def test_missing_or_wrong_shards_are_named(tmp_path):
    torch.save({}, tmp_path / 'empty.bin')
    for shards, message in [
        (dict(x='absent.bin'), 'absent.bin, which is not in the same folder'),
        (dict(x='empty.bin'), 'empty.bin lacks x'),
        (dict(x='../empty.bin'), 'not a plain file name'),
        ([], 'not an index'),
    ]:
        (tmp_path / INDEX).write_text(json.dumps(dict(weight_map=shards)))
        with pytest.raises(UserError, match=message):
            selfsup.load(tmp_path)
