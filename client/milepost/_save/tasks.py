"""A save that other ranks take part in, as a parcel."""

from collections.abc import Callable, Iterable
from typing import Any

from milepost._client.routes import Link
from milepost._save.spool import Spool
from milepost._save.task import Parcel


class TaskParcel(Parcel):
    """It has one try, with patience of its own, and cannot be spooled: no rank could send it again alone."""

    can_be_spooled = False

    def __init__(self, spool: Spool, what: str, task: Callable[[], Any]) -> None:
        super().__init__(spool, what)
        self._task = task

    def send(self, link: Link) -> Any:
        return self._task()

    def close(self) -> None:
        pass

    def _body(self) -> tuple[int, Iterable[bytes | memoryview]]:
        raise NotImplementedError

    def _leave_memory(self) -> None:
        pass
