"""Models drawn at random, through the server, against the library on the clean table. TABLE_CASES asks for more."""

import json
import os
import re
import unicodedata

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

from support.shelf import assert_close

FIRST, CASES, ROWS = int(os.environ.get("TABLE_SEED", "0")), int(os.environ.get("TABLE_CASES", "24")), 240
NAMES = ["age", "air time", "größe", "Plan Type", "zip_code", "城市", "x 2"]
CATEGORIES = [
    ["basic", "pro", "team plus"],
    ["Köln", "São Paulo", "Zürich", "Oslo"],
    ["01234", "NA", "1234", "true"],
    ["Yes", "No"],
    ["café", "tea", "水"],
    [10, 20, 35],
    [0.5, 1.25, 7.0],
    [*np.float32([0.1, 0.2, 0.7])],
]
SPELLINGS = [str, str.upper, str.title, " {} ".format, lambda text: unicodedata.normalize("NFD", text)]
# Each with its number of classes, or 0 for a regression.
XGBOOST = {"reg:squarederror": 0, "count:poisson": 0, "reg:absoluteerror": 0, "reg:tweedie": 0, "reg:logistic": 2}
XGBOOST |= {"binary:logistic": 2, "binary:logitraw": 2, "binary:hinge": 2, "multi:softprob": 3, "multi:softmax": 3}
LIGHTGBM = {"regression": 0, "poisson": 0, "quantile": 0, "binary": 2, "multiclass": 3, "multiclassova": 3}


def pick(random, choices):
    return list(choices)[random.integers(len(choices))]


def draw_table(random, library):
    columns = {}
    for name in random.choice(NAMES, random.integers(2, 5), replace=False).tolist():
        kind = pick(random, ["float64", "float32", "int64", "bool", "category", "category"])
        if kind == "category":
            names = pick(random, CATEGORIES[: -2 if library == "xgboost" else None])  # XGBoost takes no floats
            column = pd.Series(np.array(names)[random.integers(len(names), size=ROWS)]).astype("category")
        else:
            column = pd.Series(random.random(ROWS) * 9 - (kind != "bool") * 2).round(0 if kind == "bool" else 3)
            column = column > 4 if kind == "bool" else column.astype(kind)
        may_have_gaps = kind.startswith("float") or (kind == "category" and isinstance(names[0], str))
        columns[name] = column.mask(random.random(ROWS) < 0.1) if may_have_gaps and random.random() < 0.4 else column
    return pd.DataFrame(columns)


def draw_target(random, table, classes):
    parts = [one.cat.codes if one.dtype == "category" else one.astype(float).fillna(3) for _, one in table.items()]
    score = sum((one - one.mean()) / one.std() for one in parts) + random.normal(0, 0.3, ROWS)
    return pd.qcut(score, classes, labels=False) if classes else score - score.min() + 1


def draw_model(random, library, table):
    """A fitted estimator, and the table as it takes it."""
    given = table
    if library == "xgboost":
        classes = XGBOOST[objective := pick(random, XGBOOST)]
        options = {"num_class": (classes := pick(random, [2, 3]))} if classes == 3 else {}
        options |= {"n_estimators": 4, "enable_categorical": True, "booster": pick(random, ["gbtree"] * 3 + ["dart"])}
        model = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(objective=objective, **options)
    elif library == "lightgbm":
        classes = LIGHTGBM[objective := pick(random, LIGHTGBM)]
        kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
        model = kind(objective=objective, n_estimators=4, verbose=-1, min_data_per_group=5)
    elif random.random() < 0.25:
        classes = pick(random, [0, 2, 3])
        model = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(max_iter=4)
    else:
        coded, classes = [*table.select_dtypes("category")], pick(random, [0, 2, 3])
        given = table.astype({name: table[name].cat.categories.dtype for name in coded})
        unseen = {"handle_unknown": "use_encoded_value", "unknown_value": -1, "encoded_missing_value": -2}
        encoder = pick(random, [OneHotEncoder(handle_unknown="ignore"), OrdinalEncoder(**unseen), TargetEncoder()])
        numbers = make_pipeline(SimpleImputer(), StandardScaler()), [*table.drop(columns=coded).select_dtypes("number")]
        last = pick(random, [LogisticRegression(), RandomForestClassifier(4, random_state=0)]) if classes else Ridge()
        model = make_pipeline(make_column_transformer((encoder, coded), numbers, remainder="passthrough"), last)
    return model.fit(given, draw_target(random, table, classes)), given


