"""Milepost's errors as those that users of files catch."""

import contextlib
import errno
import os
from collections.abc import Iterator

from milepost.errors import AuthError, NotFound


def refusal(number: int, path: str, cause: object = None) -> OSError:
    """`OSError` picks its subclass by the number."""
    return OSError(number, str(cause or os.strerror(number)), f"milepost://{path}")


def read_only(path: str) -> OSError:
    return refusal(errno.EACCES, path, "it is part of a checkpoint, and a checkpoint cannot be changed")


@contextlib.contextmanager
def translated(path: str) -> Iterator[None]:
    """`ServiceUnavailable` passes as it is, since much code takes any `OSError` for a missing file."""
    try:
        yield
    except NotFound as error:
        raise refusal(errno.ENOENT, path, error) from error
    except AuthError as error:
        raise refusal(errno.EACCES, path, error) from error
