"""Try it, for each kind of model, at a phone's width."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from support import tasks
from support.browser import OTHER_NAME, choose, drag_in, follow, press, shows
from support.samples import images
from support.server import eventually, free_port, serving

TEXTS = ["the cat sat", "stocks fell", "a cat sat ."]


def try_it(page, server, name):
    page.goto(f"{server.url}/#/models/{name}/try")
    expect(page.get_by_role("button", name="Run", exact=True)).to_be_visible()


def run_json(page, inputs):
    page.get_by_label("Request body").fill(json.dumps({"inputs": inputs}))
    press(page, "Run")


def run_texts(page):
    page.get_by_label("Texts").fill("\n\n".join(TEXTS))
    press(page, "Run")
    shows(page, "Version 1")


def test_embeddings_give_a_similarity_grid(phone, kinds):
    try_it(phone, kinds, "embed")
    run_texts(phone)
    vectors = np.array([tasks.embedding(text) for text in TEXTS])
    shown = np.float32(phone.locator(".cosine").all_inner_texts())
    np.testing.assert_allclose(shown, (vectors @ vectors.T).ravel(), atol=0.0051)
    press(phone, "JSON")
    run_json(phone, {"text": ["rain"]})
    expect(phone.locator(".output h3")).to_contain_text("[1, 8]")


def test_a_classifier_gives_each_texts_label_and_scores(phone, kinds):
    try_it(phone, kinds, "mood")
    run_texts(phone)
    expected = kinds.outputs("mood", {"text": TEXTS})
    expect(phone.locator(".output h3")).to_have_text([*map(" ".join, zip(expected["label"], TEXTS, strict=True))])
    expect(phone.locator(".bars span")).to_have_text(tasks.LABELS * 3)
    np.testing.assert_allclose(
        np.float32(phone.locator(".bars code").all_inner_texts()), np.ravel(expected["scores"]), 1e-4
    )
    follow(phone, "Overview")
    shows(phone, "Classes of scoresbad, so-so, très bon")


def test_a_reranker_gives_a_ranked_list(phone, kinds):
    try_it(phone, kinds, "rank")
    phone.get_by_label("Query").fill("rain")
    run_texts(phone)
    scores = [tasks.run_text(tasks.text_graph(1), "rain", text)[0] for text in TEXTS]
    expect(phone.locator("td .prose")).to_have_text([TEXTS[at] for at in np.argsort(scores)[::-1]])


def test_a_photograph_is_dragged_in(phone, kinds, tmp_path):
    (file := tmp_path / "Mon Café.JPG").write_bytes(images()["jpeg"])
    try_it(phone, kinds, "see")
    drag_in(phone, file)
    expect(phone.locator(".photo")).to_have_js_property("naturalWidth", 641)
    press(phone, "Run")
    (label,) = kinds.post("/models/see/predict", content=file.read_bytes()).json()["outputs"]["label"]
    expect(phone.locator(".output h3")).to_have_text(f"{label} {file.name}")


def test_a_table_is_filled_in_or_dragged_in(phone, kinds, tmp_path):
    phone.expected = ["status of 400"]
    try_it(phone, kinds, "quote")
    phone.get_by_label("postcode").fill("01234")
    for typed, answer in (
        ("1.50", "01234:1.5"),
        ("", "01234:None"),
        (".5", "01234:0.5"),
        ("007", "01234:7.0"),
        ("1,5", 'got "1,5"'),
    ):
        phone.get_by_label("spend").fill(typed)
        press(phone, "Run")
        shows(phone, answer)
    (file := tmp_path / "rows.CSV").write_text("id;Postcode;spend\r\n7;01234;1,5\r\n8;NA;\r\n", "utf-8-sig")
    drag_in(phone, file)
    phone.get_by_label("Columns to keep").fill("id")
    press(phone, "Run")
    expect(phone.locator("tbody td")).to_have_text(
        ["2", "7", "01234:1.5", '["0","1","2","3","4"]', "3", "8", "NA:None", '["N","A"]']
    )


@pytest.mark.parametrize(
    ("name", "rows", "bars"),
    [
        ("floats", [[0.25, 0.75]], 2),
        ("floats", [[-3.5, 4.5]], 0),
        ("floats", [[0.25], [0.75]], 0),
        ("int64", [[0, 1]], 0),
    ],
)
def test_only_probabilities_get_bars(phone, kinds, name, rows, bars):
    try_it(phone, kinds, name)
    run_json(phone, rows)
    expect(phone.locator(".output")).to_have_count(1)
    expect(phone.locator(".bars i")).to_have_count(bars)


def test_edits_and_outputs_outlast_a_visit_to_another_tab(phone, kinds):
    try_it(phone, kinds, "floats")
    run_json(phone, [[42]])
    shows(phone, "[[42]]")
    follow(phone, "Overview")
    shows(phone, "How it runs")
    follow(phone, "Try it")
    expect(phone.get_by_label("Request body")).to_have_value('{"inputs": [[42]]}')
    expect(phone.locator(".output pre")).to_have_text("[[42]]")


@pytest.mark.parametrize(("language", "program"), [("curl", "sh"), ("Python", sys.executable)])
def test_a_large_request_is_copied_and_runs(phone, kinds, language, program):
    def copied_answer():
        press(phone, f"Copy as {language}")
        expect(phone.get_by_role("button", name="Copied")).to_be_visible()
        code = phone.evaluate("navigator.clipboard.readText()")
        return json.loads(subprocess.check_output([program], input=code, text=True))["outputs"]["y"][0]

    try_it(phone, kinds, "wide")
    assert copied_answer() == [*range(40_000)]
    press(phone, "Remove")
    phone.get_by_label("Request body").fill(json.dumps({"inputs": [[0.25] * 40_000]}))
    assert copied_answer() == [0.25] * 40_000


def test_copying_works_over_plain_http(phone):
    origin = f"http://{OTHER_NAME}:{(port := free_port())}"
    with serving("--allow-origin", origin, port=port):
        phone.goto(f"{origin}/#/models/digits/try")
        press(phone, "Copy as curl")
        assert phone.evaluate("navigator.clipboard") is None
        (editor := phone.get_by_label("Request body")).fill("")
        editor.press("Control+V")
        expect(editor).to_have_value(re.compile(f"^curl .*{origin}/models/digits/predict"))
        phone.goto("about:blank")


def test_a_file_that_is_saved_again_says_so(phone, kinds, tmp_path):
    (file := tmp_path / "body.json").write_text('{"inputs": [[1]]}')
    os.utime(file, (1e9, 1e9))
    try_it(phone, kinds, "floats")
    choose(phone, file)
    shows(phone, "body.json, 17 B")
    file.write_text('{"inputs": [[22]]}')
    press(phone, "Run")
    shows(phone, "body.json has been changed or moved since you chose it")
    choose(phone, file)
    press(phone, "Run")
    shows(phone, "[[22]]")


def test_entities_are_marked_in_their_text(phone, kinds):
    try_it(phone, kinds, "tag")
    phone.get_by_label("Texts").fill(text := "🙂 the cat sat . rain fell")
    press(phone, "Run")
    (entities,) = kinds.outputs("tag", text)["entities"]
    assert entities
    expect(phone.locator("mark")).to_have_text([one["text"] + one["label"] for one in entities])


def test_boxes_are_drawn_on_the_upright_photograph(phone, kinds, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(images()["rotated"])
    try_it(phone, kinds, "find")
    phone.locator("input[type=file]").set_input_files(path)
    press(phone, "Run")
    expect(phone.locator(".boxes div")).to_have_text("cat")
    box, image = (phone.locator(f".boxes {name}").bounding_box() for name in ("div", "img"))
    quarter = [
        image["x"] + image["width"] / 2,
        image["y"] + image["height"] / 2,
        image["width"] / 2,
        image["height"] / 2,
    ]
    assert [box[side] for side in ("x", "y", "width", "height")] == pytest.approx(quarter, abs=1)


def test_a_stream_is_shown_as_it_comes_and_can_be_stopped(phone, kinds, tmp_path):
    phone.goto(f"{kinds.url}/#/models/counting/try")
    inputs = {"count": 10**6, "pause": 0.05, "mark": str(tmp_path / "mark")}
    phone.get_by_label("Request body").fill(json.dumps({"inputs": inputs}))
    press(phone, "Run")
    shows(phone, '{"at":2,')
    press(phone, "Stop")
    shows(phone, "stopped")
    assert eventually((tmp_path / "mark.ended").exists)
    phone.get_by_label("Request body").fill(json.dumps({"inputs": {"count": 3, "fail_at": 1}}))
    press(phone, "Run")
    shows(phone, "it broke")


def test_a_model_that_keeps_state_is_tried_in_a_session(phone, kinds):
    phone.goto(f"{kinds.url}/#/models/tally/try")
    phone.get_by_label("Request body").fill('{"inputs": 21}')
    for button, total in (("Run", "21"), ("Run", "42"), ("New session", None), ("Run", "21")):
        press(phone, button)
        expect(phone.locator(".output pre")).to_have_text([total] if total else [])
    phone.expected = ["status of 404"]
    # From another view, since this one would follow the reload, and could be drawn anew in the middle of a click.
    phone.goto(f"{kinds.url}/#/")
    expect(phone.get_by_label("Request body")).to_be_hidden()
    assert all(kinds.post(f"/models/tally/{order}").is_success for order in ("unload", "load"))
    phone.go_back()
    press(phone, "Run")
    shows(phone, "The session has ended. The next run starts with no state.")
    press(phone, "Run")
    expect(phone.locator(".output pre")).to_have_text("21")
