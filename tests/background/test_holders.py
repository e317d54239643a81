"""Several processes on one run: who holds it, who is told to stop, and what stays in its history."""

import contextlib
import logging
import os
import subprocess
import sys
import time

import pytest

from milepost import (
    CheckpointNotFound,
    Conflict,
    RemoteCheckpointRecorder,
    Retention,
    RunNotFound,
    ServiceUnavailable,
    StepRecord,
)
from milepost._integration import RunHandle
from tests.rig import forking
from tests.rig.waiting import eventually
from tests.storage.collector import EAGER, Collector

# A lease that no test outlasts, and that still has jobs send a heartbeat every few seconds.
LEASE = {"MILEPOST_LEASE_SECS": "600", **EAGER}


@pytest.fixture
def service(shared_service):
    return shared_service("sqlite-folder", **LEASE)


@pytest.fixture(params=["sqlite-folder", "postgres-minio"])
def any_database(shared_service, request):
    return shared_service(request.param, **LEASE)


@pytest.fixture
def launch(open_run):
    return lambda **options: RemoteCheckpointRecorder(open_run(**options))


@pytest.fixture
def path(project):
    return f"/v1/projects/{project}/runs/run"


@pytest.fixture
def elsewhere(project, tmp_path):
    """Runs a script in another process, in which `r` is a recorder for the run."""

    def run(script):
        prelude = "import os, sys\nfrom milepost import *\nr = RemoteCheckpointRecorder()\n"
        (tmp_path / "job.py").write_text(prelude + script)
        env = os.environ | {"MILEPOST_RUN": f"{project}/run"}
        with forking.Popen([sys.executable, tmp_path / "job.py"], env=env, stderr=subprocess.DEVNULL) as job:
            return job.wait(60)

    return run


@pytest.fixture
def lapse(project):
    """Lets the holder's lease run out, without waiting for it."""

    def let_lapse(service):
        with contextlib.closing(Collector(service, project)) as collector:
            collector.silence_holders()

    return let_lapse


def train(recorder, steps):
    for step in steps:
        recorder.run.log_step(StepRecord(step, 1.0))
        recorder.record({"step": step}, step=step)


def history(recorder):
    steps = [entry.step for entry in recorder.entries()]
    assert steps == [record.step for record in recorder.run.steps()]
    return steps


def ending(run):
    info = run.info()
    return info.state, info.reason


def beat(recorder):
    """A heartbeat now, in place of waiting seconds for the next."""
    recorder._connection.session().heartbeat.beat()


@pytest.mark.parametrize("end", ["", "raise OSError", "r.run.fail('no')", "r.run.flush(); os._exit(1)"])
@pytest.mark.parametrize(
    "write",
    ["r.run.log_metrics(1, {'m': 2})", "r.run.log_metrics(1, {'m': 2}); r.record(0, 'notes', step=1)"],
)
def test_the_state_follows_the_trainer_whatever_a_visitor_does(write, end, service, launch, elsewhere):
    train(trainer := launch(), [1])
    elsewhere(f"{write}\n{end}")
    assert (ending(trainer.run), trainer.run.metrics()) == (("running", None), {"m": {1: 2}})
    trainer.run.fail("out of data")
    assert ending(trainer.run) == ("failed", "out of data")


def test_visitors_neither_keep_a_dead_job_alive_nor_end_its_run(service, launch, elsewhere, lapse, path):
    elsewhere("r.record(1, step=1); os._exit(1)")
    visitor = launch()
    lapse(service)
    visitor.run.log_metrics(1, {"m": 1})
    beat(visitor)
    service.request("POST", f"{path}/metrics", json=[{"name": "n", "steps": [1], "values": [1]}])
    assert ending(visitor.run) == ("lost", None)
    visitor.run.finish()
    assert ending(visitor.run) == ("lost", None)
    launch().run.fail("its node died")
    assert ending(visitor.run) == ("failed", "its node died")


def test_tagging_or_logging_leaves_an_ended_run_as_it_was(any_database, launch, tmp_path):
    train(trainer := launch(), [1])
    trainer.run.fail("out of memory")
    before = trainer.run.info()
    with pytest.raises(KeyError), (visitor := launch()).run:
        visitor.tag(1, "good")
        visitor.run.log_metrics(1, {"m": 1})
        assert visitor.run.info() == before
        raise KeyError
    launch().run.finish()
    visitor.record(1, "after its end")
    (tmp_path / "file").write_text("x")
    assert any_database.cli("push", str(tmp_path / "file"), trainer.run.name).returncode == 0
    assert ending(trainer.run) == ("failed", "out of memory")


