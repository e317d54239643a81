"""A folder whose disk can be full for a while."""

import contextlib
import resource
import shutil
import subprocess

# Memory is taken only as it is used. The client's cache wants some gigabytes to spare.
_ROOM = "4g"


class Volume:
    """A tmpfs of its own where this user may mount one. Elsewhere, the process may not grow any file."""

    def __init__(self, folder, room=_ROOM):
        self.folder, self._room = folder, room
        folder.mkdir(parents=True)
        self.mounted = self._mount("-t", "tmpfs", "-o", f"size={room}", "tmpfs")
        (folder / ".ballast").write_bytes(b"to a tmpfs, a size of nothing means no limit")

    @contextlib.contextmanager
    def full(self, pid, spare_bytes=0):
        if self.mounted:
            while not self._mount("-o", f"remount,size={shutil.disk_usage(self.folder).used + spare_bytes}"):
                spare_bytes += 4096  # it has grown meanwhile
        else:
            limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (spare_bytes, limits[1]))
        try:
            yield
        finally:
            if self.mounted:
                self._mount("-o", f"remount,size={self._room}")
            else:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

    def close(self):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)

    def _mount(self, *options):
        command = ["mount", *options, self.folder]
        return bool(shutil.which("mount")) and not subprocess.run(command, capture_output=True).returncode
