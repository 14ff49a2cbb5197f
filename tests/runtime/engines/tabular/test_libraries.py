"""Saved models through a running server, against the libraries that saved them."""

import io
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import joblib
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, StackingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from modelpool.runtime import LoadError, load
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.tabular import sklearn_engine
from modelpool.service import Client
from support.flights import as_categories, crossed, flights, lateness, pipeline
from support.server import assert_error, run_cli, serving

X, DELAY = flights()
CODED, LATE = as_categories(X), lateness(DELAY)
PARQUET, ARROW = "application/vnd.apache.parquet", "application/vnd.apache.arrow.stream"
OWN_CODE = """
def centred(table):
    return (table['distance'] - table['distance'].mean() + table['dest'].str.len()).to_frame()
"""


def classified(model, table):
    return {"label": model.predict(table), "probabilities": model.predict_proba(table)}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def expected(home):
    """Each model's own answers. Making them saves the models."""
    linear = pipeline(LogisticRegression(max_iter=30)).fit(X, LATE)
    skops.io.dump(linear, home / "linear.skops")
    forest = GridSearchCV(pipeline(RandomForestClassifier(8, max_depth=6, n_jobs=-1)), {}, cv=2).fit(X, DELAY > 0)
    joblib.dump(forest, home / "forest.joblib", compress=3)
    histogram = HistGradientBoostingRegressor(max_iter=5).fit(CODED, DELAY)
    (home / "histogram.pkl").write_bytes(pickle.dumps(histogram))
    stopped = xgboost.XGBClassifier(enable_categorical=True, early_stopping_rounds=3, learning_rate=1)
    stopped.fit(CODED[:4000], DELAY[:4000] > 0, eval_set=[(CODED[4000:], DELAY[4000:] > 0)], verbose=False)
    assert stopped.best_iteration + 1 < stopped.get_booster().num_boosted_rounds()
    stopped.save_model(home / "stopped.json")
    joblib.dump(stopped, home / "wrapped_xgboost.joblib")
    light = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1).fit(CODED, LATE)
    (home / "light.txt").write_bytes(light.booster_.model_to_string().replace("\n", "\r\n").encode("utf-8-sig"))
    joblib.dump(light, home / "wrapped_lightgbm.joblib")
    answers = {"linear": classified(linear, X), "forest": classified(forest, X)}
    answers |= {"histogram": {"prediction": histogram.predict(CODED)}, "wrapped_lightgbm": classified(light, CODED)}
    answers |= dict.fromkeys(("stopped", "wrapped_xgboost"), classified(stopped, CODED))
    return answers | {
        "light": {"label": light.predict_proba(CODED).argmax(1), "probabilities": light.predict_proba(CODED)}
    }


@pytest.fixture(scope="module")
def server(home, expected):
    with serving(home, "--trust-models", "--clones", "1") as server:
        yield server


def assert_same(got, wanted, rows=slice(None)):
    for name, values in wanted.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(np.asarray(got[name], values.dtype), values[rows], rtol=0, atol=1e-12)
        else:
            assert list(got[name]) == values[rows].tolist()


def records(table):
    return json.loads(table.to_json(orient="records"))


def arrow_stream(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), (arrow := pa.Table.from_pandas(table)).schema) as writer:
        writer.write(arrow)
    return sink.getvalue()