@pytest.mark.parametrize("before", ["finished", "failed", "cancelled", "lost"])
@pytest.mark.parametrize("start", ["resume", "save", "step"])
def test_a_job_that_trains_takes_a_run_that_nobody_holds(before, start, service, launch, lapse, path):
    old = {"Milepost-Job": "earlier"}
    service.request("PUT", path, headers=old)
    if before == "lost":
        lapse(service)
    else:
        service.request("PATCH", path, json={"state": before, "reason": "why"})
        own = "finished" if before == "cancelled" else before
        service.request("PATCH", path, json={"state": own, "attempt": 1}, headers=old)
    job = launch()
    beat(job)
    assert (job.run.info().state, job.run.cancelled) == (before, False)
    {
        "resume": lambda: job.resume({}),
        "save": lambda: job.record(1),
        "step": lambda: job.run.log_step(StepRecord(1, 1.0)),
    }[start]()
    assert ending(job.run) == ("running", None)
    beat(job)
    assert not job.run.cancelled
    job.run.finish()
    assert ending(job.run) == ("finished", None)


@pytest.mark.parametrize(
    "then", ["", "raise OSError", "r.run.log_metrics(1, {'score': 1}); r.run.log_info('scored')"]
)
def test_a_resume_that_writes_nothing_gives_the_run_back(then, service, launch, elsewhere):
    train(trainer := launch(), [1])
    elsewhere(f"r.resume({{'step': 0}})\n{then}")
    assert (ending(trainer.run), trainer.run.info().attempt) == (("running", None), 1)
    train(trainer, range(2, 31))
    assert (trainer.load(), history(trainer), trainer.run.cancelled) == ({"step": 30}, [*range(1, 31)], False)
    assert trainer.run.metrics() == ({"score": {1: 1}} if "score" in then else {})


@pytest.mark.parametrize("trainer_ends_first", [False, True])
def test_the_run_comes_back_whole_with_what_visitors_added(trainer_ends_first, any_database, launch, caplog):
    train(trainer := launch(), [1])
    (idle := launch()).resume({"step": 0})
    train(trainer, [2, 3])
    beat(trainer)
    assert (history(idle), trainer.run.cancelled) == ([1], False)
    assert "another job has resumed" in caplog.text
    visitor = launch()
    visitor.run.log_metrics(2, {"score": 2})
    visitor.record(0, "notes", step=3)
    if trainer_ends_first:
        trainer.run.fail("preempted")
    idle.run.finish()
    visitor.run.log_metrics(3, {"score": 3})
    if not trainer_ends_first:
        visitor.record(0, "more notes", step=3)

    assert [entry.step for entry in trainer.entries()] == [1, 2, 3, 3] + [3] * (not trainer_ends_first)
    assert (len(trainer.run.steps()), visitor.run.metrics()) == (3, {"score": {2: 2, 3: 3}})
    assert ending(trainer.run) == (("failed", "preempted") if trainer_ends_first else ("running", None))
    assert idle.record(9, step=9).superseded


@pytest.mark.parametrize("trainer_has_ended", [False, True])
def test_a_resume_that_falls_silent_gives_the_run_back(
    trainer_has_ended, service, launch, elsewhere, lapse, project
):
    train(trainer := launch(), [1])
    elsewhere("r.resume({'step': 0}); os._exit(1)")
    train(trainer, [2])
    if trainer_has_ended:
        trainer.run.finish()
    assert history(trainer) == [1]
    lapse(service)
    if trainer_has_ended:
        with contextlib.closing(Collector(service, project)) as collector:
            collector.collect()
    else:
        beat(trainer)
    assert (history(trainer), trainer.run.info().state) == (
        [1, 2],
        "finished" if trainer_has_ended else "running",
    )


def test_a_restart_goes_on_from_the_trainers_work_though_an_idle_job_holds_the_run(service, launch):
    train(trainer := launch(), [1])
    (notebook := launch()).resume({"step": 0})
    train(trainer, [2, 3])
    trainer.run.fail("preempted")
    assert notebook.resume({"step": 0}).step == 1
    restarted = launch()
    assert restarted.resume({"step": 0}).step == 3
    train(restarted, [4])
    beat(notebook)
    assert (history(restarted), notebook.run.cancelled) == ([1, 2, 3, 4], True)


def test_a_dead_job_gets_nothing_back(service, launch, elsewhere):
    elsewhere("r.record({'step': 1}, step=1); r.run.log_step(StepRecord(2, 1.0)); r.run.flush(); os._exit(1)")
    with (job := launch()).run:
        job.resume({"step": 0})
    assert (ending(job.run), job.run.info().attempt, job.run.steps()) == (("finished", None), 2, [])


