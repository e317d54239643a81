"""The examples of these pages run as they stand: first a page's Python, and then its shell commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig import forking
from tests.rig.process import ROOT
from tests.rig.waiting import eventually


@pytest.mark.parametrize("page", ["serving.md", "moving.md", "filesystem.md", "teams.md"])
def test_the_examples_of_a_page_run(page, new_service, tmp_path):
    service, text = new_service(), (ROOT / "docs" / page).read_text()
    python, shell = (
        "\n".join(re.findall(f"```{kind}\n(.*?)```", text, re.DOTALL)) for kind in ("python", "sh")
    )
    done = forking.run([sys.executable, "-c", python], forking.TORCH, cwd=tmp_path)
    assert python and done.returncode == 0, done.stderr
    env = os.environ | {"MILEPOST_DATA_DIR": service.env["MILEPOST_DATA_DIR"]}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(["bash", "-euc", shell], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"status":4' not in done.stdout


def test_the_worker_of_the_example_ends_with_the_learners_last_update(service, project):
    command = [sys.executable, ROOT / "examples/weight_updates.py"]
    env = os.environ | {"MILEPOST_RUN": f"{project}/run", "UPDATES": "4"}
    with forking.Popen([*command, "learner"], forking.TORCH, env=env) as learner:
        eventually(lambda: service.request("GET", f"/v1/projects/{project}/runs/run").status == 200)
        worker = forking.run([*command, "worker"], forking.TORCH, env=env)
    assert learner.returncode == 0
    assert worker.stdout.endswith("serving step 4\nthe run has ended at version 4\n"), worker.stderr
