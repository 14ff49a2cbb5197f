"""CatBoost's files, against CatBoost."""

import catboost
import numpy as np
import pandas as pd
import pytest

from support.server import assert_error

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"spend": RANDOM.random(60), "plan": RANDOM.choice(["basic", "pró", "007"], 60), "shop": RANDOM.integers(0, 3, 60)}
)
TABLE.loc[::7, "spend"] = np.nan
COUNTS = TABLE["shop"] + (TABLE["plan"] == "007")
SMALL = {"iterations": 8, "verbose": False, "allow_writing_files": False, "thread_count": 1}


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("Logloss", np.where(COUNTS > 1, "yes", "no")),
        ("Logloss", COUNTS > 1),
        ("CrossEntropy", COUNTS / 3),
        ("MultiClass", COUNTS * 10),
        ("MultiLogloss", np.stack([COUNTS > 1, COUNTS > 0], 1).astype(int)),
    ],
)
def test_a_classifier(shelf, loss, target):
    model = catboost.CatBoostClassifier(loss_function=loss, cat_features=["plan", "shop"], **SMALL).fit(TABLE, target)
    label = model.predict(TABLE)
    label = label if loss == "MultiLogloss" else label.ravel()
    shelf.check(shelf.file(model, "cbm"), TABLE, label=label, probabilities=model.predict_proba(TABLE))


def test_a_regressor_from_json_and_csv(shelf):
    model = catboost.CatBoostRegressor(loss_function="Poisson", cat_features=["plan", "shop"], **SMALL).fit(
        TABLE, COUNTS
    )
    name = shelf.file(model, "cbm")
    shelf.check(name, TABLE, prediction=model.predict(TABLE))
    for table in (TABLE, TABLE[TABLE["plan"] == "007"]):
        text = table.to_csv(index=False)
        reply = shelf.server.post(f"/models/{name}/predict", content=text, headers={"content-type": "text/csv"})
        np.testing.assert_allclose(reply.json()["outputs"]["prediction"], model.predict(table))
    assert_error(shelf.ask(name, [{"spend": 1, "plan": None, "shop": 1}]), 400, '"plan"', "missing")


def test_one_that_was_fitted_on_an_array(shelf):
    model = catboost.CatBoostRegressor(**SMALL).fit(x := RANDOM.random((30, 2)), x[:, 0])
    shelf.check(shelf.file(model, "cbm"), x.tolist(), prediction=model.predict(x))


def test_booleans_as_categories(shelf):
    table = TABLE[["spend"]].assign(member=COUNTS > 1)
    model = catboost.CatBoostRegressor(cat_features=["member"], **SMALL).fit(table, table["member"] * 5)
    unstated, stated = shelf.file(model, "cbm"), shelf.file(model, "cbm", 'column_types = { member = "bool" }')
    shelf.check(unstated, table, prediction=model.predict(table))
    csv = {"content": table.to_csv(index=False), "headers": {"content-type": "text/csv"}}
    assert_error(shelf.server.post(f"/models/{unstated}/predict", **csv), 400, '"member" = "bool"')
    answer = shelf.server.post(f"/models/{stated}/predict", **csv).json()["outputs"]["prediction"]
    np.testing.assert_allclose(answer, model.predict(table))
