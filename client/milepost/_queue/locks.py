"""File locks that end with their process and, unlike `flock`, do not pass to a forked child."""

import fcntl
import os
import threading
from pathlib import Path

# Such a lock belongs to a whole process, so its threads take turns here first.
_turns: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_turns.clear)


class FileLock:
    def __init__(self, path: Path) -> None:
        self._path = os.path.realpath(path)
        self.descriptor = -1

    def acquire(self, wait: bool = True) -> bool:
        self._turn = _turns.setdefault(self._path, threading.Lock())
        if not self._turn.acquire(wait):
            return False
        try:
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            held_elsewhere = self.descriptor >= 0 and isinstance(error, BlockingIOError | PermissionError)
            self.release()
            if held_elsewhere:
                return False
            raise
        return True

    def release(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
        self._turn.release()

    def __enter__(self) -> "FileLock":
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
