"""What the page shows is what the server gave, for the inputs that are beside it. Each runs at two widths."""

import csv
import io
import json
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from support import tasks
from support.browser import choose, follow, press, shows

ID = 123456789012345678
SHEET = f'Orders\n\nid;note;size;plan\n{ID};=1+1;1,500;basic\n\n{ID + 1};"two\nlines";2,250;plus\n'


def try_it(page, server, name):
    page.goto(f"{server.url}/#/models/{name}/try")
    expect(page.get_by_role("button", name="Run", exact=True)).to_be_visible()


def open_trace(page, server, name, inputs):
    trace_id = server.predict(name, inputs, trace=True).json()["trace_id"]
    page.goto(f"{server.url}/#/traces/{trace_id}")
    return server.get(f"/traces/{trace_id}").json()


def test_the_best_of_many_texts_comes_first(window, kinds):
    known = ["the cat sat", "stocks fell", "rain"]
    worst, _, best = sorted(known, key=lambda text: tasks.run_text(tasks.text_graph(1), "rain", text)[0])
    try_it(window, kinds, "rank")
    window.get_by_label("Query").fill("rain")
    window.get_by_label("Texts").fill("\n".join([worst] * 149 + [best]))
    press(window, "Run")
    expect(window.locator("td .prose").first).to_have_text(best)


def test_old_outputs_are_marked_or_cleared(window, kinds):
    window.expected = ["status of 400"]
    try_it(window, kinds, "floats")
    (body := window.get_by_label("Request body")).fill('{"inputs": [[42]]}')
    press(window, "Run")
    expect(window.locator(".output pre")).to_have_text("[[42]]")
    body.fill('{"inputs": "wrong"}')
    expect(window.locator(".old")).to_contain_text("The inputs have changed")
    press(window, "Run")
    expect(window.get_by_role("alert")).to_contain_text("input")
    expect(window.locator(".output, .old")).to_have_count(0)


def test_parallel_steps_have_tracks_and_the_stages_add_up(window, kinds):
    trace = open_trace(window, kinds, "forks", {"text": ["a cat", "the rain"]})
    expect(window.locator("section", has_text="In parallel with those")).to_contain_text(": run")
    shows(window, "The operators are those of the longest of 2 rows.")
    in_turn = sum(stage["end_us"] - stage["start_us"] for stage in trace["stages"] if not stage["track"])
    assert in_turn == pytest.approx(max(stage["end_us"] for stage in trace["stages"]), abs=0.1)
    with window.expect_download() as download:
        press(window, "Download for Perfetto")
    events = [one for one in json.loads(download.value.path().read_text())["traceEvents"] if one["ph"] == "X"]
    assert {one["tid"] for one in events} == {1, 2, 3, 4}
    for one, other in combinations([one for one in events if one["cat"] == "stage"], 2):
        overlap = min(one["ts"] + one["dur"], other["ts"] + other["dur"]) - max(one["ts"], other["ts"])
        assert one["tid"] != other["tid"] or overlap < 0.01


def test_a_handlers_steps_are_timed_and_a_list_keeps_its_sort(window, kinds):
    row = {"postcode": ["1"], "spend": [1]}
    open_trace(window, kinds, "quote", row)
    shows(window, "Each of a handler's functions is timed as a whole. These stages are timed only as a whole: decode")
    follow(window, "quote")
    expect(window.locator('td[data-title="Costliest"]').first).to_have_text("Python: predict")
    press(window, "Time")
    newest = kinds.predict("quote", row, trace=True).json()["trace_id"]
    expect(window.locator(f'a[href$="{newest}"]')).to_be_visible()
    expect(window.get_by_role("columnheader", name="Time")).to_have_attribute("aria-sort", "descending")


