"""What `pull --all` writes is imported as the run that it was."""

import math
import os
import shutil

import numpy as np
import pytest

from milepost import Conflict, InvalidRequest, RemoteCheckpointRecorder, StepRecord, export_run, import_run


@pytest.fixture
def exported(recorder, tmp_path):
    """A run that was rewound past its highest step, and whose steps then went backward."""
    run = recorder.run

    def train(steps, mark):
        for step in steps:
            run.log_step(StepRecord(step, mark, loss=math.nan if step == 1 else 1 / step))
            run.log_metrics(step, {"Loss": mark, "loss": -math.inf, "=a, b": 0.1, "grad_norm": 7})
            labels = {"tags": [f"t{step}"], "metrics": {"score": mark}, "metadata": {"a": [step]}}
            recorder.record({"w": np.full(3, step * mark)}, "state", step=step, **labels)

    train((1, 2, 9), 1.0)
    run.rewind(2)
    (tmp_path / "files").mkdir()
    for name in ("notes.tmp", "metrics.csv"):
        (tmp_path / "files" / name).write_text(name)
    recorder.record_files(tmp_path / "files", step=5)
    recorder.record_files(tmp_path / "files/notes.tmp", "notes")
    train((3,), 2.0)
    run.log_info("'two\nlines")
    run.finish()
    export_run(run.name, tmp_path / "out")
    return tmp_path / "out"


def described(run):
    entries = [
        (e.version, e.name, e.step, e.tags, e.metrics, e.metadata.get("a"), e.timestamp_secs, e.superseded)
        for e in RemoteCheckpointRecorder(run).entries(superseded=True)
    ]
    return repr((entries, run.steps(), run.metrics(), [(m.text, m.timestamp_secs) for m in run.messages()]))


def test_a_new_run_gets_all_of_it_once(exported, recorder, project, open_run, tmp_path):
    for source in (exported, shutil.copytree(exported, tmp_path / "copy")):
        report = import_run(source, f"{project}/new")
        assert (report.warnings, report.skipped) == ([], [])
        assert described(open_run("new", mode="read")) == described(recorder.run)
    new = RemoteCheckpointRecorder(open_run("new"))
    assert new.resume(state := {"w": np.zeros(3)}).step == 3 and state["w"][0] == 6
    new.load_files(tmp_path / "back", version=4)
    assert sorted(os.listdir(tmp_path / "back")) == ["metrics.csv", "notes.tmp"]


def test_what_is_left_out_fails_the_command_and_is_never_the_latest(exported, service, project, open_run):
    (path := exported / "v4-step-5/notes.tmp").write_text("cut")
    assert service.cli("import", str(exported), f"{project}/new").returncode == 1
    path.write_text("notes.tmp")
    assert [each.version for each in import_run(exported, f"{project}/new").checkpoints] == [1, 2, 3, 6, 4, 5]
    assert RemoteCheckpointRecorder(open_run("new", mode="read")).entry().step == 3

    with open_run("used") as used:
        used.log_metrics(1, {"own": 1})
    lost = [each.path for each in import_run(exported, used.name).skipped if each.is_lost]
    assert lost == ["out/superseded/v3-step-9/run-3.safetensors"] and "own" in used.metrics()


def test_what_only_the_folder_still_has_is_imported_as_superseded(exported, recorder, project):
    recorder.delete(5)
    export_run(recorder.run.name, exported)
    report = import_run(exported, f"{project}/new")
    assert [each.version for each in report.checkpoints if each.outcome == "superseded"] == [3, 5]
    with pytest.raises(Conflict, match="itself"):
        import_run(exported, recorder.run.name)


def test_an_export_that_is_not_whole_or_not_alone_is_refused(exported, project):
    os.truncate(exported / "steps.csv", (exported / "steps.csv").stat().st_size - 5)
    for source, words in ((exported, "cut short"), (exported.parent, "by itself")):
        with pytest.raises(InvalidRequest, match=words):
            import_run(source, f"{project}/new")
