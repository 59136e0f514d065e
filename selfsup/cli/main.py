"""The `selfsup` command: parse arguments, call a verb, tell a mistake once."""

import errno
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import selfsup
from selfsup.cli.parser import parse_arguments, parse_options
from selfsup.distributed.launchers import LAUNCHER
from selfsup.distributed.ranks import die_with_parent, launched_ranks
from selfsup.errors import Stopped, UserError, is_transient

# It names a link to make, whose target is the status.
FINAL_STATUS = 'SELFSUP_FINAL_STATUS'


def _run(argv: Sequence[str] | None) -> None:
    arguments = parse_arguments(argv)
    if launcher := arguments.pop('launcher', None):
        os.environ[LAUNCHER] = launcher
    verb = getattr(selfsup, arguments.pop('function'))
    if 'cfg_options' in arguments:
        arguments['cfg_options'] = parse_options(arguments['cfg_options'])
    verb(**arguments)


def _first_to_fail() -> bool:
    """Let one of a node's ranks speak: the others repeat it, or fail because of it."""
    if not (error_file := os.environ.get('TORCHELASTIC_ERROR_FILE')):
        return True
    try:
        # torchrun gives each rank a folder inside one that is new for each attempt.
        (Path(error_file).parents[1] / 'selfsup_failed').touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _leave(status: int, final: bool) -> NoReturn:
    """Exit. If a restart would not help, tell our launcher that this is `final`."""
    if 'TORCHELASTIC_ERROR_FILE' not in os.environ and launched_ranks() == 1:
        sys.exit(status)
    with suppress(OSError):  # The disk may be full.
        sys.stdout.flush()
        sys.stderr.flush()
    if final and (path := os.environ.get(FINAL_STATUS)):
        with suppress(OSError):  # The launcher may be gone, or have its answer.
            Path(path).symlink_to(str(status))
    # The process group is still up, and its threads may abort an orderly shutdown.
    os._exit(status)


def _tell(error: Exception) -> None:
    if not isinstance(error, UserError | OSError) or os.environ.get(
        'SELFSUP_TRACEBACK'
    ):
        traceback.print_exc()
        return
    full = getattr(error, 'errno', None) in (errno.ENOSPC, errno.EDQUOT)
    mend = (
        '. Free some space; --resume continues a run from its last checkpoint.' * full
    )
    print(f'selfsup: error: {error}{mend}', file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be UTF-8.
        sys.stdout.reconfigure(errors='backslashreplace')
    if 'TORCHELASTIC_ERROR_FILE' in os.environ:
        die_with_parent()  # or the ranks of a killed torchrun would hold the work dir
    try:
        _run(argv)
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT, final=True)
    except Stopped as stop:  # torchrun sends SIGTERM before it restarts the ranks.
        _leave(128 + stop.number, final=stop.number != signal.SIGTERM)
    except Exception as error:
        if speaks := _first_to_fail():
            _tell(error)
        _leave(1, final=speaks and not is_transient(error))
