"""Dialogs say what would follow, and what follows is what they said."""

import math
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from milepost import Project, RemoteCheckpointRecorder, Retention, StepRecord
from tests.conftest import BACKENDS
from tests.dashboard.looking import button, confirm, link

everywhere = pytest.mark.parametrize(
    "service", [BACKENDS[0], pytest.param(BACKENDS[1], marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def service(request, shared_service):
    return shared_service(getattr(request, "param", BACKENDS[0]))


def asked(page, label):
    button(page, label).click()
    return page.get_by_role("dialog")


def versions(recorder):
    return [entry.version for entry in recorder.entries()]


@everywhere
def test_delete_names_forks_and_aliases_and_sizes_are_true(page, visit, open_run, project):
    run, weights = open_run(), np.random.default_rng(0).normal(size=200_000)
    recorder = RemoteCheckpointRecorder(run, delta_threshold_bytes=0)
    for step in (1, 2):
        recorder.record({"w": weights + step * 1e-16}, step=step)
    assert recorder.entry(version=2).is_delta()
    with open_run("offshoot", parent=f"{run.name}@1") as fork:
        RemoteCheckpointRecorder(fork).record(1)
    (aliases := Project(project)).set_alias("production", f"{run.name}@1")
    visit("run/checkpoints/1")
    expect(asked(page, "Delete")).to_contain_text(f"Move or remove {project}@production first")
    expect(button(page.get_by_role("dialog"), "Delete")).to_be_disabled()
    confirm(page, "Go back")

    aliases.set_alias("production", f"{fork.name}@1")
    before = run.stats().stored_bytes
    dialog = asked(page, "Delete")
    expect(dialog).to_contain_text(re.compile(f"parent of {project}/offshoot.*roll production back"))
    promised = int(re.search(r"frees (\d+) B;", dialog.inner_text())[1])
    assert versions(recorder) == [1, 2]
    confirm(page, "Delete")
    expect(page.locator("td a.name")).to_have_text(["@2"])
    held = run.stats().stored_bytes
    assert before - held == promised
    expect(page.locator(".total")).to_contain_text(f"holds {held / 1e6:.1f} MB")
    expect(page.locator("tbody tr")).to_contain_text(f"kB{held / 1e6:.1f} MB")

    link(page, "@2").click()
    expect(asked(page, "Delete")).to_contain_text(
        re.compile(f"frees {held / 1e6:.1f} MB.*next resume finds no checkpoint")
    )


@everywhere
def test_rewind_tells_of_nan_retention_aliases_and_jobs(page, visit, service, open_run, project):
    run = open_run(retention=Retention(keep_last=5))
    recorder = RemoteCheckpointRecorder(run)
    for step, value in enumerate((1, math.nan, 3, 4), 1):
        recorder.record({"w": np.full(2, float(value))}, step=step)
    Project(project).set_alias("production", f"{run.name}@4")
    events = Project(project).audit_log()
    visit("run/checkpoints/2")
    expect(asked(page, "Rewind to checkpoint 2")).to_contain_text(
        re.compile("NaN in @2.*supersedes @3 and @4.*production will name.*delete @3 later.*is told")
    )
    confirm(page, "Rewind")
    assert (versions(recorder), run.info().attempt) == ([1, 2, 3, 4], 1)
    assert Project(project).audit_log() == events
    page.get_by_label("Rewind all the same").check()
    confirm(page, "Rewind")
    expect(page.locator(".title").first).to_contain_text("attempt 2")
    assert versions(recorder) == [1, 2]

    path = f"/v1/projects/{project}/runs/curl/checkpoints?filename=a"
    for step in (1, 2):
        service.request("POST", f"{path}&step={step}", body=b"a")
    visit("curl/checkpoints/1")
    expect(asked(page, "Cancel run")).to_contain_text("Stop it yourself")
    confirm(page, "Go back")
    expect(asked(page, "Rewind to checkpoint 1")).to_contain_text("its next save becomes the latest")
    confirm(page, "Rewind")
    expect(page.locator(".title").first).to_contain_text("attempt 2")
    assert not service.request("POST", f"{path}&step=3", body=b"a").json()["superseded"]


@everywhere
def test_a_download_arrives_or_says_what_failed(page, visit, service, open_run, tmp_path):
    recorder, data = RemoteCheckpointRecorder(run := open_run()), np.random.default_rng(0).bytes(300_000)
    (file := tmp_path / "poids é.bin").write_bytes(data)
    recorder.record_files(file)
    visit("run/checkpoints/1")
    with page.expect_download() as download:
        link(page, "Download").click()
    assert download.value.path().read_bytes() == data
    assert download.value.suggested_filename in (file.name, "download")  # the latter in an ASCII locale

    page.refusals += ["status of 404"]
    expect(link(page, file.name)).to_be_visible()
    recorder.delete(1)
    link(page, file.name).click()
    expect(page.locator("#trouble")).to_contain_text(
        f"The download of {file.name} failed: {run.name} has no checkpoint"
    )


def test_moving_or_removing_a_tag_names_what_retention_then_deletes(page, visit, open_run):
    recorder = RemoteCheckpointRecorder(run := open_run(retention=Retention(keep_last=1)))
    for step, tags in enumerate((["good"], ["other"], []), 1):
        recorder.record(step, step=step, tags=tags)
    visit("run/checkpoints/2")
    expect(asked(page, "Remove tag other")).to_contain_text("Retention will then delete @2,")
    visit("run/checkpoints/3")
    expect(page.get_by_role("heading", name="Checkpoint 3")).to_be_visible()
    dialog = asked(page, "Add a tag")
    page.get_by_role("textbox", name="Tag").fill("good")
    page.get_by_label("Take it off").check()
    expect(dialog).to_contain_text("The tag comes off @1.Retention will then delete @1,")
    confirm(page, "Tag")
    assert [entry.tags for entry in recorder.entries()] == [["good"], ["other"], []]
    page.get_by_label("Move it all the same").check()
    confirm(page, "Tag")
    expect(button(page, "Remove tag good")).to_be_visible()
    run.prune()
    assert versions(recorder) == [2, 3]


def test_an_alias_moves_only_from_where_the_dialog_said(page, visit, open_run, project):
    recorder, aliases = RemoteCheckpointRecorder(run := open_run()), Project(project)
    for step in (1, 2, 3):
        recorder.record(step, step=step)
    aliases.set_alias("production", f"{run.name}@1")
    page.refusals += ["status of 409"]
    visit("run/checkpoints/3")
    dialog = asked(page, "Promote")
    dialog.get_by_label("Alias").fill("production")
    expect(dialog).to_contain_text(f"moves from {run.name}@1")
    aliases.set_alias("production", f"{run.name}@2")
    confirm(page, "Promote")
    expect(dialog.get_by_role("alert")).to_contain_text(f"{project}@production names {run.name}@2")
    expect(dialog).to_contain_text(f"moves from {run.name}@2")
    confirm(page, "Promote")
    expect(page.locator(".badge.alias")).to_have_text(f"{project}@production")
    assert aliases.alias_history("production")[-1].checkpoint == f"{run.name}@3"


def test_labels_and_notes_are_edited_without_losing_a_colleagues(page, visit, open_run):
    run = open_run(labels=["old", "a, b"], notes="first")
    visit("run/config")
    dialog = asked(page, "Edit labels and notes")
    dialog.get_by_label("Labels, one to a line").fill("a, b\n new \n")
    dialog.get_by_role("textbox", name="Notes").fill("mine")
    run.annotate(notes="theirs", labels=["theirs"])
    confirm(page, "Save")
    expect(dialog).to_contain_text("have meanwhile become “theirs”")
    confirm(page, "Save")
    expect(page.locator(".title .badge")).to_have_text(["a, b", "new", "theirs"])
    expect(page.locator(".remarks")).to_have_text("mine")


def test_an_alias_says_what_its_rollback_and_its_removal_bring_about(page, visit, open_run, project):
    aliases, recorders = Project(project), []
    for name, value in (("first", math.nan), ("second", 1.0)):
        recorders.append(RemoteCheckpointRecorder(open_run(name, retention=Retention(keep_last=1))))
        aliases.set_alias("production", recorders[-1].record(np.full(2, value), step=1))
        recorders[-1].record(np.ones(2), step=2)
    visit("@aliases")
    expect(asked(page, "Roll back production")).to_contain_text(f"{project}/first@1 has NaN")
    button(page, "Go back").click()
    dialog = asked(page, "Remove production")
    for name in ("first", "second"):
        expect(dialog).to_contain_text(f"Retention will then delete {name}@1")
    dialog.get_by_label("Remove it all the same").check()
    confirm(page, "Remove")
    expect(page.get_by_text("There is no alias yet.")).to_be_visible()
    for recorder in recorders:
        recorder.run.prune()
        assert versions(recorder) == [2]


def test_a_dry_run_agrees_with_the_change_on_both_databases(any_database, open_run, project):
    run, path = open_run(retention=Retention(keep_last=1)), f"/ui/projects/{project}"
    recorder, aliases = RemoteCheckpointRecorder(run), Project(project)
    for step in (1, 2, 3):
        run.log_step(StepRecord(step, 1, loss=1 if step < 3 else math.nan))
        run.flush()
        recorder.record({"w": np.ones(100_000)}, step=step, tags=["t"] * (step == 2))
        if step < 3:
            aliases.set_alias("production", f"{run.name}@{step}")

    def ask(route):
        return any_database.request("GET", f"{path}/{route}").json()

    changed = "aliases/production/if-changed"
    assert (
        ask(f"{changed}?to={run.name}@3") == ask(changed) == [{"run": "run", "deleted": [1], "expiring": []}]
    )
    assert ask(f"{changed}?to={run.name}@1") == [{"run": "run", "deleted": [], "expiring": []}]
    assert ask("runs/run/checkpoints/3/if-tag-moved?tag=t") == {"holders": [2], "deleted": [], "expiring": []}
    assert ask("runs/run/checkpoints/3/if-rewound")["diverged_step"] == 3
    assert ask("runs/run/checkpoints/3/if-deleted")["latest"] == [3, 2]
    assert ask("runs/run/freed") == {"1": 0, "2": 0, "3": 0}
    assert [entry.tags for entry in recorder.entries()] == [[], ["t"], []]
    aliases.set_alias("production", f"{run.name}@3")
    run.prune()
    assert versions(recorder) == [2, 3]
