"""Keeps a silent store from taking all of the service's threads."""

import threading
import time

from milepost_core.protocol.errors import ServiceUnavailable

_PLACES = 32
_SILENCE_SECS = 2


class Gate:
    """Only so many calls are in the store at once. Others wait while those keep ending, and else fail."""

    def __init__(self) -> None:
        self._places = threading.Semaphore(_PLACES)
        self._moved_at = 0.0

    def __enter__(self) -> None:
        while not self._places.acquire(timeout=0.05):
            if time.monotonic() - self._moved_at > _SILENCE_SECS:
                raise ServiceUnavailable("the S3 store is not answering")
        self._moved_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._moved_at = time.monotonic()
        self._places.release()
