"""`check` meets what `train` would. Its survey of files is in test_unreadable.py."""

import pytest
from helpers import QUICK, with_hook

import selfsup
from selfsup.engine import forecast


@pytest.fixture
def check(images, tmp_path):
    def with_options(options=None):
        how = dict(data=images, batch_size=8, seconds=0.1, out=tmp_path / 'views.jpg')
        return selfsup.check('msn/tiny', **how, cfg_options=QUICK | (options or {}))

    return with_options


@pytest.mark.parametrize('point', ['before_train', 'after_train_iter', 'after_train'])
def test_a_fault_in_the_real_loop_is_met(point, check):
    with pytest.raises(ZeroDivisionError):
        check(with_hook(**{point: lambda *_, **__: 1 / 0}))


def test_too_little_host_memory_is_a_problem(check, monkeypatch):
    assert not check()['problems']
    monkeypatch.setattr(forecast, 'free_host_memory', lambda: 0)
    found = check()
    assert found['host_needed_gb'] > found['host_free_gb']
    assert "host's memory will run out" in found['problems'][0]
