"""Taking a request to stop at the end of a step, and not in the middle of one."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from selfsup.distributed.ranks import STOP_SIGNALS

_ECHO_SECONDS = 2  # A launcher may pass on what this process has also been sent.


class StopRequest:
    """The `number` of the first signal that came while `listening`, or else 0."""

    def __init__(self) -> None:
        self.number, self._time = 0, 0.0

    def _note(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python gives signals only to its main thread."""
        on_main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, self._note) for n in STOP_SIGNALS * on_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
