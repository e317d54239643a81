"""Builds the codec's C library into the wheel. Without a compiler, the wheel is pure Python."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER, LIBRARY = "milepost_core/engine/native", "libmilepost.so"
FLAGS = ("-O3", "-std=c11", "-shared", "-fPIC", "-fvisibility=hidden")


class NativeCodec(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        folder, built = Path(self.root, "core", FOLDER), Path(self._scratch.name, LIBRARY)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *FLAGS, *sorted(folder.glob("*.c")), "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(
                f"Milepost will use NumPy for its codec, since its C was not built: {error}"
            )
            return
        if version == "editable":
            # A new file, since a running process may have the old one mapped.
            (folder / LIBRARY).unlink(missing_ok=True)
            (folder / LIBRARY).write_bytes(built.read_bytes())
        else:
            # The library does not link to Python, so one wheel serves every version.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(built)] = f"{FOLDER}/{LIBRARY}"

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
