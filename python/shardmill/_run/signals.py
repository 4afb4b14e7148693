"""The signals with which a scheduler asks a job to save and stop."""

import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

from .. import _native


def catch() -> Callable[[], None]:
    """Makes them stop the run after its step, and gives a function that undoes that.

    A second one changes nothing, since under Slurm and torchrun each rank gets two.
    """
    if threading.current_thread() is not threading.main_thread():
        logging.getLogger("shardmill").warning("a Run outside the main thread gets no signals")
        return lambda: None
    before = {}
    for number in signal.SIGTERM, signal.SIGUSR1:
        before[number] = install(number, _request_stop)

    def release() -> None:
        while before:
            number, handler = before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    return release


def install(number: int, handler: Callable[[int, object], None]) -> Any:
    """As `signal.signal`, for a handler that requests a stop. The watchdog hears of the signal even
    if the handler never gets to run."""
    before = signal.signal(number, handler)
    # Not every library tries again when a signal interrupts its system call.
    signal.siginterrupt(number, False)
    _native.notice_signal(number)
    return before


def _request_stop(number: int, _frame: object) -> None:
    _native.request_stop(signal.Signals(number).name)
