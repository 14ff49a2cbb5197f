"""The Fine-tune tab, at a phone's width."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from modelpool.service.inference.state import DEMO
from support import models
from support.browser import choose, follow, open_as_admin, press, shows
from support.server import eventually, npz, serving
from support.training import shifted_digits


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    (file := tmp_path_factory.mktemp("data") / "data.npz").write_bytes(npz(**shifted_digits()))
    return file


def jobs(server):
    return server.get("/jobs").json()["jobs"]


def test_an_upload_shows_its_progress_and_can_be_cancelled(phone, kinds, data):
    open_as_admin(phone.goto, kinds, "models/digits/train")
    choose(phone, data)
    before, session = jobs(kinds), phone.context.new_cdp_session(phone)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 3000}
    session.send("Network.emulateNetworkConditions", slow)
    press(phone, "Train")
    shows(phone, re.compile(r"Uploading: [1-9][\d.]* kB of"))
    follow(phone, "Releases")
    follow(phone, "Fine-tune")
    press(phone, "Cancel")
    shows(phone, "Cancelled.")
    assert jobs(kinds) == before

    session.send("Network.emulateNetworkConditions", slow | {"uploadThroughput": -1})
    press(phone, "Train")
    shows(phone, "Checking the data…")
    press(phone, "Cancel")
    eventually(lambda: [job["state"] for job in jobs(kinds)][: len(jobs(kinds)) - len(before)] == ["cancelled"], 60)


def test_train_with_the_settings_and_the_base_that_are_shown_and_promote(phone, kinds, data, home):
    (candidate := home / "digits/candidates/2").mkdir(parents=True)
    shutil.copy(DEMO, candidate / "model.onnx")
    eventually(lambda: "2" in kinds.states("digits"))
    open_as_admin(phone.goto, kinds, "models/digits/try?version=2")
    follow(phone, "Fine-tune")
    expect(phone.get_by_label("Start from")).to_have_value("1")
    phone.get_by_label("Start from").select_option("2")
    choose(phone, data)
    phone.get_by_label("Most epochs").fill("4")
    phone.get_by_label("Learning rate").press_sequentially("0,01")
    press(phone, "Train")
    shows(phone, 'Learning rate: "0,01" is not a number')
    phone.get_by_label("Learning rate").fill("0.01")
    press(phone, "Train")
    expect(phone.get_by_role("heading", name="Candidate 3")).to_be_visible(timeout=60_000)
    expect(phone.locator(".columns")).to_contain_text("Started fromversion 2Layers1Most epochs4Learning rate0.01")
    expect(phone.locator(".columns .chart polyline").first).to_have_attribute("points", re.compile(r"^\S+( \S+){3}$"))
    press(phone, "Promote")
    expect(phone.get_by_label("Version").locator(":checked")).to_have_text("default: 3")
    assert kinds.meta("digits")["version"] == "3"


@pytest.mark.parametrize("losses", [[2_345_678.0, 912_345.0], [1.7e308, 1e300], [3e-9], [0.0, 0.0]], ids=str)
def test_any_loss_is_drawn_inside_its_chart(phone, kinds, home, losses):
    epochs = [
        {"number": number, "training_loss": loss, "held_out_loss": loss, "held_out_accuracy": None}
        for number, loss in enumerate(losses, 1)
    ]
    scores = {"loss": losses[0], "accuracy": None}
    report = {"loss": "squared_error", "training_rows": 8, "held_out_rows": 2, "before": scores, "after": scores}
    record = {"parent": "1", "finished_at": "2026-01-01T00:00:00Z", "settings": {}}
    for place in ("1", "candidates/2"):
        (folder := home / (name := f"loss {losses[0]:g}") / place).mkdir(parents=True)
        shutil.copy(DEMO, folder / "model.onnx")
    (folder / "training.json").write_text(json.dumps(record | {"report": report | {"best_epoch": 1, "epochs": epochs}}))
    eventually(lambda: "2" in kinds.states(name))
    open_as_admin(phone.goto, kinds, f"models/{name}/train")
    expect(phone.locator(".chart polyline")).to_have_count(2)
    boxes = phone.locator(".chart :is(polyline, text)").evaluate_all(
        "all => all.map((one) => one.getBBox()).map(({ x, y, height }) => [x, y, y + height])"
    )
    assert all(left >= 0 and top >= -3 and bottom <= 260 for left, top, bottom in boxes), boxes
    assert len(set(phone.locator('.chart text[text-anchor="end"]').all_text_contents())) >= 3


def test_the_demo_says_first_what_fine_tuning_needs(phone):
    with serving() as server:
        open_as_admin(phone.goto, server, "models/digits/train")
        shows(phone, 'move "digits.onnx" to "digits/1/model.onnx"')
        expect(phone.get_by_role("button", name="Train")).to_have_count(0)
        phone.goto("about:blank")


def test_changes_that_break_callers_are_shown_first_and_a_rollback_names_its_version(phone, kinds, home):
    models.save(models.scale(1), home / "other inputs/1/model.onnx")
    models.save(models.two_inputs(), home / "other inputs/candidates/2/model.onnx")
    eventually(lambda: kinds.states("other inputs").get("1") == "ready")
    phone.expected, asked = ["status of 409"], []
    phone.on(
        "dialog", lambda dialog: (asked.append(dialog.message), dialog.accept() if asked[1:] else dialog.dismiss())
    )
    open_as_admin(phone.goto, kinds, "models/other inputs/releases")
    press(phone, "Canary")
    shows(phone, "would break the default's callers")
    assert ("is new, and required" in asked[0], kinds.get("/models/other inputs/release").json()["trial"]) == (
        True,
        None,
    )
    press(phone, "Promote")
    shows(phone, "Version 2, the default")
    with phone.expect_request(re.compile(r"/rollback\?from=2$")):
        press(phone, "Roll back")
    shows(phone, "Version 1, the default")
