"""A project's pages: its runs, its best checkpoints, its aliases, and those for an admin."""

import re
import socket

import pytest
from playwright.sync_api import expect

from milepost import Project, RemoteCheckpointRecorder, StepRecord
from tests.dashboard.looking import button, confirm, link

SEED = 1234567890123456789
NOTES = "<b>Warm restarts</b>, " + "and a long remark " * 8


@pytest.fixture
def sweep(service, open_run):
    for name, lr, loss, accuracy in [
        ("a", 0.1, 0.20003, 0.5),
        ("b", 0.01, 0.20001, 0.99998),
        ("c", 1, 0.20002, 0.7),
    ]:
        about = {"labels": ["shipped"], "notes": NOTES} if name == "b" else {}
        with open_run(name, config={"opt": {"lr": lr}, "seed": SEED + int(lr)}, **about) as run:
            run.log_step(StepRecord(1, 1, loss=loss))
            RemoteCheckpointRecorder(run).record(1, step=1, metrics={"val_acc": accuracy})


def column(page, title):
    return page.locator(f'td[data-label="{title}"]')


def token_for(service, project, role):
    return service.request("POST", f"/v1/projects/{project}/tokens", json={"role": role}).json()["token"]


def test_columns_filters_and_ticks_are_held_in_the_address(page, visit, sweep):
    visit()
    names = column(page, "Run")
    button(page, "Loss").click()
    expect(column(page, "Loss")).to_have_text(["0.20001", "0.20002", "0.20003"])
    expect(column(page, "Notes").first).to_have_text(NOTES)
    button(page, "Columns").click()
    for name in ("seed", "opt.lr", "val_acc (max)"):
        page.get_by_label(name, exact=True).check()
    page.get_by_label("Saving").uncheck()
    confirm(page, "Show these")
    button(page, "val_acc (max)").click()
    expect(column(page, "val_acc (max)")).to_have_text(["0.99998", "0.7", "0.5"])
    button(page, "opt.lr").click()
    expect(column(page, "seed")).to_have_text([str(SEED), str(SEED), str(SEED + 1)])

    button(page, "Add a filter").click()
    page.get_by_label("Filter by").select_option("max val_acc")
    page.get_by_label("Comparison").select_option(">")
    page.get_by_label("Value").fill("0.6")
    confirm(page, "Add")
    expect(names).to_have_text(["b", "c"])
    page.get_by_label("Select all").check()
    button(page, "Overlay 2 runs").click()
    expect(page.get_by_role("heading", name="2 runs of")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Select b")).to_be_checked()
    page.reload()
    expect(names).to_have_text(["b", "c"])
    expect(column(page, "seed")).to_have_count(2)
    expect(column(page, "Saving")).to_have_count(0)
    button(page, "Remove val_acc (max) > 0.6").click()
    expect(names).to_have_text(["b", "a", "c"])
    button(page, "Add a filter").click()
    confirm(page, "Add")
    expect(names).to_have_text(["b"])


@pytest.mark.slow
def test_a_live_table_keeps_a_selection(page, visit, sweep, open_run):
    visit()
    page.locator(".brief", has_text="Warm").select_text()
    with open_run("late") as run:
        run.log_step(StepRecord(1, 1, loss=0.25))
        for step in range(2, 500):
            run.log_step(StepRecord(step, 1))
    expect(column(page, "Loss").first).to_have_text("0.25")
    assert page.evaluate("String(getSelection())").strip() == NOTES.strip()


def test_the_best_is_promoted_and_rolled_back(page, visit, sweep, project):
    Project(project).set_alias("production", f"{project}/a@1")
    visit("@best")
    expect(column(page, "val_acc")).to_have_text(["0.99998", "0.7", "0.5"])
    button(page, "Promote").first.click()
    page.get_by_label("Alias", exact=True).fill("production")
    confirm(page, "Promote")
    expect(page.locator("tbody tr").first).to_contain_text("@production")
    link(page, "Aliases").click()
    expect(column(page, "Names")).to_have_text(f"{project}/b@1")
    button(page, "Roll back production").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"{project}/a@1")
    confirm(page, "Roll back")
    expect(column(page, "Names")).to_have_text(f"{project}/a@1")
    link(page, "production").click()
    expect(column(page, "To")).to_have_text([f"{project}/{name}@1" for name in "aba"])
    page.go_back()
    button(page, "Remove production").click()
    confirm(page, "Remove")
    expect(page.get_by_text("There is no alias yet.")).to_be_visible()


