"""For a long run on both databases, set MILEPOST_TEST_EXAMPLES, such as to 100."""

import os

import hypothesis
import numpy as np
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode

from milepost import ExperimentRun, RemoteCheckpointRecorder, StepRecord

EXAMPLES = int(os.environ.get("MILEPOST_TEST_EXAMPLES", 0))
# Drawn at random, these would name nothing, and every answer would be a 404.
EXISTING = {"run": "run", "ref": "1", "version": 1, "upload": "open-upload"}


def furnish(service, project):
    with ExperimentRun(f"{project}/run") as run:
        run.log_step(StepRecord(1, 0.5, loss=1.0))
        run.log_metrics(1, {"loss": 1.0})
        RemoteCheckpointRecorder(run).record({"w": np.ones(3)}, step=1, metrics={"loss": 1})
    service.request("PUT", f"/v1/projects/{project}/runs/run/uploads/open-upload")


@pytest.mark.timeout(3600 if EXAMPLES else 300)
@pytest.mark.parametrize("backend", ["postgres-folder", *(["sqlite-folder"] if EXAMPLES else [])])
def test_no_request_made_from_the_schema_gets_a_5xx(shared_service, backend, project):
    service = shared_service(backend)
    schema = schemathesis.openapi.from_dict(service.request("GET", "/openapi.json").json())
    statuses, failures = [], []

    def try_out(operation, mode):
        @hypothesis.seed(1)
        @hypothesis.settings(
            max_examples=EXAMPLES or 4,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(mode), st.integers(0, 7))
        def send(case, die):
            if die < 7:
                real = EXISTING | {"project": project}
                case.path_parameters = {
                    name: real.get(name, value) for name, value in case.path_parameters.items()
                }
            if "wait_secs" in (case.query or {}) and isinstance(case.query["wait_secs"], int | float):
                case.query["wait_secs"] = min(case.query["wait_secs"], 0.01)
            reply = case.call(service.url, headers={"Authorization": f"Bearer {service.token}"})
            statuses.append(reply.status_code)
            if reply.status_code >= 500:
                failures.append((operation.label, case.path_parameters, case.query, case.body, reply.text))

        send()

    furnish(service, project)
    for operation in (result.ok() for result in schema.get_all_operations()):
        if operation.path.startswith("/v1"):
            for mode in GenerationMode:
                try_out(operation, mode)
            if operation.method == "delete" or operation.path.endswith(("/quota", "/prune")):
                service.request("PUT", f"/v1/projects/{project}/quota", json={"quota_bytes": None})
                service.request("DELETE", f"/v1/projects/{project}/runs/run?force=true")
                furnish(service, project)
    assert not failures, service.log()[-3000:]
    print(len(statuses), "requests;", sum(status < 300 for status in statuses), "succeeded")
    assert sum(status < 300 for status in statuses) > len(statuses) / 5
