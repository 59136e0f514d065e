"""The files are laid out as in the kernel's guides to cgroup v1 and v2."""

import psutil
import pytest

from selfsup.datasets.loader.cache import cache_budget
from selfsup.distributed import limits

MB = 10**6
V2_STAT = f'anon {30 * MB}\nfile {60 * MB}\nshmem {10 * MB}\n'
V1_STAT = f'rss 1\ntotal_cache {60 * MB}\ntotal_rss {30 * MB}\ntotal_shmem {10 * MB}\n'
LAYOUTS = {
    'docker, v2': ('0::/', {'memory.max': 100 * MB, 'memory.stat': V2_STAT}),
    'slurm, v2': (
        '0::/slurm/job_7/step_0',
        {
            'slurm/memory.max': 'max',
            'slurm/job_7/memory.max': 100 * MB,
            'slurm/job_7/memory.stat': V2_STAT,
            'slurm/job_7/step_0/memory.max': 'max',
        },
    ),
    'docker, v1': (
        '5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/',
        {'memory/memory.limit_in_bytes': 100 * MB, 'memory/memory.stat': V1_STAT},
    ),
}


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    def lay_out(own, files):
        for name, text in {'own': own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f'{text}'.strip() + '\n')
        monkeypatch.setattr(limits, '_OWN_CGROUPS', tmp_path / 'own')
        monkeypatch.setattr(limits, '_CGROUP_ROOT', tmp_path)

    return lay_out


@pytest.mark.parametrize('layout', LAYOUTS)
def test_a_cgroup_limits_memory_and_the_cache(layout, cgroups):
    cgroups(*LAYOUTS[layout])
    assert limits.memory_limit() == 100 * MB
    assert limits.free_host_memory() == 60 * MB  # The page cache can be reclaimed.
    assert cache_budget(4) == 25 * MB


def test_without_a_limit_the_machines_memory_counts(cgroups):
    cgroups('4:memory:/', {'memory/memory.limit_in_bytes': 2**63 - 4096})
    assert limits.memory_limit() == psutil.virtual_memory().total
