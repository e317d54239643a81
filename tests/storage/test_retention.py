import math
import time

import pytest

from milepost import InvalidRequest, RemoteCheckpointRecorder, Retention
from milepost_core.protocol.retention import SUPERSEDED_SECS, Candidate, judge

NOW = 10 * SUPERSEDED_SECS


def candidates(*changes):
    plain = {
        "attempt": 1,
        "created_at": 0,
        "superseded_at": None,
        "tagged": False,
        "damaged": False,
        "score": None,
    }
    return [
        Candidate(**{"version": n, "step": 10 * n} | plain | change) for n, change in enumerate(changes, 1)
    ]


@pytest.mark.parametrize(
    ("rules", "changes", "kept"),
    [
        ({}, [{}, {"superseded_at": 1}, {}], [1, 2, 3]),
        ({"metric": "loss"}, [{}, {}], [1, 2]),
        ({"keep_last": 2}, [{}, {}, {}], [2, 3]),
        ({"keep_last": 2}, [{}, {"step": 20}, {"step": 20}, {"step": 40}, {"step": 40}], [2, 3, 4, 5]),
        ({"keep_last": 2}, [{"step": None}] * 3, [2, 3]),
        ({"keep_last": 1}, [{"tagged": True}, {"step": 10}, {}, {}], [1, 2, 4]),
        ({"keep_last": 1}, [{}, {}, {"damaged": True}], [2, 3]),
        ({"keep_last": 2}, [{}, {}, {"superseded_at": NOW - 60}, {"superseded_at": 1}, {}], [2, 3, 5]),
        (
            {"keep_last": 1},
            [{"superseded_at": 1, "tagged": True}, {"superseded_at": 1, "step": 30}, {}],
            [1, 3],
        ),
        ({"keep_best": 2, "metric": "m"}, [{"score": 1}, {"score": 3}, {"score": 0}, {}, {}], [1, 3, 5]),
        ({"keep_best": 1, "metric": "m", "mode": "max"}, [{"score": 3}, {"score": 3}, {"score": 1}], [2, 3]),
        ({"keep_best": 1, "metric": "m"}, [{"score": 0, "superseded_at": 1}, {"score": 1}, {}, {}], [2, 4]),
        ({"keep_every_steps": 20}, [{}, {}, {}, {}, {"step": None}, {"step": 61}], [2, 4, 6]),
        (
            {"keep_last": 1},
            [{}, {"name": "model"}, {"name": "optim", "step": 20}, {"name": "model"}],
            [2, 3, 4],
        ),
        ({"keep_last": 1}, [{"name": "step-10"}, {"name": "step-20"}], [2]),
        ({"keep_best": 1, "metric": "m"}, [{}, {"score": 0, "superseded_at": 1}, {}, {}], [1, 2, 3, 4]),
        ({"keep_best": 1, "metric": "m"}, [{"score": 0}, {}, {"awaits_score": True}, {}], [1, 3, 4]),
        ({"keep_last": 1}, [{}, {"step": 99}, {"step": 999, "superseded_at": 1}, {}, {}], [2, 5]),
        ({"keep_last": 1}, [{}, {}, {"superseded_at": 1, "contested": True}], [2, 3]),
        ({"keep_within_secs": 60}, [{}, {"created_at": NOW - 59}, {}], [2, 3]),
    ],
)
def test_each_rule_keeps_what_it_should(rules, changes, kept):
    verdicts, _ = judge(candidates(*changes), Retention(**rules), None, NOW)
    assert [verdict.version for verdict in verdicts if verdict.keep] == kept
    assert all(verdict.reasons for verdict in verdicts)


@pytest.mark.parametrize(
    "rules",
    [{"keep_last": 0}, {"keep_last": True}, {"keep_best": 1}, {"mode": "low"}, {"keep_within_secs": -1}],
)
def test_a_rule_that_makes_no_sense_is_refused(rules):
    with pytest.raises(InvalidRequest, match=next(iter(rules))):
        Retention(**rules)


def test_the_service_keeps_the_tagged_the_best_and_the_last(any_database, open_run):
    recorder = RemoteCheckpointRecorder(
        open_run(retention=Retention(keep_last=1, keep_best=1, metric="loss"))
    )
    for step, loss in enumerate([5, 1, 4, 6]):
        recorder.record(loss, step=step, metrics={"loss": loss}, tags=[] if step else ["first"])
    assert [entry.version for entry in recorder.entries()] == [1, 2, 4]
    recorder.record(0, step=9, metrics={"loss": math.nan})
    assert ([entry.version for entry in recorder.entries()], recorder.load(best=True)) == ([1, 2, 5], 1)


def test_a_dry_run_says_why_and_deletes_nothing(recorder):
    for step in (1, 1, 2, 3):
        recorder.record(step, step=step)
    recorder.tag(1, "keep")
    verdicts = recorder.run.prune(Retention(keep_last=1), dry_run=True)
    assert [(verdict.keep, verdict.reasons) for verdict in verdicts] == [
        (True, ["tagged"]),
        (True, ["shares its step with one that is: tagged"]),
        (False, ["no rule keeps it"]),
        (True, ["the latest", "among the last 1"]),
    ]
    assert len(recorder.entries()) == 4
    assert recorder.run.prune(Retention(keep_last=1)) == verdicts
    assert [entry.version for entry in recorder.entries()] == [1, 2, 4]
    assert recorder.run.info().retention == Retention()


