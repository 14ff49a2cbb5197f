"""The console, in Chromium, against real servers."""

import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from urllib.parse import quote

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from onnx import helper
from playwright.sync_api import expect

from modelpool.service import create_app
from modelpool.service.inference.state import DEMO
from support import models
from support.browser import PHONE, follow, press
from support.server import eventually, free_port, npy, serving
from support.traffic import traffic

MARKUP = "<img src=x onerror=alert(1)> \"&amp;' #?%"
EXAMPLE = dict(np.load(DEMO.with_suffix(".example.npz")))


def chain(length):
    steps = " ".join(f"v{index + 1} = {('Sin', 'Cos')[index % 2]}(v{index})" for index in range(length))
    return models.build(f"(float[N, 64] v0) => (float[N, 64] v{length}) {{ {steps} }}")


def marked_up():
    model = models.identity()
    model.graph.node[0].op_type, model.graph.node[0].name = "Neg", MARKUP
    model.graph.input[0].name = model.graph.node[0].input[0] = f"in {MARKUP}"
    model.graph.output[0].name = model.graph.node[0].output[0] = f"out {MARKUP}"
    helper.set_model_props(model, {f"key {MARKUP}": f"value {MARKUP}"})
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    named = {MARKUP: marked_up(), "int64": models.identity("int64"), "hungry": models.hungry(), "long": chain(5000)}
    for name, model in {**named, "floats": models.identity(), "iris": models.iris()}.items():
        models.save(model, folder / f"{name}.onnx")
    (folder / "broken.onnx").write_text("not a model")
    (folder / "digits/1").mkdir(parents=True)
    shutil.copy(DEMO, folder / "digits/1/model.onnx")
    np.savez(folder / "digits/example.npz", **EXAMPLE)
    with serving(folder) as server:
        yield server


def run(page, body=None):
    if body is not None:
        page.get_by_label("Request body").fill(json.dumps(body))
    press(page, "Run")


def test_run_the_demo_and_read_its_trace(page, server):
    page.goto(server.url)
    expect(page.locator(".below")).to_contain_text("not an ONNX model")
    follow(page, "digits")
    expect(page.locator("main")).to_contain_text(server.meta("digits")["pool"]["batching_reason"])
    expect(page.get_by_role("cell", name="Softmax")).to_be_visible()
    follow(page, "Try it")
    press(page, "Run with a trace")
    expected = models.direct(DEMO, EXAMPLE)
    expect(page.locator(".output pre")).to_have_text(str(expected["label"]))
    np.testing.assert_equal(np.float32(page.locator(".bars code").all_inner_texts()), expected["probabilities"][0])

    follow(page, "Open the trace")
    press(page, "Softmax")
    expect(page.locator(".details")).to_contain_text("out_activations_result")
    page.get_by_role("application").press("ArrowRight")
    expect(page.locator(".details h2")).not_to_have_text("Softmax")
    press(page, "Operator")
    names = page.locator("td button").all_inner_texts()
    assert names == sorted(names)
    with page.expect_download() as download:
        press(page, "Download for Perfetto")
    assert set(names) < {event["name"] for event in json.loads(download.value.path().read_text())["traceEvents"]}

    page.reload()
    follow(page, "digits")
    press(page, "Trace the example")
    for index in range(2):
        page.get_by_role("checkbox").nth(1 - index).check()
    press(page, "Compare two")
    expect(page.get_by_role("application")).to_have_count(2)
    expect(page.get_by_role("row", name="Softmax")).to_contain_text("µs")


