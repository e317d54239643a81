"""A local disk that the service writes to, and what it does as that fills up.

New data is refused while some room is left. In case something else takes that room too, a file holds a
reserve, which is given up so that loads, deletes and collection can still write their few rows.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from milepost_core.protocol.errors import ServiceUnavailable

_HEADROOM_BYTES, _RESERVE_BYTES = 64 << 20, 8 << 20
_NETWORK_TYPES = re.compile(
    r"nfs\d?|cifs|smb3?|9p|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs|fuse\.(sshfs|glusterfs|ceph.*|juicefs)"
)
_MOUNTS = Path("/proc/self/mounts")


class Disk:
    def __init__(self, folder: Path, reserve: str = ".reserve") -> None:
        self._folder, self._reserve = folder, folder / reserve

    def require(self, size: int) -> None:
        """Refuse that much new data, unless it leaves the headroom."""
        free, headroom, _ = self._measure()
        if free - size < headroom:
            raise ServiceUnavailable(
                f"the service's disk is full: it has {free:,} bytes free, and keeps {headroom:,}. "
                "Loading and deleting still work",
                "disk_full",
            )

    def make_room(self) -> None:
        """Call it before a small write that must succeed."""
        free, _, reserve = self._measure()
        if free < reserve // 4:
            with contextlib.suppress(OSError):
                self._reserve.unlink()

    def replenish(self) -> None:
        free, headroom, reserve = self._measure()
        if free > headroom + reserve and not self._reserve.exists():
            with contextlib.suppress(OSError):
                self._reserve.write_bytes(os.urandom(reserve))  # zeros might take no room

    def network_type(self) -> str | None:
        """The type of its file system, if that is one which other machines share. Only Linux tells."""
        with contextlib.suppress(OSError):
            mounts = [line.split()[1:3] for line in _MOUNTS.read_text(errors="replace").splitlines()]
            kinds = {Path(point.replace("\\040", " ")): kind for point, kind in mounts}
            folder = self._folder.resolve()
            kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "")
            return kind if _NETWORK_TYPES.fullmatch(kind) else None
        return None

    def _measure(self) -> tuple[int, int, int]:
        """The free bytes, the headroom and the size of the reserve. A small disk has less of both."""
        try:
            total, _, free = shutil.disk_usage(self._folder)
        except OSError as error:
            raise ServiceUnavailable(f"the service's disk is not usable: {error}") from error
        return free, min(_HEADROOM_BYTES, total // 8), min(_RESERVE_BYTES, total // 16)
