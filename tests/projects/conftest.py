import numpy as np
import pytest

from milepost import Project, RemoteCheckpointRecorder


@pytest.fixture
def save(open_run):
    """Opens a run, and saves a checkpoint for each of these accuracies."""

    def save_some(name, *accuracies, **settings):
        recorder = RemoteCheckpointRecorder(open_run(name, **settings))
        for step, accuracy in enumerate(accuracies, 1):
            recorder.record({"w": np.full(2, accuracy)}, step=step, metrics={"acc": accuracy})
        return recorder

    return save_some


@pytest.fixture
def team(project):
    """Call it once the test has its service."""
    return lambda **options: Project(project, **options)


@pytest.fixture
def new_token(project):
    def make(service, role, of=project, **fields):
        answer = service.request("POST", f"/v1/projects/{of}/tokens", json={"role": role, **fields})
        assert answer.status == 201, answer.data
        return answer.json()

    return make
