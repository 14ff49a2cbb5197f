"""The manual against the product."""

import re

import pytest
import typer

from modelpool import service
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.service.cli import app
from support.programs import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(scope="module")
def schema():
    return service.create_app().openapi()


def flags(command):
    return {flag for parameter in COMMANDS[command].params for flag in parameter.opts if flag.startswith("-")}


def section(title):
    return REFERENCE.partition(f"## {title}\n")[2].partition("\n## ")[0]


def flags_in(text):
    return set(re.findall(r"`(-[\w-]+)`", text))


def routes(schema):
    return {
        (f"{method.upper()} {path}"): route for path, all_ in schema["paths"].items() for method, route in all_.items()
    }


def test_the_reference_has_each_flag_and_no_other():
    rows = dict(re.findall(r"^\| `(\w+)[ `](.*)", section("Commands"), re.MULTILINE))
    more = {"serve": section("Server settings"), "train": section("Training settings")}
    assert {name: flags_in(row + more.get(name, "")) for name, row in rows.items()} == {
        name: flags(name) for name in COMMANDS
    }
    assert set(re.findall(r"`(\w+)`", section("A model's settings file"))) == set(ModelSettings.model_fields)


@pytest.mark.parametrize("settings", [service.Settings, TrainingOptions])
def test_the_reference_has_the_real_defaults(settings):
    for name, field in settings.model_fields.items():
        if type(default := field.default) in (int, float, str) or hasattr(default, "human_readable"):
            shown = default.human_readable() if hasattr(default, "human_readable") else default
            assert f"| `--{name.replace('_', '-')}` | {shown} |" in REFERENCE


def test_the_reference_has_each_route_and_no_other(schema):
    real = {re.sub(r"(/v\d/.*)/versions/\{version\}", r"\1", route) for route in routes(schema)}
    assert set(re.findall(r"`((?:GET|POST|DELETE) \S+)`", section("Routes"))) == real


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_real_links_and_flags(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for command, rest in re.findall(rf"modelpool ({'|'.join(COMMANDS)}) ([^`|#\n]*)", text):
        assert set(re.findall(r" (--?[a-z][\w-]*)", f" {rest}")) <= {*flags(command), "--help"}
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