def test_a_file_of_rows(window, kinds, plans, tmp_path):
    window.expected = ["status of 400"]
    (file := tmp_path / "rows.csv").write_text(SHEET)
    try_it(window, kinds, "plans")
    choose(window, file)
    window.get_by_label("Decimal mark").select_option("comma")
    window.get_by_label("Other columns").select_option("are kept")
    press(window, "Run")
    expect(window.locator('td[data-title="Row"]')).to_have_text(["4", "6"])
    expect(window.locator('td[data-title="id"]')).to_have_text([str(ID), str(ID + 1)])
    expected = plans([1.5, 2.25], ["basic", "plus"])
    expect(window.locator('td[data-title="probabilities, the largest"]').first).to_contain_text(
        f"{expected[0].argmax()}: 0."
    )
    with window.expect_download() as download:
        press(window, "Download as CSV")
    header, *rows = csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig")), delimiter=";")
    assert (header[:4], [row[:2] for row in rows]) == (
        ["id", "note", "label", "probabilities_0"],
        [[str(ID), "'=1+1"], [str(ID + 1), "two\nlines"]],
    )
    np.testing.assert_allclose([[float(cell.replace(",", ".")) for cell in row[3:]] for row in rows], expected)
    window.get_by_label("Other columns").select_option("are ignored")
    press(window, "Run")
    expect(window.locator("th")).to_have_text(["Row", "label", "probabilities, the largest"])
    file.with_name("bad.csv").write_text(SHEET.replace("2,250", "big"))
    choose(window, file.with_name("bad.csv"))
    press(window, "Run")
    shows(window, 'row 6, column "size"')


def test_a_typed_row_and_the_columns_own_types(window, kinds, plans):
    for name, text in {"dated": "datetime, sent as string", "plans": "Categories of plan, basic, plus"}.items():
        window.goto(f"{kinds.url}/#/models/{name}")
        shows(window, text)
    follow(window, "Try it")
    assert window.get_by_label("plan").evaluate("one => [...one.list.options].map(({ value }) => value)") == [
        "",
        "basic",
        "plus",
    ]
    window.get_by_label("plan").fill("")
    window.get_by_label("size").fill("1,5")
    window.get_by_label("An empty text cell is").select_option("an empty text")
    window.get_by_label("Decimal mark").select_option("comma")
    press(window, "Run")
    expect(window.locator(".bars code")).to_have_count(15)
    np.testing.assert_allclose(np.float64(window.locator(".bars code").all_inner_texts()), plans([1.5], [""])[0])


def test_a_gif_is_told_the_formats(window, kinds, tmp_path):
    window.expected = ["status of 400"]
    Image.new("P", (4, 4)).save(file := tmp_path / "cat.gif")
    try_it(window, kinds, "see")
    for form in ("Photograph", "JSON"):
        press(window, form)
        choose(window, file)
        press(window, "Run")
        expect(window.get_by_role("alert")).to_contain_text("JPEG, PNG or WebP")
    assert "JPEG, PNG or WebP" in kinds.post("/models/see/predict", content=file.read_bytes()).text


def test_memorys_labels_do_not_overlap(window, kinds):
    window.goto(f"{kinds.url}/#/memory")
    for count in (1, 2, 3):
        expect(window.locator(".chart polyline")).to_have_count(1)
        press(window, "Shrink")
        expect(window.locator(".chart .mark")).to_have_count(count)
    boxes = window.locator(".chart text").evaluate_all("all => all.map((one) => one.getBoundingClientRect().toJSON())")
    for one, other in combinations(boxes, 2):
        assert max(one["left"], other["left"]) >= min(one["right"], other["right"]) or max(
            one["top"], other["top"]
        ) >= min(one["bottom"], other["bottom"])


def test_open_sessions_an_install_and_an_environment_are_shown(window, kinds):
    """The install is the server's real reply with those fields filled in. tests/runtime/environments has real ones."""

    def with_progress(route):
        listed = route.fetch().json()
        route.fulfill(json={"models": [row | {"progress": "Downloading numpy"} for row in listed["models"]]})

    own = {"python": "3.10.1", "packages": {"numpy": "1.24.0"}, "from": "requirements.txt"}
    window.route("**/models", with_progress)
    window.route("**/tally/meta", lambda route: route.fulfill(json=route.fetch().json() | {"environment": own}))
    kinds.post("/models/tally/sessions")
    window.goto(f"{kinds.url}/#/models/tally")
    sessions = f"Open sessions{kinds.meta('tally')['pool']['sessions']}"
    for text in (
        sessions,
        "Installing its environment: Downloading numpy",
        "Python3.10.1Asked for byrequirements.txtPackagesnumpy 1.24.0",
    ):
        shows(window, text)
    window.unroute_all(behavior="ignoreErrors")
