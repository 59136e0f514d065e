"""No verb loses a file, overwrites an input, or passes off a partial result."""

import os
import resource
import shutil
import signal

import pytest
import torch
from helpers import (
    QUICK,
    last_checkpoint,
    log_of,
    picture,
    quick_train,
    save,
    with_hook,
)
from torch.multiprocessing import ProcessExitedException, start_processes

import selfsup
from selfsup import UserError
from selfsup.errors import Stopped
from selfsup.fileio import atomic_new_path, write_atomic

NO_WORKERS = dict(num_workers=0)


def in_a_process(function):
    start_processes(lambda rank: function(), start_method='fork')


def test_a_lone_best_checkpoint_is_a_run(hard, tmp_path):
    quick_train(**hard, work_dir=tmp_path)
    for path in tmp_path.glob('step_*'):
        path.unlink()
    before = (tmp_path / 'best.pth').read_bytes()
    with pytest.raises(UserError, match='already holds a run'):
        quick_train(**hard, work_dir=tmp_path, seed=1)
    quick_train(hard['data'], tmp_path, val_data=hard['data'], resume=True)
    assert (tmp_path / 'best_1.pth').read_bytes() == before


def test_checkpoints_that_a_start_kept_outlast_later_starts(images, tmp_path):
    def train(last_step, options):
        def stop(self, runner, **step):
            if runner.iter == last_step:
                os.kill(os.getpid(), signal.SIGUSR1)

        options |= with_hook(after_train_iter=stop)
        with pytest.raises(Stopped):
            quick_train(images, tmp_path, options, epochs=9, resume=True)

    train(8, {'default_hooks.checkpoint.max_keep_ckpts': None})
    train(14, {})
    train(23, {})
    steps = sorted(int(path.stem[5:]) for path in tmp_path.glob('step_*'))
    assert steps == [3, 6, 9, 21, 24]


def test_a_start_in_the_work_dir_is_not_replaced(trained, images, tmp_path):
    shutil.copy(trained / 'step_12.pth', start := tmp_path / 'init.pth')
    before = start.read_bytes()
    with pytest.raises(UserError, match=r'would replace .*init\.pth'):
        quick_train(images, tmp_path, init=trained / 'step_3.pth')
    quick_train(images, tmp_path, init=start, epochs=1)
    assert start.read_bytes() == before


def test_a_work_dir_never_becomes_or_hides_data(images, tmp_path):
    data = shutil.copytree(images, tmp_path / 'data')
    for work_dir in (data, data / 'red'):
        with pytest.raises(UserError, match='holds data of'):
            quick_train(data, work_dir)
    options = dict(lr=[0.1, 1], epochs=1, holdout=0.3) | NO_WORKERS
    for number in range(6):
        save(
            tmp_path / f'val/{["red", "blue"][number % 2]}/{number}.png',
            picture(number),
        )
    how = dict(
        data=data,
        val_data=tmp_path / 'val',
        work_dir=data / 'sweep',
        cfg_options=options,
    )
    for _ in range(2):
        result = selfsup.evaluate('finetune', 'random:byol/tiny', **how, resume=True)
        assert (result['data']['images'], result['data']['classes']) == (24, 3)


def test_inputs_and_unnamed_files_are_not_written_over(trained, hard, tmp_path):
    data = shutil.copytree(hard['data'], tmp_path / 'data')
    sets = dict(data=data, val_data=hard['val_data'], cfg_options=NO_WORKERS)
    (data / 'labels.json').write_text('{}')
    with pytest.raises(UserError, match='which is an input'):
        selfsup.evaluate('knn', trained, **sets, out=data / 'labels.json')
    for _ in range(2):  # Its own result may be renewed.
        selfsup.evaluate('knn', trained, **sets, out=data / 'knn.json')
    with pytest.raises(UserError, match='which is an input'):
        selfsup.check(
            'msn/tiny', data=data, out=data / 'red/views.jpg', cfg_options=QUICK
        )
    photo = save(tmp_path / 'trip.jpg', picture(0))
    with pytest.raises(UserError, match=r'would replace .*trip\.jpg'):
        selfsup.evaluate(
            'saliency', trained, **sets, compare=trained, out=photo.with_suffix('.json')
        )