def test_opening_a_run_without_rules_leaves_its_rules_alone(service, open_run):
    open_run(retention=Retention(keep_last=2))
    assert open_run().info().retention == Retention(keep_last=2)


def test_entries_age_out_and_their_bytes_are_freed_with_nobody_asking(new_service, open_run):
    service = new_service(
        MILEPOST_GC_INTERVAL_SECS="0.2", MILEPOST_GC_GRACE_SECS="0", MILEPOST_URL_TTL_SECS="2"
    )
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(keep_within_secs=2)))
    recorder.record("old")
    recorder.record("new")
    deadline = time.monotonic() + 30
    while len(service.store().sizes()) > 1 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(service.store().sizes()) == 1
    assert ([entry.version for entry in recorder.entries()], recorder.load()) == ([2], "new")


def steps_of(recorder):
    return [entry.step for entry in recorder.entries()]


@pytest.mark.parametrize("lag", [-1, 0, 2], ids=["logged before", "logged after", "logged two saves late"])
def test_a_checkpoint_without_the_metric_takes_the_value_logged_at_its_step(lag, any_database, open_run):
    run = open_run(retention=Retention(keep_best=3, metric="val_loss"))
    recorder, losses = RemoteCheckpointRecorder(run), dict(enumerate([5, 1, 4, 2, 3, 6, 7, 8, 9], 1))
    for step in range(10):
        if step in losses:
            recorder.record(step, step=step)
        if step - lag in losses:
            run.log_metrics(step - lag, {"val_loss": losses[step - lag]})
    assert steps_of(recorder) == [2, 4, 5, *range(9 - max(lag, 0), 10)]
    assert (recorder.load(best=True), recorder.entry(best=True).metrics) == (2, {"val_loss": 1})


def test_a_saved_value_beats_a_logged_one_and_a_superseded_log_counts_for_nothing(recorder):
    for step, logged, saved in [(1, 3, {}), (2, 0, {"m": 4}), (3, 0, {"m": math.nan}), (4, 1, {})]:
        recorder.run.log_metrics(step, {"m": logged})
        recorder.record(step, step=step, metrics=saved)
    assert (recorder.load(best=("m", "min")), recorder.load(best=("m", "max"))) == (4, 2)
    recorder.run.rewind(3)
    recorder.record(5, step=4)
    assert recorder.entry(best=("m", "min")).metrics == {"m": 3}


def test_a_launch_that_logs_over_an_earlier_ones_steps_does_not_cost_it_its_best(service, open_run):
    for losses in ([0.1, 0.5], [0.9, 0.8, 0.7]):
        with open_run(retention=Retention(keep_best=1, metric="m")) as run:
            recorder = RemoteCheckpointRecorder(run)
            for step, loss in enumerate(losses):
                run.log_metrics(step, {"m": loss})
                recorder.record(loss, step=step)
    assert recorder.load(best=True) == 0.1


@pytest.mark.parametrize(
    ("saved", "logged_at", "cause"),
    [
        ({"val/loss": 1}, None, "has the metric val_loss; the run has val/loss, lr"),
        ({"val_loss": math.nan}, None, "has the metric val_loss; the run has lr"),
        ({}, 100, "it is logged, but as a number at none of their steps"),
    ],
)
def test_while_no_checkpoint_has_a_value_nothing_goes_and_the_job_is_warned(
    saved, logged_at, cause, service, open_run, caplog
):
    run = open_run(retention=Retention(keep_last=1, keep_best=3, metric="val_loss"))
    recorder = RemoteCheckpointRecorder(run)
    run.log_metrics(logged_at or 0, {"val_loss" if logged_at else "lr": 1})
    for step in range(6):
        recorder.record_async(step, step=step, metrics=saved)
    recorder.wait()
    (warning,) = caplog.messages
    assert ("retention deletes nothing" in warning, cause in warning) == (True, True)
    assert (len(recorder.entries()), all(verdict.keep for verdict in run.prune())) == (6, True)
    with pytest.raises(InvalidRequest, match=cause):
        run.prune(Retention(keep_best=1, metric="val_loss"))
    recorder.record(6, step=6, metrics={"val_loss": 1})
    assert steps_of(recorder) == [6]


def test_the_highest_step_stays_and_a_step_that_goes_backward_is_warned_of(service, open_run, tmp_path):
    recorder = RemoteCheckpointRecorder(run := open_run(retention=Retention(keep_last=1)))
    (file := tmp_path / "weights").write_text("x")
    said = [
        service.cli("push", str(file), run.name, "--step", step).stderr for step in ("1000", "1500", "500")
    ]
    assert ["backward" in text for text in said] == [False, False, True]
    assert "to 500, and" in said[2] and "at step 1500" in said[2]
    assert (steps_of(recorder), recorder.latest().step) == ([1500, 500], 500)
    later = RemoteCheckpointRecorder(open_run()).record(1, step=600)
    assert [notice.code for notice in later.warnings] == ["step_goes_backward"]
    recorder.record(1)
    assert steps_of(recorder) == [1500, None]
