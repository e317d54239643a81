import contextlib
import sys

import pytest

from milepost import ExperimentRun, InvalidRequest, RemoteCheckpointRecorder, RunNotFound, StepRecord
from tests.rig import forking

CRASH = """
import sys, milepost
run = milepost.ExperimentRun(sys.argv[1], mode="attach")
run.log_metrics(1, {"late": 1})
entries = milepost.RemoteCheckpointRecorder(run).follow(hold=True)
raise RuntimeError("the evaluator has crashed")
"""


@pytest.mark.parametrize("trainer_state", ["running", "finished", "failed"])
def test_an_attached_job_writes_and_ends_without_touching_the_state(trainer_state, service, open_recorder):
    trainer = open_recorder()
    for step in (1, 2):
        trainer.run.log_step(StepRecord(step, 1.0))
        trainer.record(step, step=step)
    {"running": trainer.run.flush, "finished": trainer.run.finish, "failed": lambda: trainer.run.fail("oom")}[
        trainer_state
    ]()
    before = trainer.run.info()
    for step, ending in enumerate(["finish", "fail", "raise"]):
        with contextlib.suppress(ZeroDivisionError), ExperimentRun(trainer.run.name, mode="attach") as run:
            evaluator = RemoteCheckpointRecorder(run)
            run.log_metrics(step, {"acc": step})
            run.log_step(StepRecord(10 + step, 1.0))
            run.log_info(ending)
            evaluator.tag(1, ending)
            evaluator.update(1, metrics={ending: 1})
            assert run.info().state == trainer_state
            if ending == "fail":
                run.fail("the evaluator gave up")
            elif ending == "raise":
                raise ZeroDivisionError
    crashed = forking.run([sys.executable, "-c", CRASH, run.name], forking.SERVICE)
    assert crashed.stderr.endswith("the evaluator has crashed\n")
    assert "a follower holds it" not in trainer.run.prune(dry_run=True)[0].reasons

    after = trainer.run.info()
    assert (after.state, after.reason, after.attempt) == (trainer_state, before.reason, 1)
    assert trainer.run.metrics() == {"acc": {0: 0, 1: 1, 2: 2}, "late": {1: 1}}
    assert (trainer.entry(version=1).tags, trainer.run.cancelled) == (["fail", "finish", "raise"], False)
    if trainer_state == "running":  # it still holds the run, so its end counts
        trainer.run.finish()
        assert trainer.run.info().state == "finished"


def test_metrics_at_earlier_steps_are_kept_when_the_trainer_resumes_meanwhile(service, open_recorder):
    trainer = open_recorder()
    for step in (10, 20):
        trainer.run.log_metrics(step, {"loss": step})
        trainer.record({"step": step}, step=step)
    evaluator = open_recorder(mode="attach").run
    evaluator.log_metrics(20, {"acc": 2})
    evaluator.flush()
    trainer.run.fail("preempted")
    resumed = open_recorder()
    resumed.resume({"step": 0})
    resumed.run.log_metrics(30, {"loss": 30})
    resumed.record({"step": 30}, step=30)
    evaluator.log_metrics(10, {"acc": 3})
    evaluator.finish()
    assert resumed.run.metrics() == {"loss": {10: 10, 20: 20, 30: 30}, "acc": {10: 3, 20: 2}}
    assert (resumed.entry(best=("acc", "max")).step, resumed.run.info().state) == (10, "running")


def test_attaching_makes_no_run_and_takes_no_settings(service, open_run):
    with pytest.raises(RunNotFound):
        open_run(mode="attach")
    with pytest.raises(InvalidRequest, match="config"):
        open_run(mode="attach", config={"lr": 1})
