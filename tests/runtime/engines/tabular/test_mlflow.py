"""MLflow's folders and bodies, against MLflow's own scoring code."""

import json
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import infer_signature
from mlflow.pyfunc import scoring_server
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from support.flights import NUMBERS, flights, lateness, pipeline
from support.server import assert_error, serving

X, DELAY = flights()
WHOLE = X.dropna()[:40]
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.random((300, 2)).round(6)
Y = ROWS[:, 0] + RANDOM.random(300) > 1
NAMED = pd.DataFrame(ROWS, columns=["air time", "größe"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, numbers = tmp_path_factory.mktemp("mlflow"), X[NUMBERS].rename(columns={"air_time": "air time"})
    models = {
        "pipeline": (mlflow.sklearn, pipeline(LogisticRegression(max_iter=9)).fit(X, lateness(DELAY)), WHOLE),
        "classifier": (mlflow.xgboost, xgboost.XGBClassifier(n_estimators=3).fit(numbers, DELAY > 0), numbers),
        "booster": (
            mlflow.lightgbm,
            lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(numbers, DELAY > 0), 3),
            numbers,
        ),
    }
    for name, (flavour, model, table) in models.items():
        options = {"serialization_format": "cloudpickle"} if name == "pipeline" else {}
        flavour.save_model(
            model, home / name, signature=mlflow.models.infer_signature(table), pip_requirements=[], **options
        )
    return home


@pytest.mark.parametrize("name", ["pipeline", "classifier", "booster"])
def test_invocations_gives_what_mlflow_gives(home, name):
    table = WHOLE if name == "pipeline" else WHOLE[NUMBERS].rename(columns={"air_time": "air time"})
    model, split = mlflow.pyfunc.load_model(home / name), table.assign(extra=1).to_dict("split")
    bodies = [
        {"dataframe_split": split},
        {"dataframe_records": table.to_dict("records"), "params": {}},
        {"inputs": table.to_dict("list")},
    ]
    requests = [*(("application/json", json.dumps(body)) for body in bodies), ("text/csv", table.to_csv(index=False))]
    with serving(home / name, "--trust-models", "--clones", "1") as server:
        assert [one["name"] for one in server.meta(name)["inputs"]] == list(table)
        for kind, body in requests:
            theirs = json.loads(
                scoring_server.invocations(body, kind, model, model.metadata.get_input_schema()).response
            )
            ours = server.post("/invocations", content=body, headers={"content-type": kind}).json()
            assert ours.keys() == theirs.keys(), ours
            np.testing.assert_array_equal(ours["predictions"], theirs["predictions"])


@pytest.mark.parametrize("function", ["predict_proba", "predict_log_proba", "predict_joint_log_proba"])
def test_mlflows_predict_fn(shelf, function):
    name = shelf.mlflow(mlflow.sklearn, GaussianNB().fit(NAMED, Y), infer_signature(NAMED), pyfunc_predict_fn=function)
    shelf.check_as_mlflow(name, {"dataframe_split": NAMED[:5].to_dict("split")})


@pytest.mark.parametrize("as_booster", [False, True])
def test_mlflows_params(shelf, as_booster):
    model = xgboost.XGBClassifier(n_estimators=5).fit(NAMED, Y)
    defaults = {"output_margin": True, "iteration_range": [0, 4], "pred_contribs": False, "other": 1.5}
    name = shelf.mlflow(
        mlflow.xgboost, model.get_booster() if as_booster else model, infer_signature(NAMED, params=defaults)
    )
    table = {"dataframe_split": NAMED[:5].to_dict("split")}
    kinds = [
        {},
        {"output_margin": False},
        {"iteration_range": [0, 2], "other": 2},
        {"pred_contribs": True, "output_margin": False},
    ]

    def send(params):
        return shelf.server.post("/invocations", json=table | {"model": name, "params": params})

    for params in kinds:
        shelf.check_as_mlflow(name, table | {"params": params})
    with ThreadPoolExecutor(12) as threads:
        assert [one.json() for one in threads.map(send, kinds * 20)] == [send(params).json() for params in kinds] * 20
    assert_error(send({"output_margn": True}), 400, 'did you mean "output_margin"')
    assert_error(send({"output_margin": "yes"}), 400, "output_margin", "expected bool")


def test_mlflows_optional_columns_may_have_gaps(shelf):
    table = pd.DataFrame({"visits": [1, None, 3, 4], "member": [True, False, None, True], "spend": [1.0, 2, 3, 5]})
    kinds = {"visits": "long", "member": "boolean", "spend": "double"}
    schema = mlflow.types.Schema([mlflow.types.ColSpec(kinds[name], name, required=name == "spend") for name in kinds])
    model = make_pipeline(SimpleImputer(), Ridge()).fit(table.astype(float), [1, 4, 2, 8])
    name = shelf.mlflow(mlflow.sklearn, model, mlflow.models.ModelSignature(schema))
    expected = model.predict(table.astype(float))
    shelf.check(name, table, prediction=expected)
    shelf.check(name, [{"member": False, "spend": 2}], prediction=expected[1:2])
    shelf.check(name, [{"member": False, "spend": 2}, {"visits": 3, "spend": 3}], prediction=expected[1:3])
    assert_error(shelf.ask(name, table.assign(visits=1.5)), 400, 'row 0, column "visits"')


@pytest.mark.parametrize("table", [NAMED, ROWS], ids=["named", "array"])
def test_mlflows_named_inputs(shelf, table):
    name = shelf.mlflow(
        mlflow.lightgbm,
        lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(table, Y).booster_,
        infer_signature(NAMED),
    )
    rows = NAMED[:3].assign(extra=1.0)
    for inputs in (rows.to_dict("list"), rows.to_dict("records"), NAMED.iloc[0].to_dict()):
        shelf.check_as_mlflow(name, {"inputs": inputs})


def test_mlflows_health_and_version(shelf):
    assert shelf.server.get("/health").status_code == 200
    assert shelf.server.get("/version").text == shelf.server.get("/openapi.json").json()["info"]["version"]
