"""The page keeps up with the server, at a phone's width."""

import re

from playwright.sync_api import expect

from support import models
from support.browser import follow, open_as_admin, press, shows
from support.files import publish
from support.server import eventually, serving
from support.traffic import traffic

OUTAGE = ["net::ERR_", "status of 401"]


def publish_scale(folder, factor):
    publish(folder, {"model.onnx": models.scale(factor).SerializeToString()})


def give_key(page, key):
    page.get_by_role("dialog").locator("input").fill(key)
    page.keyboard.press("Enter")


def test_a_new_version_takes_over_the_page(phone, kinds, home):
    phone.expected = ["status of 404"]  # for a request that was on its way
    publish_scale(home / "moving/1", 1)
    eventually(lambda: kinds.states("moving") == {"1": "ready"})
    phone.goto(f"{kinds.url}/#/models/moving/try?version=1")
    phone.get_by_label("Request body").fill('{"inputs": [[1, 2]]}')
    publish_scale(home / "moving/2", 5)
    shows(phone, "Version 1 is no longer served.")
    expect(phone.get_by_label("Version").locator(":checked")).to_have_text("default: 2")
    follow(phone, "Overview")
    follow(phone, "Try it")
    press(phone, "Run")
    shows(phone, "[[5, 10]]")


def test_views_recover_from_a_restart_and_ask_for_a_new_key(phone):
    phone.expected = OUTAGE
    with serving("--api-key", "sécret") as server:
        phone.goto(server.url)
        for key in ("wrong", "sécret"):
            expect(phone.get_by_role("dialog")).to_contain_text("close this tab" if key == "wrong" else "wrong")
            give_key(phone, key)
        expect(phone.get_by_role("link", name="digits")).to_be_visible()
    expect(phone.locator("#gone")).to_contain_text("isn't answering")
    follow(phone, "digits")
    with serving("--api-key", "another", port=server.port):
        press(phone, "Cancel")
        press(phone, "Enter a key")
        give_key(phone, "another")
        expect(phone.get_by_role("cell", name="Softmax")).to_be_visible()
        expect(phone.locator("#gone")).to_be_hidden()
        follow(phone, "Memory")
        expect(phone.locator(".chart polyline")).to_have_count(2)  # with a gap for the outage


def test_a_mistyped_admin_key_leaves_the_api_key_in_use(phone):
    phone.expected = ["status of 40"]
    with serving("--api-key", "api", "--admin-key", "admin") as server:
        phone.goto(f"{server.url}/#/models/digits/train")
        give_key(phone, "api")
        expect(phone.get_by_role("dialog")).to_contain_text("needs the admin key")
        give_key(phone, "admn")
        expect(phone.get_by_role("dialog")).to_contain_text("That key is wrong")
        press(phone, "Cancel")
        follow(phone, "Overview")
        shows(phone, "How it runs")
        phone.goto("about:blank")


def test_a_tab_in_the_background_asks_for_nothing_and_then_catches_up(phone, kinds):
    def hide(is_hidden):  # a headless browser's tabs are always in front
        phone.evaluate("value => Object.defineProperty(document, 'hidden', { value, configurable: true })", is_hidden)

    phone.clock.install()
    phone.goto(f"{kinds.url}/#/memory")
    expect(phone.locator(".chart polyline")).to_have_count(1)
    hide(True)
    asked = []
    phone.on("request", lambda request: asked.append(request.url))
    for _ in range(20):
        phone.clock.run_for(1000)
    assert len(asked) <= 2  # one reading may have been under way
    hide(False)
    expect(phone.locator(".chart polyline")).to_have_count(2)


def test_errors_and_long_names_are_shown_whole(phone, kinds, home):
    name = "a_very_long_name_" * 6
    models.save(models.iris(), home / f"{name}.onnx")
    (home / "broken.onnx").write_text("not a model")
    eventually(lambda: kinds.states(name) == {"1": "ready"})
    (home / f"{name}.toml").write_text("clonez = 2")
    for width in (1000, 360):
        phone.set_viewport_size({"width": width, "height": 700})
        phone.goto(kinds.url)
        for text in ("not an ONNX model", "clonez", re.compile(f"^{name}$")):
            (element := phone.get_by_text(text)).scroll_into_view_if_needed()
            expect(element).to_be_in_viewport(ratio=0.99)
        assert phone.locator(".scroll").evaluate("one => one.scrollWidth <= one.clientWidth")
    follow(phone, name)
    for text in ("clonez", "setosa, versicolor, virginica"):
        shows(phone, text)
    expect(phone.get_by_role("heading", name=name)).to_be_in_viewport(ratio=1)