MODELS = ["linear", "forest", "histogram", "stopped", "wrapped_xgboost", "light", "wrapped_lightgbm"]
FORMS = {
    "instances": ("application/json", json.dumps({"instances": records(X)})),
    "records": ("application/json", json.dumps({"dataframe_records": records(X)})),
    "split": ("application/json", f'{{"dataframe_split": {X.to_json(orient="split")}}}'),
    "columns": (
        "application/json",
        json.dumps({"inputs": {name: json.loads(X[name].to_json(orient="values")) for name in X}}),
    ),
    "csv": ("text/csv", X.to_csv()),
    "parquet": (PARQUET, CODED.to_parquet()),
    "arrow": (ARROW, arrow_stream(X[X.columns[::-1]])),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_form_gives_the_librarys_own_answers(server, expected, model):
    def whole(form):
        reply = server.post(f"/models/{model}/predict", content=form[1], headers={"content-type": form[0]})
        assert reply.is_success, reply.text
        assert_same(reply.json()["outputs"], expected[model])

    def alone(row):
        reply = server.post(f"/models/{model}/predict", json={"instances": records(X[row : row + 1])})
        assert_same(reply.json()["outputs"], expected[model], slice(row, row + 1))

    alone(int(np.flatnonzero(X.isna().sum(axis=1) > 2)[0]))
    with ThreadPoolExecutor(12) as threads:
        for done in [
            *(threads.submit(whole, form) for form in FORMS.values()),
            *(threads.submit(alone, row) for row in range(0, 5000, 80)),
        ]:
            done.result()
    assert server.meta(model)["pool"]["largest_batch"] > 1


def test_metadata_and_a_trace_show_the_columns_and_the_steps(server):
    meta = server.meta("linear")
    assert {one["name"]: one["dtype"] for one in meta["inputs"]} == {
        name: "string" if X[name].dtype == "str" else "float64" for name in X
    }
    assert meta["outputs"][1]["classes"] == ["early", "late", "very late"]
    reply = server.post("/predict?trace=true", content=server.get("/models/linear/example").content).json()
    kinds = [one["operator_name"] for one in server.get(f"/traces/{reply['trace_id']}").json()["operators"]]
    assert kinds == ["Columns", "ColumnTransformer", "LogisticRegression"]


def test_a_dataframe_comes_back_with_its_index(server, expected):
    table = X[:50].assign(ticket=[f"0{row}" for row in range(50)]).set_axis(list(range(100, 50, -1)))
    with Client(server.url) as client:
        for given in (table, pl.from_pandas(table)):
            answer = client.predict("linear", given, keep=["ticket"])
            assert (type(answer), list(answer["ticket"])) == (type(given), list(table["ticket"]))
            np.testing.assert_allclose(
                answer["probabilities_very late"], expected["linear"]["probabilities"][:50, 2], atol=1e-12
            )
        assert client.predict("linear", table.drop(columns="ticket")).index.equals(table.index)


@pytest.mark.parametrize(("source", "target"), [("csv", "parquet"), ("parquet", "csv")])
def test_a_long_file_is_scored_in_order_or_not_at_all(server, expected, tmp_path, source, target):
    table = pd.concat([X] * 4, ignore_index=True).assign(ticket=range(20_000))
    getattr(table, f"to_{source}")(path := tmp_path / f"in.{source}")
    done = run_cli(
        "predict", "light", path, "-o", out := tmp_path / f"out.{target}", "--keep", "ticket", "--url", server.url
    )
    scored = getattr(pd, f"read_{target}")(out)
    assert list(scored["ticket"].astype(int)) == list(range(20_000)), done.stderr
    assert list(scored["label"]) == list(expected["light"]["label"]) * 4
    out.unlink()
    table.loc[19_999, "origin"] = "Mars"
    getattr(table, f"to_{source}")(path)
    done = run_cli("predict", "stopped", path, "-o", out, "--keep", "ticket", "--url", server.url)
    assert ('row 19999, column "origin"' in done.stderr, list(tmp_path.iterdir())) == (True, [path]), done.stderr


def test_other_kinds_of_estimator(tmp_path):
    sys.path.append(str(tmp_path))
    (tmp_path / "own_steps.py").write_text(OWN_CODE)
    whole = X.dropna()[:200]
    y = DELAY[whole.index]
    postcodes = pd.DataFrame({"zip": ["01234", "NA", "1234"], "size": [1, 2, 3.0], "id": "x"})
    strict = make_pipeline(make_column_transformer((OneHotEncoder(), ["zip"]), ("passthrough", ["size"])), Ridge())
    models = {
        "own": make_pipeline(FunctionTransformer(import_module("own_steps").centred), Ridge()).fit(
            whole[["distance", "dest"]], y
        ),
        "strict": strict.fit(postcodes, [5, 1, 9]),
        "words": make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(["good film", "bad film"], ["yes", "no"]),
        "several": MultiOutputClassifier(LogisticRegression()).fit(np.eye(3), [[0, 0], [1, 1], [1, 2]]),
    }
    for name, model in models.items():
        joblib.dump(model, tmp_path / f"{name}.joblib")
    with serving(tmp_path, "--trust-models", "--clones", "1") as server:
        assert_same(
            server.outputs("own", whole[["distance", "dest"]].to_dict("list")),
            {"prediction": models["own"].predict(whole[["distance", "dest"]])},
        )
        assert '"centred", which may look across rows' in server.meta("own")["pool"]["batching_reason"]
        assert_same(server.outputs("words", ["good"]), classified(models["words"], ["good"]))
        got = server.outputs("several", np.eye(3).tolist())
        assert_same(
            got,
            {
                "label": models["several"].predict(np.eye(3)),
                "probabilities_1": models["several"].predict_proba(np.eye(3))[1],
            },
        )

        def send(text):
            return server.post("/models/strict/predict", content=text, headers={"content-type": "text/csv"})

        assert_same(send(postcodes.to_csv()).json()["outputs"], {"prediction": strict.predict(postcodes)})
        assert_error(send("zip,size\nNA,1\nNA,"), 400, 'row 1, column "size"', "missing")
        assert_error(send("zip,size\n99,1"), 400, 'row 0, column "zip"', "not seen")
    (tmp_path / "own_steps.py").unlink()
    with pytest.raises(LoadError, match='needs the module "own_steps": add own_steps'):
        load(tmp_path / "own.joblib", trust=True)


def test_columns_reach_the_library_as_they_were_in_training(tmp_path):
    random = np.random.default_rng(0)
    columns = {"a": random.random(200), "k": random.integers(0, 3, 200), "s": random.choice(["x", "y"], 200)}
    table = pd.DataFrame(columns | {"flag": random.random(200) > 0.5, "id": 2**60 + random.integers(0, 3, 200)})
    y = table["a"] + table["k"] + table["flag"] + table["id"] % 3

    def answer(model, given):
        joblib.dump(model.fit(given, y), tmp_path / "model.joblib")
        loaded = sklearn_engine.load(tmp_path / "model.joblib", LoadOptions(trust=True), Phases())
        return loaded.run("forward", conform_all(loaded.methods["forward"], given.to_dict("list")), ())

    only_a = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge())
    for model, given in [
        (
            StackingRegressor([("a", only_a)], HistGradientBoostingRegressor(max_iter=5), passthrough=True),
            table[["a", "k"]],
        ),
        (lightgbm.LGBMRegressor(n_estimators=3, verbose=-1), table[["a", "flag"]].astype({"flag": "category"})),
        (make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()), table[["id"]]),
        (make_pipeline(OneHotEncoder(), Ridge()), table[["flag"]].astype(object).where(table["a"] > 0.1)),
    ]:
        assert_same(answer(model, given), {"prediction": model.predict(given)})
    steps = FunctionTransformer(crossed), OneHotEncoder(handle_unknown="ignore"), Ridge()
    model, given = make_pipeline(*steps), table[["k", "s"]]
    assert_same(answer(model, given), {"prediction": model.predict(given)})


def test_trust(home, expected, tmp_path):
    with pytest.raises(LoadError, match=r"needs your consent.*skops\.io\.dump"):
        load(home / "forest.joblib")
    skops.io.dump(joblib.load(home / "histogram.pkl"), tmp_path / "trees.skops")
    with pytest.raises(LoadError, match="skops doesn't trust"):
        load(tmp_path / "trees.skops")
