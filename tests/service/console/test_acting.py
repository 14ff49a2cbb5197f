"""No click does what the user didn't mean, and the page shows a model's true state. Each runs at two widths."""

import shutil
import signal

import pytest
from playwright.sync_api import expect

from modelpool.service.inference.state import DEMO
from support import models
from support.browser import follow, open_as_admin, press, shows
from support.server import eventually, npz, serving
from support.training import shifted_digits

HUGE = 2**53 + 1


@pytest.fixture
def name(request):
    return request.node.name.replace("[", " ").rstrip("]")[-40:].strip("_ ")


def lay_out(server, home, name, released=(1,), candidates=()):
    for place, numbers in (("", released), ("candidates", candidates)):
        for number in numbers:
            models.save(models.scale(number % 7), home / ".new" / place / str(number) / "model.onnx")
    (home / ".new").rename(home / name)
    eventually(lambda: server.states(name).get(str(max(released))) == "ready")


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def release(server, name):
    return server.get(f"/models/{name}/release").json()


def test_a_double_click_promotes_one_candidate(window, kinds, home, name):
    lay_out(kinds, home, name, candidates=(2, 3))
    open_as_admin(window.goto, kinds, f"models/{name}/releases")
    (button := card(window, "Candidate 2").get_by_role("button", name="Promote")).hover()
    window.mouse.down()
    window.mouse.up()
    expect(button).to_have_count(0)
    for where in ("there", "the other"):
        if where == "the other":
            card(window, "Candidate 3").get_by_role("button", name="Promote").hover()
        window.mouse.down(click_count=2)
        window.mouse.up(click_count=2)
    with window.expect_response("**/release"):
        pass
    expect(window.locator("main h2")).to_contain_text(["Candidate 3", "Version 2, the default"])
    assert (release(kinds, name)["default"], release(kinds, name)["candidates"]) == ("2", ["3"])


def test_nothing_moves_under_the_pointer_and_a_stale_action_is_refused(window, kinds, home, name):
    window.expected = ["status of 409"]
    window.on("dialog", lambda dialog: dialog.accept())
    lay_out(kinds, home, name, released=(1, 2, 3))
    open_as_admin(window.goto, kinds, f"models/{name}/releases")
    (button := window.get_by_role("button", name="Roll back")).hover()
    place = button.bounding_box()
    assert kinds.post(f"/models/{name}/rollback").is_success
    for _ in range(2):
        with window.expect_response("**/release"):
            pass
    assert (button.bounding_box(), card(window, "Version 3, the default").count()) == (place, 1)
    button.click()
    for text in ("is not the default; 2 is", "Version 2, the default", "Released, and not the default1Withdrawn3"):
        shows(window, text)


def test_a_discard_and_a_promotion_name_their_versions(window, kinds, home, name):
    def push_and_accept(dialog):
        assert kinds.post(
            f"/models/{name}/versions?filename=m.onnx", content=models.scale(5).SerializeToString()
        ).is_success
        dialog.accept()

    window.expected = ["status of 409"]
    window.on("dialog", push_and_accept)
    lay_out(kinds, home, name, candidates=(2, 3))
    open_as_admin(window.goto, kinds, f"models/{name}/releases")
    card(window, "Candidate 3").get_by_role("button", name="Discard").click()
    eventually(lambda: window.title() and release(kinds, name)["candidates"] == ["2", "4"])
    (button := card(window, "Candidate 4").get_by_role("button", name="Promote")).hover()
    assert kinds.post(f"/models/{name}/versions/2/promote").is_success
    button.click()
    expect(card(window, "Candidate 4").get_by_role("alert")).to_contain_text("is not the default; 2 is")


def test_a_candidates_changes_are_shown_and_go_with_a_rollback(window, kinds, home, name):
    window.expected, asked = ["status of 409"], []
    window.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.accept()))
    lay_out(kinds, home, name)
    models.save(models.two_inputs(), home / name / "candidates/2/model.onnx")
    open_as_admin(window.goto, kinds, f"models/{name}/releases")
    expect(card(window, "Candidate 2")).to_contain_text("is new, and required")
    press(window, "Promote")
    shows(window, "Version 2, the default")
    assert "is new, and required" in asked[0]
    press(window, "Roll back")
    shows(window, "Version 1, the default")
    expect(window.locator("main")).not_to_contain_text("differs")