def test_a_wrong_input_shows_its_error(page, server):
    page.expected = ["status of 400"]
    page.goto(f"{server.url}/#/models/digits/try")
    run(page, {"inputs": [[1, 2]]})
    expect(page.get_by_role("alert")).to_have_text('input "X": expected shape [-1, 64], got [1, 2]')
    press(page, "Reset")
    expect(page.get_by_label("Request body")).to_have_value(re.compile('"X"'))
    page.get_by_label("Request body").press("Control+Enter")
    expect(page.locator(".output")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_shrinking_shows_on_the_chart(page, server):
    server.outputs("hungry", [200])
    page.goto(f"{server.url}/#/memory")
    press(page, "Shrink")
    expect(page.get_by_text(re.compile(r"Released [12]\d\d MB"))).to_be_visible()
    expect(page.locator(".chart .mark")).to_have_count(1)
    heights = [float(point.split(",")[1]) for point in page.locator(".chart polyline").get_attribute("points").split()]
    assert heights[-1] > heights[0] + 50


def test_names_and_metadata_stay_text(page, server):
    page.expected = ["status of 400"]
    assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
    with traffic(lambda: server.outputs(MARKUP, [[1]]), 1):
        expect(page.get_by_role("row", name=MARKUP)).to_contain_text(re.compile(r"\d [µm]s"))
    follow(page, MARKUP)
    for text in (f"{prefix} {MARKUP}" for prefix in ("in", "out", "key", "value")):
        expect(page.get_by_text(text, exact=True)).to_be_visible()
    follow(page, "Try it")
    run(page, {"inputs": [["<b>x</b>"]]})
    expect(page.get_by_role("alert")).to_contain_text("<b>x</b>")
    press(page, "Reset")
    expect(page.get_by_label("Request body")).to_have_value(re.compile("onerror"))
    press(page, "Run with a trace")
    expect(page.locator(".output h3")).to_contain_text(f"out {MARKUP}")
    follow(page, "Open the trace")
    press(page, "Neg")
    expect(page.locator(".details")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


@pytest.mark.parametrize(("kind", "program"), [("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])])
def test_a_copied_request_runs(page, server, kind, program):
    page.goto(f"{server.url}/#/models/{quote(MARKUP)}/try")
    page.get_by_label("Request body").fill(json.dumps({"inputs": {f"in {MARKUP}": [[1.5]]}}, indent=1))
    press(page, f"Copy as {kind}")
    code = eventually(
        lambda: (
            (text := page.evaluate("navigator.clipboard.readText()")).startswith(("curl", "import")[kind == "Python"])
            and text
        )
    )
    assert json.loads(subprocess.check_output([*program, code]))["outputs"] == {f"out {MARKUP}": [[-1.5]]}


def test_integers_are_exact_and_records_get_their_labels(page, server):
    page.goto(f"{server.url}/#/models/int64/try")
    run(page, {"inputs": [[2**63 - 1, -(2**53) - 1], [0, 1]]})
    expect(page.locator(".output pre")).to_contain_text("[9223372036854775807, -9007199254740993]")
    page.goto(f"{server.url}/#/models/iris/try")
    expect(page.get_by_role("heading", name="iris")).to_be_visible()
    run(page, {"inputs": [[5, 3, 1, 0]]})
    expect(page.locator(".bars span")).to_have_text(["setosa", "versicolor", "virginica"])


def test_a_dropped_file_and_a_huge_output(page, server, tmp_path):
    (file := tmp_path / "Big Ünput.NPY").write_bytes(npy(np.arange(4_000_000, dtype=np.float32).reshape(2000, 2000)))
    page.goto(f"{server.url}/#/models/floats/try")
    page.locator("input[type=file]").set_input_files(file)
    run(page)
    expect(page.locator(".output h3")).to_contain_text("[2000, 2000]")
    expect(page.locator(".output pre")).to_contain_text("[2000, 2001, 2002")
    assert len(page.locator(".output pre").inner_text()) < 2000
    dropped = page.evaluate_handle(
        """() => { const data = new DataTransfer();
                   data.items.add(new File(['\\ufeff{"inputs": [[7]]}\\r\\n'], "row.json")); return data; }"""
    )
    page.get_by_role("heading", name="Request").dispatch_event("drop", {"dataTransfer": dropped})
    run(page)
    expect(page.locator(".output pre")).to_have_text("[[7]]")


def test_a_long_trace_is_drawn_and_zooms(page, server):
    trace_id = server.predict("long", [[0] * 64], trace=True).json()["trace_id"]
    page.goto(f"{server.url}/#/traces/{trace_id}")
    page.get_by_label("Group by type").uncheck()
    expect(page.get_by_role("button", name="Show more (100 of 5000)")).to_be_visible()
    canvas = page.get_by_role("application")
    canvas.focus()
    whole = canvas.screenshot()
    canvas.press("w")
    eventually(lambda: canvas.screenshot() != whole)
    canvas.press("0")
    eventually(lambda: canvas.screenshot() == whole)


@contextmanager
def under_a_prefix():
    outer, port = FastAPI(), free_port()
    outer.mount("/ml/pool", create_app())
    server = uvicorn.Server(uvicorn.Config(outer, host="127.0.0.1", port=port, log_level="error"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{port}/ml/pool"
    finally:
        server.should_exit = True
        thread.join()


def test_by_keyboard_behind_a_prefix_on_a_narrow_window(page):
    def activate(name):
        target = page.get_by_text(name, exact=True)
        expect(target).to_be_visible()
        eventually(lambda: page.keyboard.press("Tab") or target.evaluate("one => one === document.activeElement"))
        page.keyboard.press("Enter")

    page.set_viewport_size(PHONE)
    with under_a_prefix() as url:
        page.goto(url)
        for name in ("digits", "Try it", "Run with a trace", "Open the trace", "Softmax"):
            activate(name)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator(".details h2")).to_have_text("Softmax")
        page.goto("about:blank")
