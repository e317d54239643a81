"""JAX runs in a child process: its threads would make every later fork in this one warn."""

import subprocess
import sys

from milepost import RemoteCheckpointRecorder
from tests.rig.process import ROOT

WITHOUT_JAX = """
import sys, numpy as np, warnings
from milepost import RemoteCheckpointRecorder
recorder = RemoteCheckpointRecorder()
key = recorder.load(device="numpy", keys="key")["key"]
assert "jax" not in sys.modules and (type(key), key.dtype, key.shape) == (np.ndarray, np.uint32, (2,))
sys.modules["jax"] = None
warnings.simplefilter("ignore")
state = recorder.load()
assert type(state["params"][0]["weight"]) is np.ndarray and state["optimizer"][1][0].count == 500
recorder.run.finish()
"""


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_checks_hold_and_the_example_leaves_checkpoints_that_load_without_jax(
    service, project, open_run, monkeypatch
):
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/example")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    checks = [f"tests/integrations/{name}_checks.py" for name in ("jax", "flax")]
    output = python("-m", "pytest", "-q", "--noconftest", "-p", "pytest_timeout", *checks)
    assert " passed" in output and "skipped" not in output

    run = open_run("example", mode="read")
    assert [entry.step for entry in RemoteCheckpointRecorder(run).entries()] == [300, 400, 500]
    steps = run.steps()
    assert [each.step for each in steps] == list(range(1, 501)) and steps[-1].loss < steps[0].loss / 2
    python("-c", WITHOUT_JAX)
