import math
import shutil

import numpy as np
import pytest

from milepost import CheckpointNotFound, InvalidRequest, Retention, TooLarge

BEST = Retention(keep_best=1, metric="acc", mode="max")


def versions(recorder):
    return [entry.version for entry in recorder.entries()]


def test_an_update_merges_and_best_goes_by_it(any_database, open_recorder):
    recorder = open_recorder()
    recorder.record(1, metrics={"loss": 1, "acc": 0.1, "gap": math.inf}, metadata={"a": {"x": 1}, "b": 1})
    recorder.record(2, metrics={"acc": 0.5})
    entry = recorder.update(1, metrics={"acc": 0.9}, metadata={"a": {"y": 2}, "c": None})
    assert entry.metrics == {"loss": 1, "acc": 0.9, "gap": math.inf}
    assert entry.metadata == {"a": {"y": 2}, "b": 1, "c": None}
    assert entry == recorder.entry(best=("acc", "max"))
    recorder.update(1, metrics={"acc": math.nan})
    assert recorder.entry(best=("acc", "max")).version == 2


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_saved_and_logged_values_are_ranked_together(any_database, open_recorder, mode, sign):
    recorder = open_recorder()
    values = [("saved", 2), ("logged", 1), ("logged", 2), ("saved", 1), ("saved", 2), ("saved", 2)]
    best = []
    for step, (how, value) in enumerate([*values, ("logged", math.inf)], 1):
        recorder.run.log_metrics(step, {"acc": sign * (value if how == "logged" else 9)})
        recorder.run.flush()
        recorder.record(step, step=step, metrics={"acc": sign * value} if how == "saved" else {})
        best.append(recorder.entry(best=("acc", mode)).step)
    assert best == [1, 1, 3, 3, 5, 6, 7]


def test_concurrent_updates_lose_nothing(any_database, open_recorder, threads):
    (recorder := open_recorder()).record(1)
    list(threads.map(lambda n: recorder.update(1, metrics={f"m{n}": n}, metadata={f"m{n}": n}), range(24)))
    entry = recorder.latest()
    assert entry.metrics == entry.metadata == {f"m{n}": n for n in range(24)}


def test_it_takes_the_metrics_that_a_save_takes(recorder):
    import torch

    metrics = {
        "tensor": torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True),
        "one": torch.ones(1),
        "numpy": np.float32(0.25),
        "dice": {"liver": 1, 2: {"deep": True}},
        "classes": np.arange(2),
        "rows": torch.arange(2),
        "list": [1, 2.5],
        7: -math.inf,
    }
    saved, bare = recorder.record(1, metrics=metrics), recorder.record(2)
    assert recorder.update(bare.version, metrics=metrics).metrics == saved.metrics
    assert len(saved.metrics) == 12


def test_a_bad_value_is_an_error_and_changes_nothing(recorder, open_recorder):
    before = recorder.record(1, metrics={f"m{n}": n for n in range(999)}, metadata={"a": "x" * 600_000})
    cycle = {}
    cycle["again"] = cycle
    for bad in ("high", None, {"inner": None}, np.ones((2, 2)), [1, "x"], object(), 1j, cycle):
        with pytest.raises(InvalidRequest, match="acc"):
            recorder.update(1, metrics={"m0": 5, "acc": bad})
    for bad in ({"metrics": 0.9}, {"metrics": {"": 1}}, {"metrics": {"v": np.ones(5000)}}, {"metadata": [1]}):
        with pytest.raises(InvalidRequest, match=next(iter(bad))):
            recorder.update(1, **bad)
    for too_much in ({"metrics": {"x": 1, "y": 2}}, {"metadata": {"b": "x" * 600_000}}):
        with pytest.raises(TooLarge):
            recorder.update(1, **too_much)
    with pytest.raises(CheckpointNotFound):
        recorder.update(2, metrics={"acc": 1})
    with pytest.raises(InvalidRequest, match="mode='read'"):
        open_recorder(mode="read").update(1, metrics={"acc": 1})
    assert recorder.latest() == before


def test_http_takes_any_reference_and_refuses_what_it_does_not_know(recorder, service, project):
    recorder.record(1, tags=["first"])
    recorder.record(2)

    def patch(ref, body):
        return service.request("PATCH", f"/v1/projects/{project}/runs/run/checkpoints/{ref}", json=body)

    assert patch("tag:first", {"metrics": {"acc": "NaN"}}).json()["metrics"] == {"acc": "NaN"}
    assert patch("latest", {"metadata": {"by": "me"}}).json()["version"] == 2
    for bad in ({"metric": {"acc": 1}}, {"metrics": {"acc": None}}, {"metrics": {"acc": "high"}}):
        assert patch("1", bad).status == 422


def test_retention_waits_for_each_score_in_whatever_order_they_come(any_database, open_recorder):
    recorder = open_recorder(retention=BEST)
    for step in range(1, 6):
        recorder.record(step, step=step)
    recorder.update(4, metrics={"acc": 0.5})
    assert versions(recorder) == [1, 2, 3, 4, 5]
    assert recorder.run.prune(dry_run=True)[0].reasons == ["its acc may yet be logged or added"]
    recorder.update(1, metrics={"acc": 0.9})
    recorder.update(2, metrics={"acc": math.nan})
    assert (versions(recorder), recorder.load(best=True)) == ([1, 3, 5], 1)


def test_retention_still_waits_when_every_entry_that_was_updated_has_gone(service, open_recorder):
    recorder = open_recorder(retention=BEST)
    recorder.record(0, step=0, metrics={"acc": 0.5})
    recorder.record(1, step=1)
    recorder.update(2, metrics={"acc": 0.1})
    for step in (2, 3):
        recorder.record(step, step=step)
    assert versions(recorder) == [1, 3, 4]


def test_a_correction_does_not_make_retention_wait_for_other_scores(service, open_recorder):
    recorder = open_recorder(retention=BEST)
    recorder.record(0, step=0, metrics={"acc": 0.5})
    recorder.update(1, metrics={"acc": 0.6, "other": 1})
    for step in (1, 2):
        recorder.record(step, step=step)
    assert versions(recorder) == [1, 3]


def test_an_optimizer_goes_with_the_model_that_was_scored(service, open_recorder):
    recorder = open_recorder(retention=BEST)
    for step in range(3):
        recorder.record(step, "model", step=step)
        recorder.record(step, "optimizer", step=step)
    recorder.update(1, metrics={"acc": 0.1})
    recorder.update(3, metrics={"acc": 0.9})
    assert versions(recorder) == [3, 4, 5, 6]


@pytest.mark.parametrize("has_backup", [False, True], ids=["no database", "an older database"])
def test_the_bucket_alone_restores_an_update(has_backup, new_service, open_recorder, tmp_path):
    service = new_service()
    data, recorder = service.folder / "data", open_recorder(retention=BEST)
    for step in range(4):
        recorder.record(step, step=step)
    recorder.run.finish()
    shutil.copytree(data, tmp_path / "backup", ignore=shutil.ignore_patterns("blobs", "*-shm", "*-reserve"))
    updated = recorder.update(2, metrics={"acc": 0.9}, metadata={"suite": "v2"})
    service.kill()
    for path in data.glob("milepost.db*"):
        path.unlink()
    if has_backup:
        shutil.copytree(tmp_path / "backup", data, dirs_exist_ok=True)
    assert (done := service.cli("admin", "recover")).returncode == 0, done.stderr
    service.start()
    assert recorder.entry(best=True) == updated
    assert all(verdict.keep for verdict in recorder.run.prune(dry_run=True))
