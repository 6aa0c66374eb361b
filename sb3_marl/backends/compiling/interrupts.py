"""Ends a compilation at Ctrl-C or SIGTERM.

A terminal sends Ctrl-C to the C++ compiler too, and torch reports that compiler's death as an error in the code.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


class Interrupted(BaseException):
    """A signal has come, whose handler has only noted it, so as to stop training later. It is no ``Exception``, which
    torch would wrap or swallow."""


@contextmanager
def ending_at_signals() -> Iterator[None]:
    """Each signal's own handler runs first. What that raises, or else ``Interrupted``, leaves this context."""
    raised: list[BaseException] = []

    def wrapped(handler: Callable[[int, FrameType | None], object]) -> Callable[[int, FrameType | None], None]:
        def handle(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
                raise Interrupted
            except BaseException as error:
                raised.append(error)
                raise

        return handle

    try:
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if callable(handler) and threading.current_thread() is threading.main_thread():
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, wrapped(handler))
            yield
    finally:
        # torch's own cleaning up may have failed with another error, or dropped this one.
        if raised:
            raise raised[-1] from None
