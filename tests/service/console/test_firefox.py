"""The main flows in Debian's Firefox, which Playwright can't drive, at a phone's width and at a desk's."""

import os

import pytest
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.support.wait import WebDriverWait

from support import models
from support.browser import DESK, PHONE, open_as_admin
from support.programs import ROOT, need
from support.samples import images
from support.server import eventually


class Firefox(webdriver.Firefox):
    def until(self, step):
        return WebDriverWait(self, 30, 0.1, [WebDriverException]).until(lambda _: step())

    def click(self, text):
        self.until(lambda: not self.find_element("xpath", f"(//button|//a)[.='{text}']").click())

    def type_in(self, selector, *keys):
        self.until(lambda: not self.find_element("css selector", selector).send_keys(*map(str, keys)))

    def shows(self, text):
        self.until(lambda: text in self.find_element("tag name", "main").text)
        assert self.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module", params=[PHONE, DESK], ids=["phone", "desk"])
def firefox(request):
    options, errors = webdriver.FirefoxOptions(), []
    options.binary_location, options.enable_bidi = need("firefox-esr", "firefox-esr"), True
    options.add_argument("--headless")
    # A proxy that isn't there keeps the browser from calling its makers. Loopback goes around it.
    for name, value in {"type": 1, "http": "127.0.0.1", "http_port": 1, "ssl": "127.0.0.1", "ssl_port": 1}.items():
        options.set_preference(f"network.proxy.{name}", value)
    options.set_preference("network.proxy.failover_direct", False)
    with Firefox(options, webdriver.FirefoxService(str(ROOT / "build/web/bin/geckodriver"))) as firefox:
        firefox.script.add_javascript_error_handler(errors.append)
        firefox.script.add_console_message_handler(lambda entry: entry.level == "error" and errors.append(entry))
        firefox.browsing_context.set_viewport(context=firefox.current_window_handle, viewport=request.param)
        yield firefox
    assert errors == []


def test_texts_a_trace_and_memory(firefox, kinds):
    firefox.get(kinds.url)
    for text in ("embed", "Try it", "Run with a trace"):
        firefox.click(text)
    firefox.shows("Cosine similarity")
    firefox.click("Open the trace")
    firefox.click("Tanh")
    firefox.shows("Runs on")
    firefox.click("Memory")
    firefox.click("Shrink")
    firefox.shows("Released")


def test_integers_a_copy_and_files(firefox, kinds, tmp_path):
    firefox.get(f"{kinds.url}/#/models/int64/try")
    firefox.shows("Edit the body")
    firefox.find_element("tag name", "textarea").clear()
    firefox.type_in("textarea", '{"inputs": [[9223372036854775807]]}')
    firefox.click("Run")
    firefox.shows("[[9223372036854775807]]")
    firefox.click("Copy as Python")
    firefox.shows("Copied")

    (file := tmp_path / "body.json").write_text('{"inputs": [[1]]}')
    os.utime(file, (1e9, 1e9))
    firefox.type_in("input[type=file]", file)
    firefox.shows("body.json, 17 B")
    file.write_text('{"inputs": [[2222]]}')
    firefox.click("Run")
    firefox.shows("body.json has been changed")

    (photo := tmp_path / "cat.jpg").write_bytes(images()["jpeg"])
    firefox.get(f"{kinds.url}/#/models/see/try")
    firefox.shows("Choose a photograph")
    firefox.type_in("input[type=file]", photo)
    firefox.click("Run")
    firefox.shows("très bon")


def test_a_release_and_a_pipeline(firefox, kinds, home, tmp_path):
    name = f"fox{firefox.execute_script('return innerWidth')}"
    models.save(models.scale(1), home / name / "1/model.onnx")
    eventually(lambda: kinds.states(name) == {"1": "ready"})
    open_as_admin(firefox.get, kinds, f"models/{name}/releases")
    firefox.type_in("input[type=file]", models.save(models.scale(2), tmp_path / "new.onnx"))
    for text in ("Push", "Shadow"):
        firefox.click(text)
    firefox.shows("Version 2 shadows")
    firefox.click("Promote")
    firefox.shows("Version 2, the default")
    firefox.get(f"{kinds.url}/#/models/forks")
    firefox.shows("eight: forward")


def test_a_stream(firefox, kinds):
    firefox.get(f"{kinds.url}/#/models/counting/try")
    firefox.shows("Edit the body")
    firefox.find_element("tag name", "textarea").clear()
    firefox.type_in("textarea", '{"inputs": {"count": 1000000, "pause": 0.05}}')
    firefox.click("Run")
    firefox.shows('{"at":2,')
    firefox.click("Stop")
    firefox.shows("stopped")
