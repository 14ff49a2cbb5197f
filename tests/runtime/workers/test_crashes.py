"""A release that is cut short after any one step on disk leaves a folder that serves the old state or the new."""

import os
import shutil
from itertools import count

import pytest

from modelpool.runtime.core.settings import PoolOptions
from modelpool.runtime.sources.scanner import Scanner
from modelpool.runtime.sources.source import Source
from modelpool.runtime.sources.stores import Store, draft
from support import models

TRIAL = {"version": 3, "mode": "shadow", "share": 1}


def push(store, home):
    with draft(home) as folder:
        shutil.copytree(home / "1", folder / "version")
        store.add(folder / "version", home, as_candidate=True)


CHANGES = {
    "push": push,
    "promote": lambda store, home: store.move(home / "candidates/3", home / "3"),
    "roll back": lambda store, home: store.move(home / "2", home / "withdrawn/2"),
    "discard": lambda store, home: store.delete(home / "candidates/3"),
    "trial": lambda store, home: store.set_line(home / "model.toml", "trial", TRIAL),
}


def state(home):
    (listing,) = Scanner([Source(home, True)], PoolOptions()).scan().values()
    assert listing.problem is None
    return listing.settings, {number: (one.is_candidate, one.size) for number, one in listing.versions.items()}


def killed_at(step, change, home):
    """Whether the change ended before its process did."""
    if not (child := os.fork()):
        steps = count()
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "sendfile"):
            real = getattr(os, name)
            setattr(
                os,
                name,
                lambda *given, real=real, **named: os._exit(9) if next(steps) == step else real(*given, **named),
            )
        try:
            change(Store(), home)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_happens_whole_or_not_at_all(tmp_path, name):
    states = []
    for step in count():
        for place in ("1", "2", "candidates/3"):
            models.save(
                models.dense(), tmp_path / f"{step}/m" / place / "model.onnx", save_as_external_data=True, location="w"
            )
        (home := tmp_path / f"{step}/m").joinpath("model.toml").write_text("timeout = 5")
        before, was_killed = state(home), killed_at(step, CHANGES[name], home)
        states.append(state(home))
        if not was_killed:
            break
    assert (states[0], step > 0) == (before, True)
    assert states[-1] != before
    assert all(one in (before, states[-1]) for one in states)
