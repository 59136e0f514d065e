"""The cores and host memory that this job may use, within any cgroup's limits."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from selfsup.distributed.ranks import local_ranks

# Set by a launcher that binds each rank to cores of its own.
CORES_PER_RANK = 'SELFSUP_CORES_PER_RANK'
_OWN_CGROUPS = Path('/proc/self/cgroup')
_CGROUP_ROOT = Path('/sys/fs/cgroup')
# By controller, which is '' in cgroup v2: the limit's file, and the entries of
# memory.stat that the kernel cannot reclaim.
_MEMORY_FILES = {
    '': ('memory.max', ('anon', 'shmem')),
    'memory': ('memory.limit_in_bytes', ('total_rss', 'total_shmem')),
}


def usable_cores() -> int:
    """Count the cores that affinity and a container's quota leave to this process."""
    import joblib

    return joblib.cpu_count()


def cores_per_rank() -> int:
    """Return this rank's part of the node's cores. It is 0 if ranks outnumber them."""
    if own := os.environ.get(CORES_PER_RANK):
        return min(int(own), usable_cores())
    return usable_cores() // local_ranks()


def _memory_cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the bytes in use of our cgroup and of those above it.

    Slurm and systemd set the limit on a parent, and a container sees it at the root.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(':', 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_file, held = _MEMORY_FILES[controller]
        own = Path(name.lstrip('/'))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controller / group
            try:
                limit = (folder / limit_file).read_text().strip()
            except OSError:  # This level is not mounted here, or has no controller.
                continue
            used = 0
            with suppress(OSError):  # Some sandboxes give a limit and no statistics.
                rows = map(str.split, (folder / 'memory.stat').read_text().splitlines())
                used = sum(int(value) for key, value in rows if key in held)
            if limit != 'max':
                yield int(limit), used


def memory_limit() -> int:
    """Return the bytes that this node's ranks may use in all."""
    import psutil

    limits = [limit for limit, _ in _memory_cgroups()]
    return min([psutil.virtual_memory().total, *limits])


def free_host_memory() -> int:
    """Return the bytes that this node's ranks may still take."""
    import psutil

    rooms = [limit - used for limit, used in _memory_cgroups()]
    return min([psutil.virtual_memory().available, *rooms])


def free_address_space() -> float:
    """Return the bytes that `ulimit -v` still lets this process map."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit - own_memory('VmSize')


def own_memory(key: str) -> int:
    """Return this process's bytes: 'VmRSS', its peak 'VmHWM', or mapped 'VmSize'."""
    status = Path('/proc/self/status').read_text()  # psutil has no peak.
    return 1024 * int(status.partition(f'{key}:')[2].split()[0])


def restart_peak_memory() -> None:
    with suppress(OSError):  # Some sandboxes lack it; the peak is then an earlier one.
        Path('/proc/self/clear_refs').write_text('5')