@pytest.mark.slow
def test_an_admin_sees_the_lists_and_gives_the_token_once_to_change_them(
    page, new_service, open_run, project
):
    # The port is this test's, and refuses connections since nothing listens on it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        service = new_service(MILEPOST_WEBHOOK_HOSTS=host)
        admin = token_for(service, project, "admin")
        ticket = service.request("POST", "/ui/tickets", token=admin).json()["ticket"]
        page.goto(f"{service.url}/#/{project}/@webhooks?ticket={ticket}")
        button(page, "Add a webhook").click()
        page.get_by_label("URL").fill(f"http://{host}/very-secret")
        page.refusals += ["status of 401"]
        page.get_by_label("Admin token").fill("mp_wrong")
        confirm(page, "Add")
        expect(page.get_by_text("The service does not know this token.")).to_have_count(1)
        page.get_by_label("Admin token").fill(admin)
        confirm(page, "Add")
        expect(page.locator("dialog pre")).to_contain_text("whsec_")
        confirm(page, "Done")
        open_run().finish()
        expect(column(page, "Host")).to_have_text(f"http://{host}")
        expect(column(page, "Error")).to_contain_text("no answer")
        assert "very-secret" not in page.content()

    link(page, "Tokens").click()
    button(page, "New token").click()
    page.get_by_label("Name").fill("laptop")
    confirm(page, "Create")
    made = page.locator("dialog pre").inner_text()
    assert service.request("GET", "/v1/projects", token=made).status == 200
    confirm(page, "Done")
    button(page, "Revoke laptop").click()
    confirm(page, "Revoke")
    expect(column(page, "Status").first).to_have_text("revoked")
    assert page.evaluate("[localStorage.length, sessionStorage.length]") == [0, 0]
    page.reload()
    button(page, "New token").click()
    expect(page.get_by_label("Admin token")).to_be_visible()
    confirm(page, "Go back")
    link(page, "Audit log").click()
    expect(column(page, "Action")).to_have_text(
        ["token.revoked", "token.created", "webhook.added", "token.created"]
    )


def test_others_are_not_offered_an_admins_pages(page, visit, service, project):
    visit(token=token_for(service, project, "write"))
    tabs = page.get_by_role("navigation", name="Project").get_by_role("link")
    expect(tabs).to_have_text(["Runs", "Best checkpoints", "Aliases"])


def test_an_error_shows_once_and_keeps_the_case_of_names(page, visit, sweep, project):
    page.refusals += ["status of 404"]
    visit("a/checkpoints/9")
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    expect(page.locator("#trouble")).to_be_empty()
    expect(page.locator("main p")).to_have_text(re.compile(f"{project}/a"))


def test_on_a_phone_nothing_lies_off_the_screen(page, visit, sweep, project):
    Project(project).set_alias("production", f"{project}/a@1")
    page.set_viewport_size({"width": 390, "height": 800})
    widest = "cells => Math.max(...cells.map(cell => cell.getBoundingClientRect().right))"
    visit()
    for tab, title in [
        ("Runs", "Notes"),
        ("Best checkpoints", "Step"),
        ("Aliases", "Names"),
        ("Audit log", "Details"),
    ]:
        link(page, tab).click()
        expect(column(page, title).filter(visible=True).first).to_be_visible()
        assert page.locator("main *").evaluate_all(widest) <= 390
