"""What the shell scripts run, seen through programs that print their arguments."""

import shutil

import pytest
from helpers import ROOT, run


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{body}\n')
    path.chmod(0o755)


@pytest.fixture
def submit(tmp_path):
    program(tmp_path / 'sbatch', 'printf "%s\\n" "$@"')

    def with_variables(**env):
        command = ['bash', ROOT / 'tools/slurm_train.sh', 'gpu', 'job', 'msn/vit_b']
        return run(*command, cwd=tmp_path, env=env | dict(PATH='.:/usr/bin:/bin'))

    return with_variables


def test_sbatch_args_may_have_quotes_and_lines_and_stay_text(submit, tmp_path):
    text = '--comment "two words" \\\n --time 4:00:00\n--wckey \'$(touch ran)\' *'
    expected = '--comment\ntwo words\n--time\n4:00:00\n--wckey\n$(touch ran)\n*\n'
    assert expected in submit(SBATCH_ARGS=text).stdout
    assert not (tmp_path / 'ran').exists()
    unclosed = submit(SBATCH_ARGS='--comment "two')
    assert unclosed.returncode == 2 and 'not closed' in unclosed.stderr


@pytest.mark.parametrize(
    ('env', 'memory'),
    [
        ({}, ['80G']),
        (dict(GPUS='2'), ['32G']),
        (dict(MEM='200G'), ['200G']),
        (dict(MEM=''), []),
        (dict(SBATCH_ARGS='--mem-per-gpu=40G'), []),
    ],
)
def test_slurm_is_asked_for_memory_in_one_way(env, memory, submit):
    words = submit(**env).stdout.splitlines()
    assert 'msn/vit_b' in words
    assert [words[i + 1] for i, word in enumerate(words) if word == '--mem'] == memory


@pytest.mark.parametrize(
    ('conda', 'has_mmpretrain', 'chosen'),
    [
        (None, True, '.venv'),
        ('mine', False, 'conda'),
        ('base', True, 'conda'),
        ('base', False, '.venv'),
    ],
)
def test_an_active_conda_environment_comes_before_venv(
    conda, has_mmpretrain, chosen, tmp_path
):
    (tmp_path / 'tools').mkdir()
    script = shutil.copy(ROOT / 'tools/launch.sh', tmp_path / 'tools')
    for name in ('.venv', 'conda'):
        answer = f'[ "$1" != -c ] || exit {int(not has_mmpretrain)}'
        program(tmp_path / name / 'bin/python', f'{answer}\necho {name}')
    env = dict(PYTHON='', VIRTUAL_ENV='', CONDA_DEFAULT_ENV=conda or '')
    env['CONDA_PREFIX'] = str(tmp_path / 'conda') if conda else ''
    assert run('bash', script, 2, 'train', env=env).stdout.strip() == chosen