@pytest.mark.parametrize("write", ["save", "step", "metric"])
def test_the_first_of_two_launches_is_told_to_stop(write, service, launch, caplog):
    train(first := launch(), [1])
    first.resume({"step": 0})
    train(first, [2])
    (second := launch()).resume({"step": 0})
    {
        "save": lambda: second.record({"step": 3}, step=3),
        "step": lambda: second.run.log_step(StepRecord(3, 1.0)),
        "metric": lambda: second.run.log_metrics(3, {"m": 1}),
    }[write]()
    eventually(lambda: first.run.cancelled) if write == "step" else (second.run.flush(), beat(first))
    assert (first.run.cancelled, second.run.cancelled) == (True, False)
    assert [each.levelno for each in caplog.records if "should stop" in each.message] == [logging.ERROR]
    late = first.record({"step": 7}, step=7)
    second.run.fail("its own trouble")
    first.run.finish()
    assert (late.superseded, first.load(version=late.version)) == (True, {"step": 7})
    assert ending(second.run) == ("failed", "its own trouble")


def test_an_evaluator_outlives_the_trainers_restart(service, launch):
    train(trainer := launch(), [1])
    evaluator = launch()
    trainer.run.fail("preempted")
    (trainer := launch()).resume({"step": 0})
    train(trainer, [2])
    beat(evaluator)
    evaluator.run.log_metrics(2, {"score": 1})
    assert (evaluator.run.metrics(), evaluator.run.cancelled) == ({"score": {2: 1}}, False)


@pytest.mark.parametrize("by", ["Python", "the command line", "HTTP"])
@pytest.mark.parametrize("reason", [None, "it crashed"])
def test_a_job_that_is_rewound_is_told_and_its_ending_is_true(by, reason, service, launch, path):
    train(trainer := launch(), [1, 2])
    if by == "Python":
        with launch().run as run:
            run.rewind(1)
    elif by == "HTTP":
        service.request("POST", f"{path}/attempts", json={"version": 1})
    else:
        assert service.cli("rewind", f"{trainer.run.name}@1").returncode == 0
    beat(trainer)
    train(trainer, [3])
    assert (trainer.run.cancelled, ending(trainer.run), history(trainer)) == (True, ("running", None), [1])
    trainer.run.fail(reason) if reason else trainer.run.finish()
    cancelled = ("cancelled", "the run was rewound while the job was running")
    assert ending(trainer.run) == (("failed", reason) if reason else cancelled)


def test_a_job_that_rewinds_itself_or_resumes_again_goes_on(service, launch, path):
    train(trainer := launch(), [1, 2])
    trainer.run.rewind(1)
    beat(trainer)
    assert not trainer.run.cancelled
    service.request("POST", f"{path}/attempts", json={"version": 1})
    beat(trainer)
    assert trainer.run.cancelled
    trainer.resume({"step": 0})
    train(trainer, [2])
    beat(trainer)
    trainer.run.finish()
    assert (trainer.run.cancelled, ending(trainer.run), history(trainer)) == (
        False,
        ("finished", None),
        [1, 2],
    )


def test_a_plain_job_that_names_its_attempt_is_safe_to_rewind(service, path):
    def upload(step):
        return service.request("POST", f"{path}/checkpoints?attempt=1&step={step}", body=b"x" * step).json()

    upload(1), upload(2)
    service.request("POST", f"{path}/attempts", json={"version": 1})
    assert upload(3)["superseded"]
    assert service.request("POST", f"{path}/heartbeat", json={"attempt": 1}).json()["standing"] == "displaced"
    assert (
        service.request("PATCH", path, json={"state": "finished", "attempt": 1}).json()["state"]
        == "cancelled"
    )
    assert service.request("GET", f"{path}/checkpoints/latest").json()["step"] == 1


def test_a_rank_that_made_the_run_leaves_it_to_the_rank_that_leads(service, launch):
    maker, leader = launch(), launch()
    RunHandle(maker).follow()
    maker.run.finish()
    assert ending(leader.run) == ("running", None)
    leader.run.finish()
    assert ending(leader.run) == ("finished", None)


