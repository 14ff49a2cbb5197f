"""A running server that tests add models to."""

import json

import joblib
import mlflow
import numpy as np
from mlflow.pyfunc import scoring_server

from support.server import eventually


def assert_close(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6)
    else:
        assert got.tolist() == expected.tolist()


class Shelf:
    """Saves a model under a new name, and has the server load it."""

    def __init__(self, home, server):
        self.home, self.server, self._count = home, server, 0

    def add(self, save, settings=""):
        self._count += 1
        (staged := self.home.parent / f"m{self._count}").mkdir()
        save(staged)
        if settings:
            (staged / "model.toml").write_text(settings)
        staged.rename(self.home / staged.name)
        eventually(lambda: self.server.states(staged.name))
        return staged.name

    def clear(self):
        """Each model holds a worker process."""
        for folder in self.home.iterdir():
            folder.rename(self.home.parent / folder.name)

    def pickled(self, model, settings=""):
        return self.add(lambda folder: joblib.dump(model, folder / "model.joblib"), settings)

    def file(self, model, suffix, settings=""):
        return self.add(lambda folder: model.save_model(folder / f"model.{suffix}"), settings)

    def mlflow(self, flavour, model, signature, **options):
        options |= {"serialization_format": "cloudpickle"} if flavour is mlflow.sklearn else {}
        return self.add(lambda to: flavour.save_model(model, to, signature=signature, pip_requirements=[], **options))

    def ask(self, name, rows):
        rows = json.loads(rows.to_json(orient="records", double_precision=15)) if hasattr(rows, "iloc") else rows
        return self.server.post(f"/models/{name}/predict", json={"instances": rows})

    def check(self, name, rows, **expected):
        reply = self.ask(name, rows)
        assert reply.is_success, reply.text
        for output, values in expected.items():
            assert_close(reply.json()["outputs"][output], values)
        return reply.json()

    def check_as_mlflow(self, name, body):
        model = mlflow.pyfunc.load_model(self.home / name)
        theirs = scoring_server.invocations(
            json.dumps(body), "application/json", model, model.metadata.get_input_schema()
        )
        ours = self.server.post("/invocations", json=body | {"model": name})
        assert ours.is_success, ours.text
        assert_close(ours.json()["predictions"], json.loads(theirs.response)["predictions"])
