"""Translating the environment variables of srun and mpirun to those of torchrun."""

import os
import re
import subprocess

from selfsup.distributed.limits import CORES_PER_RANK
from selfsup.errors import UserError

LAUNCHERS = ('none', 'pytorch', 'slurm', 'mpi')
# Names the launcher in use. The user may also set it, which equals --launcher.
LAUNCHER = 'SELFSUP_LAUNCHER'
# For each launcher: a variable that it sets, and its name in error messages.
_LAUNCHER_MARKERS = {
    'pytorch': ('RANK', 'torchrun'),
    'mpi': ('OMPI_COMM_WORLD_SIZE', "Open MPI's mpirun"),
    # Not SLURM_NTASKS, which is also set for the single process of a batch script.
    'slurm': ('SLURM_STEP_NUM_TASKS', 'srun'),
}
_FIRST_PORT, _NUM_PORTS = 20_000, 10_000  # below Linux's ephemeral port range


def adopt_launcher() -> None:
    """Set RANK, WORLD_SIZE and related variables from this process's launcher."""
    launcher = os.environ.get(LAUNCHER)
    if launcher is None:
        started = (name for name in _LAUNCHER_MARKERS if _was_started_by(name))
        launcher = next(started, 'none')
    elif (
        launcher in _LAUNCHER_MARKERS
        and _LAUNCHER_MARKERS[launcher][0] not in os.environ
    ):
        raise UserError(
            f'--launcher {launcher} was given, but {_LAUNCHER_MARKERS[launcher][1]} '
            'did not start this process. Start it that way, or remove the option.'
        )
    if launcher == 'pytorch':
        _check_all_tasks_join()
    elif launcher in ('slurm', 'mpi') and 'RANK' not in os.environ:
        variables = _from_slurm() if launcher == 'slurm' else _from_mpi()
        os.environ.update(variables, **{LAUNCHER: launcher})


def may_bind_gpus() -> bool:
    """Return whether the launcher may have made only one GPU visible to each rank."""
    return os.environ.get(LAUNCHER) in ('slurm', 'mpi')


def _was_started_by(launcher: str) -> bool:
    if launcher == 'slurm':
        return _srun_tasks() > 1
    return _LAUNCHER_MARKERS[launcher][0] in os.environ


def _srun_tasks() -> int:
    if 'SLURM_PTY_PORT' in os.environ:  # With `srun --pty`, one task has the terminal.
        return 1
    return int(os.environ.get('SLURM_STEP_NUM_TASKS', 1))


def _check_all_tasks_join() -> None:
    """Raise if srun started several torchruns that would each train separately."""
    nodes = os.environ.get('GROUP_WORLD_SIZE')
    if nodes and int(nodes) < (tasks := _srun_tasks()):
        raise UserError(
            f'srun started {tasks} tasks, and each has started a run on {nodes} '
            'node(s) of its own. With one task per GPU, use `srun selfsup train`. '
            f'With one task per node, set NNODES={tasks} and MASTER_ADDR. If they '
            'are meant to be separate runs, pass --launcher none.'
        )


def _from_slurm() -> dict[str, str]:
    env = os.environ
    tasks, node = env['SLURM_STEP_NUM_TASKS'], env.get('SLURM_NODEID', '0')
    # For example, '4(x2),3' means two nodes with four tasks each, and one with three.
    groups = re.findall(
        r'(\d+)(?:\(x(\d+)\))?', env.get('SLURM_STEP_TASKS_PER_NODE', tasks)
    )
    per_node = [count for count, times in groups for _ in range(int(times or 1))]
    # Steps that share a node need different ports.
    step = 17 * int(env['SLURM_JOB_ID']) + int(env['SLURM_STEP_ID'])
    variables = dict(
        RANK=env['SLURM_PROCID'],
        WORLD_SIZE=tasks,
        LOCAL_RANK=env['SLURM_LOCALID'],
        LOCAL_WORLD_SIZE=per_node[int(node)],
        GROUP_RANK=node,
        MASTER_ADDR=env.get('MASTER_ADDR')
        or (_first_slurm_node() if len(per_node) > 1 else '127.0.0.1'),
        MASTER_PORT=_port(_FIRST_PORT + step % _NUM_PORTS),
    )
    if cores := env.get('SLURM_CPUS_PER_TASK'):
        variables[CORES_PER_RANK] = cores
    return variables


def _first_slurm_node() -> str:
    command = ['scontrol', 'show', 'hostnames', os.environ['SLURM_STEP_NODELIST']]
    try:
        return subprocess.check_output(command, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"scontrol did not list this step's nodes ({error}). Set MASTER_ADDR to "
            'the name of the first node.'
        ) from error


def _from_mpi() -> dict[str, str]:
    rank, size, local_rank, local_size = (
        os.environ[f'OMPI_COMM_WORLD_{name}']
        for name in ('RANK', 'SIZE', 'LOCAL_RANK', 'LOCAL_SIZE')
    )
    if size != local_size and 'MASTER_ADDR' not in os.environ:
        raise UserError(
            'A multi-node run needs MASTER_ADDR. Name the first node with '
            '`mpirun -x MASTER_ADDR=NAME`.'
        )
    return dict(
        RANK=rank,
        WORLD_SIZE=size,
        LOCAL_RANK=local_rank,
        LOCAL_WORLD_SIZE=local_size,
        MASTER_ADDR=os.environ.get('MASTER_ADDR', '127.0.0.1'),
        MASTER_PORT=_port(29500),
    )


def _port(default: int) -> str:
    return os.environ.get('MASTER_PORT') or os.environ.get('PORT') or str(default)
