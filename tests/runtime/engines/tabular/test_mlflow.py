"""MLflow's folders and bodies, against MLflow's own scoring code."""

import json

import lightgbm
import mlflow
import numpy as np
import pytest
import xgboost
from mlflow.pyfunc import scoring_server
from sklearn.linear_model import LogisticRegression

from support.flights import NUMBERS, flights, lateness, pipeline
from support.server import serving

X, DELAY = flights()
WHOLE = X.dropna()[:40]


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
