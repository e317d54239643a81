import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.rig import forking

PRELOAD = [*forking.TORCH, "transformers.models.gpt2.modeling_gpt2"]


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_a_gigabyte_of_training_state_survives_a_restart_bit_for_bit_in_bounded_memory(
    backend, new_service, tmp_path
):
    def job(action):
        command = [sys.executable, Path(__file__).parent / "jobs/gpt2_job.py", action]
        done = forking.run(command, PRELOAD, env=os.environ | {"MILEPOST_CACHE_DIR": str(tmp_path / action)})
        assert done.returncode == 0, done.stderr
        shutil.rmtree(tmp_path / action)
        return json.loads(done.stdout)

    service = new_service(backend)
    saved = job("save")
    service.kill()
    service.start()
    loaded = job("load")
    assert loaded["digest"] == saved["digest"]
    assert loaded["bytes"] == saved["bytes"] > 980_000_000
    assert max(saved["extra_memory"], loaded["extra_memory"]) < 512 << 20
    print(saved, loaded)
