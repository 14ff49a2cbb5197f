"""The manual against the product, and the names that later releases must keep."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer

from modelpool import runtime, service
from modelpool.runtime.options import ModelSettings
from modelpool.runtime.training_records import TrainingOptions
from modelpool.service.cli import app
from support.programs import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    rows = dict(re.findall(r"^\| `(\w+) (.*)", section("Commands"), re.MULTILINE))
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
        assert set(re.findall(r" (--?[a-z][\w-]*)", f" {rest}")) <= flags(command)
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def python_names(name, value):
    """The name, its members if it is a class, and each parameter with the position at which it can be given."""
    yield name
    if inspect.isclass(value):
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("modelpool")]
        members = {key: member for kind in reversed(ours) for key, member in vars(kind).items()}
        fields = [one.name for one in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for key in {*members, *fields, *getattr(value, "model_fields", ())}:
            if (
                key in ("__call__", "__enter__")
                or (key == "__init__" and name.endswith(("Client", "Tracer")))
                or key[0] != "_"
            ):
                yield from python_names(f"{name}.{key}", members.get(key))
    elif inspect.isfunction(value):
        for position, (key, parameter) in enumerate(inspect.signature(value).parameters.items()):
            if key != "self":
                yield f"{name}({key}{f' at {position}' * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)})"


def public_names(schema):
    for package in (runtime, service):
        for name in package.__all__:
            yield from python_names(f"{package.__name__}.{name}", getattr(package, name))
    yield from (f"modelpool {command} {flag}" for command in COMMANDS for flag in flags(command))
    yield from (f"model.toml {key}" for key in ModelSettings.model_fields)
    for name, route in routes(schema).items():
        yield name
        yield from (f"{name}?{one['name']}" for one in route.get("parameters", ()) if one["in"] == "query")
    for name, record in schema["components"]["schemas"].items():
        yield from (f"json {name}.{key}" for key in record.get("properties", ()))


def test_the_public_names_are_the_pinned_ones(schema):
    pinned, real = set(Path(__file__).with_name("public_names.txt").read_text().splitlines()), set(public_names(schema))
    assert pinned - real == set(), "programs may depend on these"
    assert real - pinned == set(), "pin these, if they are to be kept for good"
