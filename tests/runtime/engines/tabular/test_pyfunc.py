"""MLflow's `python_function` models, against MLflow's own server code."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from mlflow.pyfunc import scoring_server

from support.server import assert_error, run_cli

TABLE = pd.DataFrame({"n": [1, 2], "x": [0.5, 1.5], "word": ["é", "b"], "flag": [True, False]})
DATED = pd.DataFrame({"day": pd.to_datetime(["2024-01-31 12:00"]).astype("datetime64[ns]")})
RECORDS, SPLIT = {"dataframe_records": TABLE.to_dict("records")}, {"dataframe_split": TABLE.to_dict("split")}
CASES = {
    "array": (lambda table, params: (table["n"] * table["x"] * params["times"]).to_numpy(), TABLE, [RECORDS, SPLIT]),
    "frame": (
        lambda table, _: table.assign(kinds=str(table.dtypes.tolist())),
        TABLE,
        [RECORDS, {"inputs": TABLE.to_dict("list")}],
    ),
    "series": (lambda table, _: table["word"].str.upper(), TABLE, [RECORDS]),
    "dict": (lambda table, _: {"rows": len(table), "words": [*table["word"]]}, TABLE, [SPLIT]),
    "dates": (
        lambda table, _: [*table["day"].dt.hour],
        DATED,
        [{"dataframe_records": [{"day": "2024-05-01T09:30:00"}]}],
    ),
    "tensor": (lambda array, _: array.sum(1), np.ones((1, 2), "f4"), [{"inputs": [[1, 2], [3, 4.5]]}]),
    "tensors": (
        lambda named, _: named["a"] - named["b"],
        {"a": np.ones(1), "b": np.ones(1)},
        [{"inputs": {"a": [3], "b": [1]}}],
    ),
    "lists": (
        lambda table, _: [*map(len, table["tags"])],
        pd.DataFrame({"tags": [["a"]]}),
        [{"dataframe_records": [{"tags": ["a", "b"]}]}],
    ),
    "texts": (lambda table, _: [str(table)], ["a"], [{"inputs": ["x", "y"]}]),
    "unsigned": (
        lambda given, _: [repr(given)],
        None,
        [RECORDS, SPLIT, {"inputs": [[1, 2]]}, {"instances": [{"a": 1}]}],
    ),
}


def saved(function, example):
    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return function(model_input, params)

    signature = None if example is None else infer_signature(example, params={"times": 2})
    return lambda to: mlflow.pyfunc.save_model(
        to, python_model=Model(), signature=signature, pip_requirements=["mlflow-skinny"]
    )


@pytest.mark.parametrize("case", CASES)
def test_invocations_answers_as_mlflow_does(shelf, case):
    function, example, bodies = CASES[case]
    name = shelf.add(saved(function, example))
    model = mlflow.pyfunc.load_model(shelf.home / name)
    for body in (*bodies, *([] if example is None else [bodies[0] | {"params": {"times": 5}}])):
        theirs = scoring_server.invocations(
            json.dumps(body), "application/json", model, model.metadata.get_input_schema()
        )
        assert shelf.server.post("/invocations", json=body | {"model": name}).json() == json.loads(theirs.response)


def test_it_is_a_table_model_that_can_be_pushed_and_wrapped(shelf, tmp_path):
    def priced(table, _):
        if (table["n"] < 0).any():
            raise ValueError("no negatives")
        return pd.DataFrame({"price": table["n"] * table["x"]})

    saved(priced, TABLE)(tmp_path / "m")
    assert not run_cli("push", "pushed", tmp_path / "m", "--url", shelf.server.url).returncode
    shelf.check("pushed", TABLE, price=[0.5, 3])
    assert [one["name"] for one in shelf.server.meta("pushed")["outputs"]] == ["price"]
    assert_error(shelf.ask("pushed", TABLE.assign(n=-1)), 400, "no negatives")
    headers = {"content-type": "text/csv", "accept": "text/csv"}
    reply = shelf.server.post("/models/pushed/predict?keep=word", content=TABLE.to_csv(index=False), headers=headers)
    assert reply.text.split() == ["word,price", "é,0.5", "b,3.0"]

    def with_handler(folder):
        saved(priced, TABLE)(folder)
        (folder / "handler.py").write_text("def after(price): return {'cents': price * 100}")

    shelf.check(shelf.add(with_handler), TABLE, cents=[50.0, 300])