def test_a_trial_shows_its_stored_share_and_its_state_whatever_its_number(window, kinds, home, name):
    lay_out(kinds, home, name, candidates=(HUGE,))
    assert kinds.post(f"/models/{name}/versions/{HUGE}/canary?share=0.12345").is_success
    open_as_admin(window.goto, kinds, f"models/{name}/releases")
    shows(window, f"Version {HUGE} answers 12.345% of requests")
    expect(window.get_by_label("Canary share")).to_have_value("12.345")
    assert kinds.post(f"/models/{name}/unload?version={HUGE}").is_success
    shows(window, f"Version {HUGE} is set to answer 12.345% of requestsunloaded")
    press(window, "End the trial")
    eventually(lambda: window.title() and release(kinds, name)["trial"] is None)


def test_a_pipeline_whose_member_is_gone_says_so_and_keeps_its_wiring_and_traces(window, kinds, home, name):
    member = f"a member with a very long name, of {name}"
    lay_out(kinds, home, member)
    (home / name).mkdir()
    (home / name / "pipeline.toml").write_text(f'[[step]]\nmodel = "{member}"\nversion = 1')
    eventually(lambda: kinds.predict(name, [[1, 2]], trace=True).is_success)
    assert kinds.post(f"/models/{member}/unload").is_success
    window.goto(f"{kinds.url}/#/models/{name}")
    expect(window.locator("main .state")).to_have_text("failed")
    shows(window, "is unloaded")
    expect(step := window.locator(".wiring .step")).to_contain_text(f"{member}, version 1: forward")
    assert all(
        text.bounding_box()["width"] < step.locator("rect").bounding_box()["width"]
        for text in step.locator("text").all()
    )
    follow(window, "Traces")
    expect(window.locator("tbody tr")).to_have_count(1)


def test_a_job_on_a_huge_version_is_still_listed_after_a_restart(window, tmp_path):
    window.expected = ["net::ERR_"]
    (folder := tmp_path / f"models/digits/{HUGE}").mkdir(parents=True)
    shutil.copy(DEMO, folder / "model.onnx")
    (data := tmp_path / "data.npz").write_bytes(npz(**shifted_digits()))
    with serving(tmp_path / "models", "--admin-key", "admin") as server:
        window.goto(f"{server.url}/#key=admin")
        window.goto(f"{server.url}/#/models/digits/train")
        window.locator("input[type=file]").set_input_files(data)
        window.get_by_label("Most epochs").fill("2")
        press(window, "Train")
        shows(window, f"Candidate {HUGE + 1}")
        shows(window, f"Started fromversion {HUGE}")
        endless = "/models/digits/train?epochs=10000&patience=10000&batch_size=1"
        assert server.post(endless, content=data.read_bytes(), headers={"authorization": "Bearer admin"}).is_success
        expect(card(window, "Job")).to_contain_text("running")
        server.process.send_signal(signal.SIGKILL)
    with serving(tmp_path / "models", "--admin-key", "admin", port=server.port):
        expect(card(window, "Job")).to_contain_text("the server stopped before the job ended")
        window.goto("about:blank")


def test_the_key_button_can_be_seen_and_copied_code_names_the_keys_variable(window):
    window.expected = ["status of 401"]
    with serving("--api-key", "api", "--admin-key", "admin") as server:
        window.goto(f"{server.url}/#/models/digits/try")
        press(window, "Cancel")
        colours = "one => [getComputedStyle(one).color, getComputedStyle(one).backgroundColor]"
        assert len(set(window.get_by_role("button", name="Enter a key").evaluate(colours))) == 2
        window.goto(f"{server.url}/#key=admin")
        window.goto(f"{server.url}/#/models/digits/try")
        press(window, "Copy as curl")
        shows(window, "# It reads your key from the variable MODELPOOL_API_KEY.")
        window.goto("about:blank")
