import argparse
import collections
import csv
import io
import json
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from milepost import DeserializeError, InvalidRequest, StepRecord
from milepost.integrations.torch import clip_gradients
from milepost_core.analysis.reading import read_steps

ODD = [math.nan, math.inf, -math.inf, -0.0, 1e-320, 1.7976931348623157e308, 0.1]


def strict_json(data):
    return json.loads(data, parse_constant=pytest.fail)


def test_odd_numbers_come_back_as_sent_once_and_in_valid_json(any_database, open_run, project):
    run, path = open_run(), f"/v1/projects/{project}/runs/run"
    records = [StepRecord(step, value, value if step % 2 else None, value) for step, value in enumerate(ODD)]
    for _ in range(2):
        for record in records:
            run.log_step(record)
            run.log_metrics(record.step, {"val/odd": record.loss})
        run.flush()
    assert repr(run.steps()) == repr(records)
    assert repr(run.metrics()) == repr({"val/odd": dict(enumerate(ODD))})
    items = strict_json(any_database.request("GET", f"{path}/steps").data)["items"]
    assert [item["loss"] for item in items[:3]] == ["NaN", "Infinity", "-Infinity"]
    assert strict_json(any_database.request("GET", f"{path}/steps/analysis").data)["num_non_finite"] == 3


def test_a_batch_whose_answer_is_lost_is_stored_once(proxy, open_run):
    run, seen = open_run(), set()
    proxy.fault(lambda e: e.path not in seen and not seen.add(e.path), lambda _, forward: forward() and None)
    run.log_step(StepRecord(1, 1.0))
    run.log_info("hello\0")
    run.log_error(OSError("no data"))
    assert [(each.level, each.text) for each in run.messages()] == [
        ("info", "hello\\x00"),
        ("error", "no data"),
    ]
    assert run.steps() == [StepRecord(1, 1.0)]


def test_logging_returns_while_the_service_is_stalled(proxy, open_run):
    run = open_run()
    _, release = proxy.stall(lambda exchange: True)
    for step in range(30_000):
        run.log_step(StepRecord(step, 1.0))
    run.log_metrics(0, {"a": 1})
    run.log_config({"b": 2})
    run.log_info("c")
    with pytest.raises(TimeoutError):
        run.flush(timeout=0.1)
    assert run.pending().telemetry_batches
    release.set()
    assert (len(run.steps()), run.info().config, bool(run.pending())) == (30_000, {"b": 2}, False)


def test_tensors_are_logged_as_they_were_and_keep_no_graph_alive(service, open_run):
    run, weight, total = open_run(), torch.ones(3, requires_grad=True), torch.tensor(2.0)
    loss = (weight * weight).sum()
    run.log_step(StepRecord(torch.tensor(1), total, np.float16(1), loss))
    run.log_metrics(
        np.int32(1), {"loss": loss, "half": total.bfloat16(), "count": 2**70, "array": np.array(3)}
    )
    total.zero_()
    alive = weakref.ref(loss)
    del loss
    assert alive() is None
    assert run.steps() == [StepRecord(1, 2, 1, 3)]
    assert run.metrics() == {"array": {1: 3}, "count": {1: 2**70}, "half": {1: 2}, "loss": {1: 3}}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: StepRecord(-1, 1.0), "step must be"),
        (lambda run: StepRecord(True, 1.0), "step must be"),
        (lambda run: StepRecord(1, None), "grad_norm must be a number"),
        (lambda run: StepRecord(1, 1.0, loss="0.5"), "loss must be a number"),
        (lambda run: StepRecord(1, torch.ones(2)), "grad_norm must be one real number"),
        (lambda run: StepRecord(1, np.ones(2)), "grad_norm must be a number"),
        (lambda run: StepRecord(1, np.complex64(1)), "grad_norm must be a number"),
        (lambda run: run.log_step({"step": 1}), "takes a StepRecord"),
        (lambda run: run.log_metrics(1, {"ok": 1, "bad": [1]}), "bad must be a number"),
        (lambda run: run.log_metrics(1, {"": 1}), "a metric's name"),
        (lambda run: run.log_metrics({"loss": 1}, 1), "a dict of numbers"),
        (lambda run: run.log_config([1]), "config must be a dict"),
    ],
)
def test_a_bad_value_is_refused_at_the_call(call, words, service, open_run):
    run = open_run()
    with pytest.raises(InvalidRequest, match=words):
        call(run)
    assert (run.steps(), run.metrics()) == ([], {})


