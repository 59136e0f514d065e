"""Deferring stop signals, so that a run stops between steps and not during one."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from selfsup.distributed.ranks import STOP_SIGNALS

# A launcher may forward a signal that this process also received directly. A repeat
# within this time is ignored.
_DUPLICATE_SECONDS = 2


class StopRequest:
    """Records a stop signal for the training loop to handle later.

    A further SIGINT (Ctrl-C) more than 2 s later raises `KeyboardInterrupt` at once.

    Attributes:
        number: The first signal received while `listening`, or 0 if there was none.
    """

    def __init__(self) -> None:
        self.number, self._time = 0, 0.0

    def _handle(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        elif (
            number == signal.SIGINT
            and time.monotonic() - self._time > _DUPLICATE_SECONDS
        ):
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record stop signals during the block.

        It does nothing outside the main thread, since Python handles signals only
        there.
        """
        on_main = threading.current_thread() is threading.main_thread()
        numbers = STOP_SIGNALS if on_main else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
