from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.rig.browser import chromium

PATIENCE_MS = 60_000


@pytest.fixture(scope="package")
def _tab():
    """One for all, as a window costs seconds. Not for the session: it keeps an event loop in this thread."""
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        tab = browser.new_page(ignore_https_errors=True, locale="en-GB")
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


@pytest.fixture
def page(_tab):
    """Fails the test on a script's error, a request elsewhere, or an error or warning in the console.

    Breaches of the content security policy are reported there. `page.refusals` lists the words of the
    failed requests that a test brings about on purpose.
    """
    page, faults = _tab, []
    page.refusals, page.asked = [], []
    page.context.clear_cookies()
    page.context.set_offline(False)
    page.emulate_media(color_scheme="light")
    page.set_viewport_size({"width": 1280, "height": 720})
    listeners = {
        "pageerror": lambda error: faults.append(error.stack or error.message),
        "console": lambda line: faults.append(line.text) if line.type in ("error", "warning") else None,
        "request": lambda request: page.asked.append(request.url),
    }
    for listener in listeners.items():
        page.on(*listener)
    yield page
    host = urlsplit(page.url).netloc
    for listener in listeners.items():
        page.remove_listener(*listener)
    page.goto("about:blank")
    assert {urlsplit(url).netloc for url in page.asked} == {host}
    assert [fault for fault in faults if not any(word in fault for word in page.refusals)] == []


@pytest.fixture
def visit(page, service, project):
    """Opens a page of the test's project, signed in by a link."""

    def open_page(place="", token=service.token):
        ticket = service.request("POST", "/ui/tickets", token=token).json()["ticket"]
        page.goto(f"{service.url}/#/{project}/{place}?ticket={ticket}")

    return open_page