def save(shelf, random, library, model, table):
    """The model's name, and the library's answers: by output or, for an MLflow folder, as `predictions`."""
    answers = {"prediction": model.predict(table)}
    if hasattr(model, "predict_proba"):
        answers = {"label": model.predict(table), "probabilities": model.predict_proba(table)}
    form = pick(random, ["pickle", "own", "own", "mlflow", "mlflow"])
    if form == "pickle":
        return shelf.pickled(model), answers
    if form == "own" and library == "sklearn":
        return shelf.add(lambda folder: skops.io.dump(model, folder / "model.skops")), answers
    if form == "own":
        own, suffix = (model, pick(random, ["json", "ubj"])) if library == "xgboost" else (model.booster_, "txt")
        return shelf.file(own, suffix), answers
    predictions = model.predict(table)
    if library == "lightgbm" and random.random() < 0.5:
        predictions = (model := model.booster_).predict(table)
    elif library == "xgboost" and random.random() < 0.5:
        predictions = (model := model.get_booster()).predict(xgboost.DMatrix(table, enable_categorical=True))
    plain = table.astype({name: table[name].cat.categories.dtype for name in table.select_dtypes("category")})
    signature = mlflow.models.infer_signature(plain)
    return shelf.mlflow(getattr(mlflow, library), model, signature), {"predictions": predictions}


def as_sent(random, table):
    """In other spellings, with the columns in another order, and with a float32 in its fewest digits."""

    def cell(value, is_float32):
        if pd.isna(value):
            return None
        if isinstance(value, str):
            return pick(random, SPELLINGS)(value)
        return float(str(np.float32(value))) if is_float32 else value

    columns = {}
    for name in random.permutation(table.columns).tolist():
        dtype = table[name].cat.categories.dtype if table[name].dtype == "category" else table[name].dtype
        columns[name] = [cell(value, dtype == np.float32) for value in table[name].tolist()]
    frame, form = pd.DataFrame(columns, dtype=object), pick(random, ["csv", "inputs", "records", "split"])
    if form == "csv":
        return "text/csv", frame.to_csv(index=False)
    bodies = {"inputs": columns, "records": frame.to_dict("records"), "split": frame.to_dict("split")}
    return "application/json", json.dumps({form if form == "inputs" else f"dataframe_{form}": bodies[form]})


def test_each_model_gives_the_librarys_answer_or_is_refused(shelf):
    refusals = {}
    for seed in range(FIRST, FIRST + CASES):
        random, library = np.random.default_rng(seed), ["sklearn", "xgboost", "lightgbm"][seed % 3]
        model, table = draw_model(random, library, draw_table(random, library))
        name, expected = save(shelf, random, library, model, table)
        kind, body = as_sent(random, table)
        path = "/invocations" if "predictions" in expected else "/predict"
        reply = shelf.server.post(f"{path}?model={name}", content=body, headers={"content-type": kind})
        print(seed, library, reply.status_code, reply.text[:200])  # shown if it fails
        if not reply.is_success:
            assert reply.status_code in (400, 503)
            assert re.search(r"row \d|column", refusals.setdefault(seed, reply.json()["error"]))
            continue
        assert "unseen" not in reply.json()
        for output, values in expected.items():
            assert_close(reply.json().get("outputs", reply.json())[output], values)
        shelf.clear()
    assert len(refusals) < 0.05 * CASES, refusals
