import math
import re

import numpy as np
import safetensors.numpy
from playwright.sync_api import expect

from milepost import RemoteCheckpointRecorder, Retention, StepRecord
from tests.dashboard.looking import button, chart, confirm, lines, link

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def test_runs_filter_sort_and_page(page, visit, service, project):
    for number in range(52):
        path = f"/v1/projects/{project}/runs/run-{number}"
        service.request("PUT", path)
        if loss := {3: 0.5, 20: "NaN", 30: 0.25}.get(number):
            service.request("POST", f"{path}/steps", json=[{"step": 1200, "grad_norm": 1, "loss": loss}])
    service.request("PATCH", path, json={"state": "failed"})
    visit()
    names = page.locator("td a.name")
    button(page, "Run").press("Enter")
    expect(button(page, "Run")).to_be_focused()
    button(page, "Next").click()
    expect(names).to_have_text(["run-50", "run-51"])
    page.get_by_label("Filter runs").fill("0")
    button(page, "Loss").click()
    button(page, "Loss").click()
    expect(page.locator("tbody tr").first).to_contain_text("run-30running1,2000.25")
    page.reload()
    expect(names.nth(1)).to_have_text("run-20")
    expect(names).to_have_count(6)
    page.get_by_label("Filter runs").fill("")
    page.get_by_label("State").select_option("failed")
    expect(names).to_have_text(["run-51"])


def test_a_chart_zooms_to_raw_points_follows_the_run_and_answers_to_keys(page, visit, open_run):
    run = open_run()
    for step in range(1, 4001):
        norm = 500 if step == 3003 else 2 + math.sin(step)
        run.log_step(StepRecord(step, norm, 1, 2 + math.cos(step) / 10))
    RemoteCheckpointRecorder(run).record(1, step=3000)
    visit("run")
    raw, clipped = lines(page, "Gradient norm", lambda drawn: len(drawn) == 2)
    assert len(raw) <= 1500
    assert max(raw, key=lambda point: point[1])[0] == 3003
    assert {height for _, height in clipped} == {0}

    run.log_step(StepRecord(4001, 1, 1, math.nan))
    run.log_metrics(4001, {"late": 1})
    run.flush()
    expect(page.locator(".warning")).to_contain_text("The last healthy checkpoint is @1, at step 3,000.")
    lines(page, "Loss", lambda drawn: drawn[0][-1][0] == 4001)
    assert lines(page, "late", bool) == [[[4001, 1]]]

    norms = chart(page, "Gradient norm")
    norms.drag_to(norms, source_position={"x": 600, "y": 50}, target_position={"x": 700, "y": 50})
    steps = [step for step, _ in lines(page, "Loss", lambda drawn: drawn[0][0][0] > 1)[0]]
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert f"from={steps[0]}&to={steps[-1]}" in page.url

    page.mouse.move(0, 0)
    for label, step in (("First step", "3000"), ("Last step", "3010")):
        page.get_by_label(label).fill(step)
        page.keyboard.press("Enter")
    lines(page, "Gradient norm", lambda drawn: len(drawn[0]) == 11)
    paint = "canvas => Chart.getChart(canvas).data.datasets[0].borderColor"
    light = norms.locator("canvas").evaluate(paint)
    page.emulate_media(color_scheme="dark")
    for _ in range(4):
        norms.press("ArrowRight")
    expect(norms.get_by_role("status")).to_contain_text(re.compile("raw500.*Spike at step 3,003"))
    lines(page, "Gradient norm", lambda _: norms.locator("canvas").evaluate(paint) != light)
    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "Enter"):
        norms.press(key)
    expect(page.get_by_role("heading", name="Checkpoint 1")).to_be_visible()


