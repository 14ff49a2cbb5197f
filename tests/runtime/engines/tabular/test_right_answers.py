"""Models and inputs that are easy to get wrong, on one server, against the libraries called directly."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from mlflow.models import infer_signature
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, IsolationForest
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from modelpool.runtime import LoadError, load
from support import own_code
from support.server import assert_error
from support.shelf import assert_close
from support.wire import connected, request

RANDOM = np.random.default_rng(0)
X = RANDOM.random((300, 2)).round(6)
Y = X[:, 0] + RANDOM.random(300) > 1
NAMED = pd.DataFrame(X, columns=["air time", "größe"])
PLANS = pd.DataFrame({"plan": RANDOM.choice(["basic", "pro", "café noir"], 300), "spend": X[:, 0]})
CODED = PLANS.astype({"plan": "category"})
PRICE = CODED["plan"].cat.codes * 2 + X[:, 0]
TEXTS, LIKED = ["good film", "bad film", "very good"], ["yes", "no", "yes"]
LIGHT = {"n_estimators": 5, "verbose": -1}


def encoded(*before, **options):
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", **options), ["plan"]), remainder="passthrough"
    )
    return make_pipeline(*map(FunctionTransformer, before), encoder, Ridge())


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        *((name, {}) for name in ("reg:logistic", "binary:logitraw", "binary:hinge")),
        *((name, {"num_class": 2}) for name in ("multi:softprob", "multi:softmax")),
    ],
)
def test_an_xgboost_classifier_answers_as_its_estimator(shelf, objective, options):
    model = xgboost.XGBClassifier(n_estimators=4, objective=objective, **options).fit(X, Y)
    shelf.check(shelf.file(model, "json"), X.tolist(), label=model.predict(X), probabilities=model.predict_proba(X))


def test_a_plain_booster_uses_every_tree(shelf):
    stop = {"evals": [(xgboost.DMatrix(X[200:], Y[200:]), "rest")], "early_stopping_rounds": 3, "verbose_eval": False}
    booster = xgboost.train({"eta": 1}, xgboost.DMatrix(X[:200], Y[:200]), 50, **stop)
    assert booster.best_iteration + 1 < booster.num_boosted_rounds()
    shelf.check(shelf.file(booster, "ubj"), X.tolist(), prediction=booster.predict(xgboost.DMatrix(X)))


def test_lightgbm_categories_of_float32(shelf):
    table = pd.DataFrame({"dose": pd.Categorical(RANDOM.choice(np.float32([0.1, 0.2, 0.7]), 300))})
    model = lightgbm.LGBMRegressor(**LIGHT).fit(table, table["dose"].cat.codes)
    rows = [{"dose": round(dose, 1)} for dose in table["dose"]]
    for name in (shelf.file(model.booster_, "txt"), shelf.pickled(model)):
        shelf.check(name, rows, prediction=model.predict(table))


@pytest.mark.parametrize("kept", ["", "\n", "\n\n", "\n\npandas_cat", '\n\npandas_categorical:[["basic"'])
def test_a_lightgbm_file_that_is_cut_short_is_refused(tmp_path, kept):
    text = lightgbm.LGBMRegressor(**LIGHT).fit(CODED, PRICE).booster_.model_to_string()
    (tmp_path / "cut.txt").write_text("".join(text.partition("end of parameters")[:2]) + kept)
    with pytest.raises(LoadError, match=r"not a whole|cut short"):
        load(tmp_path / "cut.txt")


DAMAGE = """
import pathlib, random, re, sys
from modelpool.runtime import ModelpoolError, load

text, choices, refused = pathlib.Path(sys.argv[1]).read_text(), random.Random(0), 0
numbers = [found.span() for found in re.finditer(r"(?<=[= :])-?\\d+(?=\\s)", text.partition("end of trees")[0])]
settings = [found.span() for found in re.finditer(r": .*\\]|(?<=\\[)\\w\\w", text)]
for start, end in choices.choices(numbers, k=int(sys.argv[2])) + choices.choices(settings, k=30):
    other = choices.choice(["", "0", "1", "2", "-1", "-9", "7", "99999999", "x", "1 1", "\\r", "\\0"])
    try:
        with load((text[:start] + other + text[end:]).encode(), engine="lightgbm") as program:
            program.predictor().run({"plan": ["basic", "pro", None] * 9, "spend": [n / 27 for n in range(27)]})
    except ModelpoolError:
        refused += 1
