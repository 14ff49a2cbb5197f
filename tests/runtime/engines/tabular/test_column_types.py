"""Columns whose type the model's file doesn't state: the library's answer, or a refusal with a line that gives it."""

import json
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from support import own_code
from support.server import assert_error
from support.shelf import assert_close

Y = [1.0, 5.0, 12.0]
DATES = pd.to_datetime(["2023-01-01T03:00:00", "2023-04-13T12:00:00", "2023-09-01T20:00:00"])


def own(function, *after):
    return make_pipeline(FunctionTransformer(function), *after)


def encoder():
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False)


def send_csv(shelf, name, text):
    return shelf.server.post(f"/models/{name}/predict", content=text, headers={"content-type": "text/csv"})


def replies(shelf, name, table):
    """To the table as JSON, as CSV and as Parquet."""
    rows = json.loads(table.to_json(orient="records", date_format="iso"))
    parquet = {"content": table.to_parquet(), "headers": {"content-type": "application/vnd.apache.parquet"}}
    yield shelf.ask(name, rows)
    yield send_csv(shelf, name, table.to_csv(index=False))
    yield shelf.server.post(f"/models/{name}/predict", **parquet)


def assert_answers(shelf, name, table, expected):
    for reply in replies(shelf, name, table):
        assert reply.is_success, reply.text
        assert_close(reply.json()["outputs"]["prediction"], expected)


ANSWERED = {
    "log1p": (own(np.log1p), {"a": [1.0, 0.0, 1.0], "b": [2.5, 3.0, 4.0]}),
    "sum_of_ones": (own(own_code.total), {"a": [1, 0, 1], "b": [1, 1, 0]}),
    "sum_of_booleans": (own(own_code.total), {"a": [True, False, True], "b": [True, False, False]}),
    "also_encoded": (make_union(encoder(), own(own_code.joined, encoder())), {"a": [1, 2, 3], "b": ["x", "y", "x"]}),
    "integer_and_float": (own(own_code.joined, encoder()), {"a": [1, 2, 3], "b": [1.0, 2.0, 2.0]}),
    "boolean_category": (own(own_code.with_guest, encoder()), {"member": [True, False, True]}),
    "negated": (own(own_code.negated), {"a": [True, False, True]}),
    "as_text": (own(own_code.as_text, encoder()), {"a": [1, 2, 3], "b": [True, False, True], "c": ["x", "y", "x"]}),
    "postcodes": (own(own_code.as_text, encoder()), {"a": ["01234", "75001", "00501"]}),
    "compared_with_text": (own(own_code.is_yes), {"a": ["yes", "no", "yes"]}),
    "two_texts": (own(own_code.lengths), {"a": ["x", "xx", "x"], "b": ["y", "y", "yyy"], "c": [1.5, 2, 3]}),
    "dropped": (own(own_code.numbers), {"id": ["x", "y", "z"], "number": [7, 8, 9], "spend": [1.5, 2, 3]}),
    "binned": (own(own_code.binned, encoder()), {"a": [5, 30, 40]}),
    "parsed_dates": (own(own_code.parsed_hour), {"a": DATES}),
    "empty_category": (encoder(), {"a": ["", "x", "y"], "b": [1, 2, 3]}),
}


@pytest.mark.parametrize("case", ANSWERED)
def test_a_pipeline_answers_with_no_settings(shelf, case):
    step, columns = ANSWERED[case]
    model = make_pipeline(step, Ridge()).fit(table := pd.DataFrame(columns), Y)
    assert_answers(shelf, name := shelf.pickled(model), table, model.predict(table))
    assert not shelf.server.meta(name).get("warning")


