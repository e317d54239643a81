"""Installs the project as users and the image do, into clean environments outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import uv

from tests.rig.process import ROOT
from tests.rig.service import Service, clean_environment

ROUND_TRIP = """
import numpy, milepost
with milepost.ExperimentRun("project/run") as run:
    recorder = milepost.RemoteCheckpointRecorder(run)
    recorder.record({"w": numpy.arange(3)})
    print(recorder.load()["w"].tolist(), milepost.__file__)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **{"env": clean_environment()} | options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_serves_records_and_loads(venv, folder, after=lambda service: None):
    """With no settings beyond where its files go."""
    env = {"MILEPOST_ADMIN_TOKEN": None, "PYTHONDONTWRITEBYTECODE": None}
    with Service(folder, env, [venv / "bin/milepost"]) as service:
        assert run(venv / "bin/python", "-c", ROUND_TRIP, env=service.env, cwd=folder).startswith(
            f"[0, 1, 2] {venv}"
        )
        after(service)


def test_the_wheel_is_thin_and_with_the_extra_it_serves_as_does_a_git_url(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("client", "core", "service", "migrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("hatch_build.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def pip(action, *arguments, **env):
        """By uv, which takes a tenth of the time. The image's steps, below, use pip itself."""
        return run(
            uv.find_uv_bin(), "pip", action, "--python", venv, *arguments, env=clean_environment() | env
        )

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(uv.find_uv_bin(), "build", "--python", venv, "--out-dir", tmp_path, source)
    (wheel,), (archive,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")

    for origin, compiler, codec in [
        (archive, "absent", "NumPy"),
        (archive, "cc", "C ("),
        (wheel, "absent", "C ("),
    ]:
        pip("install", "--reinstall-package=milepost", "--no-cache", origin, CC=compiler)
        assert f"codec: {codec}" in run(venv / "bin/milepost", "--version")
    installed = {item["name"].lower() for item in json.loads(pip("list", "--format=json"))}
    assert not installed & {"fastapi", "sqlalchemy", "boto3", "torch"}
    refusal = subprocess.run([venv / "bin/milepost", "serve"], capture_output=True, text=True)
    assert (refusal.returncode, refusal.stderr.count("\n")) == (2, 1)
    assert "milepost[server]" in refusal.stderr

    pip("install", f"{wheel}[server]")
    assert_serves_records_and_loads(venv, tmp_path / "from-wheel")

    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *arguments)
    pip("uninstall", "milepost")
    pip("install", f"milepost[server] @ git+file://localhost{source}", CC="absent")
    shutil.rmtree(source)
    assert "codec: NumPy" in run(venv / "bin/milepost", "--version")
    assert_serves_records_and_loads(venv, tmp_path / "from-git")


def test_the_images_install_steps_give_a_service_that_passes_its_health_check(tmp_path):
    _, build, final = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    source, venv = tmp_path / "src", tmp_path / "opt"
    source.mkdir()
    allowed = (ROOT / ".dockerignore").read_text().split()
    env = clean_environment() | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PIP_COMPILE": "false",  # most of what is installed is never imported
    }
    for instruction, _, rest in (line.partition(" ") for line in build.splitlines()):
        if instruction == "RUN":
            run(*shlex.split(rest.replace("/opt/milepost", str(venv))), cwd=source, env=env)
        for name in rest.split()[:-1] if instruction == "COPY" else []:
            assert f"!{name}" in allowed
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    shutil.rmtree(source)
    assert "codec: C (" in run(venv / "bin/milepost", "--version")
    last = dict(line.split(" ", 1) for line in final.splitlines()[1:])
    assert last["USER"] not in ("0", "root")
    assert f"MILEPOST_DATA_DIR={last['VOLUME']}" in last["ENV"]
    checks = []

    def check_health(service):
        program, *arguments = json.loads(
            last["HEALTHCHECK"].partition("CMD")[2].replace("8470", str(service.port))
        )
        checks.append([venv / "bin" / program, *arguments])
        run(*checks[0])

    assert_serves_records_and_loads(venv, tmp_path / "volume", check_health)
    with pytest.raises(AssertionError, match="refused"):
        run(*checks[0])
