import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")


@pytest.fixture
def page(browser):
    """Any console error or request to another host fails the test, unless it names the error in `page.expected`."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.expected = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        context.on("request", lambda request: hosts.add(urlsplit(request.url.removeprefix("blob:")).netloc))
        yield page
    assert [error for error in errors if not any(text in error for text in page.expected)] == []
    assert len(hosts) == 1