REFUSED = {
    "integers": (make_union(StandardScaler(), own(own_code.digits)), [4, 13, 103], "int64"),
    "long_integers": (own(own_code.last_digit), [2**60 + 1, 2**60 + 2, 2**60 + 5], "int64"),
    "digits_as_text": (own(own_code.is_one), ["1", "2", "1"], "string"),
    "leading_zeros": (own(own_code.region), ["01234", "75001", "09000"], "string"),
    "nanoseconds": (own(own_code.epoch, StandardScaler()), DATES.as_unit("ns"), "datetime64[ns]"),
    "seconds": (StandardScaler(), DATES.as_unit("s"), "datetime64[s]"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_answer_that_depends_on_a_type_needs_it_stated(shelf, case):
    step, values, dtype = REFUSED[case]
    model = make_pipeline(step, Ridge()).fit(table := pd.DataFrame({"a": values}), Y)
    for settings in ["", *['column_types = { a = "datetime" }'] * dtype.startswith("datetime")]:
        for reply in replies(shelf, shelf.pickled(model, settings), table):
            assert_error(reply, 400, 'column_types = { "a" = ')
    assert_answers(shelf, shelf.pickled(model, f'column_types = {{ a = "{dtype}" }}'), table, model.predict(table))


def test_numbers_are_not_taken_for_booleans_or_text(shelf):
    flags = shelf.pickled(own(own_code.negated, Ridge()).fit(pd.DataFrame({"a": [True, False, True]}), Y))
    assert_error(shelf.ask(flags, [{"a": 1}]), 400, '"a" = "bool"')
    model = own(own_code.is_two, Ridge()).fit(table := pd.DataFrame({"a": [1, 2, 3], "b": [2, 2, 1]}), Y)
    shelf.check(name := shelf.pickled(model), table, prediction=model.predict(table))
    assert_error(send_csv(shelf, name, "a,b\n2,1"), 400, "column_types")
    assert_error(send_csv(shelf, name, "a;b\n2,0;1,5"), 400, "column_types")
    assert_error(send_csv(shelf, name, "a;b\n1.200;1"), 400, "decimal")


def test_a_dates_digits_do_not_choose_its_unit(shelf):
    model = make_pipeline(StandardScaler(), Ridge()).fit(table := pd.DataFrame({"a": DATES.as_unit("ns")}), Y)
    signed = shelf.mlflow(mlflow.sklearn, model, mlflow.models.infer_signature(table))
    unsigned = shelf.pickled(model, 'column_types = { a = "datetime" }')
    expected = mlflow.pyfunc.load_model(shelf.home / signed).predict(table[1:2])
    for fraction in ("", ".000", ".000000001"):
        shelf.check(signed, rows := [{"a": f"2023-04-13T12:00:00{fraction}"}], prediction=expected)
        assert_error(shelf.ask(unsigned, rows), 400, "datetime64[ns]")
    assert_error(shelf.ask(signed, [{"a": "9999-12-31"}]), 400, 'row 0, column "a"', "datetime64[ns]")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_histogram_boosting_gets_the_floats_that_it_was_fitted_on(shelf, dtype):
    random = np.random.default_rng(0)
    sent = pd.DataFrame({"a": random.normal(size=300).round(1), "plan": random.choice(["x", "y"], 300)})
    table = sent.astype({"a": dtype, "plan": "category"})
    model = HistGradientBoostingRegressor(max_iter=20, max_bins=16).fit(table, sent["a"])
    shelf.check(shelf.pickled(model), sent, prediction=model.predict(table))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_xgboost_categories_of_narrow_integers(shelf, dtype):
    table = pd.DataFrame({"a": pd.Series([10, 20, 30] * 9, dtype=dtype).astype("category")})
    model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True).fit(table, Y * 9)
    shelf.check(shelf.pickled(model), table, prediction=model.predict(table))


def test_intervals_are_sent_as_pandas_writes_them(shelf):
    table = pd.DataFrame({"a": pd.cut([5, 25, 45] * 30, [0, 18, 35, 60]).as_unordered()})
    for model in (make_pipeline(encoder(), Ridge()), HistGradientBoostingRegressor(max_iter=3)):
        expected = model.fit(table, Y * 30).predict(table)
        shelf.check(shelf.pickled(model), table.astype(str), prediction=expected)


def test_an_empty_cell_that_could_be_missing_or_a_category_is_refused(shelf):
    table = pd.DataFrame({"a": pd.Categorical(["", "x", None] * 30), "b": 1.0})
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1, min_data_per_group=3).fit(table, Y * 30)
    shelf.check(name := shelf.pickled(model), table, prediction=model.predict(table))
    assert_error(send_csv(shelf, name, table.to_csv(index=False)), 400, 'row 0, column "a"', "JSON or Parquet")


def test_dict_keys_that_hold_the_separator(shelf):
    rows = [{"age>=18": flag, "age>=65": 1 - flag, "a=b": flag, "k=1": plan} for flag, plan in enumerate("xy")]
    model = make_pipeline(DictVectorizer(), Ridge()).fit(rows, Y[:2])
    shelf.check(shelf.pickled(model, 'column_types = { "k=1" = "string" }'), rows, prediction=model.predict(rows))


def test_a_pipeline_of_texts_takes_a_csv_with_any_header(shelf):
    model = make_pipeline(TfidfVectorizer(), Ridge()).fit(texts := ["good film", "bad, bad film", "fine"], Y)
    reply = send_csv(shelf, shelf.pickled(model), pd.DataFrame({"review": texts}).to_csv(index=False))
    assert_close(reply.json()["outputs"]["prediction"], model.predict(texts))


def test_requests_share_a_run_only_once_their_types_are_stated(shelf):
    model = own(own_code.total, Ridge()).fit(pd.DataFrame({"a": [1, 0, 1], "b": [1, 1, 0]}), Y)
    name = shelf.pickled(model, 'batching = "on"')
    rows = [{"a": True, "b": True}, {"a": 1.5, "b": 1.0}]
    expected = [model.predict(pd.DataFrame([row])) for row in rows]
    with ThreadPoolExecutor(8) as threads:
        [*threads.map(lambda at: shelf.check(name, [rows[at]], prediction=expected[at]), [0, 1] * 30)]
    pool = shelf.server.meta(name)["pool"]
    assert (pool["largest_batch"], "column_types" in pool["batching_reason"]) == (1, True)
    stated = shelf.pickled(model, 'batching = "on"\ncolumn_types = { a = "int64", b = "int64" }')
    assert shelf.server.meta(stated)["pool"]["batching"]