@pytest.mark.parametrize('verb', ['embed', 'pack', 'eval'])
@pytest.mark.parametrize(
    ('gone', 'message'),
    [('*/[1-9]*', '42 of 45'), ('red/[0-5].png', "6 of the 15 images of 'red'")],
)
def test_too_many_missing_files_are_an_error(
    verb, gone, message, trained, hard, tmp_path
):
    data = shutil.copytree(hard['data'], tmp_path / 'data')
    listed = tmp_path / 'list.txt'
    listed.write_text(
        ''.join(f'{f} {f.parent.name}\n' for f in sorted(data.glob('*/*')))
    )
    for file in data.glob(gone):
        file.unlink()
    (out := tmp_path / 'f.npz').write_text('earlier')
    with pytest.raises(UserError, match=message):
        if verb == 'embed':
            selfsup.embed(trained, listed, out, cfg_options=NO_WORKERS)
        elif verb == 'pack':
            selfsup.pack(listed, tmp_path / 'shards')
        else:
            selfsup.evaluate('knn', trained, data=listed, val_data=hard['val_data'])
    assert out.read_text() == 'earlier'
    assert {path.name for path in tmp_path.iterdir()} == {'data', 'list.txt', 'f.npz'}


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_leaves_no_hidden_copy_for_long(number, tmp_path):
    def die():
        with atomic_new_path(tmp_path / 'out') as draft:
            draft.write_text('half')
            os.kill(os.getpid(), number)

    with pytest.raises(ProcessExitedException):
        in_a_process(die)
    assert any(tmp_path.iterdir()) == (number == signal.SIGKILL)
    with atomic_new_path(tmp_path / 'out') as draft:
        draft.mkdir()
    (tmp_path / '.f.npz.99999999.partial').touch()
    write_atomic(tmp_path / 'f.npz', b'whole')
    assert {path.name for path in tmp_path.iterdir()} == {'out', 'f.npz'}


def test_two_commands_do_not_share_a_draft(tmp_path):
    def second():
        with (
            pytest.raises(UserError, match='Another command'),
            atomic_new_path(tmp_path / 'out'),
        ):
            pass

    with atomic_new_path(tmp_path / 'out') as draft:
        draft.write_text('first')
        in_a_process(second)
    assert (tmp_path / 'out').read_text() == 'first'


@pytest.mark.parametrize(
    ('to', 'name'), [('timm', 'x'), ('torchvision', 'x.pth'), ('detectron2', 'x.pkl')]
)
def test_a_write_that_fails_is_told_as_that(to, name, tmp_path):
    def convert():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        with pytest.raises(OSError, match=r'disk is full|too large'):
            selfsup.convert('random:simsiam/resnet50', to, tmp_path / name)

    in_a_process(convert)
    assert not any(tmp_path.iterdir())


def test_a_resume_notices_other_pictures_and_labels(hard, tmp_path):
    data = shutil.copytree(hard['data'], tmp_path / 'data')
    listed = tmp_path / 'list.txt'
    listed.write_text(
        text := ''.join(f'{f} {f.parent.name}\n' for f in sorted(data.glob('*/*')))
    )

    def pretrain():
        return quick_train(listed, tmp_path / 'run', epochs=0.4, resume=True)

    def probe():
        how = dict(work_dir=tmp_path / 'probe', resume=True, epochs=1)
        how |= dict(
            data=listed, val_data=hard['val_data'], cfg_options=dict(lr=1) | NO_WORKERS
        )
        selfsup.evaluate('linear', 'random:byol/tiny', **how)

    for job in (pretrain, probe):
        job()
        listed.write_text(text.replace('png red', 'png blue', 1))
        with pytest.raises(UserError, match='labels or annotations have changed'):
            job()
        listed.write_text(text)
    save(data / 'red/7.png', picture(7))
    assert 'red/7.png has changed since' in log_of(pretrain())
    with pytest.raises(UserError, match='different contents'):
        probe()
    save(data / 'red/8.png', picture(8))
    with pytest.raises(UserError, match='different contents'):
        pretrain()


def test_a_collapse_is_told_wherever_the_weights_go(trained, tmp_path, capsys):
    checkpoint = dict(last_checkpoint(trained), collapse=['the embeddings are alike'])
    assert last_checkpoint(trained)['collapse'] is not None
    torch.save(checkpoint, tmp_path / 'step_12.pth')
    selfsup.convert(tmp_path, 'selfsup', tmp_path / 'out.pth')
    said = capsys.readouterr()
    assert 'had collapsed: the embeddings are alike' in said.err
    assert 'only the backbone' in said.out
    selfsup.load(tmp_path / 'out.pth')
    assert 'had collapsed' in capsys.readouterr().err


def test_a_report_without_its_labels_keeps_the_one_that_had_them(hard, tmp_path):
    val = shutil.copytree(hard['val_data'], tmp_path / 'val')
    run = quick_train(hard['data'] / 'red', tmp_path / 'run', val_data=val)
    whole = selfsup.report(run, cfg_options=NO_WORKERS).read_text()
    shutil.rmtree(val)
    selfsup.report(run, cfg_options=NO_WORKERS)
    assert (run / 'report_1.html').read_text() == whole
