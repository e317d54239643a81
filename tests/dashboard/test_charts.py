import math
import re

import pytest
from playwright.sync_api import expect

from milepost import StepRecord
from tests.dashboard.looking import button, chart, lines, link

_LABELS = "canvas => Chart.getChart(canvas).scales.y.ticks.map((tick) => tick.label)"
_PIXEL = "(canvas, step) => Chart.getChart(canvas).scales.x.getPixelForValue(step)"


@pytest.fixture
def log(service, project):
    """Logs to a run as curl would: records from norms and losses, and metrics from their values."""

    def send(name, norms=(), losses=None, config=None, **metrics):
        path = f"/v1/projects/{project}/runs/{name}"
        service.request("PUT", path, json={"config": config})
        records = [
            {"step": step, "grad_norm": norm, "grad_norm_clipped": min(norm, 1), "loss": loss}
            for step, (norm, loss) in enumerate(zip(norms, losses or norms, strict=True))
        ]
        if records:
            assert service.request("POST", f"{path}/steps", json=records).status == 200
        body = [{"name": key, "steps": list(range(len(own))), "values": own} for key, own in metrics.items()]
        assert service.request("POST", f"{path}/metrics", json=body).status == 200

    return send


@pytest.fixture
def overlay(page, visit, service, project):
    def open_overlay(*names):
        visit(names[0] + "/config")
        expect(page.locator(".tabs")).to_be_visible()
        page.goto(f"{service.url}/#/{project}/@overlay?run={'&run='.join(names)}")

    return open_overlay


def panel(page, title):
    return page.locator(".panel", has=chart(page, title))


def labels(page, title):
    lines(page, title, bool)
    return chart(page, title).locator("canvas").evaluate(_LABELS)


def near(page, title, step, off):
    return {"x": chart(page, title).locator("canvas").evaluate(_PIXEL, step) + off, "y": 120}


def test_an_overlay_leaves_nothing_out_and_its_address_holds_the_view(page, overlay, log):
    for number, name in enumerate("abc"):
        metrics = {f"val/{each}": [1, 2] for each in range(5 if number else 4)}
        config = {f"setting{each}": 100 * number + each for each in range(12)}
        log(name, [1] * 20, [1] * 19 + [0.200001 + number / 1e6], config, **metrics)
    overlay("a", "b", "c", "gone")
    expect(page.locator(".title")).to_contain_text("no such run: gone")
    expect(page.locator("tbody tr").last).to_contain_text(re.compile("0.200003.*200.*211"))
    lines(page, "val/4", bool)
    expect(panel(page, "val/4")).to_contain_text("Not logged by a.")

    page.get_by_label("Draw b").uncheck()
    page.get_by_label("Log scale for Loss").check()
    page.get_by_label("Log scale for Gradient norm").uncheck()
    button(page, "Zoom in").click()
    page.get_by_label("Filter metrics").fill("o")
    page.reload()
    assert [line[0][0] for line in lines(page, "Loss", bool)] == [5, 5]
    lines(page, "Gradient norm", bool)
    expect(page.get_by_label("Draw b")).not_to_be_checked()
    expect(page.get_by_label("Log scale for Loss")).to_be_checked()
    expect(page.get_by_label("Log scale for Gradient norm")).not_to_be_checked()
    expect(page.locator(".panel:visible")).to_have_count(2)
    expect(page.locator(".board")).to_contain_text("2 of 7 charts")


def test_all_superseded_attempts_can_be_drawn_and_tabs_keep_the_view(page, visit, log, service, project):
    for _ in range(10):
        log("run", loss=[3] * 40)
        service.request("POST", f"/v1/projects/{project}/runs/run/attempts", json={})
    log("run", loss=[1] * 40)
    visit("run")
    page.get_by_label("Show superseded attempts").check()
    lines(page, "loss", lambda drawn: len(drawn) == 9)
    page.get_by_label("Which superseded attempts").select_option(label="all 10")
    button(page, "Zoom in").click()
    view = page.url
    link(page, "Config").click()
    expect(chart(page, "loss")).to_have_count(0)
    page.reload()
    link(page, "Charts").click()
    expect(page).to_have_url(view)
    lines(page, "loss", lambda drawn: len(drawn) == 11 and drawn[0][0][0] == 10)


