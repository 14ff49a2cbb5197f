"""The console, in Debian's Chromium."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from support.programs import need

PHONE, DESK = {"width": 360, "height": 700}, {"width": 1400, "height": 900}
OTHER_NAME = "models.test"
"""A name for loopback that the browser doesn't take to be secure."""

expect.set_options(timeout=20_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        rule = f"--host-resolver-rules=MAP {OTHER_NAME} 127.0.0.1"
        yield playwright.chromium.launch(executable_path=need("chromium", "chromium"), args=[rule, "--no-proxy-server"])


@contextmanager
def watched_page(browser, **options):
    """A request to another host fails the test, and so does a console error, unless it is named in `page.expected`."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.expected = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        context.on("request", lambda request: hosts.add(urlsplit(request.url.removeprefix("blob:")).netloc))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [error for error in errors if not any(text in error for text in page.expected)] == []
    assert len(hosts) == 1


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def choose(page, file):
    page.locator("input[type=file]").set_input_files(file)


def drag_in(page, file, heading="Request"):
    """As from a file manager."""
    box = page.get_by_role("heading", name=heading).bounding_box()
    session, data = page.context.new_cdp_session(page), {"items": [], "files": [str(file)], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": box["x"] + 5, "y": box["y"] + 5, "data": data})


def open_as_admin(go, server, view):
    """By the link that the server prints on a terminal. `go` takes the browser to an address."""
    go(f"{server.url}/#key={server.key_file.read_text()}")
    go(f"{server.url}/#/{view}")
