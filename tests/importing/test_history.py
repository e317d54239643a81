"""Logs as metrics: TensorBoard's events, tables without gradient norms, and divergence in their loss."""

import json
import math
import os

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util import tensor_util
from torch.utils.tensorboard import SummaryWriter

from milepost import InvalidRequest, RemoteCheckpointRecorder, Retention, StepRecord, TooLarge
from milepost._importing import import_run
from milepost_core.analysis import losses
from milepost_core.analysis.points import FIELDS, to_dicts
from milepost_core.analysis.reading import read_history

TABLE = "step,loss,val/acc\n1,2.5,\n1000,nan,0.75\n"
EXPECTED = {"loss": {1: 2.5, 1000: "NaN"}, "val/acc": {1000: 0.75}}
ROWS = [{"step": 1, "loss": 2.5}, {"step": 1000, "loss": math.nan}, {"step": 1000, "val/acc": 0.75}]
FORMS = {
    "table": TABLE,
    "sparse, as Lightning writes it": "loss,step,val/acc\n2.5,1,\nnan,1000,\n,1000,0.75\n",
    "as typed": "Loss per step\n\n Step , LOSS , val/acc\n1, 2.5, -\n# note\n1e3,NaN,.75\n",
    "german spreadsheet": "sep=;\r\nstep;loss;val/acc;\r\n1;2,5;;\r\n1.000;NaN;0,75;\r\n".encode("utf-16"),
    "pandas": ",global_step,loss,val/acc\n0,1.0,2.5,\n1,1000.0,nan,0.75\n",
    "copied from Markdown": f"```csv\n{TABLE}```\n",
    "numpy": "# step loss val/acc\n1 2.5 -\n1000 nan 0.75\n",
    "our own export": "name,step,value\nloss,1,2.5\nloss,1000,NaN\nval/acc,1000,0.75\n",
    "lines": "\n".join(map(json.dumps, ROWS)).replace('"val/acc": 0.75', '"val": {"acc": 0.75}'),
    "the Trainer's state": json.dumps({"global_step": 1000, "log_history": ROWS, "max_steps": 9}, indent=2),
}


def read(data):
    found = read_history(data.encode() if isinstance(data, str) else data, 1000)
    metrics = {
        name: {row["step"]: row["value"] for row in to_dicts(points, ["value"])}
        for name, points in found.metrics.items()
    }
    return list(to_dicts(found.steps, FIELDS)), metrics, found.warnings


@pytest.mark.parametrize("form", FORMS)
def test_rows_without_a_norm_are_metrics_in_every_usual_form(form):
    assert read(FORMS[form]) == ([], EXPECTED, [])