def test_a_writer_compares_downloads_tags_deletes_and_cancels(page, visit, open_run):
    run = open_run(retention=Retention(keep_last=5))
    recorder, ones = RemoteCheckpointRecorder(run), np.ones(4, np.float32)
    recorder.record({"moved": ones, "same": ones, "gone": ones}, step=1, metrics={"loss": 2})
    recorder.record({"moved": 3 * ones, "same": ones, "new": ones}, step=2, metrics={"loss": 0.5})
    visit("run/checkpoints")
    expect(page.locator("tbody tr").first).to_contain_text("the latest; among the last 5")
    for version in (1, 2):
        page.get_by_label(f"Select {version}").check()
    button(page, "Compare these two").click()
    expect(page.locator("tr", has_text="float32").first.locator("td")).to_have_text(
        ["moved", "changed", "float32", "4", "16 B", "2", "4", "2"]
    )
    expect(page.locator("td .badge")).to_have_text(["changed", "added", "removed", "unchanged"])
    expect(page.locator("tr", has_text="loss")).to_contain_text("1.5")

    link(page, "@2").click()
    with page.expect_download() as download:
        link(page, "Download").click()
    assert safetensors.numpy.load_file(download.value.path())["moved"].tolist() == [3] * 4

    for tag in ("keep", "../1", "slip"):
        button(page, "Add a tag").click()
        page.get_by_role("textbox", name="Tag").fill(tag)
        page.keyboard.press("Enter")
        if "/" in tag:
            expect(page.get_by_role("dialog")).to_contain_text("A tag has letters")
            page.keyboard.press("Escape")
        else:
            expect(button(page, f"Remove tag {tag}")).to_be_visible()
    button(page, "Remove tag slip").click()
    confirm(page, "Remove tag")
    expect(page.locator(".tag")).to_have_count(1)
    assert recorder.entry().tags == ["keep"]

    open_run("offshoot", parent=f"{run.name}@2")
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("is tagged.*resume from it: offshoot"))
    confirm(page, "Delete")
    assert len(recorder.entries()) == 2
    page.get_by_label("Delete it all the same").check()
    confirm(page, "Delete")
    expect(page.locator("td a.name")).to_have_text(["@1"])

    button(page, "Cancel run").click()
    confirm(page, "Go back")
    assert run.info().state == "running"
    button(page, "Cancel run").click()
    confirm(page, "Cancel run")
    expect(page.locator(".title .state")).to_have_text("cancelled")
    assert run.info().state == "cancelled"


def test_a_reader_sees_every_word_as_text_and_nothing_to_change(
    page, visit, service, open_run, project, tmp_path
):
    run = open_run(config={MARKUP: {"constructor": MARKUP}})
    (file := tmp_path / "<b>.txt").write_text("plain")
    recorder = RemoteCheckpointRecorder(run)
    recorder.record(
        {MARKUP: np.ones(1)}, MARKUP, step=0, tags=["t"], metrics={MARKUP: 1}, metadata={"a": MARKUP}
    )
    recorder.record_files(file, step=0)
    run.log_step(StepRecord(1, 1, loss=math.inf))
    run.log_metrics(1, {MARKUP: 1})
    run.log_error(MARKUP)
    run.flush()
    visit(
        "run",
        service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).json()["token"],
    )
    page.set_viewport_size({"width": 380, "height": 700})
    for name, times in {"Charts": 1, "Config": 2, "Messages": 1, "Checkpoints": 3, "@1": 4}.items():
        link(page, name).click()
        expect(page.get_by_text(MARKUP)).to_have_count(times)
        expect(page.locator(".warning")).to_contain_text("diverged at step 1")
        assert page.locator("main img, main b").count() == 0
        assert (
            page.get_by_role("button", name=re.compile("Cancel|Rewind|Delete|tag|Promote|Edit")).count() == 0
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    link(page, "@2").click()
    with page.expect_download() as download:
        link(page, file.name).click()
    assert download.value.path().read_text() == "plain"

    page.refusals += ["status of 404", "ERR_INTERNET_DISCONNECTED"]
    page.context.set_offline(True)
    expect(page.locator("#trouble")).to_have_text("The service cannot be reached.")
    page.context.set_offline(False)
    page.goto(f"{service.url}/#/{project}/missing")
    expect(page.locator("main")).to_contain_text(f"There is no run {project}/missing.")


def test_the_description_of_the_api_shows_with_no_outside_request(page, service):
    page.goto(f"{service.url}/docs")
    expect(page.get_by_text("/checkpoints/{ref}/download").first).to_be_visible(timeout=30_000)
