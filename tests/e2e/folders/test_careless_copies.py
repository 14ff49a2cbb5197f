"""Every answer is that of a complete version, however its files are changed."""

import random
import time
from contextlib import suppress

import pytest

from support.editions import (
    POLL,
    Handled,
    Text,
    edition,
    error_of,
    same,
    serve,
    wait_for_answer,
)
from support.files import put
from support.server import eventually
from support.traffic import traffic


def stalling_points(name, content):
    """The lengths at which a part of the file is plainly incomplete. None for a file that only comes whole."""
    if name == "handler.py":
        return [0, *(content.index(start) + more for start in (b"def before", b"def after") for more in (0, 7))]
    return range(len(content) // 2) if name.endswith((".onnx", ".json")) else None


class Copier:
    """Changes a model's newest version in careless ways, and records each complete state that a version has had."""

    def __init__(self, server, place, kind, seed):
        self.server, self.place, self.kind, self.random = server, serve(server, place, kind), kind, random.Random(seed)
        self.version, self.editions = "1", edition(kind, 1)
        self.complete = {"1": [kind.answer(self.editions)]}

    def steps(self):
        names = self.kind.names
        steps = [(self.delete, name) for name in names]
        steps += [(self.rewrite, name) for name in self.random.sample(names, 2)]
        can_stall = [name for name in names if name.endswith((".onnx", ".json", "handler.py"))]
        steps += [(self.copy_slowly, name) for name in self.random.sample(can_stall, 2)]
        steps += [(self.copy_in_a_version, self.random.sample(names, len(names))) for _ in range(2)]
        self.random.shuffle(steps)
        return steps

    def rewrite(self, name):
        put(self.place / self.version / name, self._next_edition(name)[name])

    def copy_slowly(self, name):
        self._copy(name, self._next_edition(name)[name])

    def delete(self, name):
        (self.place / self.version / name).unlink()
        self._stall()
        self.rewrite(name)

    def copy_in_a_version(self, order):
        self.version = str(int(self.version) + 1)
        files = self._next_edition(*order)
        for at, name in enumerate(order):
            if at:
                self._stall()
            if self.random.random() < 0.3:
                self._copy(name, files[name])
            else:
                put(self.place / self.version / name, files[name])

    def wait_until_served(self):
        wait_for_answer(self.server, self.place.name, self.kind.inputs, self.complete[self.version][-1], self.version)

    def _next_edition(self, *names):
        self.editions = self.editions | {name: self.editions[name] + 1 for name in names}
        self.complete.setdefault(self.version, []).append(self.kind.answer(self.editions))
        return self.kind.files(self.editions)

    def _copy(self, name, content):
        path = self.place / self.version / name
        if not (points := stalling_points(name, content)):
            put(path, content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb", buffering=0) as file:
            file.write(content[: (point := self.random.choice(points))])
            self._stall()
            file.write(content[point:])

    def _stall(self):
        """Gives the server time to find fault with the files, or else to load them wrongly."""
        time.sleep(3 * POLL)
        if (self.place / self.version / "model.onnx").exists():
            with suppress(AssertionError):
                eventually(lambda: error_of(self.server, self.place.name, self.version), 1.5)


@pytest.mark.parametrize(("kind", "seed"), [(Handled, 0), (Text, 0)])
@pytest.mark.slow
def test_every_answer_is_that_of_a_complete_version_whatever_happens_to_the_files(server, place, kind, seed):
    copier, done = Copier(server, place, kind, seed), []

    def ask():
        time.sleep(0.01)
        return server.predict(place.name, kind.inputs).json(), len(done)

    with traffic(ask, 2) as replies:
        for step, names in copier.steps():
            done.append((step.__name__, names))
            step(names)
            if copier.random.random() < 0.3:  # otherwise the next step meets a load that is under way
                copier.wait_until_served()
        copier.wait_until_served()
    for reply, steps in replies:
        answers = copier.complete.get(reply.get("version"), [])
        assert any(same(reply["outputs"], answer) for answer in answers), f"{reply} after {done[:steps]}"
    assert {reply["version"] for reply, _ in replies} > {"1"}