def test_every_value_is_drawn_and_read_exactly(page, visit, log):
    log("run", [0] * 4, [100, 0, -1, 0.01], close=[0.99998, 0.999981234567, 0.999983], flat=[0.9995] * 2)
    visit("run")
    assert lines(page, "Gradient norm", bool)[0] == [[step, 0] for step in range(4)]
    page.get_by_label("Log scale for Gradient norm").check()
    expect(panel(page, "Gradient norm")).to_contain_text("the scale is linear")
    page.get_by_label("Log scale for Loss").check()
    assert lines(page, "Loss", lambda drawn: drawn[0][0][1] == 2) == [[[0, 2], [1, -3], [2, -3], [3, -2]]]
    assert labels(page, "Loss")[0] == "≤ 0"
    expect(panel(page, "Loss")).to_contain_text("drawn along the bottom")

    ticks = labels(page, "close")
    assert len(set(ticks)) == len(ticks) > 1
    assert all(0.999979 < float(tick) < 0.999984 for tick in ticks)
    for _ in range(2):
        chart(page, "close").press("ArrowRight")
    expect(chart(page, "close").get_by_role("status")).to_contain_text("0.999981234567")
    assert float(labels(page, "flat")[0]) < 0.9995 < float(labels(page, "flat")[-1])

    log("single", only=[5])
    visit("single")
    assert lines(page, "only", bool) == [[[0, 5]]]


def test_a_spike_is_found_without_zooming_by_mouse_keys_and_touch(page, visit, overlay, log):
    noise = [2 + math.sin(step) / 10 for step in range(20_000)]
    log("run", noise, [*noise[:12_345], 3.5, *noise[12_346:]], {"note": "long " * 40, "lr": 0.1})
    log("other", [2] * 10, config={"note": "x" * 200, "lr": 0.2})
    visit("run")
    lines(page, "Loss", bool)
    loss, found = chart(page, "Loss"), re.compile("Step 12,345.*3.5")
    loss.hover(position=near(page, "Loss", 12_345, 3))
    expect(loss.get_by_role("status")).to_contain_text(found)
    loss.hover(position=near(page, "Loss", 12_345, -8))
    loss.press("ArrowRight")
    expect(loss.get_by_role("status")).to_contain_text(found)

    page.mouse.move(0, 0)
    page.set_viewport_size({"width": 390, "height": 800})
    overlay("other", "run")
    lines(page, "Loss", lambda drawn: len(drawn) == 2)
    screen = page.context.new_cdp_session(page)

    def touch(*offsets):
        box = loss.bounding_box()
        for index, off in enumerate(offsets):
            at = near(page, "Loss", 12_345, off)
            point = {"x": box["x"] + at["x"], "y": box["y"] + at["y"]}
            kind = "touchMove" if index else "touchStart"
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    touch(10)
    expect(loss.get_by_role("status")).to_contain_text(found)
    too_wide = "[...document.querySelectorAll('html, .scroller')].some((e) => e.scrollWidth > e.clientWidth)"
    assert not page.evaluate(too_wide)
    touch(-60, -30, 0, 30)
    screen.detach()
    expect(page).to_have_url(re.compile(r"from=\d+&to=\d+"))
    button(page, "Later steps").click()
    button(page, "Later steps").click()
    expect(page).to_have_url(re.compile(r"from=\d+$"))


def test_an_overlay_recovers_from_an_outage_and_keeps_its_place(page, overlay, log):
    for name in "ab":
        log(name, [1] * 40, z=[1] * 40)
    overlay("a", "b")
    lines(page, "Loss", bool)
    page.refusals += ["ERR_INTERNET_DISCONNECTED"]
    page.context.set_offline(True)
    chart(page, "Loss").press("+")
    expect(page.locator("#trouble")).to_have_text("The service cannot be reached.")
    page.context.set_offline(False)
    lines(page, "Loss", lambda drawn: drawn[0][0][0] == 10)
    expect(page.locator("#trouble")).to_be_empty()

    log("a", late=[1])
    expect(page.locator(".panel h3")).to_have_text(["Loss", "Gradient norm", "late", "z"])
    expect(chart(page, "Loss")).to_be_focused()


def test_a_script_that_is_run_again_without_resume_is_marked(page, visit, overlay, open_run):
    for steps, loss in ((100, 1), (40, 2)):
        with open_run() as run:
            for step in range(steps):
                run.log_step(StepRecord(step, 1, loss=loss))
            run.log_metrics(99, {f"only/{loss}": 1})
    visit("run")
    expect(panel(page, "Loss")).to_contain_text(re.compile("steps 0 to 39 again.*After step 39"))
    lines(page, "only/1", bool)
    expect(panel(page, "only/1")).not_to_contain_text("again")
    overlay("run")
    expect(panel(page, "Loss").get_by_text(re.compile("^Run run logged steps 0 to 39"))).to_be_visible()


@pytest.mark.slow
def test_charts_appear_once_their_library_can_be_fetched(page, visit, log):
    log("run", [1, 2])
    page.refusals += ["ERR_FAILED"]
    page.route("**/chart.js", lambda route: route.abort(), times=1)
    visit("run")
    expect(page.locator("#trouble")).to_have_text("The service cannot be reached.")
    lines(page, "Loss", bool)
    expect(page.locator("#trouble")).to_be_empty()
