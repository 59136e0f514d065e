"""torchrun for the `selfsup` command, without its own report of a rank's failure.

Usage: python -m selfsup.launch [torchrun options] -- VERB [options]
"""

import logging
import os
import sys

from selfsup.cli import build_parser
from selfsup.environment import usable_cores
from selfsup.errors import UserError


def launch(torchrun_options: list[str], command: list[str]) -> None:
    build_parser().parse_args(command)  # A typo need not wait for the ranks to start.

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The `--` keeps torchrun from reading the verb's options as short forms of its own.
    options = run.parse_args([*torchrun_options, '--module', '--', 'selfsup', *command])
    if not options.nproc_per_node.isdigit() or int(options.nproc_per_node) < 1:
        raise UserError(
            f'The number of ranks must be 1 or more, not {options.nproc_per_node!r}.'
        )
    threads = max(1, usable_cores() // int(options.nproc_per_node))
    os.environ.setdefault('OMP_NUM_THREADS', str(threads))
    for name in ('multiprocessing.api', 'agent.server.api'):
        logging.getLogger(f'torch.distributed.elastic.{name}').disabled = True
    try:
        run.run(options)
    except SignalException as signal:
        sys.exit(128 + signal.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # Any other failure has been told by its rank.
            raise UserError(
                f'Rank {rank} was ended by {failure.signal_name()}. SIGKILL usually '
                'means that memory ran out: lower micro_batch or the number of ranks.'
            ) from error
        sys.exit(failure.exitcode)


if __name__ == '__main__':
    split = sys.argv.index('--')
    try:
        launch(sys.argv[1:split], sys.argv[split + 1 :])
    except UserError as mistake:
        sys.exit(f'selfsup: error: {mistake}')
