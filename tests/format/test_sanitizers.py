import os
import subprocess
import sys

from milepost_core.engine import native
from tests.rig.process import ROOT, program


def test_the_c_library_passes_its_tests_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    gcc, library = program("gcc", "install it"), tmp_path / "instrumented.so"
    flags = ["-O1", "-g", "-std=c11", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([gcc, *flags, *sanitizers, *native.LIBRARY.parent.glob("*.c"), "-o", library], check=True)
    runtime = subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip()
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "INSTRUMENTED_CODEC": str(library)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-s", "--noconftest", "tests/format/test_native.py"],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
