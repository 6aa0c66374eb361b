"""What Ctrl-C and SIGTERM do to a command, also while its env is stuck."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Self

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.experiments.logs import warn_once
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.processes import kill_descendants

#: After a signal, an env that takes longer than this over one call counts as stuck.
SECONDS_FOR_THE_ENV = 3.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

if sys.platform != "win32":
    # Otherwise a signal to a process that the env has forked would wake our watchdog.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class StopSignals(ExitStack):
    """Within this context, either signal raises ``KeyboardInterrupt``, or is only noted while it is ``deferred``.

    Python runs a handler in the main thread, and not while that is in native code; an env may also catch what the
    handler raises. So a watchdog thread hears of the signal too, and ends the process if the env does not return.
    Only the main thread can handle signals, so in another this does nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The number of the first signal.
        self.received: int | None = None
        self._received_at = 0.0
        self._save: Callable[[], None] | None = None
        self._left = threading.Event()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        reader, writer = socket.socketpair()
        self.enter_context(writer).setblocking(False)
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()
        self.callback(self._left.set)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in _SIGNALS:
            self.callback(signal.signal, number, signal.signal(number, self._receive))
        return self

    @contextmanager
    def deferred(self, save: Callable[[], None]) -> Iterator[None]:
        """Here the caller checks ``received``, and stops where it can. A second Ctrl-C still interrupts at once.

        :param save: what the watchdog calls before it ends the process.
        """
        self._save = save
        try:
            yield
        finally:
            self._save = None

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            self._received_at = time.monotonic()
            if self._save is None:
                raise KeyboardInterrupt
        # ``timeout`` and ``make`` pass a signal on, so one Ctrl-C can arrive twice in the same instant.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1.0:
            raise KeyboardInterrupt

    def _watch(self, wakeups: socket.socket) -> None:
        with wakeups:
            number = _wait_for_signal(wakeups)
            if number is not None:
                self._exit_if_stuck(number)

    def _exit_if_stuck(self, number: int) -> None:
        while True:
            call = _running_env_call()
            if self._left.wait(SECONDS_FOR_THE_ENV):
                return
            if call is not None and call is _running_env_call():
                self._save_for_stuck_env()
                # If the env has returned after all, the main thread saves again and stops as usual.
                if call is _running_env_call():
                    _exit_at_once(number)
            elif self.received is None and self._save is None:  # Other native code blocks, and there is no model.
                _exit_at_once(number)

    def _save_for_stuck_env(self) -> None:
        warn_once(f"The env has not answered for {SECONDS_FOR_THE_ENV:g} seconds, so it is not waited for.")
        save = self._save
        try:
            if save is not None:
                save()
        except Exception as error:
            warn_once(str(error))


class StopOnSignal(BlindCallback):
    """Ends training at the next step, where the model is whole."""

    def __init__(self, signals: StopSignals) -> None:
        super().__init__()
        self._signals = signals

    def _on_step(self) -> bool:
        return self._signals.received is None


def _wait_for_signal(wakeups: socket.socket) -> int | None:
    """Python sends the number of each signal that it handles as one byte. None if the socket closes first."""
    for byte in iter(lambda: wakeups.recv(1), b""):
        if byte[0] in _SIGNALS:
            return byte[0]
    return None


def _running_env_call() -> FrameType | None:
    """The main thread's outermost call of a ``VecEnv``'s method. While it is in one, the model does not change."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    calls = [frame for frame, _ in traceback.walk_stack(innermost) if isinstance(frame.f_locals.get("self"), VecEnv)]
    return calls[-1] if calls else None


def _exit_at_once(signal_number: int) -> None:
    kill_descendants(os.getpid())
    os._exit(128 + signal_number)