def test_a_step_record_compares_by_value_and_survives_json():
    record = StepRecord(3, math.nan, None, -math.inf)
    assert StepRecord.from_json(record.to_json()) == record != StepRecord(3, math.nan, 0.0, -math.inf)
    assert strict_json(record.to_json()) == {
        "step": 3,
        "grad_norm": "NaN",
        "grad_norm_clipped": None,
        "loss": "-Infinity",
    }
    assert StepRecord.from_json('{"step": 3, "grad_norm": NaN, "loss": -Infinity}') == record
    with pytest.raises(DeserializeError, match="grad_norm"):
        StepRecord.from_json('{"step": 3}')


def test_config_takes_what_training_scripts_have_and_merges(service, open_run):
    run = open_run(config=argparse.Namespace(lr=np.float32(0.5), out=Path("a/b"), dtype=torch.bfloat16))
    run.log_config({"lr": 0.25, "seed": 2**80, "widths": collections.UserList([8, 4])})  # as OmegaConf's are
    assert run.info().config == {
        "lr": 0.25,
        "out": "a/b",
        "dtype": "torch.bfloat16",
        "seed": str(2**80),
        "widths": [8, 4],
    }


def test_a_config_grown_too_large_is_refused_without_taking_the_steps_with_it(service, open_run):
    run = open_run(config={"a": "x" * 600_000})
    run.log_config({"b": "x" * 600_000})
    run.log_step(StepRecord(1, 1.0))
    with pytest.raises(InvalidRequest, match="1 MiB"):
        run.flush()
    assert len(run.steps()) == 1


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_export_reads_back_as_the_same_history(form, service, open_run, project):
    run = open_run()
    for step, value in enumerate(ODD):
        run.log_step(StepRecord(step, value, loss=value if step else None))
    run.flush()
    exported = service.request("GET", f"/v1/projects/{project}/runs/run/export?format={form}").data
    assert (
        service.cli("export", run.name, "--format", form).stdout.splitlines()
        == exported.decode().splitlines()
    )
    copy = open_run("copy")
    assert service.request("POST", f"/v1/projects/{project}/runs/copy/steps", body=exported).json()[
        "count"
    ] == len(ODD)
    assert repr(copy.steps()) == repr(run.steps())
    assert read_steps(exported)[1] == []


def test_text_stays_text_in_a_spreadsheet(service, open_run, project):
    run = open_run()
    run.log_metrics(1, {"=1+1": -2})
    run.log_info('@cmd, "quoted"\nnext line')
    run.flush()

    def rows(kind):
        data = service.request("GET", f"/v1/projects/{project}/runs/run/export?format=csv&kind={kind}").data
        return list(csv.DictReader(io.StringIO(data.decode(), newline="")))

    assert rows("metrics") == [{"name": "'=1+1", "step": "1", "value": "-2.0"}]
    assert [row["text"] for row in rows("messages")] == ['\'@cmd, "quoted"\nnext line']


@pytest.mark.parametrize("already_unscaled", [False, True])
def test_the_torch_helper_is_right_under_loss_scaling_and_accumulation(already_unscaled):
    weight = torch.zeros(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", init_scale=1024)
    for part in ([1.0, 3.0], [2.0, 1.0]):
        scaler.scale(weight @ torch.tensor(part)).backward()
    if already_unscaled:
        scaler.unscale_(optimizer)
    assert clip_gradients(optimizer, 1, step=7, loss=0.5, scaler=scaler) == StepRecord(7, 5, 1, 0.5)
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_the_torch_helper_leaves_small_gradients_alone_and_reports_an_overflow():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight, torch.zeros(1, requires_grad=True)])
    weight.grad = torch.tensor([3.0, 4.0])
    assert clip_gradients(optimizer, 10, step=1) == StepRecord(1, 5, 5)
    assert clip_gradients(optimizer, None, step=1) == StepRecord(1, 5)
    assert weight.grad.tolist() == [3, 4]
    weight.grad[0] = math.inf
    assert clip_gradients(optimizer, 0.1, step=1) == StepRecord(1, math.inf, 0.1)
