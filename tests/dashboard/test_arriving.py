import re
import sys

from playwright.sync_api import expect

from tests.dashboard.front import PREFIX, fronting
from tests.dashboard.looking import button, link


def test_a_newcomer_signs_in_and_sends_a_checkpoint_through_tls_a_prefix_and_replicas(
    page, new_service, tmp_path, monkeypatch
):
    first = new_service()
    second = new_service(MILEPOST_DATA_DIR=first.env["MILEPOST_DATA_DIR"])
    with fronting(tmp_path, first, second) as url:
        # Without its last slash, the address first sends the browser looking outside the prefix.
        page.refusals += ["status of 404", "MIME type ('text/html')", "status of 401"]
        page.goto(url, wait_until="commit")
        expect(page.get_by_label("Token", exact=True)).to_be_focused()
        page.keyboard.type("mp_wrong\n")
        expect(page.get_by_text("The service does not know this token.")).to_be_visible()
        page.get_by_label("Token", exact=True).fill(first.token)
        page.keyboard.press("Enter")

        expect(page.locator("pre").first).to_have_text(f"milepost login {url}")
        (cookie,) = page.context.cookies()
        assert [cookie[key] for key in ("httpOnly", "secure", "sameSite", "path")] == [
            True,
            True,
            "Strict",
            f"{PREFIX}/",
        ]
        assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
        monkeypatch.setenv("MILEPOST_CA_FILE", str(tmp_path / "crt"))
        exec(page.locator("pre", has_text="import").inner_text(), {})
        link(page, "demo").click()
        link(page, "@1").click()
        expect(page.get_by_text("the run keeps everything")).to_be_visible()

        button(page, "Sign out").click()
        expect(page.get_by_label("Token", exact=True)).to_be_visible()
        assert page.context.cookies() == []


def test_milepost_ui_signs_in_without_showing_the_token_until_it_is_revoked(
    page, service, open_run, project, tmp_path
):
    open_run("lr=0.1,é").finish()
    issued = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "write"}).json()
    opened, script = tmp_path / "opened", tmp_path / "browser"
    script.write_text(f"#!{sys.executable} -S\nimport sys; open({str(opened)!r}, 'w').write(sys.argv[1])")
    script.chmod(0o700)
    result = service.cli(
        "ui", f"{project}/lr=0.1,é", env={"MILEPOST_TOKEN": issued["token"], "BROWSER": str(script)}
    )
    assert (result.returncode, result.stdout, "ticket" in result.stderr) == (0, "", False)
    assert issued["token"] not in opened.read_text() + result.stderr + service.log()

    page.goto(opened.read_text())
    expect(page.get_by_role("heading", name="No steps have been logged")).to_be_visible()
    expect(page).to_have_title(f"lr=0.1,é · {project} · Milepost")
    assert [url for url in (page.url, *page.asked) if "ticket" in url] == []

    page.refusals += ["status of 401"]
    service.request("DELETE", f"/v1/projects/{project}/tokens/{issued['id']}")
    expect(page.locator("form")).to_contain_text("This token has been revoked.")


def test_without_a_browser_milepost_ui_prints_the_link(service):
    assert re.fullmatch(rf"{service.url}/#/\?ticket=\S+\n", service.cli("ui", "--no-browser").stdout)
