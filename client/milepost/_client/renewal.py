"""Keeps a lease alive while a transfer runs."""

import contextlib
import threading
from collections.abc import Iterator

from milepost._client.transport import Api
from milepost.errors import RecorderError


@contextlib.contextmanager
def renewing(api: Api, path: str, lease_secs: float) -> Iterator[None]:
    over = threading.Event()

    def renew() -> None:
        while not over.wait(max(lease_secs / 4, 0.1)):
            # If the lease does lapse, the transfer finds out for itself.
            with contextlib.suppress(RecorderError):
                api.briefly().request("PUT", path)

    with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
        threading.Thread(target=renew, name="milepost-lease", daemon=True).start()
    try:
        yield
    finally:
        over.set()
