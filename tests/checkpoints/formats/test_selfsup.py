import argparse
import os
import sys

import pytest
import torch
from helpers import last_checkpoint

import selfsup
from selfsup import UserError
from selfsup.checkpoints.formats.selfsup import read_checkpoint, write_checkpoint


def test_a_checkpoint_is_plain_versioned_data(trained):
    contents = torch.load(trained / 'step_12.pth', weights_only=True)
    assert (contents['format'], contents['version']) == ('selfsup', 1)
    assert (contents['step'], contents['updates']) == (12, 12)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / 'step_1.pth'
    write_checkpoint(dict(step=1), path)
    with pytest.raises(UserError, match='Namespace'):
        write_checkpoint(dict(step=argparse.Namespace()), path)

    def fill_disk(contents, partial):
        partial.write_bytes(b'half')
        raise RuntimeError('file write failed')

    monkeypatch.setattr(torch, 'save', fill_disk)
    with pytest.raises(OSError, match='the disk is full'):
        write_checkpoint(dict(step=2), path)
    assert list(tmp_path.iterdir()) == [path]
    assert read_checkpoint(path)['step'] == 1


@pytest.mark.parametrize('share', [0, 0.001, 0.5, 0.999])
def test_a_cut_file_is_refused(trained, tmp_path, share):
    whole = (trained / 'step_12.pth').read_bytes()
    (tmp_path / 'cut.pth').write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UserError, match='truncated'):
        selfsup.load(tmp_path / 'cut.pth')


def test_a_pickle_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    torch.save(dict(format='selfsup', x=MakesFolder()), tmp_path / 'x.pth')
    with pytest.raises(UserError, match='more than tensors'):
        selfsup.load(tmp_path / 'x.pth')
    assert not (tmp_path / 'ran').exists()


@pytest.fixture
def load_edited(trained, tmp_path):
    def load(edit):
        contents = last_checkpoint(trained)
        edit(contents)
        torch.save(contents, tmp_path / 'edited.pth')
        return selfsup.load(tmp_path / 'edited.pth')

    return load


@pytest.mark.parametrize(
    'change',
    [
        dict(type='wave.open'),
        dict(type='wave'),
        dict(arch=dict(type='wave.open')),
        dict(_scope_='wave'),
        dict(type='MSN'),
        dict(type='timm.local-dir:wave'),
        dict(type='mmpretrain.HuggingFaceClassifier'),
        dict(type='mmpretrain.TIMMBackbone', model_name='local-dir:wave'),
        dict(type='mmpretrain.ResNet', norm_cfg=dict(type='wave.open')),
        dict(
            type='mmpretrain.VisionTransformer', patch_cfg=dict(conv_type='wave.open')
        ),
    ],
)
def test_nothing_that_a_checkpoint_names_is_imported(load_edited, monkeypatch, change):
    monkeypatch.delitem(sys.modules, 'wave', raising=False)

    def edit(contents):
        contents['encoder']['backbone'].update(change)
        contents['encoder']['imports'] = ['wave']

    with pytest.raises(UserError, match=r'not registered|_scope_|Backbone'):
        load_edited(edit)
    assert 'wave' not in sys.modules


def test_a_missing_tensor_or_a_newer_version_is_refused(load_edited):
    with pytest.raises(UserError, match=r'do not fit.*cls_token'):
        load_edited(lambda c: c['state_dict'].pop('teacher.branch.backbone.cls_token'))
    with pytest.raises(UserError, match='Upgrade'):
        load_edited(lambda c: c.update(version=2))
