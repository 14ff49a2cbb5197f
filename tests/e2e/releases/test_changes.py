"""What a candidate changes for its callers, and when that needs force."""

import json

import pytest

from modelpool.runtime import ConflictError
from support import models, tasks
from support.server import assert_error, run_cli


def graph(inputs="float[N, 2] x", outputs="float[N, 2] y", body="y = Identity(x)"):
    return lambda folder: models.save(models.build(f"({inputs}) => ({outputs}) {{ {body} }}"), folder / "model.onnx")


def zipmap(*classes):
    body = f"y = ai.onnx.ml.ZipMap<classlabels_strings = {json.dumps(classes)}>(x)"
    return graph(outputs="seq(map(string, float)) y", body=body)


def labelled(*labels):
    return lambda folder: tasks.classifier(folder, labels)


CHANGES = {
    "nothing": (graph(), graph(body="y = Neg(x)"), None, False),
    "name": (graph(), graph("float[N, 2] z", body="y = Neg(z)"), 'the input "x" is gone', True),
    "width": (graph(), graph("float[N, 3] x", "float[N, 3] y"), "[-1, 3], and was float32 [-1, 2]", True),
    "rows": (graph(), graph("float[1, 2] x", "float[1, 2] y"), "[1, 2], and was", True),
    "precision": (graph(), graph("double[N, 2] x", "double[N, 2] y"), "is float64", False),
    "whole": (graph(), graph("int64[N, 2] x", body="y = Cast<to = 1>(x)"), "is int64", True),
    "more": (graph(), graph(outputs="float[N, 2] y, float[N, 2] z", body="y = Neg(x) z = Abs(x)"), "is new", False),
    "classes": (zipmap("no", "yes"), zipmap("yes", "no"), 'in another order: ["yes", "no"]', True),
    "labels": (labelled("bad", "good"), labelled("good", "bad"), 'in another order: ["good", "bad"]', True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_candidate_lists_its_changes_and_needs_force_if_they_break_callers(server, client, home, name):
    old, new, change, breaks = CHANGES[name]
    old(home / f".{name}/1")
    new(home / f".{name}/candidates/2")
    (home / f".{name}").rename(home / name)
    client.load(name)
    (candidate,) = server.get(f"/models/{name}/candidates").json()["candidates"]
    assert (candidate["needs_force"], candidate["error"]) == (breaks, None)
    assert change in " ".join(candidate["changes"]) if change else candidate["changes"] == []
    for order in ("canary?share=1", "promote") if breaks else ():
        assert_error(server.post(f"/models/{name}/versions/2/{order}"), 409, change, "--force")
        assert (client.release(name).default, client.release(name).trial) == ("1", None)
    if name == "name":
        assert run_cli("promote", name, 2, "--force", "--url", server.url).returncode == 0
    else:
        client.promote(name, 2, force=breaks)
    assert client.release(name).default == "2"


def test_a_handlers_new_rule_and_another_pooling_are_changes(client, server, home, tmp_path):
    for hint in ("float", "Annotated[float, Field(le=1)]"):
        code = f"from typing import Annotated\nfrom pydantic import Field\ndef predict(x: {hint}): return {{'y': x}}"
        (tmp_path / "handler.py").write_text(code)
        client.push("rules", tmp_path)
    for mode in ("mean", "cls"):
        client.push("pooled", tasks.embedder(tmp_path / mode, {"1_Pooling/config.json": {"pooling_mode": mode}}))
    for name, change in {"rules": "other rules or fields", "pooled": 'pooling is "cls", and was "mean"'}.items():
        with pytest.raises(ConflictError, match=change):
            client.promote(name, 2)