def test_a_norm_among_metrics_makes_a_step_record_with_the_training_loss():
    record = {"step": 1, "grad_norm": 0.5, "grad_norm_clipped": None, "loss": 2}
    assert read("step,grad_norm,loss,lr\n1,0.5,2,0.1\n") == ([record], {}, [])
    sparse = read("step,grad_norm,train_loss,val_loss\n1,0.5,,\n1,,2,\n1,,,3\n")
    assert sparse == ([record], {"train_loss": {1: 2}, "val_loss": {1: 3}}, [])
    state = read(json.dumps({"log_history": [record | {"learning_rate": 0.1}]}))
    assert state == ([record], {"loss": {1: 2}, "learning_rate": {1: 0.1}}, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('step,loss,note\n1,2,"a, b"\n2,1,007\n', "text is not a metric, so these were left out: 'note'"),
        ("step,loss\n1,5\n1,2\n2,1\n", "loss has several values at 1 step(s)"),
        ("step,loss\n1,2\n2,1\n3,\n", "1 row(s), from line 4 on, have no value"),
        ("step,loss,grad_norm\n1,2,1\n2,1,\n", "from 2 on, have a loss but no grad_norm"),
    ],
)
def test_what_is_left_out_of_metrics_is_reported(text, words):
    _, metrics, (warning,) = read(text)
    assert (metrics, words in warning) == ({"loss": {1: 2, 2: 1}}, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,loss\n1,tensor(2.)\n", "line 2: loss must be a number"),
        ("step,acc\n1,1\n2,oops\n3,1\n", "line 3: acc must be a number"),
        ("step,loss\n1.5,2\n", "line 2: step must be a whole number"),
        ("step;loss\n1;1,234\n", "line 2: in '1,234', the mark could stand"),
        ("step,loss,loss\n1,2,3\n", "line 2: loss is given twice"),
        ("epoch,loss\n1,2\n", "line 1: .* the heading step"),
        ('[{"step": 1}]', "line 1: there is no grad_norm, and no other number"),
        ('{"step": 1, "grad_norm": 1}\n{"step": 2, "grad_norm": null}', "line 2: grad_norm is missing"),
        (json.dumps({"step": 1, "a\0": 1}), "line 1: a metric's name"),
        (json.dumps({"step": 1} | {f"m{n}": 1 for n in range(1001)}), "over 1,000 metrics"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_is_wrong_in_metrics_is_named(text, message):
    with pytest.raises((InvalidRequest, TooLarge), match=message):
        read(text)


def test_the_training_loss_is_known_by_its_name():
    yes = (
        "loss Loss train_loss train/loss train_loss_step Loss/train trainLoss training-loss train/epoch_loss"
    )
    no = (
        "val_loss Loss/val eval/loss validation/loss test_loss valLoss loss_scale dev_loss vloss holdout/loss"
    )
    assert list(filter(losses.is_training_loss, f"{yes} {no} loss/验证 train/acc".split())) == yes.split()
    assert losses.pick({"loss": 100, "train_loss": 1, "eval_loss": 500}) == "loss"
    assert losses.pick({"loss": 100, "train_loss": 100}) == "train_loss"


def test_a_table_of_losses_is_taken_over_http_and_by_analyze(service, open_run, project, tmp_path):
    run, table = open_run(), tmp_path / "loss.csv"
    table.write_text(TABLE)
    reply = service.request("POST", f"/v1/projects/{project}/runs/run/steps", body=TABLE)
    assert reply.json() == {"count": 2, "warnings": []}
    assert (run.steps(), run.metrics()["val/acc"], run.analyze().divergence.step) == ([], {1000: 0.75}, 1000)
    done = service.cli("analyze", str(table))
    assert (done.returncode, "FAILED: the loss is not finite at step 1000" in done.stdout) == (1, True)


def test_a_job_that_logs_only_metrics_has_a_last_healthy_checkpoint(any_database, open_run, project):
    recorder = RemoteCheckpointRecorder(run := open_run(retention=Retention(keep_last=1)))
    for step in range(1, 301):
        loss = 2 - step / 200 if step <= 220 else 50
        run.log_metrics(step, {"Loss/train": loss, "Loss/val": math.nan})
        if step % 50 == 0:
            recorder.record({"w": np.full(2, step)}, step=step)
    report = run.analyze()
    assert (report.divergence.step, report.loss_metric, report.last_healthy_version) == (221, "Loss/train", 4)
    assert ([each.step for each in recorder.entries()], recorder.entry(healthy=True).step) == (
        [200, 300],
        200,
    )
    assert any_database.request("GET", f"/ui/projects/{project}/runs").json()[0]["loss"] == 50
    run.rewind(4)
    assert run.analyze().divergence is None
    run.log_metrics(201, {"Loss/train": math.nan})
    assert run.analyze().divergence.step == 201
    run.log_step(StepRecord(201, 1.0))
    assert (run.analyze().divergence, run.analyze().loss_metric) == (None, None)


def write_events(path, *events):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


def event(step, tag, value, plugin=None):
    """With a `plugin`, it is a tensor, as TensorFlow 2 writes a scalar."""
    if plugin is None:
        made = summary_pb2.Summary.Value(tag=tag, simple_value=value)
    else:
        made = summary_pb2.Summary.Value(tag=tag, tensor=tensor_util.make_tensor_proto(value))
        made.metadata.plugin_data.plugin_name = plugin
    return event_pb2.Event(step=step, summary=summary_pb2.Summary(value=[made]))


def test_events_of_restarts_and_subfolders_make_one_history(service, open_run, project, tmp_path):
    old, purge = tmp_path / "old", event_pb2.Event(step=3, session_log={"status": "START"})
    write_events(old / "a1/events.out.tfevents.99.z", *(event(step, "loss", 9) for step in range(1, 7)))
    write_events(old / "a1/events.out.tfevents.100.a", event(2, "loss", 2), purge, event(3, "loss", 3))
    cut = old / "a2/events.out.tfevents.101.a"
    write_events(cut, event(4, "loss", 4.0, "scalars"), event(4, "note", "7", "text"), event(5, "loss", 5))
    os.truncate(cut, cut.stat().st_size - 3)
    write_events(old / "a2/validation/events.out.tfevents.102.a", event(4, "loss", 0.5, "scalars"))
    for role in ("actor", "critic"):
        write_events(old / role / "events.out.tfevents.103.a", event(1, "lr", len(role)))
    with SummaryWriter(str(old / "torch")) as writer:
        writer.add_scalars("my/acc", {"top1": 0.25, "top5": 0.5}, 4)
        writer.add_histogram("weights", np.arange(5), 4)
    (warning,) = import_run(old, f"{project}/run").warnings
    assert "a2/events.out.tfevents.101.a is cut short" in warning
    assert open_run(mode="read").metrics() == {
        "loss": {1: 9, 2: 2, 3: 3, 4: 4},
        "validation/loss": {4: 0.5},
        "actor/lr": {1: 5},
        "critic/lr": {1: 6},
        "my/acc/top1": {4: 0.25},
        "my/acc/top5": {4: 0.5},
    }
    np.savez(old / "step_4.npz", w=np.ones(1))
    assert import_run(old, f"{project}/run").metrics == {}
    write_events(cut, event(4, "loss", 1), event(5, "loss", 5))
    assert import_run(old, f"{project}/run").metrics == {"loss": 2}
