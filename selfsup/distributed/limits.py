"""The CPU cores and host memory available to this job, within cgroup limits."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from selfsup.distributed.ranks import local_world_size

# Set by a launcher that binds each rank to its own cores.
CORES_PER_RANK = 'SELFSUP_CORES_PER_RANK'
_OWN_CGROUPS = Path('/proc/self/cgroup')
_CGROUP_ROOT = Path('/sys/fs/cgroup')
# For each controller ('' in cgroup v2): the file with the limit, and the memory.stat
# entries that the kernel cannot reclaim.
_MEMORY_FILES = {
    '': ('memory.max', ('anon', 'shmem')),
    'memory': ('memory.limit_in_bytes', ('total_rss', 'total_shmem')),
}


def usable_cores() -> int:
    """Return the number of cores allowed by CPU affinity and the container's quota."""
    import joblib

    return joblib.cpu_count()


def cores_per_rank() -> int:
    """Return the number of cores for this rank, or 0 if ranks outnumber cores."""
    if assigned := os.environ.get(CORES_PER_RANK):
        return min(int(assigned), usable_cores())
    return usable_cores() // local_world_size()


def _memory_cgroups() -> Iterator[tuple[int, int]]:
    """Yield (limit, used) in bytes for this process's cgroup and its ancestors.

    Slurm and systemd set the limit on a parent, and a container sees it at the root.
    """
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, name = line.split(':', 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_file, used_keys = _MEMORY_FILES[controller]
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
                used = sum(int(value) for key, value in rows if key in used_keys)
            if limit != 'max':
                yield int(limit), used


def memory_limit() -> int:
    """Return the total bytes of host memory that this node's ranks may use."""
    import psutil

    limits = [limit for limit, _ in _memory_cgroups()]
    return min([psutil.virtual_memory().total, *limits])


def free_host_memory() -> int:
    """Return the bytes of host memory that this node's ranks can still allocate."""
    import psutil

    remaining = [limit - used for limit, used in _memory_cgroups()]
    return min([psutil.virtual_memory().available, *remaining])


def free_address_space() -> float:
    """Return the bytes that `ulimit -v` still lets this process map."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return (
        math.inf
        if limit == resource.RLIM_INFINITY
        else limit - process_memory('VmSize')
    )


def process_memory(key: str) -> int:
    """Return this process's memory use in bytes.

    Args:
        key: 'VmRSS' (resident), 'VmHWM' (peak resident) or 'VmSize' (mapped).
    """
    status = Path('/proc/self/status').read_text()  # psutil does not report the peak.
    return 1024 * int(status.partition(f'{key}:')[2].split()[0])


def reset_peak_memory() -> None:
    """Reset this process's peak resident memory, 'VmHWM', to its current value."""
    with suppress(OSError):  # Some sandboxes lack this file, and keep the old peak.
        Path('/proc/self/clear_refs').write_text('5')
