import re
import shutil
import sys

import pytest
from helpers import QUICK, ROOT, assert_same_weights, quick_train, run

from selfsup.config import load_config

DIST_TRAIN = ('bash', ROOT / 'tools/dist_train.sh')


@pytest.mark.slow
def test_dist_train_matches_one_process(images, tmp_path):
    load_config('msn/tiny', QUICK).dump(tmp_path / 'small.py')
    options = ['--batch-size', 8, '--epochs', 1, '--precision', 'fp32']
    done = run(*DIST_TRAIN, 'small.py', 2, '--data', images, *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, '')
    assert done.stdout.count('Hardware: 2 × cpu') == 1
    (work_dir,) = (tmp_path / 'work_dirs').iterdir()
    alone = quick_train(images, tmp_path / 'alone', epochs=1)
    assert_same_weights(alone, work_dir, atol=1e-4)


@pytest.mark.parametrize(
    ('options', 'message'),
    [([], 'Pass --data'), (['--data', '.', '--batch-size', 2], 'bad.png is empty')],
    ids=['on all ranks', 'on one rank'],
)
@pytest.mark.slow
def test_a_mistake_is_told_once(tmp_path, options, message):
    (tmp_path / 'bad.png').touch()
    done = run(*DIST_TRAIN, 'configs/msn/vit_b.py', 2, *options, cwd=tmp_path)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ('folder', 'expected'),
    [
        ('.', r'pretrained +\d.*untrained.*raw pixels'),
        ('red', 'not measured.*rank.*->'),
    ],
)
@pytest.mark.slow
def test_the_quickstart_takes_folders_with_and_without_labels(
    images, tmp_path, folder, expected
):
    script = ROOT / 'tools/quickstart.py'
    done = run(sys.executable, script, images / folder, '--steps', 3, cwd=tmp_path)
    assert re.search(expected, done.stdout, re.DOTALL), done.stderr


@pytest.mark.slow
def test_the_quickstart_learns(tmp_path):
    done = run(sys.executable, ROOT / 'tools/quickstart.py', cwd=tmp_path)
    scores = {k: float(v) for k, v in re.findall(r'(\w+) +([\d.]+)%\n', done.stdout)}
    assert scores['pretrained'] > max(scores['untrained'] + 5, scores['pixels'])


@pytest.mark.slow
@pytest.mark.parametrize('source', ['wheel', 'git'])
def test_an_installed_package_trains_outside_the_checkout(images, tmp_path, source):
    pip, site = (sys.executable, '-m', 'pip'), tmp_path / 'site'
    package = f'git+file://{ROOT}'
    if source == 'wheel':
        clone = tmp_path / 'clone'
        run('git', 'clone', ROOT, clone)
        run(*pip, 'wheel', '--no-deps', '--wheel-dir', tmp_path, clone)
        shutil.rmtree(clone)
        (package,) = tmp_path.glob('*.whl')
    assert run(*pip, 'install', '--no-deps', '--target', site, package).returncode == 0
    outside = dict(cwd=tmp_path, env={'PYTHONPATH': str(site)})
    where = run(sys.executable, '-c', 'import selfsup; print(selfsup)', **outside)
    assert str(site) in where.stdout
    options = ['--data', images, '--batch-size', 8, '--epochs', 1]
    done = run(site / 'bin/selfsup', 'train', 'msn/tiny', *options, **outside)
    assert (tmp_path / 'work_dirs/msn_tiny/step_3.pth').exists(), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ('release', 'row'),
    [
        ('simsiam', 'linear probe +[\\d.]+ +68.1'),
        ('msn-b8', 'low-shot, 5 +[\\d.]+ +71.6'),
    ],
)
def test_the_papers_figure_is_printed_beside_ours(
    release, row, trained, hard, tmp_path
):
    for name, folder in zip(('train', 'val'), hard.values(), strict=True):
        (tmp_path / name).symlink_to(folder)
    script = ROOT / 'tools/benchmarks/official.py'
    done = run(
        sys.executable,
        script,
        release,
        trained,
        '--imagenet',
        '.',
        '--epochs',
        1,
        cwd=tmp_path,
    )
    assert re.search(row, done.stdout) and 'do not compare' in done.stdout, done.stderr
