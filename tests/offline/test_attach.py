import pytest

from milepost import InvalidRequest, RemoteCheckpointRecorder, RunNotFound, StepRecord
from tests.offline.jobs import state_at, steps, train


def test_it_needs_a_run_and_refuses_what_a_holder_does(recorder, open_run):
    with pytest.raises(RunNotFound):
        open_run("other", mode="attach")
    train(recorder, 2)
    run, state = open_run(mode="attach"), state_at(0)
    for call in (
        lambda: RemoteCheckpointRecorder(run).resume(state),
        lambda: run.rewind(1),
    ):
        with pytest.raises(InvalidRequest, match="never holds the run"):
            call()
    assert (state["w"] == state_at(0)["w"]).all()
    assert (run.info().state, run.info().attempt) == ("running", 1)


@pytest.mark.parametrize("state", ["running", "failed"])
def test_what_it_writes_joins_the_current_attempt_and_changes_no_state(recorder, open_run, state):
    train(recorder, 2)
    with pytest.raises(ZeroDivisionError), open_run(mode="attach") as run:
        train(recorder, 4)
        if state == "failed":
            recorder.run.fail("by the holder")
        run.log_step(StepRecord(5, 1.0))
        assert RemoteCheckpointRecorder(run).record(state_at(5), step=5).attempt == 2
        assert not run.cancelled
        _ = 1 / 0
    assert (run.info().state, steps(recorder), len(run.steps())) == (state, [2, 4, 5], 5)


def test_its_save_does_not_put_a_displaced_job_out(recorder, open_run):
    train(recorder, 2)
    idle = RemoteCheckpointRecorder(open_run())
    idle.resume(state_at(0))
    RemoteCheckpointRecorder(open_run(mode="attach")).record(state_at(2), "export", step=2)
    assert recorder._connection.session().heartbeat.beat().standing == "waiting"
    idle.run.finish()
    assert recorder._connection.session().heartbeat.beat().standing == "holder"