def test_two_traces_are_compared_in_order_and_an_evicted_one_is_unticked(phone, kinds):
    def trace():
        return kinds.predict("floats", [[1]], trace=True).json()["trace_id"]

    _, second, third = trace(), trace(), trace()
    phone.goto(f"{kinds.url}/#/models/floats/traces")
    (boxes := phone.get_by_role("checkbox")).nth(0).check()
    boxes.nth(2).check()
    expect(phone.locator("td:first-child")).to_have_text(["B, later", "", "A, earlier"])
    expect(boxes.nth(1)).to_be_disabled()
    trace()
    shows(phone, "A trace that you ticked has gone")
    expect(phone.get_by_role("button", name="Compare two")).to_be_disabled()
    boxes.nth(2).check()
    press(phone, "Compare two")
    expect(phone.get_by_role("link", name="A: floats")).to_have_attribute("href", f"#/traces/{second}")
    expect(phone.get_by_role("link", name="B: floats")).to_have_attribute("href", f"#/traces/{third}")


def test_a_pipelines_wiring_and_its_steps_in_a_trace(phone, kinds):
    phone.goto(f"{kinds.url}/#/models/forks")
    expect(phone.locator(".wiring .name")).to_have_text(
        ["text", "prompt_name", "text_pair", "embed", "mood", "shift", "vector", "label"]
    )
    embed, mood, shift = (step.bounding_box()["y"] for step in phone.locator(".wiring .step").all())
    assert embed == mood < shift
    expect(phone.locator(".wiring path")).to_have_count(7)
    follow(phone, "Try it")
    press(phone, "Run with a trace")
    follow(phone, "Open the trace")
    for stage in ("embed: run", "mood: run", "shift"):
        expect(phone.locator(".tiles .card", has_text=stage).first).to_be_visible()


def test_a_version_is_pushed_compared_promoted_and_rolled_back(phone, kinds, home, tmp_path):
    def push(file):
        phone.locator("input[type=file]").set_input_files(file)
        press(phone, "Push")

    phone.expected = ["status of 409"]
    phone.on("dialog", lambda dialog: dialog.accept())
    publish_scale(home / "fraud/1", 1)
    eventually(lambda: kinds.states("fraud") == {"1": "ready"})
    open_as_admin(phone.goto, kinds, "models/fraud/releases")
    (junk := tmp_path / "junk.onnx").write_text("not a model")
    push(junk)
    shows(phone, "not an ONNX model")
    push(new := models.save(models.scale(3), tmp_path / "Néw Model.onnx"))
    press(phone, "Shadow")
    shows(phone, "Version 2 shadows 100% of requests")
    with traffic(lambda: kinds.outputs("fraud", [[1, 2]]), 1):
        expect(phone.locator('td[data-title="Largest difference"]')).to_have_text("4")
    phone.get_by_label("Canary share").fill("25")
    press(phone, "Canary")
    shows(phone, "Version 2 answers 25% of requests")
    assert kinds.get("/models/fraud/release").json()["trial"]["share"] == 0.25
    press(phone, "End the trial")
    expect(phone.get_by_role("button", name="End the trial")).to_be_hidden()
    for button, default, answer in (("Promote", 2, [[3, 6]]), ("Roll back", 1, [[1, 2]])):
        press(phone, button)
        shows(phone, f"Version {default}, the default")
        assert kinds.outputs("fraud", [[1, 2]])["y"] == answer
    push(new)
    press(phone, "Discard")
    eventually(lambda: kinds.states("fraud") == {"1": "ready"})
    open_as_admin(phone.goto, kinds, "models/floats/releases")
    shows(phone, "is served from a lone file")
