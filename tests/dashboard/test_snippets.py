"""Each snippet runs as pasted, for somebody who has nothing but a token."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.looking import lines, link


@pytest.fixture
def paste(page, service, project, monkeypatch, tmp_path):
    """Runs the page's snippets in order, and returns the variables that those in Python have set."""
    token = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "write"}).json()["token"]
    monkeypatch.delenv("MILEPOST_URL")
    monkeypatch.delenv("MILEPOST_TOKEN")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)

    def run_all(count, has_logged_in=False):
        expect(page.locator("pre")).to_have_count(count)
        variables = {}
        for text in page.locator("pre").all_inner_texts()[has_logged_in:]:
            if "import " in text:
                exec(text, variables)
            else:
                subprocess.run(["bash", "-ec", text], input=f"{token}\n", text=True, check=True)
        return variables

    return run_all


@pytest.mark.slow
def test_the_welcome_draws_a_curve_and_its_checkpoints_load(page, visit, paste, tmp_path):
    visit()
    paste(4)
    link(page, "first").click()
    assert len(lines(page, "Loss", bool)[0]) == 100
    visit("first/checkpoints/1")
    assert paste(4, has_logged_in=True)["state"] == {"weights": [0.1, 0.2]}
    visit("first/checkpoints/3")
    expect(page.locator("pre").nth(1)).to_contain_text("@3")
    assert (paste(4, has_logged_in=True)["folder"] / "hello.txt").read_text() == "hello"
    assert [(tmp_path / name).read_text() for name in ("hello.txt", "first-3/hello.txt")] == ["hello"] * 2


def test_the_snippet_for_steps_draws_a_curve_and_leaves_the_run_to_its_job(
    page, visit, service, project, paste
):
    path = f"/v1/projects/{project}/runs/lr=0.1,b"
    service.request("PUT", path)
    visit("lr=0.1,b")
    paste(2)
    lines(page, "Loss", lambda drawn: len(drawn[0]) == 100)
    assert service.request("GET", path).json()["state"] == "running"