def test_a_job_never_writes_into_a_namesake(any_database, launch, path, caplog):
    train(old := launch(), [1])
    old_id = old.run.info().id
    any_database.request("DELETE", path)
    train(new := launch(), [1])
    for write in (
        lambda: old.record({"step": 9}, step=9),
        lambda: (old.record_async({"step": 9}, step=9), old.wait()),
        lambda: (old.run.log_step(StepRecord(9, 1.0)), old.run.flush()),
        lambda: old.tag(1, "mine"),
        lambda: old.delete(1),
        lambda: old.run.rewind(None),
        lambda: old.run.prune(),
        lambda: old.resume({"step": 0}),
        lambda: beat(old),
        old.run.finish,
    ):
        with pytest.raises(RunNotFound, match="has been deleted, and another run has its name"):
            write()
    assert (old.run.cancelled, "Nothing more can be stored" in caplog.text) == (True, True)
    for method, route in [("POST", "/checkpoints"), ("PUT", "")]:
        reply = any_database.request(method, path + route, body=b"{}", headers={"Milepost-Run-Id": old_id})
        assert (reply.status, reply.json()["code"]) == (404, "run_deleted")
    assert (history(new), new.entry().tags, ending(new.run)) == ([1], [], ("running", None))


def test_a_fork_never_resumes_from_a_namesake_of_its_parent(service, launch, path):
    train(parent := launch(), [1])
    fork = launch(name="fork", parent=f"{parent.run.name}@1")
    service.request("DELETE", f"{path}?force=true")
    train(launch(), [5])
    with pytest.raises(CheckpointNotFound, match="another run has its name"):
        fork.resume({"step": 0})


def test_a_refused_deletion_names_every_reason(service, launch, path):
    train(parent := launch(), [1])
    parent.tag(1, "good"), parent.tag(1, "served")
    for name in ("left", "right"):
        launch(name=name, parent=f"{parent.run.name}@1")
    with pytest.raises(Conflict) as refused:
        parent.delete(1)
    refusals = [
        str(refused.value),
        service.request("DELETE", path).json()["detail"],
        service.cli("rm", f"{parent.run.name}@1").stderr,
    ]
    for refusal in refusals:
        assert "tagged good, served, and is where the forks left, right must resume" in refusal
    assert history(parent) == [1]


def test_a_tag_that_the_history_lacks_finds_the_newest_superseded_entry(any_database, launch):
    train(recorder := launch(), [1, 2, 3, 4])
    recorder.tag(3, "production"), recorder.tag(4, "production")
    recorder.run.rewind(2)
    assert (recorder.load(tag="production"), recorder.entry(tag="production").superseded) == (
        {"step": 4},
        True,
    )
    recorder.tag(1, "production")
    assert recorder.entry(tag="production").version == 1


def test_a_save_point_of_any_size_survives_a_resume_and_what_does_not_is_reported(service, launch, caplog):
    recorder = launch()
    for part in range(120):
        recorder.record({"part": part}, f"part-{part}", step=1)
    recorder.record({"part": 0}, "extra", step=2)
    recorder.resume({"part": None}, name="part-0")
    assert (len(recorder.entries()), recorder.latest().name) == (120, "part-119")
    assert "from version 1 supersedes 1 later checkpoint" in caplog.text


@pytest.mark.parametrize("skew_secs", [-86400, 86400])
@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("spool_is_newer", [True, False])
def test_no_clients_clock_decides_whether_a_spool_is_the_latest(
    skew_secs, has_steps, spool_is_newer, proxy, launch, monkeypatch, tmp_path
):
    def save_elsewhere():
        with monkeypatch.context() as there:
            there.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "elsewhere"))
            with (other := launch()).run:
                other.record("other", step=9 if has_steps else None)

    def leave_a_spool():
        with monkeypatch.context() as skewed:
            skewed.setattr(time, "time", lambda now=time.time: now() + skew_secs)
            skewed.setenv("MILEPOST_RETRY_SECS", "0.1")
            job = launch()
            proxy.go_down()
            for step in (1, 2):
                job.record_async(f"spooled {step}", step=step if has_steps else None)
            with pytest.raises(ServiceUnavailable):
                job.run.finish()
            proxy.mend()

    for act in (save_elsewhere, leave_a_spool)[:: 1 if spool_is_newer else -1]:
        act()
    (sender := launch()).wait()
    assert (sender.load(), len(sender.entries())) == (("spooled 2", 3) if spool_is_newer else ("other", 1))


def test_a_resume_starts_again_if_retention_takes_its_checkpoint_meanwhile(service, new_proxy, open_run):
    trainer = RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1)))
    trainer.record({"w": 1}, step=1)
    proxy, state = new_proxy(service.url), {"w": 0}
    proxy.fault(
        lambda exchange: exchange.path.endswith("/attempts"),
        lambda _, forward: trainer.record({"w": 2}, step=2) and forward(),
        times=1,
    )
    assert RemoteCheckpointRecorder(open_run(url=proxy.url)).resume(state).step == 2
    assert state == {"w": 2}
