"""Turns a scheduler's signal into a flag, so that the loop can save at a step boundary."""

import math
import os
import signal
import time
from types import FrameType
from typing import Any, Self

from milepost.errors import InvalidRequest

_raised_at = -math.inf


def raised_since(moment: float) -> bool:
    """Whether a `StopSignal` of this process has turned true since that time, by `time.monotonic`."""
    return _raised_at >= moment


class StopSignal:
    """True once one of the `signals`, by default SIGTERM and SIGUSR1, has arrived.

        with StopSignal() as stop:
            while not stop:
                train_one_step()

    It listens from when it is made until `close`. Handlers that were there before still run.

    Raises:
        InvalidRequest: A signal cannot be caught, or this is not the main thread.
    """

    def __init__(self, *signals: int) -> None:
        self.received: signal.Signals | None = None
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}
        for number in dict.fromkeys(signals or (signal.SIGTERM, signal.SIGUSR1)):
            try:
                self._earlier[number] = signal.signal(number, self._handle)
            except (ValueError, OSError) as error:
                self.close()
                raise InvalidRequest(f"cannot listen for signal {number}: {error}") from error
        # A forked worker has no loop that would look at the flag, and must die when it is terminated.
        os.register_at_fork(after_in_child=lambda: self._restore(signal.SIGTERM))

    def __bool__(self) -> bool:
        return self.received is not None

    def close(self) -> None:
        """Stop listening, and put the earlier handlers back."""
        for number in self._earlier:
            self._restore(number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restore(self, number: int) -> None:
        if signal.getsignal(number) == self._handle:  # or else a later handler has taken over
            earlier = self._earlier[number]
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        global _raised_at
        earlier = self._earlier.get(number)
        if os.getpid() != self._pid and not callable(earlier):
            # A forked worker must outlast a warning sent to the whole process group.
            if number == signal.SIGTERM:  # it came before the fork's own hooks had run
                self._restore(number)
                signal.raise_signal(number)
            return
        self.received, _raised_at = signal.Signals(number), time.monotonic()
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)