print(refused)
"""


@pytest.mark.parametrize("options", [{"objective": "multiclass", "num_class": 3}, {"linear_tree": True}])
def test_a_damaged_lightgbm_file_never_crashes_or_hangs_the_server(tmp_path, options):
    options |= {"verbose": -1, "num_leaves": 4, "min_data_per_group": 5}
    lightgbm.train(options, lightgbm.Dataset(CODED, PRICE // 2), 2).save_model(path := tmp_path / "model.txt")
    assert 50 < int(subprocess.check_output([sys.executable, "-c", DAMAGE, path, "300"], timeout=100).split()[-1]) < 330


def test_each_request_of_a_batch_counts_its_own_unseen_values(shelf):
    name = shelf.file(lightgbm.LGBMRegressor(**LIGHT).fit(CODED, PRICE).booster_, "txt")
    plans = [["basic"], ["gold", "pro", "tin"], ["pro", "pro"], ["gold"]] * 3
    bodies = [json.dumps({"instances": [{"plan": plan, "spend": 1} for plan in one]}).encode() for one in plans]
    with ExitStack() as stack:
        wires = [stack.enter_context(connected(shelf.server)) for _ in bodies]
        for _ in range(3):
            shelf.server.process.send_signal(signal.SIGSTOP)
            for wire, body in zip(wires, bodies, strict=True):
                wire.send(request(f"/models/{name}/predict", body))
            shelf.server.process.send_signal(signal.SIGCONT)
            replies = [wire.whole_reply() for wire in wires]
            assert [one[1].get("x-unseen") for one in replies] == [None, "plan=2", None, "plan=1"] * 3
    assert [json.loads(one[2]).get("unseen") for one in replies[:2]] == [None, {"plan": 2}]
    assert shelf.server.meta(name)["pool"]["largest_batch"] > 1


@pytest.mark.parametrize("form", ["instances", "dataframe_split", "csv"])
def test_a_table_of_many_parts_keeps_its_rows_in_order(shelf, form):
    model = lightgbm.LGBMRegressor(**LIGHT).fit(CODED, PRICE)
    table = CODED.sample(20_000, replace=True, random_state=0).reset_index(drop=True).reset_index(names="id")
    body = {
        "instances": {"json": {"instances": table.to_dict("records")}},
        "dataframe_split": {"json": {"dataframe_split": table.to_dict("split")}},
        "csv": {"content": table.to_csv(index=False), "headers": {"content-type": "text/csv"}},
    }[form]
    outputs = shelf.server.post(f"/models/{shelf.file(model.booster_, 'txt')}/predict?keep=id", **body).json()[
        "outputs"
    ]
    assert [*map(int, outputs["id"])] == [*range(20_000)]
    np.testing.assert_allclose(outputs["prediction"], model.predict(table.drop(columns="id")))


@pytest.mark.parametrize("kind", ["encoder", "after_own_step", "after_own_array", "histogram", "lightgbm", "xgboost"])
def test_a_category_is_known_whatever_its_case_and_spacing(shelf, kind):
    from_array = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [0]), remainder="passthrough")
    model, table = {
        "encoder": (encoded(), PLANS),
        "after_own_step": (encoded(own_code.with_ratio), PLANS),
        "after_own_array": (make_pipeline(FunctionTransformer(own_code.as_array), from_array, Ridge()), PLANS),
        "histogram": (HistGradientBoostingRegressor(max_iter=5), CODED),
        "lightgbm": (lightgbm.LGBMRegressor(**LIGHT), CODED),
        "xgboost": (xgboost.XGBRegressor(n_estimators=4, enable_categorical=True), CODED),
    }[kind]
    expected = model.fit(table, PRICE).predict(table)
    messy = PLANS.replace({"basic": "Basic ", "café noir": " CAFE\u0301\u00a0 noir"})
    name = shelf.pickled(model, 'column_types = { plan = "string" }' * (kind == "after_own_array"))
    assert "unseen" not in shelf.check(name, messy, prediction=expected)
    reply = shelf.ask(name, [{"plan": plan, "spend": 1} for plan in ("Basic", "gold", None, "gold")])
    if kind == "xgboost":
        assert_error(reply, 400, 'row 1, column "plan"', '"gold"')
    else:
        assert reply.json()["unseen"] == {"x0" if kind == "after_own_array" else "plan": 2}


def test_a_spelling_is_left_for_a_users_own_step_and_refused_if_it_is_ambiguous(shelf):
    table = pd.DataFrame({"plan": ["Basic", "Pro", "Pro"], "spend": 1.0})
    model = encoded(own_code.lowered).fit(table, [1, 5, 6])
    assert "unseen" not in shelf.check(shelf.pickled(model), table, prediction=model.predict(table))
    table["plan"] = ["Basic", "basic", "pro"]
    name = shelf.pickled(model := encoded().fit(table, [1, 5, 9]))
    shelf.check(name, table.assign(plan=table["plan"] + " "), prediction=model.predict(table))
    assert_error(shelf.ask(name, [{"plan": "BASIC", "spend": 1}]), 400, "row 0", '["Basic", "basic"]')


def test_each_request_of_a_batch_is_told_of_its_own_unseen_categories(shelf):
    name = shelf.file(lightgbm.LGBMRegressor(**LIGHT).fit(CODED, PRICE).booster_, "txt")

    def unseen(count):
        rows = [{"plan": plan, "spend": 1} for plan in ["pro", *["gold"] * count]]
        return shelf.ask(name, rows).json().get("unseen", {}).get("plan", 0)

    with ThreadPoolExecutor(12) as threads:
        assert [*threads.map(unseen, [0, 1, 2] * 40)] == [0, 1, 2] * 40
    assert shelf.server.meta(name)["pool"]["largest_batch"] > 1
    traced = shelf.server.predict(name, {"plan": ["gold"], "spend": [1]}, trace=True).json()
    assert (traced["unseen"], [*traced["outputs"]]) == ({"plan": 1}, ["prediction"])
    body = {"inputs": [{"name": "plan", "datatype": "BYTES", "shape": [1], "data": ["gold"]}]}
    body["inputs"].append({"name": "spend", "datatype": "FP64", "shape": [1], "data": [1]})
    reply = shelf.server.post(f"/v2/models/{name}/infer", json=body)
    assert (reply.json()["parameters"], reply.headers["x-unseen"]) == ({"unseen": "plan=1"}, "plan=1")


@pytest.mark.parametrize("cities", [["Köln", "São Paulo", "Zürich"], ["Zürich", "basic", "東京"], ["a", "café"]])
def test_categories_that_are_not_ascii_and_names_with_spaces(shelf, cities):
    table = pd.DataFrame({"home city": pd.Categorical(RANDOM.choice(cities, 300)), "größe": X[:, 0]})
    y = table["home city"].cat.codes * 3 + X[:, 0]
    boosted = xgboost.XGBRegressor(n_estimators=4, enable_categorical=True).fit(table, y)
    light = lightgbm.LGBMRegressor(**LIGHT).fit(table, y)
    for model, name in [
        (boosted, shelf.file(boosted, "json")),
        (boosted, shelf.pickled(boosted)),
        (light, shelf.file(light.booster_, "txt", 'column_types = { "home city" = "category" }')),
        (light, shelf.file(light.booster_, "txt")),
    ]:
        assert_close(shelf.server.outputs(name, table.to_dict("list"))["prediction"], model.predict(table))


def test_xgboost_categories_from_polars_and_those_that_are_lost(shelf):
    cities = ["Köln", "Zürich", "大阪", "東京"]
    table = pd.DataFrame({"city": pd.Categorical(RANDOM.choice(cities, 300))})
    frame, y = pl.DataFrame({"city": pl.Series(table["city"].tolist(), dtype=pl.Enum(cities))}), table["city"].cat.codes
    model = xgboost.XGBRegressor(n_estimators=4, enable_categorical=True)
    shelf.check(shelf.file(model.fit(frame, y), "ubj"), table, prediction=model.predict(frame))
    assert_error(shelf.ask(shelf.file(model.fit(table, y), "ubj"), [{"city": "大阪"}]), 400, "row 0", "cut short")


def test_dates_keep_their_own_offsets_and_a_bad_one_is_named(shelf):
    table = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=40, freq="173h", tz="Europe/Paris")})
    model = make_pipeline(FunctionTransformer(own_code.hour_and_instant), Ridge()).fit(table, X[:40, 0])
    name = shelf.pickled(model, 'column_types = { when = "datetime" }')
    rows = [{"when": when.isoformat()} for when in table["when"]]
    shelf.check(name, rows, prediction=model.predict(table))
    for bad in ("31/01/2024", "2024-02-30", "now", "2024-01-31T12:00:00"):
        assert_error(shelf.ask(name, [*rows[:2], {"when": bad}]), 400, 'row 2, column "when"', bad)


@pytest.mark.parametrize("steps", [[], [StandardScaler()]])
def test_an_estimator_fitted_on_float32(shelf, steps):
    table = NAMED.astype(np.float32) if steps else X.astype(np.float32)
    model = make_pipeline(*steps, KMeans(3, random_state=0)).fit(table)
    shelf.check(shelf.pickled(model), NAMED if steps else X.tolist(), prediction=model.predict(table))


@pytest.mark.parametrize("before", [[], [own_code.stripped], [own_code.stripped_series]])
def test_a_pipeline_of_texts(shelf, before):
    model = make_pipeline(*map(FunctionTransformer, before), TfidfVectorizer(), LogisticRegression())
    expected = model.fit(pd.Series(TEXTS), LIKED).predict_proba(pd.Series(TEXTS))
    rows, name = [{"review": text} for text in TEXTS], shelf.pickled(model)
    shelf.check(name, TEXTS, probabilities=expected)
    shelf.check(name, rows, probabilities=expected)
    shelf.check(shelf.pickled(model, 'columns = ["review"]'), rows, probabilities=expected)
    signed = shelf.mlflow(mlflow.sklearn, model, infer_signature(pd.DataFrame(rows)))
    reply = shelf.server.post("/invocations", json={"model": signed, "dataframe_records": rows})
    assert reply.json() == {"predictions": model.predict(pd.Series(TEXTS)).tolist()}


def test_a_pipeline_of_dicts(shelf):
    rows = PLANS.to_dict("records")
    name = shelf.pickled(model := make_pipeline(DictVectorizer(), Ridge()).fit(rows, PRICE))
    shelf.check(name, PLANS.replace({"pro": "Pro"}), prediction=model.predict(rows))
    for some in ([{"spend": 2}], [{"plan": "pro"}], [{"plan": "pro"}, {"spend": 2}]):
        assert "unseen" not in shelf.check(name, some, prediction=model.predict(some))


def test_columns_together_with_their_types(shelf):
    settings = 'columns = ["plan", "spend"]\ncolumn_types = { plan = "string", spend = "float64" }'
    encoder = make_column_transformer((OneHotEncoder(), [0]), remainder="passthrough")
    model = make_pipeline(encoder, Ridge()).fit(PLANS.to_numpy(), PRICE)
    shelf.check(shelf.pickled(model, settings), PLANS, prediction=model.predict(PLANS.to_numpy()))
    settings, rows = 'columns = ["a", "b"]\ncolumn_types = { a = "int64" }', [{"b": 0.5, "a": 1}]
    linear, boosted = Ridge().fit(X, Y), xgboost.XGBRegressor(n_estimators=3).fit(X, Y)
    for model, name in ((linear, shelf.pickled(linear, settings)), (boosted, shelf.file(boosted, "ubj", settings))):
        shelf.check(name, rows, prediction=model.predict([[1, 0.5]]))
        assert_close(shelf.server.outputs(name, {"b": [0.5], "a": [1]})["prediction"], model.predict([[1, 0.5]]))


def test_an_outlier_detector_gives_a_score(shelf):
    model = make_pipeline(StandardScaler(), IsolationForest(n_estimators=5)).fit(X)
    shelf.check(shelf.pickled(model), X.tolist(), prediction=model.predict(X), score=model.decision_function(X))


@pytest.mark.parametrize("save", ["joblib.dump(model, 'model.joblib')", "skops.io.dump(model, 'model.skops')"])
def test_a_class_from_the_training_script_is_named(tmp_path, save):
    script = f"import joblib, skops.io\nclass Scorer:\n    def predict(self, X): ...\nmodel = Scorer()\n{save}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(LoadError, match=r'move "Scorer" to a module.*beside the model'):
        load(next(tmp_path.iterdir()), trust=True)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (own_code.lost_column, "gone"),
        (own_code.lost_name, "helper"),
        (own_code.always_raises, "lookup service"),
        (own_code.too_wide, "has 7 features"),
    ],
)
def test_a_pipeline_that_fails_on_every_input_is_failed(shelf, step, reason):
    model = make_pipeline(FunctionTransformer(own_code.numbers), Ridge()).fit(PLANS, PRICE)
    model[0].func = step
    reply = shelf.ask(name := shelf.pickled(model), PLANS[:1])
    assert [*shelf.server.states(name).values()] == ["failed"]
    assert ("fails on every input" in reply.text, reason in reply.text) == (True, True), reply.text


@pytest.mark.parametrize("step", [own_code.adults_only, own_code.second_part, own_code.two_parts, own_code.dummies])
def test_a_pipeline_that_made_up_rows_do_not_suit_is_served(shelf, step):
    table = pd.DataFrame({"plan": ["a-1", "b-2", "c-4"], "spend": [2000.0, 3000, 5000]})
    model = make_pipeline(FunctionTransformer(step), Ridge()).fit(table, [1, 2, 4])
    name = shelf.pickled(model, 'column_types = { plan = "string", spend = "float64" }')
    shelf.check(name, table, prediction=model.predict(table))
