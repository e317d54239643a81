"""Earlier releases, built from their commits."""

import subprocess
import sys

from tests.rig.process import ROOT, Missing

COMMITS = {"0.1.0": "fd2d117886f6477703bec60aa794b112c3a6d186"}


def install(release, folder):
    """Returns the folder to put on PYTHONPATH. Its dependencies are those of this environment."""
    archive = ["git", "archive", "--prefix=source/", "-o", folder / "source.tar.gz", COMMITS[release]]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        raise Missing(f"this checkout lacks the commit of {release}; run `git fetch --unshallow`")
    install = ["install", "--quiet", "--no-deps", "--target", folder / "site", folder / "source.tar.gz"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return folder / "site"
