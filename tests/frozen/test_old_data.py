"""What users stored with a release opens whole in every later one."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from milepost import ExperimentRun, Project, RemoteCheckpointRecorder, Retention, StepRecord
from milepost._state.capture.snapshot import snapshot
from milepost.results import Diff
from milepost_core.analysis import points, thinning
from tests.frozen import contents
from tests.frozen.contents import PROJECT
from tests.state.memory import exact

RELEASES = ["0.1.0", "0.2.0"]
before_teams = pytest.mark.parametrize("old", RELEASES[:1], indirect=True)
since_teams = pytest.mark.parametrize("old", RELEASES[1:], indirect=True)


@pytest.fixture(params=RELEASES)
def old(request, new_service, tmp_path):
    service, folder = new_service(start=False), Path(__file__).with_name(request.param)
    shutil.copytree(folder / "data", service.folder / "data")
    shutil.copytree(folder / "spool", tmp_path / "cache/spool")
    (service.read_token,) = json.loads((folder / "token.json").read_text()).values()
    return service


def reader(name, **options):
    return RemoteCheckpointRecorder(ExperimentRun(f"{PROJECT}/{name}", mode="read", **options))


def assert_checkpoints_are_whole(tmp_path):
    recorder = reader("run")
    described = [(e.step, e.delta_from, e.tags, e.superseded) for e in recorder.entries(superseded=True)]
    assert described == [(1, None, [], False), (2, 1, ["good"], False), (3, 1, [], False), (9, 1, [], True)]
    for version, nudge in enumerate((1, 2, 3, 9), 1):
        loaded = recorder.load(version=version)
        assert exact(loaded) == exact(contents.record(nudge))
        assert loaded["tied"][0] is loaded["tied"][1]
    assert recorder.entry(best=("loss", "min")).version == 3
    assert (recorder.run.info().config, recorder.run.info().retention) == (
        {"lr": 0.1},
        Retention(keep_last=9),
    )

    with pytest.warns(UserWarning, match="2 ranks saved different values in 'rank'"):
        assert exact(reader("shards").load(device="numpy")) == exact(contents.sharded() | {"rank": 0})
    assert reader("files").load_files(tmp_path / "files").tensor_names
    assert {name: (tmp_path / "files" / name).read_bytes() for name in contents.files()} == contents.files()


def test_a_data_folder_and_a_spool_open_whole_and_the_run_goes_on(old, tmp_path):
    old.start()
    assert_checkpoints_are_whole(tmp_path)
    run = reader("run", token=old.read_token).run
    assert run.steps() == contents.STEPS
    assert run.metrics() == {"accuracy": {1: 0.25, 2: 0.5, 3: 0.75}}
    assert [message.text for message in run.messages()] == ["a message"]

    with ExperimentRun(f"{PROJECT}/run") as run:
        recorder, state = RemoteCheckpointRecorder(run), {"weights": np.zeros(3000, np.float32)}
        assert recorder.resume(state).step == 4
        assert exact(recorder.load()) == exact(contents.record(4))
        assert run.steps() == [*contents.STEPS, contents.SPOOLED_STEP]
        assert recorder.record(state).version == 6
    assert old.cli("admin", "scrub").returncode == 0


def assert_the_teams_work_is_whole():
    project, recorder = Project(PROJECT), reader("team")
    for version in (1, 2):
        assert exact(recorder.load(version=version)) == exact(contents.model(version))
    (run,) = project.runs(config={"opt.lr": 0.01}, labels="shipped", state="finished")
    assert (run.notes, run.parent, run.provenance.command) == ("a note", f"{PROJECT}/run@2", contents.COMMAND)
    best = project.best("score", "max")
    assert (best.run, best.version, best.metadata) == (f"{PROJECT}/team", 1, {"suite": "v2"})
    moves = [f"{PROJECT}/team@{version}" for version in (1, 2)]
    assert [move.checkpoint for move in project.alias_history("production")] == moves
    assert project.aliases()["production"].checkpoint == moves[-1]
    actions = ["run.rewound", "alias.moved", "alias.moved", "webhook.added", "token.created"]
    assert [event.action for event in project.audit_log()][:5] == actions
    assert reader("run").run.steps() == contents.STEPS


@since_teams
def test_format_2_and_what_a_team_added_open_whole_from_the_database_and_from_the_store(old):
    heads = {path.read_bytes()[4:7] for path in old.folder.glob("data/blobs/[!_]*/*/*")}
    assert {b"\2\2\0", b"\2\2\1", b"\2\4\0"} <= heads  # format, width, and whether it is a difference
    old.start()
    assert_the_teams_work_is_whole()
    assert [(each.url, each.events) for each in Project(PROJECT).webhooks()] == [
        (contents.WEBHOOK, ["run.failed"])
    ]
    assert [run.name for run in Project("other", token=old.read_token).runs()] == ["run"]

    old.stop()
    for path in old.folder.glob("data/milepost.db*"):
        path.unlink()
    assert old.cli("admin", "recover").returncode == 0
    old.start()
    assert_the_teams_work_is_whole()


@since_teams
def test_an_offline_run_goes_on_and_is_sent_with_a_spooled_joint_save(old, tmp_path):
    with ExperimentRun(f"{PROJECT}/offline", mode="offline") as run:
        recorder, state = RemoteCheckpointRecorder(run), {"weights": contents.weights(0)}
        assert recorder.resume(state).step == 3
        assert exact(state["weights"]) == exact(contents.weights(3))
        recorder.record(contents.record(4), step=4)

    old.start()
    done = old.cli("sync", "--from", str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr
    recorder = reader("offline")
    described = [(e.step, e.tags, e.metrics) for e in recorder.entries()]
    assert described == [(1, ["first"], {}), (2, [], {"score": 2}), (3, [], {"score": 3}), (4, [], {})]
    for step in (1, 2, 3, 4):
        assert exact(recorder.load(step=step)) == exact(contents.record(step))
    run = recorder.run
    assert (run.info().state, run.info().config, run.info().labels) == ("finished", {"lr": 0.5}, ["node"])
    assert (run.steps(), run.metrics()) == (contents.STEPS, {"accuracy": {1: 0.25, 2: 0.5, 3: 0.75}})
    assert [message.text for message in run.messages()] == ["reached step 2", "reached step 3"]
    assert exact(reader("shards").load(step=2, device="numpy")) == exact(contents.sharded())


def test_our_own_classes_are_stored_under_the_names_that_were_released():
    kinds = snapshot([StepRecord(1, 2.0), Retention(), Diff()], None).tree.values
    assert [node.detail["class"] for node in kinds] == [
        "milepost.protocol.telemetry:StepRecord",
        "milepost.protocol.catalog:Retention",
        "milepost.format.diff:Diff",
    ]


def test_its_store_alone_can_be_recovered(old, tmp_path):
    (old.folder / "data/milepost.db").unlink()
    assert old.cli("admin", "recover").returncode == 0
    old.start()
    assert_checkpoints_are_whole(tmp_path)


@before_teams
def test_its_telemetry_is_copied_to_the_store_after_an_upgrade(old):
    old.start().stop()
    (old.folder / "data/milepost.db").unlink()
    assert old.cli("admin", "recover").returncode == 0
    old.start()
    run = reader("run").run
    assert (run.steps(), [message.text for message in run.messages()]) == (contents.STEPS, ["a message"])


@before_teams
def test_a_loss_that_was_not_finite_before_the_upgrade_is_still_a_divergence(old):
    steps = np.arange(100_000)
    history = points.build(
        points.STEP_ROW, steps, [(1.0, 1.0, np.nan if step == 2 else 1.0) for step in steps]
    )
    with contextlib.closing(sqlite3.connect(old.folder / "data/milepost.db")) as database, database:
        database.execute("DELETE FROM blocks WHERE series = ''")
        (run_id,) = database.execute("SELECT id FROM runs WHERE name = 'run'").fetchone()
        for part in np.split(history, 100):
            row = run_id, *part["step"][[0, -1]].tolist(), thinning.extremes(part).tobytes(), part.tobytes()
            database.execute("INSERT INTO blocks VALUES (?, '', 1, ?, ?, ?, ?)", row)
    old.start()
    with contextlib.closing(sqlite3.connect(old.folder / "data/milepost.db")) as database:
        assert database.execute("SELECT broken_step FROM blocks WHERE broken_step").fetchall() == [(2,)]
    assert reader("run").entry(healthy=True).step == 1
