"""A run's pages show all of it, exactly, on any screen."""

import re

import numpy as np
from playwright.sync_api import expect

from milepost import RemoteCheckpointRecorder
from tests.dashboard.looking import button, link

_FITS = """texts => texts.every(text => {
    const { left, right } = text.getBoundingClientRect();
    return left >= 0 && right <= innerWidth && text.scrollWidth <= text.clientWidth;
})"""


def test_every_metric_can_be_chosen_and_close_values_differ(page, visit, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    for step in (1, 2, 3):
        metrics = {"acc": 0.99998, "loss": 0.2 + step * 1e-6, "val_acc": step % 3 / 3}
        recorder.record(step, step=step, metrics=metrics | {f"m{n}": n for n in range(7)})
    visit("run/checkpoints")
    expect(page.locator("tbody tr").first).to_contain_text(re.compile(r"0\.99998\s*0\.200003"))
    page.get_by_text("Metrics: 8 of 10 shown").click()
    page.get_by_label("val_acc").check()
    page.get_by_label("m0").uncheck()
    button(page, "val_acc").click()
    page.reload()
    expect(page.locator("td a.name")).to_have_text(["@2", "@1", "@3"])
    expect(button(page, "m0")).to_have_count(0)
    link(page, "@1").click()
    expect(page.locator(".facts").first).to_contain_text(repr(1 / 3))


def test_a_phone_shows_settings_and_messages_whole_and_keeps_its_place(page, visit, open_run):
    long, seed = "/data" * 40, 1234567890123456789
    run = open_run(config={"seed": seed, "seeds": [seed], "a_long_key" * 6: long})
    for number in range(30):
        run.log_info(f"\x1b[1;31mline {number}\x1b[0m {long}")
    run.flush()
    page.set_viewport_size({"width": 390, "height": 700})
    visit("run/config")
    expect(page.locator("td:last-child code")).to_have_text([str(seed), f"[{seed}]", long])
    assert page.locator("td code").evaluate_all(_FITS)

    link(page, "Messages").click()
    expect(page.locator("td code").first).to_have_text(f"line 29 {long}")
    assert page.locator("td code").evaluate_all(_FITS)
    line = page.get_by_text("line 10 ")
    line.scroll_into_view_if_needed()
    line.select_text()
    top = line.bounding_box()["y"]
    run.log_info("news")
    run.flush()
    expect(page.locator("td code").first).to_have_text("news")
    assert page.evaluate("String(getSelection())") == f"line 10 {long}"
    assert abs(line.bounding_box()["y"] - top) < 2


def test_a_checkpoint_shows_its_lineage_and_compares_with_its_namesake(page, visit, open_run):
    recorder = RemoteCheckpointRecorder(run := open_run())
    for step, dtype in ((1, "float32"), (2, "float16")):
        recorder.record({"w": np.ones(2, dtype), "groups": [{"lr": 0.1 / step}]}, "model", step=step)
        recorder.record({"m": np.ones(2)}, "optimizer", step=step)
    open_run("offshoot", parent=f"{run.name}@3")
    visit("offshoot/lineage")
    expect(page.locator(".facts")).to_contain_text(re.compile(f"Made by.*Command.*numpy {np.__version__}"))
    link(page.locator(".facts"), f"{run.name}@3").click()
    expect(page.locator(".facts").last).to_contain_text(re.compile("Saved by.*/offshoot from @3.*Command"))
    link(page, "Compare with 1").click()
    expect(page.locator("tr", has_text="groups.0.lr").locator("td")).to_have_text(
        ["groups.0.lr", "0.1", "0.05"]
    )
    expect(page.locator("td", has_text="float32 → float16")).to_be_visible()
