"""Files that older releases of the libraries really saved."""

import json
import shutil

import numpy as np
import pytest
import xgboost

from modelpool.runtime import LoadError, load
from modelpool.runtime.engines.tabular.saved_by import saved_versions
from support.old_models import run_in

OLD = ["scikit-learn==1.3.2", "xgboost-cpu==2.1.1", "lightgbm==3.3.5", "skops==0.9.0", "numpy<2", "pandas<3"]
SAVE = """
import json, pickle, zipfile, joblib, lightgbm, numpy as np, xgboost
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
import skops.io
X = np.random.default_rng(0).random((200, 2)); y = X[:, 0] > X[:, 1]
forest = RandomForestClassifier(3).fit(X, y)
joblib.dump(forest, "forest.joblib"); joblib.dump(forest, "zlib.joblib", 3); joblib.dump(forest, "xz.joblib", ("xz", 1))
for protocol in (0, 2, 5):
    open(f"protocol{protocol}.pkl", "wb").write(pickle.dumps(forest, protocol))
skops.io.dump(ridge := Ridge().fit(X, y), "ridge.skops")
boosted = xgboost.XGBRegressor(n_estimators=3).fit(X, y)
joblib.dump(boosted, "boosted.joblib"); boosted.save_model("boosted.ubj")
light = lightgbm.LGBMRegressor(n_estimators=3).fit(X, y)
joblib.dump(light, "light.joblib"); light.booster_.save_model("light.txt")
answers = {"X": X, "boosted.ubj": boosted.predict(X), "light.txt": light.predict(X)}
answers |= {"boosted.joblib": boosted.predict(X), "light.joblib": light.predict(X), "ridge.skops": ridge.predict(X)}
import pandas as pd
stores = pd.DataFrame({"x": X[:, 0], "store": pd.Categorical(np.arange(200) % 4 * 10 + 10)})
coded = {"coded-light": lightgbm.LGBMRegressor(), "coded-boosted": xgboost.XGBRegressor(enable_categorical=True)}
for name, model in coded.items():
    joblib.dump(model.fit(stores, np.arange(200) % 2), name + ".joblib")
    answers[name] = model.predict(stores[:4])
model.save_model("coded.ubj")
json.dump({name: value.tolist() for name, value in answers.items()}, open("answers", "w"))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    home = tmp_path_factory.mktemp("old")
    run_in(home, OLD, SAVE)
    return home


@pytest.mark.parametrize(
    "name", ["forest.joblib", "zlib.joblib", "xz.joblib", *(f"protocol{n}.pkl" for n in (0, 2, 5))]
)
def test_a_pickle_names_its_version_however_it_was_saved(old, name):
    assert saved_versions(old / name) == {"scikit-learn": "1.3.2"}


@pytest.mark.parametrize(
    ("name", "requirements"),
    [("boosted.joblib", None), ("light.joblib", None), ("ridge.skops", "skops==0.9.0")],
)
def test_a_pickle_from_another_release_gives_that_releases_answers(old, tmp_path, name, requirements):
    answers, path = json.loads((old / "answers").read_text()), shutil.copy(old / name, tmp_path)
    if requirements:
        (tmp_path / name).with_suffix(".requirements.txt").write_text(requirements)
    with load(path, trust=True, cache_dir=old / "cache") as program:
        np.testing.assert_allclose(program.predictor()(np.array(answers["X"])), answers[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind", "stores"),
    [("coded-light", "category", [10, 20, 30, 40]), ("coded-boosted", "int64", [0, 1, 2, 3])],
)
def test_an_old_boosters_categories(old, name, kind, stores):
    answers = json.loads((old / "answers").read_text())
    (old / f"{name}.toml").write_text(f'column_types = {{ store = "{kind}" }}')
    with load(old / f"{name}.joblib", trust=True, cache_dir=old / "cache") as program:
        got = program.predictor()({"x": np.array(answers["X"])[:4, 0], "store": stores})
    np.testing.assert_allclose(got, answers[name], rtol=1e-6)


@pytest.mark.parametrize("name", ["coded.ubj", "coded-boosted.joblib"])
def test_categories_whose_names_were_not_saved_are_not_taken_for_codes(old, tmp_path, name):
    with pytest.raises(LoadError, match='each code of "store"'):
        load(shutil.copy(old / name, tmp_path), trust=True, cache_dir=old / "cache")


def test_without_consent_another_release_is_refused(old):
    with pytest.raises(LoadError, match=r"scikit-learn==1\.3\.2.*--trust-models"):
        load(old / "ridge.skops")


@pytest.mark.parametrize("name", ["boosted.ubj", "light.txt"])
def test_a_librarys_own_file_from_an_earlier_release_gives_that_releases_answers(old, name):
    answers = json.loads((old / "answers").read_text())
    with load(old / name) as program:
        np.testing.assert_allclose(program.predictor()(np.array(answers["X"])), answers[name], rtol=1e-6)


def test_an_xgboost_file_from_a_later_release_is_refused(tmp_path):
    saved = json.loads(xgboost.train({}, xgboost.DMatrix(np.eye(2), [0, 1]), 1).save_raw("json"))
    (tmp_path / "new.json").write_text(json.dumps(saved | {"version": [99, 1, 0]}))
    with pytest.raises(LoadError, match=r"put xgboost==99\.1\.0 in its requirements"):
        load(tmp_path / "new.json")
